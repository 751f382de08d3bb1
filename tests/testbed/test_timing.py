"""The assessment of a run's timing, from synthetic records."""

import pickle

import pytest

from dtnd.agent.record import Outage, RunRecord
from dtnd.scenario.model import Scenario
from dtnd.scenario.network import Network
from dtnd.study.compare import trial
from dtnd.testbed.observations import Deviation, FaultInterval
from dtnd.testbed.run import TimingError
from dtnd.testbed.timing import build_outcome

DURATION_S = 1000


def build_network(**overrides):
    data = {
        "duration": DURATION_S,
        "speed": 10,
        "nodes": {"a": {}, "b": {}},
        "links": [{"between": ["a", "b"], "delay": 1, "contacts": [[100, 200]]}],
        "traffic": [{"from": "a", "to": "b", "size": 1000, "interval": 2, "count": 40}],
    }
    return Network(Scenario.model_validate(data | overrides), "pair")


def assess_run(outages=(), applied=(), reports=(), delivered=20, **overrides):
    """Return the outcome of a run in which b had `outages` and the runner `applied` those faults."""
    records = [RunRecord(1), RunRecord(2, outages=[Outage(*outage) for outage in outages])]
    records[1].traffic_counters.delivered = delivered
    return build_outcome(build_network(**overrides), records, list(reports), DURATION_S, applied)


def build_report(measured_delay, deviations=()):
    """Return a shaper report for a link whose planned delay is 1 s."""
    link = {"from": "a", "to": "b", "planned_delay_s": 1, "measured_delay_s": measured_delay}
    link |= {"packets": 100, "lost": 0, "dropped": {"closed": 0, "overrun": 0}}
    link |= {"late": 100, "late_over_limit": 0, "late_max_s": 0.06}
    return {"shaper": "relay", "overruns": 0, "links": [link], "deviations": deviations}


@pytest.mark.parametrize(
    ("outage", "cause", "is_valid"),
    [
        (("down", 0, 90), "late-start", True),
        (("down", 0, 250), "late-start", False),
        (("stall", 95, 150), "stall", True),
        (("stall", 300, 900), "stall", True),
        (("stall", 95, DURATION_S), "stall", False),
    ],
)
def test_an_outage_is_reported_and_invalidates_the_run_only_if_deliveries_change(outage, cause, is_valid):
    timing = assess_run([outage]).timing
    assert timing.deviations == [Deviation("b", cause, *outage[1:])]
    assert "node b" in timing.warnings[0]
    assert timing.valid == is_valid


def test_a_run_with_the_deliveries_of_exact_timing_is_valid():
    timing = assess_run([("down", 0, 250)], delivered=40).timing
    assert timing.valid and timing.warnings


def test_the_same_real_delay_is_valid_at_the_suggested_speed():
    error = assess_run([("down", 0, 250)]).timing.error
    speed = float(error.rpartition("--speed ")[2])
    assert "delivers 40 with exact timing and 0" in error
    assert assess_run([("down", 0, 25 * speed)], speed=speed).timing.valid


def test_random_drops_do_not_invalidate_a_run_with_a_short_stall():
    links = [{"between": ["a", "b"], "delay": 1, "loss": 0.2}]
    defaults = {"congestion": "smart-paper"}
    for seed in range(5):
        assert assess_run([("stall", 10, 15)], links=links, defaults=defaults, seed=seed).timing.valid


def test_only_the_excess_over_a_planned_pause_is_a_stall():
    pause = FaultInterval("b", "pause", 300, 400, 300, 400)
    assert assess_run([("stall", 300.5, 400.5)], [pause]).timing.deviations == []
    assert assess_run([("stall", 300.5, 450)], [pause]).timing.deviations == [
        Deviation("b", "stall", 400, 450)
    ]


def test_a_kill_lasts_until_the_new_process_is_ready():
    outcome = assess_run([("down", 45, 210)], [FaultInterval("b", "kill", 50, 90, 50, 90)])
    assert outcome.faults == [FaultInterval("b", "kill", 50, 210, 50, 90)]
    assert outcome.timing.deviations == [Deviation("b", "late-recovery", 90, 210)]
    assert not outcome.timing.valid


def test_a_skipped_fault_invalidates_the_run():
    outcome = assess_run(applied=[FaultInterval("b", "kill", None, None, 50, None)])
    assert "delivers 0 with exact timing and 40" in str(pickle.loads(pickle.dumps(TimingError(outcome))))


def test_a_node_stopped_by_its_operator_is_a_fault_and_not_a_timing_error():
    outcome = assess_run([("down", 50, 300)])
    assert outcome.faults == [FaultInterval("b", "down", 50, 300)]
    assert outcome.timing.valid and not outcome.timing.deviations


def test_a_link_that_is_slow_only_in_scenario_time_is_reported():
    assert assess_run(reports=[build_report(1.4)], speed=240).timing.warnings == []
    timing = assess_run(reports=[build_report(15)], speed=240).timing
    assert timing.valid and "mean delay of 15 s, not 1 s" in timing.warnings[0]


@pytest.mark.parametrize("deviation", [["b", "late-packets", 99, 1200], ["a", "shaper-down", 99, 300]])
def test_a_shaper_outage_that_reduces_deliveries_invalidates_the_run(deviation):
    assert not assess_run(reports=[build_report(1, [deviation])]).timing.valid


def test_lateness_after_the_duration_does_not_count():
    report = build_report(1) | {"overruns": 50}
    assert not assess_run(reports=[report]).timing.valid
    assert assess_run(reports=[report | {"final": {"overruns": 0}}]).timing.valid


@pytest.mark.parametrize(
    "settings",
    [{"transport": "tcp-reno"}, {"rate_control": "threshold"}, {"cross_traffic": [{"rate": "10 kbit/s"}]}],
)
def test_timing_is_assessed_with_settings_that_the_simulator_rejects(settings):
    link = {"between": ["a", "b"], "delay": 1, "rate": "1 Mbit/s", "contacts": [[100, 200]]} | settings
    assert assess_run([("stall", 300, 900)], links=[link], speed=1).timing.valid
    error = assess_run([("stall", 95, DURATION_S)], links=[link], speed=1).timing.error
    assert "delivers 40 with exact timing and 0" in error


@pytest.mark.parametrize("overrides", [{"speed": 1e9}, {"speed": 2000}, {"speed": 1e4, "duration": 1e6}])
def test_a_speed_too_high_to_measure_invalidates_a_run_that_differs_from_the_simulator(overrides):
    error = assess_run(delivered=0, **overrides).timing.error
    assert "the simulator delivers 40" in error
    assert float(error.rpartition("--speed ")[2]) <= 1000
    assert assess_run(delivered=40, **overrides).timing.valid


def test_a_comparison_keeps_the_timing_warnings_of_a_valid_run(monkeypatch):
    outcome = assess_run([("stall", 300, 900)])
    monkeypatch.setattr("dtnd.testbed.run.run", lambda *_, **__: outcome)
    network = build_network()
    result = trial._run_episode(network, "local", None, trial._compute_bound_fields(network), False)
    assert result["warnings"] == outcome.timing.warnings != []
