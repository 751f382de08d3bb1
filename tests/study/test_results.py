"""A run's summary, result files and report, computed from synthetic node records."""

import csv
import json
import re
import subprocess
import sys
from collections import Counter
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given, strategies as st

import dtnd
from dtnd.agent.record import RunRecord, Sample, TrafficCounters
from dtnd.errors import UserError
from dtnd.scenario.load import load
from dtnd.scenario.model import Scenario
from dtnd.scenario.network import Network
from dtnd.scenario.plan import Plan, Window
from dtnd.study import delivery_table, formatting, learners, series
from dtnd.study.contacts import build_contact_array, count_open_contacts
from dtnd.study.output_directory import prepare_run_directory, write_run
from dtnd.study.results import summarise_run

SCRIPT_TAG = "<script>alert(1)</script>"


def make_network(name="test", **overrides):
    """Return a network in which node a offers four messages to node b."""
    messages = [
        [time, message_id, "a", "b", size]
        for time, message_id, size in [(0, "=1+1", 10), (10, "m,2", 20), (20, "m3", 30), (60, "m4", 40)]
    ]
    data = {
        "duration": 100,
        "nodes": {"a": {}, "b": {}},
        "links": [{"between": ["a", "b"], "contacts": [[0, 50]], "actual": [[20, 70]]}],
        "traffic": [{"messages": messages}],
    }
    return Network(Scenario.model_validate(data | overrides), name)


def append_row(columns, **row):
    columns.extend({name: [value] for name, value in row.items()})


def make_records(*arrivals):
    """Return the records of nodes a and b. Each of `arrivals` is (sequence number, time, checksum).

    The first three messages became bundles 7, 8 and 12, with checksum 5. The fourth was refused.
    """
    a, b = (
        RunRecord(1, traffic_counters=TrafficCounters(offered=4, offered_bytes=100, created=3, refused=1)),
        RunRecord(2),
    )
    for message, sequence in enumerate([7, 8, 12]):
        append_row(
            a.created,
            sequence=sequence,
            message=message,
            size=10 + 10 * message,
            time=10 * message,
            checksum=5,
        )
    a.counters.created, a.counters.relayed, a.counters.forwarded, a.counters.dropped = (
        3,
        4,
        2,
        Counter(expired=1),
    )
    for sequence, time, checksum in arrivals:
        append_row(b.delivered, source=1, sequence=sequence, time=time, checksum=checksum)
    return [a, b]


def test_summary_counts_ratios_and_latencies():
    summary = summarise_run(make_network(), make_records((8, 40, 5), (7, 10, 5)))
    assert (summary.offered, summary.offered_bytes, summary.created, summary.refused) == (4, 100, 3, 1)
    assert (summary.delivered, summary.delivered_bytes) == (2, 30)
    assert (summary.delivery_ratio, summary.created_delivery_ratio, summary.goodput) == (0.5, 2 / 3, 0.5)
    assert (summary.latency_mean_s, summary.latency_median_s, summary.latency_max_s) == (20, 20, 30)
    assert (summary.dropped, summary.balanced, list(summary.sources)) == ({"expired": 1}, True, ["a"])


def test_corrupted_duplicate_and_unmatched_arrivals_are_not_deliveries():
    summary = summarise_run(
        make_network(), make_records((7, 30, 5), (7, 10, 5), (8, 40, 6), (9, 40, 5), (99, 40, 5))
    )
    assert (summary.delivered, summary.latency_mean_s) == (1, 10)
    assert (summary.duplicates, summary.corrupted, summary.unmatched) == (1, 1, 2)


def test_messages_and_deliveries_after_until_are_ignored():
    summary = summarise_run(make_network(), make_records((7, 10, 5), (8, 40, 5), (12, 50, 5)), until=15)
    assert (summary.offered, summary.offered_bytes, summary.created, summary.refused) == (2, 30, 2, 0)
    assert summary.delivered == 1


def test_a_stored_copy_missing_from_the_counters_clears_balanced():
    records = make_records()
    records[1].stored = 1
    summary = summarise_run(make_network(), records)
    assert not summary.balanced
    assert (summary.nodes["a"].balanced, summary.nodes["b"].balanced) == (True, False)


def test_an_empty_run_is_valid_json_and_has_a_report(tmp_path):
    network, records = make_network(traffic=[], links=[]), [RunRecord(1), RunRecord(2)]
    links = [{"from": "a", "to": "b", "measured_delay_s": float("nan")}]
    write_run(
        tmp_path, network, records, summarise_run(network, records, until=0, shaper="relay", links=links)
    )
    plain = json.loads((tmp_path / "summary.json").read_text(), parse_constant=pytest.fail)
    assert (plain["delivery_ratio"], plain["latency_mean_s"]) == (0, None)
    assert plain["links"][0]["measured_delay_s"] is None
    assert "nan" not in re.findall(r"[a-z]+", (tmp_path / "report.html").read_text())


@given(st.data())
def test_delivery_table_matches_a_dictionary_join(data):
    sequences = st.sampled_from([0, 1, 2, 5, 2**40, 2**40 + 1])
    records, first_arrivals = [RunRecord(node) for node in (3, 1, 2**32 - 1)], {}
    for record in records:
        for sequence in sorted(data.draw(st.sets(sequences))):
            append_row(record.created, sequence=sequence, message=sequence, size=1, time=0, checksum=0)
    created_keys = {(record.node, sequence) for record in records for sequence in record.created.sequence}
    arrivals = data.draw(
        st.lists(st.tuples(st.sampled_from([1, 2, 3, 2**32 - 1]), sequences, st.integers(0, 12)))
    )
    for source, sequence, time in arrivals:
        append_row(records[sequence % 3].delivered, source=source, sequence=sequence, time=time, checksum=0)
        if (source, sequence) in created_keys and time <= 10:
            first_arrivals[source, sequence] = min(time, first_arrivals.get((source, sequence), time))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delivery_table, "CHUNK_ROWS", 2)
        deliveries = delivery_table.DeliveryTable(records, 10)
        rows = {
            (chunk.source, message): time
            for chunk in deliveries.iterate_delivered()
            for message, time in zip(chunk.message, chunk.delivered, strict=True)
        }
    assert rows == first_arrivals
    assert len(rows) + deliveries.duplicate_count + deliveries.unmatched_count == sum(
        time <= 10 for *_, time in arrivals
    )


