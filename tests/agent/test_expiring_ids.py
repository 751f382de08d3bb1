"""How long a destination keeps the ids of the bundles that arrived."""

from dtnd.agent.bundle import Bundle, Flow
from dtnd.agent.expiring_ids import ArrivedIdSet
from dtnd.wire.ids import compute_hashed_id, get_first_id

FLOW = Flow(1, 2, 1, 100.0)


def test_pruning_keeps_expired_native_ids_and_removes_hashed_ids():
    arrived, ids = ArrivedIdSet(), [get_first_id(1, 9), compute_hashed_id(7)]
    arrived.add_bundles([Bundle(bundle_id, 1, 100.0, FLOW) for bundle_id in ids])
    arrived.prune_expired(200)
    assert [bundle_id in arrived.ids for bundle_id in ids] == [True, True]
    arrived.prune_expired(10**9)
    assert [bundle_id in arrived.ids for bundle_id in ids] == [True, False]


def test_expired_pages_are_bounded_and_the_oldest_are_pruned_first():
    arrived, first_id = ArrivedIdSet(), get_first_id(1, 9)
    for index in range(600):
        arrived.prune_expired(index * 128)
        arrived.add_bundles([Bundle(first_id + 2 * index, 1, index * 128 + 100, FLOW)])
    assert len(arrived.pages) < 260
    assert first_id not in arrived.ids and first_id + 2 * 400 in arrived.ids
