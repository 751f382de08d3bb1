"""The simulator compared with the ONE simulator, on the same contacts and messages (../shared/data/one)."""

import json
from statistics import mean

import pytest

from dtnd.scenario.model import Scenario
from dtnd.scenario.network import Network
from dtnd.scenario.traffic import format_message_id
from dtnd.sim.simulator import simulate
from dtnd.study.results import summarise_run

ROUTERS = {"EpidemicRouter": "epidemic", "ProphetRouter": "prophet", "SprayAndWaitRouter": "spray-and-wait"}


def replay_case(shared_directory, case, accept_dropped=False):
    """Simulate `case`. Return the summary, the delivery times by message id, and ONE's results."""
    case_directory = shared_directory / "data" / "one" / case
    expected = json.loads((case_directory / "expected.json").read_text())
    settings = expected["settings"]
    scenario = {
        "duration": settings["duration_s"],
        "defaults": {
            "router": ROUTERS[settings["router"]],
            "congestion": "none",
            "buffer": settings["buffer_bytes"] or "unlimited",
            "accept_dropped": accept_dropped,
        },
        "plan": {"file": "contacts.txt", "rate": f"{settings['rate_bit_s']} bit/s"},
        "traffic": [{"file": "messages.txt", "lifetime": settings["ttl_s"]}],
    }
    network = Network(Scenario.model_validate(scenario), case, case_directory)
    records = simulate(network)
    message_ids = {
        (record.node, sequence): format_message_id(network, number)
        for record in records
        for sequence, number in zip(record.created.sequence, record.created.message, strict=True)
    }
    times = {
        message_ids[source, sequence]: time
        for rows in (record.delivered for record in records)
        for source, sequence, time in zip(rows.source, rows.sequence, rows.time, strict=True)
    }
    summary = summarise_run(network, records)
    assert summary.balanced
    assert summary.created == expected["results"]["created"]
    return summary, times, expected["results"]


@pytest.mark.parametrize("case", ["sparse-epidemic", "table5-epidemic"])
def test_epidemic_delivers_the_same_ids(shared_directory, case):
    summary, times, reference = replay_case(shared_directory, case)
    assert times.keys() == reference["deliveries"].keys()
    assert summary.latency_mean_s == pytest.approx(reference["latency_mean_s"], rel=0.02)
    assert mean(abs(time - reference["deliveries"][message_id]) for message_id, time in times.items()) < 30


@pytest.mark.parametrize("case", ["sparse-prophet", "sparse-spray-ttl3600"])
def test_prophet_and_spray_and_wait_match_delivery_count_and_latency(shared_directory, case):
    summary, _, reference = replay_case(shared_directory, case)
    assert summary.delivered == pytest.approx(reference["delivered"], rel=0.03)
    assert summary.latency_mean_s == pytest.approx(reference["latency_mean_s"], rel=0.10)


@pytest.mark.parametrize(
    "case", ["sparse-epidemic", "table5-epidemic", "sparse-prophet", "sparse-spray-ttl3600"]
)
def test_relay_counts_match_with_accept_dropped(shared_directory, case):
    summary, _, reference = replay_case(shared_directory, case, accept_dropped=True)
    assert summary.relayed == pytest.approx(reference["relayed"], rel=0.10)


def test_spray_and_wait_differs_only_by_deliveries_in_a_messages_last_minute(shared_directory):
    """ONE counts lifetimes in whole minutes."""
    _, times, reference = replay_case(shared_directory, "sparse-spray-ttl3600")
    lines = (shared_directory / "data/one/sparse-spray-ttl3600/messages.txt").read_text().splitlines()
    created = {fields[2]: float(fields[0]) for fields in map(str.split, lines)}
    assert times.keys() >= reference["deliveries"].keys()
    assert all(
        times[message_id] - created[message_id] > 3540
        for message_id in times.keys() - reference["deliveries"].keys()
    )


@pytest.mark.parametrize("case", ["sparse-epidemic-500k", "table5-spray-4000k"])
def test_small_buffer_results_match_within_25_percent(shared_directory, case):
    summary, _, reference = replay_case(shared_directory, case, accept_dropped=True)
    assert summary.delivered == pytest.approx(reference["delivered"], rel=0.25)
    assert summary.latency_mean_s == pytest.approx(reference["latency_mean_s"], rel=0.25)
