"""The expiry of stored bundles, and of the ids that a node keeps."""

from hypothesis import given, strategies as st

from dtnd.agent.buffer import Buffer
from dtnd.agent.bundle import Bundle, Flow
from dtnd.agent.expiring_ids import ExpiringIdSet

FLOW = Flow(1, 2, 1, 100.0)
STEP_STRATEGY = st.tuples(
    st.lists(st.integers(1, 400), max_size=120), st.integers(0, 150), st.integers(0, 60)
)


@given(st.lists(STEP_STRATEGY, max_size=12))
def test_bundles_expire_exactly_when_their_lifetime_ends(steps):
    buffer, now, created_count = Buffer(10**9), 0, 0
    for lifetimes, removal_end, elapsed_s in steps:
        buffer.add(
            [Bundle(created_count + n, 7, now + lifetime, FLOW) for n, lifetime in enumerate(lifetimes)]
        )
        created_count += len(lifetimes)
        buffer.remove(list(buffer)[:removal_end:2])
        assert all(buffer.next_expiry <= bundle.expires for bundle in buffer)
        now += elapsed_s
        expired = buffer.pop_expired(now)
        assert sorted(b.id for b in expired) == [b.id for b in buffer if b.expires <= now]
        buffer.remove(expired)
        assert buffer.used_bytes == 7 * len(buffer) and buffer.next_expiry > now


@given(st.lists(st.tuples(st.floats(0, 5000), st.floats(0.001, 3000)), min_size=1), st.floats(0, 9000))
def test_an_id_set_keeps_unexpired_ids_and_prunes_all_expired_ones(times, now):
    bundles = [
        Bundle(n, 1, created + lifetime, FLOW._replace(lifetime=lifetime))
        for n, (created, lifetime) in enumerate(times)
    ]
    id_set = ExpiringIdSet()
    id_set.add_bundles(bundles)
    id_set.prune_expired(now)
    assert all(bundle.id in id_set.ids for bundle in bundles if bundle.expires >= now)
    id_set.prune_expired(20_000)
    assert not id_set.ids and not id_set.pages
