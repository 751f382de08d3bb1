"""Store overload and LTP session termination: failures known from other DTN implementations."""

import math
from itertools import pairwise
from random import Random

import pytest

from dtnd.daemon.client import Refused
from dtnd.wire import ltp
from dtnd.wire.ids import RangeSet
from tests.cluster import generate_payloads
from tests.link.test_ltp import KEY, Pipe, make_block
from tests.support import wait_until

REPORT_TYPES = ltp.REPORT, ltp.REPORT_ACK
CANCEL_TYPES = (
    ltp.CANCEL_FROM_SENDER,
    ltp.CANCEL_ACK_TO_SENDER,
    ltp.CANCEL_FROM_RECEIVER,
    ltp.CANCEL_ACK_TO_RECEIVER,
)


def test_ten_times_the_stores_size_is_offered(cluster):
    cluster.write_chain_scenario(nodes={"b": {"buffer": "200 kB"}}).start_nodes()
    payloads = generate_payloads("a", 200, 10_000)
    sent = cluster.send_payloads("a", "ipn:2.1", payloads)
    wait_until(lambda: cluster.count_stored_bundles("b") >= 15)
    with pytest.raises(Refused, match="buffer is full") as error_info:
        cluster.call_client("b", lambda client: client.send_batch("ipn:2.1", payloads, timeout=0))
    sent |= zip(error_info.value.accepted, payloads, strict=False)
    full_status = cluster.fetch_status("b")
    assert full_status["buffer"]["used_bytes"] <= 200_000 and full_status["books"]["refused"] > 0
    assert cluster.count_stored_bundles("a") >= 180
    assert cluster.receive_bundles("b", 1, len(sent), timeout=90) == sent
    wait_until(lambda: cluster.count_stored_bundles("a") == 0)
    assert not cluster.fetch_status("a")["books"]["dropped"]
    assert set(cluster.fetch_status("b")["books"]["dropped"]) <= {"duplicate"}


@pytest.mark.parametrize("key", [None, KEY], ids=["open", "keyed"])
@pytest.mark.parametrize("declined", [[], [0, 1]], ids=["accepted", "declined"])
@pytest.mark.parametrize("signalling_loss", [0.6, 1.0])
def test_reports_and_cancels_are_lost_both_ways(signalling_loss, declined, key):
    generator, outage_end = Random(1), 600

    def get_delays(segment):
        loss_probability = signalling_loss if segment.type in REPORT_TYPES + CANCEL_TYPES else 0.1
        return [] if pipe.now < outage_end and generator.random() < loss_probability else [0.0]

    pipe = Pipe([make_block(20_000, seed) for seed in range(4)], key=key, get_delays=get_delays)
    pipe.declined = RangeSet(declined)
    pipe.run(outage_end)
    if signalling_loss == 1:
        # Every block repeatedly fails back to the agent, and none is reported as acknowledged.
        failure_times = [0, *(time for time, _ in pipe.failures), outage_end]
        assert (
            not pipe.acknowledged_blocks
            and max(later - earlier for earlier, later in pairwise(failure_times)) < 60
        )
    pipe.run(outage_end + 100)
    assert pipe.acknowledged_blocks == dict.fromkeys(range(4), declined or None)
    assert pipe.engines[1].sender.deadline == math.inf
    sent_count = len(pipe.sent)
    assert len(pipe.run(outage_end + 1000).sent) == sent_count
    # The next block makes the receiver free the sessions whose cancellation was lost.
    pipe.waiting.append(0)
    assert pipe.run(outage_end + 1100).engines[2].receiver.memory_bytes == 0
