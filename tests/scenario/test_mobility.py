import json
import math
from itertools import combinations, pairwise
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest

from dtnd.errors import UserError
from dtnd.scenario.load import load
from dtnd.scenario.mobility import encounters
from dtnd.scenario.mobility.contacts import build_trajectories
from dtnd.scenario.mobility.streets import StreetMap

RING = "LINESTRING (0 0, 400 0, 400 300)\n\nMULTILINESTRING ((0 0, 0 300),\n (0 300, 400 300))\n"


def sample_positions(network, directory=Path()):
    """Return each node's position at each step, with a row per node."""
    scenario = network.scenario
    steps = np.arange(math.ceil(scenario.duration / scenario.mobility.step))
    trajectories = build_trajectories(scenario.mobility, scenario.duration, scenario.seed, directory, [])
    return np.array([np.interp(steps, *path) for path in trajectories])


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("terrestrial", {}),
        ("terrestrial", {"mobility.speed": [10, 90], "mobility.step": 0.3, "mobility.fixed": [[500, 500]]}),
        ("terrestrial", {"mobility.model": "random-walk", "mobility.area": [600, 300]}),
        ("terrestrial-streets", {"mobility.area": [900, 900]}),
        ("ants-grid", {"mobility.mo": 1}),
    ],
)
def test_contacts_equal_brute_force_range_tests(name, overrides, monkeypatch):
    monkeypatch.setattr(encounters, "_BATCH_PAIRS", 7)
    network = load(name, {"duration": 1100, "mobility.nodes": 12} | overrides)
    mobility, positions = network.scenario.mobility, sample_positions(network)
    times = (np.arange(positions.shape[1]) + 0.5) * mobility.step
    assert network.scenario.opportunistic and len(network.actual.timelines) > 10
    for a, b in combinations(range(len(positions)), 2):
        is_linked = np.zeros(len(times), bool)
        for window in network.actual[a + 1, b + 1].windows:
            is_linked |= (window.start <= times) & (times < window.end)
        assert (is_linked == (np.abs(positions[a] - positions[b]) <= mobility.range)).all()
        assert network.actual[b + 1, a + 1].windows == network.actual[a + 1, b + 1].windows


@pytest.mark.parametrize("model", ["random-waypoint", "random-walk", "shortest-path"])
def test_movement_respects_area_speed_and_seed(model):
    def simulate_positions(seed, duration):
        overrides = {"mobility.model": model, "mobility.area": [800, 400], "mobility.nodes": 8}
        return sample_positions(load("terrestrial", overrides | {"seed": seed, "duration": duration}))

    positions = simulate_positions(1, 3000)
    assert (
        positions.real.min() >= 0
        and positions.real.max() <= 800
        and 0 <= positions.imag.min() < positions.imag.max() <= 400
    )
    assert 1.2 < np.abs(np.diff(positions)).max() <= 1.5
    assert (simulate_positions(1, 500) == positions[:, :500]).all() and (
        simulate_positions(2, 500) != positions[:, :500]
    ).any()


@pytest.mark.parametrize(
    ("model", "key", "tolerance"), [("random-waypoint", "rwp", 0.05), ("random-walk", "rw", 0.1)]
)
def test_contact_statistics_match_the_one_simulators(shared_directory, model, key, tolerance):
    runs = []
    for seed in range(1, 6):
        timelines = load("terrestrial", {"seed": seed, "mobility.model": model}).actual.timelines
        pairs = [timeline.windows for (a, b), timeline in timelines.items() if a < b]
        lengths = (w.end - w.start for windows in pairs for w in windows if w.end < math.inf)
        gaps = (b.start - a.end for windows in pairs for a, b in pairwise(windows))
        runs.append((sum(map(len, pairs)) / 12, fmean(lengths), fmean(gaps)))
    reference = json.loads((shared_directory / "data/one/mobility-stats.json").read_text())[key]["mean_sd"]
    expected = [
        reference[name][0] for name in ("contacts_per_hour", "mean_duration_s", "mean_intercontact_s")
    ]
    assert list(np.mean(runs, axis=0)) == pytest.approx(expected, rel=tolerance)


@pytest.mark.parametrize("mo", [0, 0.2, 1])
def test_grid_moves_one_node_one_cell_within_range_of_a_fixed_node(mo):
    positions = sample_positions(load("ants-grid", {"mobility.mo": mo, "duration": 5000}))
    move_counts = np.abs(np.diff(positions)).sum(axis=0)
    assert set(move_counts) <= {0, 1} and (positions[10:].T == [2 + 2j, 2 + 5j, 5 + 2j, 5 + 5j]).all()
    # One move in eight would leave the grid.
    assert move_counts.mean() == pytest.approx(mo * 7 / 8, abs=0.03)
    assert (np.abs(positions[:10, None] - positions[None, 10:]).min(axis=1) <= 3).all()


def test_nodes_stay_on_largest_connected_component(write_file):
    path = write_file("roads.wkt", "\ufeff" + RING.lower() + "LINESTRING (900 900, 950 900)\nPOINT (1 1)\n")
    network = load("terrestrial-streets", {"mobility.map": str(path), "duration": 2000, "mobility.nodes": 5})
    positions = sample_positions(network)
    assert (np.isin(positions.real, [0, 400]) | np.isin(positions.imag, [0, 300])).all()
    assert "POINT" in network.warnings[0] and "2 points are not connected" in network.warnings[1]


def test_shortest_path_minimizes_length_not_segment_count():
    streets = StreetMap([(0, 5 + 9j), (5 + 9j, 10), (0, -1 - 1j), (-1 - 1j, 5 - 1j), (5 - 1j, 10)])
    assert streets.find_shortest_path(0, streets.positions.index(10)) == [0, -1 - 1j, 5 - 1j, 10]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "contains no street"),
        (RING + "LINESTRING (0,5 0, 1,5 7)", "line 5: cannot read"),
        (RING + "LINESTRING (0 0, 1 7", "line 5: cannot read"),
        ("LINESTRING (24.93 60.16, 24.95 60.17)", "project degrees to metres"),
    ],
)
def test_rejects_invalid_map(write_file, text, message):
    with pytest.raises(UserError, match=message):
        load("terrestrial-streets", {"mobility.map": str(write_file("roads.wkt", text))})


def test_rejects_too_many_contacts(monkeypatch):
    monkeypatch.setattr(encounters, "MAX_CONTACTS", 1000)
    with pytest.raises(UserError, match="more than 1,000 contacts"):
        load("terrestrial")


def test_node_override_preserves_node_order():
    baseline, overridden = (
        load("ants-grid", {"duration": 50} | overrides) for overrides in ({}, {"nodes.n7.buffer": 5})
    )
    assert (
        list(baseline.names.items()) == list(overridden.names.items()) and overridden.nodes["n7"].buffer == 5
    )


def test_nodes_without_contacts_are_kept():
    network = load("terrestrial", {"mobility.range": 1e-6, "duration": 10, "nodes.n1.buffer": 5})
    assert len(network.nodes) == 50 and not network.actual.timelines
