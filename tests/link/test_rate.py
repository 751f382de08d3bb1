"""The rate controls, with the real LTP engine on a simulated bottleneck."""

import json
import math
import subprocess
import sys
from dataclasses import replace
from statistics import fmean

import pytest
from hypothesis import given, settings, strategies as st

from dtnd.errors import UserError
from dtnd.link.rate import classifier, paper, registry
from dtnd.link.rate.path_estimator import PathFeatures
from dtnd.scenario.model import Scenario
from dtnd.scenario.network import Network
from dtnd.scenario.validation import validate_table
from dtnd.study.rate.path_simulation import PathConfig, SimulatedPath, measure_flow, simulate_path
from tests.link.reno_flow import RenoFlow

ADAPTIVE_CONTROLS = "ensemble", "delay-threshold"
STEADY_PATH = PathConfig(((0, 2e6),), 0.02, 96_000, 12, jitter=0.002)
VARYING_PATH = replace(STEADY_PATH, rate_schedule=((0, 2e6), (4, 0.8e6), (8, 2e6)))


def create_control(name, get_radio_state=lambda now: None, **rate_settings):
    return registry.create_rate_control(name, registry.Settings(**rate_settings), 1, get_radio_state)


def compete_with_reno(config, name, start):
    """Return the utilisation of the control `name`, and the share of a Reno flow from its `start` on."""
    path = SimulatedPath(config)
    reno_flow = RenoFlow(path)
    path.call_at(start, reno_flow.send_data)
    utilisation = measure_flow(path, create_control(name)).utilisation
    return utilisation, reno_flow.delivered_bytes * 8 / path.window.rate / (config.duration - start)


def build_network(**link):
    data = {"nodes": {"a": {}, "b": {}}, "links": [{"between": ["a", "b"]} | link]}
    return Network(validate_table(Scenario, data, "test: "), "test")


@pytest.mark.parametrize("name", ADAPTIVE_CONTROLS)
def test_adaptive_control_tracks_capacity_changes(name):
    result = simulate_path(VARYING_PATH, create_control(name))
    assert result.utilisation > 0.9
    assert result.drop_ratio == 0
    assert result.queue_delay < 0.1


def test_planned_rate_overflows_the_queue_when_capacity_falls():
    assert simulate_path(replace(VARYING_PATH, planned_rate=2e6), create_control("planned")).drop_ratio > 0.1


@pytest.mark.parametrize("name", ADAPTIVE_CONTROLS)
def test_adaptive_control_never_exceeds_the_planned_rate(name):
    result = simulate_path(replace(STEADY_PATH, planned_rate=1e6), create_control(name))
    assert result.utilisation == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize(
    ("path", "min_utilisation", "max_drop_ratio"),
    [
        (PathConfig(((0, 10e6),), 0.005, 96_000, 8, loss=0.2), 0.75, 0.02),
        (PathConfig(((0, 5e6),), 0.02, 9_000, 10), 0.85, 0.08),
        (PathConfig(((0, 2e4),), 0.02, 96_000, 600), 0.9, 0.05),
        (PathConfig(((0, 200e6),), 0.0002, 4e6, 0.5, jitter=0.001, commit_time=0.01), 0.85, 0.01),
        (PathConfig(((0, 2e6),), 0.02, 96_000, 20, loss=0.01, min_block_bytes=4_000_000), 0.9, 0.01),
    ],
    ids=["20% loss", "shallow buffer", "20 kbit/s", "short RTT and slow disk", "large bundles"],
)
def test_default_control_has_high_utilisation_and_few_drops(path, min_utilisation, max_drop_ratio):
    name, rate_settings = registry.select_rate_control(build_network(), (1, 2))
    result = simulate_path(path, registry.create_rate_control(name, rate_settings, 1))
    assert result.utilisation > min_utilisation
    assert result.drop_ratio < max_drop_ratio
    assert result.delivered_bytes > 0.5 * path.compute_capacity_bytes()


@pytest.mark.parametrize("seed", range(4))
def test_bursts_of_random_loss_do_not_erode_the_rate(seed):
    path = PathConfig(((0, 2e6),), 0.02, 96_000, 20, loss=0.4, seed=seed)
    assert simulate_path(path, create_control("delay-threshold")).utilisation > 0.6


@pytest.mark.parametrize("name", ADAPTIVE_CONTROLS)
@pytest.mark.parametrize("loss", [0.08, 0.2, 0.4])
@pytest.mark.slow
def test_utilisation_does_not_collapse_under_random_loss_for_any_seed(name, loss):
    paths = (PathConfig(((0, 1e6),), 0.02, 96_000, 20, loss=loss, seed=seed) for seed in range(100, 112))
    lowest, *others = sorted(simulate_path(path, create_control(name)).utilisation for path in paths)
    assert lowest > 0.3
    assert fmean(others) > 0.7


