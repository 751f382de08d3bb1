"""The runner on real daemons."""

import pytest

from dtnd.errors import UserError
from dtnd.scenario.load import load
from dtnd.scenario.model import Scenario
from dtnd.scenario.network import Network
from dtnd.sim.simulator import simulate
from dtnd.testbed.places.local import LocalBackend
from dtnd.testbed.run import run
from dtnd.testbed.timing import check_lateness, check_missed_windows


def build_chain(**top_level_keys):
    links = [
        {"between": ["a", "b"], "delay": 5, "rate": "1 Mbit/s", "contacts": [[0, 100]]},
        {"between": ["b", "c"], "delay": 1, "rate": "1 Mbit/s", "contacts": [[50, 300]]},
    ]
    traffic = [{"from": "a", "to": "c", "size": "20 kB", "interval": 1, "count": 10}]
    data = {
        "duration": 300,
        "speed": 100,
        "nodes": {name: {} for name in "abc"},
        "links": links,
        "traffic": traffic,
    }
    return Network(Scenario.model_validate(data | top_level_keys), "chain")


def count_delivered(records):
    return sum(record.traffic_counters.delivered for record in records)


def build_report(packet_count, late_count, max_lateness_s, overruns=0):
    link = {
        "packets": packet_count,
        "late": late_count,
        "late_max_s": max_lateness_s,
        "dropped": {"overrun": 0},
    }
    return {"overruns": overruns, "links": [link]}


def test_lateness_fails_a_run_only_above_one_percent_of_packets():
    check_lateness([build_report(0, 0, 0)], 240)
    check_lateness([build_report(50, 1, 3), build_report(50, 0, 0)], 240)
    with pytest.raises(UserError, match=r"2\.0% of packets .* try --speed 30$"):
        check_lateness([build_report(50, 2, 1), build_report(50, 0, 0)], 240)


def test_overruns_count_as_late_packets():
    with pytest.raises(UserError, match=r"50 lost to overruns.* try --speed 0\.2$"):
        check_lateness([build_report(50, 0, 0, overruns=50)], 1)


def test_packets_sent_outside_known_windows_fail_the_run():
    def build_links(closed_count):
        return [
            {
                "from": "a",
                "to": "b",
                "packets": 2000,
                "lost": closed_count,
                "dropped": {"closed": closed_count},
            }
        ]

    check_missed_windows(build_chain(), build_links(200))
    check_missed_windows(build_chain(links=[{"between": ["a", "b"], "actual": [[0, 1]]}]), build_links(2000))
    check_missed_windows(
        build_chain(speed=1, links=[{"between": ["a", "b"], "transport": "tcp-reno"}]), build_links(2000)
    )
    with pytest.raises(UserError, match=r"50% of their packets .* try --speed 20$"):
        check_missed_windows(build_chain(), build_links(2000))


def test_invalid_arguments_are_rejected_before_launch():
    with pytest.raises(UserError, match="did you mean 'netns'"):
        run(build_chain(), "netsn")
    with pytest.raises(UserError, match="duration: missing"):
        run(build_chain(duration=None))
    with pytest.raises(UserError, match="--on docker"):
        run(build_chain(nodes={"a": {"image": "x"}, "b": {}, "c": {}}))


@pytest.mark.slow
def test_a_launch_that_misses_time_zero_is_retried(monkeypatch):
    monkeypatch.setattr(LocalBackend, "launch_seconds", lambda self: 0.01)
    snapshots = []
    outcome = run(build_chain(), progress=snapshots.append)
    assert any("missed time zero" in progress.activity for progress in snapshots)
    assert count_delivered(outcome.records) == 10
    assert outcome.records[0].created.time[0] < 25


@pytest.mark.slow
def test_the_netns_backend_delivers_every_message_and_names_its_shaper(namespaces):
    outcome = run(build_chain(), "netns")
    assert outcome.shaper in ("netem", "tun")
    assert (count_delivered(outcome.records), outcome.until, outcome.interrupted) == (10, 300, False)
    assert all(link["measured_delay_s"] >= link["planned_delay_s"] for link in outcome.links)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["local", "netns"])
def test_earth_mars_deliveries_match_the_simulator(backend, request):
    if backend == "netns":
        request.getfixturevalue("namespaces")
    network = load("earth-mars", {"speed": 600})
    outcome = run(network, backend)
    assert count_delivered(outcome.records) == pytest.approx(count_delivered(simulate(network)), rel=0.05)
