"""Faults, fragments and application bundles in the summary and the report."""

import re

import pytest

import dtnd
from dtnd.agent.bundle import TRAFFIC_SERVICE, Flow
from dtnd.agent.fragmentation import build_fragment
from dtnd.agent.record import RunRecord
from dtnd.scenario.model import Scenario
from dtnd.scenario.network import Network
from dtnd.sim.simulator import Simulator, simulate
from dtnd.study.output_directory import write_run
from dtnd.study.results import summarise_run


def make_network(**overrides):
    """Return a two-node network whose source offers one 1000-byte message per second for 100 s."""
    data = {
        "duration": 100,
        "nodes": {"source": {}, "sink": {}},
        "links": [{"between": ["source", "sink"]}],
        "traffic": [{"from": "source", "to": "sink", "size": 1000, "interval": 1}],
    }
    return Network(Scenario.model_validate(data | overrides), "pair")


@pytest.mark.parametrize(
    ("fault", "missed_count"),
    [
        ({"action": "kill", "at": 9.5}, 90),
        ({"action": "pause", "at": 9.5}, 90),
        ({"action": "restart", "at": 9.5, "for": 200}, 90),
        ({"action": "kill", "at": 0}, 100),
        ({"action": "kill", "at": 9.5, "for": 20}, 0),
    ],
)
def test_offered_does_not_depend_on_faults(fault, missed_count):
    summary = dtnd.simulate(make_network(faults=[{"node": "source"} | fault]))
    for metrics in (summary, summary.sources["source"]):
        assert (metrics.offered, metrics.offered_bytes) == (100, 100_000)
        assert (metrics.created, metrics.missed) == (100 - missed_count, missed_count)
        assert metrics.delivery_ratio == (100 - missed_count) / 100


def test_faults_appear_in_the_summary_and_on_every_node_chart(tmp_path):
    faults = [
        {"node": "sink", "at": 50, "action": "kill"},
        {"node": "source", "at": 10, "action": "restart"},
        {"node": "source", "at": 500, "action": "pause"},
    ]
    network = make_network(faults=faults)
    records = simulate(network)
    summary = summarise_run(network, records)
    assert [(f.node, f.start_s, f.end_s) for f in summary.faults] == [("source", 10, 10), ("sink", 50, None)]
    write_run(tmp_path, network, records, summary)
    charts = dict(re.findall(r'aria-label="(.*?)">(.*?)</svg>', (tmp_path / "report.html").read_text()))
    for title in ("Faults and timing deviations", "Contacts", "Buffer occupancy and congestion state"):
        assert "sink: killed" in charts[title] and "source: restarting" in charts[title]
        assert "paused" not in charts[title]


def test_the_fragments_of_a_message_count_as_one_bundle():
    traffic = [{"from": "source", "to": "sink", "size": 1000, "interval": 1, "count": 1}]
    network = make_network(traffic=traffic, links=[{"between": ["source", "sink"], "contacts": [[50, 60]]}])
    world = Simulator(network)
    agent = world.nodes[1].agent

    def fragment_message(_):
        (bundle,) = agent.buffer
        flow = bundle.flow._replace(assembly_id=1 << 100, original_id=bundle.id, total_bytes=bundle.size)
        agent.retention.replace_with_fragments(
            bundle, [build_fragment(flow, offset, 250, bundle.expires) for offset in range(0, 1000, 250)], 10
        )

    world.events.schedule_at(10, fragment_message)
    records = world.run()
    summary = summarise_run(network, records)
    assert records[0].counters.relayed == 4
    assert (summary.delivered, summary.relayed, summary.stored) == (1, 1, 0)
    assert summary.nodes["sink"].received == 1


def test_drops_and_stored_copies_are_split_by_origin():
    network = make_network(links=[{"between": ["source", "sink"], "contacts": [[500, 600]]}], traffic=[])
    world = Simulator(network)
    agent = world.nodes[1].agent
    for service, count in ((TRAFFIC_SERVICE, 2), (7, 3)):
        agent.retention.drop_bundles(
            agent.admission.create_bundles(Flow(1, 2, service, 1000), [10] * count, 0, 0), "evicted", 0
        )
        agent.admission.create_bundles(Flow(1, 2, service, 1000), [10] * 2 * count, 0, 0)
    summary = summarise_run(network, [node.workload.finish_record() for node in world.nodes.values()])
    assert (summary.dropped, summary.stored, summary.balanced) == ({"evicted": 2}, 4, True)
    assert (summary.applications.dropped, summary.applications.stored) == ({"evicted": 3}, 6)


def test_peak_bytes_includes_a_peak_between_periodic_samples():
    traffic = [{"from": "source", "to": "sink", "size": 1000, "interval": 0, "count": 7, "start": 10.1}]
    links = [{"between": ["source", "sink"], "contacts": [[10.11, 20]]}]
    assert dtnd.simulate(make_network(traffic=traffic, links=links)).nodes["source"].peak_bytes == 7000


def test_a_record_decoded_without_optional_keys_preserves_its_counters():
    record = simulate(make_network())[0]
    keys = "node", "books", "tally", "created", "delivered", "samples", "stored", "learned"
    decoded = RunRecord.from_plain({key: record.to_plain()[key] for key in keys})
    assert decoded.alive_until is None
    assert summarise_run(make_network(), [decoded]).relayed == 100