def test_sender_backs_off_under_total_loss_and_recovers():
    control = create_control("delay-threshold")
    assert simulate_path(replace(STEADY_PATH, loss=1.0), control).utilisation < 0.1
    assert simulate_path(STEADY_PATH, control).utilisation > 0.9


@pytest.mark.parametrize("name", ADAPTIVE_CONTROLS)
def test_adaptive_control_shares_the_bottleneck_with_reno(name):
    assert min(compete_with_reno(replace(STEADY_PATH, duration=40), name, 0)) > 0.2


@pytest.mark.parametrize("name", ADAPTIVE_CONTROLS)
@pytest.mark.parametrize("start", [0, 11, 25])
def test_adaptive_control_yields_to_reno_slow_start_on_a_long_path(name, start):
    path = PathConfig(((0, 1.5e6),), 0.9, 75_000, start + 80, jitter=0.001)
    utilisation, reno_share = compete_with_reno(path, name, start)
    assert reno_share > 0.2
    assert utilisation > 0.4


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.floats(-4, 4), min_size=len(PathFeatures._fields), max_size=len(PathFeatures._fields)))
def test_uncertainty_never_raises_the_gain(values):
    gains = [
        create_control("ensemble", caution=caution).compute_gain(PathFeatures(*values))
        for caution in (0, 0.5, 1)
    ]
    assert gains == sorted(gains, reverse=True)


@pytest.mark.parametrize(
    ("level", "uncertainty", "expected"),
    [(0, 0.95, 0.3), (0, 0.9, 0.5), (2, 0.75, 0.7), (0, 0.5, 1.0), (1, 0.5, 0.6), (2, 0.1, 0.3)],
)
def test_rate_fraction_matches_the_papers_table(level, uncertainty, expected):
    assert paper.get_rate_fraction(level, uncertainty, (0.5, 0.75, 0.9)) == expected


def test_paper_control_reduces_the_rate_on_a_poor_radio_channel():
    path = replace(STEADY_PATH, planned_rate=2e6, duration=5)
    assert simulate_path(path, create_control("ensemble-paper")).utilisation > 0.95
    assert simulate_path(path, create_control("ensemble-paper", lambda now: (8.0, 0.6))).utilisation < 0.72


def test_link_with_a_rate_defaults_to_planned():
    assert registry.select_rate_control(build_network(rate="1 Mbit/s"), (1, 2))[0] == "planned"


def test_default_control_does_not_import_numpy():
    code = "import sys, dtnd.cla.rate_control; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("link", "message"),
    [
        ({"rate_control": "ensembel"}, "'ensembel' is unknown.*ensemble"),
        ({"rate_control": "ensemble-paper"}, "needs a planned rate"),
        ({"rate_control": "planned"}, "needs a planned rate"),
        ({"rate_control": "ensemble", "transport": "tcp-bbr"}, "only LTP"),
        ({"rate_control": "ensemble", "acknowledge": False}, "needs reports"),
        ({"rate_control": "ensemble", "rate_settings": {"cation": 1}}, "unknown key.*caution"),
        ({"rate_control": "ensemble", "rate_settings": {"caution": 2}}, "rate_settings.caution"),
        ({"rate_settings": {"caution": 1}}, "'delay-threshold' has no such setting"),
        ({"rate_control": "ensemble", "rate_settings": {"weights": "/nowhere.json"}}, "cannot read"),
    ],
)
def test_invalid_configuration_is_rejected(link, message):
    with pytest.raises(UserError, match=message):
        registry.validate_rate_controls(build_network(**link))


@pytest.mark.parametrize(
    "overrides",
    [
        {"members": []},
        {"members": [[]]},
        {"members": [[[[[1.0]], [0.0]]]]},
        {"scale": [0.0] * len(PathFeatures._fields)},
        {"mean": [math.nan] * len(PathFeatures._fields)},
        {"inputs": ["other"] * len(PathFeatures._fields)},
        {"format": 2},
    ],
)
def test_invalid_weights_file_is_rejected(tmp_path, overrides):
    path = tmp_path / "weights.json"
    path.write_text(
        json.dumps(json.loads((classifier.WEIGHTS_DIRECTORY / "ensemble.json").read_text()) | overrides)
    )
    with pytest.raises(UserError, match="dtnd train"):
        create_control("ensemble", weights=str(path))
