"""Under `smart`, a backlog delays only its own endpoint, and results do not depend on the run's duration."""

from random import Random

import pytest

from dtnd.agent.bundle import TRAFFIC_SERVICE, Flow
from tests.agent.simulation_run import SimulationRun, build_link, build_traffic

BUFFER_BYTES = 1_000_000


def schedule_application_sends(flows, size, times):
    """Return a `prepare` function that offers one bundle of each flow at each of `times`."""

    def prepare_run(run):
        def send_bundle(flow):
            node, now = run.simulator.nodes[flow.source], run.simulator.events.now
            node.agent.admission.create_bundles(flow, [size], now, now)
            node.flush_agent()

        for time in times:
            for flow in flows:
                run.simulator.events.schedule_at(time, send_bundle, flow)

    return prepare_run


@pytest.mark.parametrize("router", ["cgr", "epidemic", "q-routing"])
@pytest.mark.parametrize("service_count", [1, 2, 6, 30])
@pytest.mark.parametrize(("size", "delay"), [(10_000, 0), (100_000, 0), (10_000, 30)])
def test_unread_services_block_neither_transit_nor_another_service(router, service_count, size, delay):
    flows = [Flow(1, 2, service, 10**6) for service in range(1, service_count + 1)]
    offer_count = 3 * BUFFER_BYTES // size // service_count
    run = SimulationRun(
        [build_link("ab", delay=delay), build_link("bc")],
        [build_traffic("ab", 5, 10_000, start=500), build_traffic("ac", 5, 10_000, start=500)],
        2000,
        {"b": BUFFER_BYTES},
        {"router": router},
        prepare=schedule_application_sends(flows, size, range(1, offer_count + 1)),
    )
    assert run.summary.delivered == 10
    relay = run.agents["b"]
    assert 0.75 * BUFFER_BYTES <= relay.inbox.used_bytes <= relay.buffer.used_bytes <= BUFFER_BYTES
    stored_ids = {
        b.id for agent in run.agents.values() for b in agent.buffer if b.flow.service != TRAFFIC_SERVICE
    }
    assert len(stored_ids) == offer_count * service_count


@pytest.mark.parametrize("size", [1000, 10_000, 100_000])
@pytest.mark.parametrize(
    "blocked_link",
    [{"contacts": [[90_000, 91_000]]}, {"contacts": []}, {"actual": []}],
    ids=["late contact", "no route", "unresponsive"],
)
@pytest.mark.parametrize("source", ["a", "b"])
def test_a_backlog_for_one_destination_blocks_no_other(size, blocked_link, source):
    links = [build_link("ab"), build_link("bc"), build_link("cd"), build_link("bx") | blocked_link]
    backlog = build_traffic(source + "x", 3 * BUFFER_BYTES // size, size, start=5, interval=size / 100_000)
    probes = [
        build_traffic(ends, 3, 1000, start=200, interval=10, priority=priority)
        for ends, priority in [("ad", "urgent"), ("bd", "normal"), ("ba", "bulk")]
    ]
    summary = SimulationRun(links, [backlog, *probes], 1000, defaults={"buffer": BUFFER_BYTES}).summary
    assert summary.refused > 0
    assert (summary.delivered, summary.dropped) == (9, {})


@pytest.mark.parametrize("size", [500_000, 3_000_000])
@pytest.mark.parametrize("destination", ["b", "c"])
def test_an_unread_service_does_not_block_a_bundle_larger_than_the_remaining_capacity(size, destination):
    size = min(size, BUFFER_BYTES) if destination == "b" else size
    prepare_run = schedule_application_sends([Flow(1, 2, 1, 10**6)], 10_000, range(1, 200))
    traffic = [build_traffic("a" + destination, 2, size, start=300)]
    run = SimulationRun(
        [build_link("ab"), build_link("bc")], traffic, 1000, {"b": BUFFER_BYTES}, prepare=prepare_run
    )
    assert run.summary.delivered == 2


@pytest.mark.parametrize("source", [1, 2])
def test_backlogs_on_many_services_of_one_destination_block_no_other_destination(source):
    def prepare_run(run):
        for service in range(1, 9):
            times = range(service * 110, service * 110 + 100)
            schedule_application_sends([Flow(source, 4, service, 10**6, 0)], 10_000, times)(run)

    links = [build_link("ab"), build_link("bc"), build_link("bx", [90_000, 91_000])]
    traffic = [build_traffic("ac", 3, 10_000, start=1100, interval=10)]
    run = SimulationRun(links, traffic, 1500, defaults={"buffer": BUFFER_BYTES}, prepare=prepare_run)
    assert run.summary.delivered == 3


def test_a_backlog_does_not_block_an_urgent_bundle_for_the_same_endpoint():
    traffic = [build_traffic("ab", 200, priority="bulk"), build_traffic("ab", start=10, priority="urgent")]
    run = SimulationRun([build_link("ab", [100, 200])], traffic, 300, {"a": 100_000})
    assert run.delivered_bundles[0].flow.priority == 2


def test_the_limit_declines_nothing_that_its_sender_has_deleted():
    prepare_run = schedule_application_sends([Flow(1, 2, 1, 10**6)], 1000, range(1, 101))
    defaults = {"settings": {"smart": {"credit": False}}}
    run = SimulationRun(
        [build_link("ab", acknowledge=False)], [], 200, {"b": 100_000}, defaults, prepare=prepare_run
    )
    assert len(run.agents["b"].buffer) == 100


@pytest.mark.parametrize("seed", range(8))
def test_deliveries_do_not_depend_on_when_the_run_ends(seed):
    random = Random(seed)

    def draw_contacts():
        return [
            [start, start + 10] for start in sorted(random.sample(range(0, 2500, 20), random.randint(2, 20)))
        ]

    links = [build_link(ends, *draw_contacts()) for ends in ("ab", "ac", "bd", "cd", "ae")]
    traffic = [
        build_traffic(ends, None, 10_000, interval=[2, 20], lifetime=3000) for ends in ("ad", "ae", "ab")
    ]
    defaults = {"buffer": 200_000, "router": random.choice(["cgr", "epidemic"])}
    short, long = (SimulationRun(links, traffic, duration, defaults=defaults) for duration in (1000, 2500))
    assert short.summary.refused > 0
    assert short.delivery_times == [time for time in long.delivery_times if time < 1000]