def test_user_text_is_escaped_in_csv_and_html(tmp_path):
    network, records = make_network(SCRIPT_TAG), make_records((8, 40, 5), (7, 10.5, 5))
    network.warnings.append(SCRIPT_TAG)
    records[0].counters.actions[SCRIPT_TAG] = 1
    records[0].samples = [
        Sample(0, 10, "NC", 1, {f"NC/{SCRIPT_TAG}": 0.5}),
        Sample(30, 60, "C", -1, {"C/x": -1}),
    ]
    write_run(tmp_path, network, records, summarise_run(network, records))
    with (tmp_path / "deliveries.csv").open(newline="") as file:
        assert list(csv.reader(file)) == [
            ["id", "source", "destination", "size", "created_s", "delivered_s"],
            ["'=1+1", "a", "b", "10", "0.0", "10.5"],
            ["m,2", "a", "b", "20", "10.0", "40.0"],
        ]
    html = (tmp_path / "report.html").read_text()
    assert "<script" not in html and "&lt;script" in html and "://" not in html
    charts = {
        svg.get("aria-label"): svg for svg in map(ElementTree.fromstring, re.findall("<svg.*?</svg>", html))
    }
    assert charts.keys() > {
        "Buffer occupancy and congestion state",
        "Cumulative messages",
        "Latency histogram",
        "Q-values in state C (Congested)",
    }
    tooltips = {title.text for title in charts["Contacts"].iter("title")}
    assert tooltips == {"a ↔ b: up", "a ↔ b: planned, but down", "a ↔ b: up, but not planned"}


def test_the_terminal_and_the_report_spell_out_smart_dtn_cc_abbreviations(tmp_path):
    network, records = make_network(), make_records()
    records[0].counters.control_sent.update(icn=2, dcn=1)
    records[0].samples = [Sample(0, 10, "NC", 0, {})]
    summary = summarise_run(network, records)
    notifications = "1 DCN (Decreased Congestion Notification), 2 ICN (Increased Congestion Notification)"
    assert ("control messages", "3", notifications) in formatting.format_headline_metrics(summary)
    write_run(tmp_path, network, records, summary)
    html = (tmp_path / "report.html").read_text()
    assert "<td>ICN (Increased Congestion Notification)</td>" in html
    for state in ("Non-Congested", "Prospective-Congested", "Decrease-Congested", "Congested"):
        assert f"({state})</span>" in html


def test_the_report_of_a_large_network_stays_small(tmp_path):
    network = load("terrestrial", {"mobility.nodes": 200, "duration": "5min", "traffic": []})
    records = [
        RunRecord(node, samples=[Sample(t, t * node, "PC", t, {"PC/a": t}) for t in range(0, 300, 9)])
        for node in network.names
    ]
    write_run(tmp_path, network, records, summarise_run(network, records))
    assert (tmp_path / "report.html").stat().st_size < 300_000


def test_a_short_peak_and_a_short_contact_survive_binning():
    samples = [Sample(time, used, "", 0, {}) for time, used in [(5, 1), (12, 9), (12.1, 2), (30, 0)]]
    assert series.bin_peaks(
        samples, [sample.used for sample in samples], np.arange(0.0, 50, 10)
    ).tolist() == [1, 9, 2, 0]
    plan = Plan({(1, 2): [Window(1, 2)], (2, 1): [Window(0, np.inf)]}, period=20)
    assert count_open_contacts(build_contact_array(plan), np.arange(0.0, 50, 10)).tolist() == [1.1, 1, 1.1, 1]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "not valid JSON"),
        ('{"format": 1, "nodes": {"a": {"q": NaN}}}', "NaN"),
        ("[]", "not a learners file"),
        ('{"format": 2}', "format is 2, expected 1"),
        ('{"format": 1, "nodes": {"a": 1}}', "an object for each node"),
        ('{"format": 1, "nodes": {"aa": {}}}', "did you mean 'a'"),
    ],
)
def test_an_invalid_learners_file_is_rejected(tmp_path, text, cause):
    (tmp_path / "l.json").write_text(text)
    with pytest.raises(UserError, match=cause):
        learners.read_learners(tmp_path / "l.json", make_network())


def test_results_never_overwrite_their_scenario(tmp_path):
    (tmp_path / "scenario.toml").touch()
    with pytest.raises(UserError, match="would overwrite"):
        prepare_run_directory(tmp_path, make_network(str(tmp_path / "scenario.toml")))


def test_simulate_applies_seed_and_overrides():
    overrides = {"defaults.router": "epidemic"}
    summary = dtnd.simulate("earth-mars", seed=3, overrides=overrides)
    assert isinstance(summary, dtnd.Summary) and summary.seed == 3
    assert (summary.offered, summary.created, summary.delivered, summary.relayed) == (304, 160, 120, 339)
    assert summary == dtnd.simulate(load("earth-mars", overrides | {"seed": 3}))


def test_importing_the_package_does_not_import_numpy_pydantic_or_asyncio():
    code = "import sys, dtnd; sys.exit(bool({'numpy', 'pydantic', 'asyncio'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
