"""Validation of node renaming and renumbering, and name resolution after each accepted change."""

import pytest

from dtnd.agent.bundle import Bundle, Flow
from dtnd.errors import UserError
from dtnd.processing.node_directory import NodeDirectory
from dtnd.scenario.model import Scenario
from dtnd.scenario.network import Network
from dtnd.wire.packing import pack, unpack


def apply_scenarios(*scenarios, stored_destination=None):
    """Apply `scenarios` such as "ground rover=2" in order, and return the final NodeDirectory."""
    directory = None
    for text in scenarios:
        entries = [entry.partition("=") for entry in text.split()]
        nodes = {name: {"id": int(number)} if number else {} for name, _, number in entries}
        saved = directory and unpack(pack(directory.export_state()))
        directory = NodeDirectory(Network(Scenario.model_validate({"nodes": nodes}), "test"), saved)
        bundles = [Bundle(1, 1, 9.0, Flow(1, stored_destination, 1, 9.0))] if stored_destination else []
        directory.check_numbers(bundles)
    return directory


@pytest.mark.parametrize(
    ("scenarios", "expected_message"),
    [
        (["ground rover", "ground orbiter rover"], "give it id = 2"),
        (["ground probe rover", "ground rover"], "give it id = 3"),
        (["ground rover", "ground orbiter=2 rover"], "give it id = 2"),
        (["ground rover", "ground orbiter"], "id = 3, or id = 2 if it is that node"),
        (["ground rover", "ground", "ground orbiter"], "which was 'rover'"),
        (["ground=1 rover=2 orbiter=3", "ground=1 rover=3 orbiter=2"], "unused id, such as id = 4"),
        (["ground=1 rover=2", "ground=1 lander=2 rover=3"], "which was 'rover'"),
    ],
)
def test_change_that_could_misdeliver_bundles_is_rejected(scenarios, expected_message):
    apply_scenarios(*scenarios[:-1])
    with pytest.raises(UserError, match=expected_message):
        apply_scenarios(*scenarios)


@pytest.mark.parametrize(
    ("scenarios", "expected_numbers"),
    [
        (["ground rover", "ground rover orbiter"], {"rover": 2, "orbiter": 3}),
        (["ground rover", "ground", "ground rover"], {"rover": 2}),
        (["ground rover", "ground lander=2"], {"rover": 2, "lander": 2}),
        (["ground rover=2", "ground lander=2", "ground lander=5"], {"rover": 5, "lander": 5}),
        (["ground rover=2", "ground lander=2", "ground lander=2 rover=3"], {"rover": 3, "lander": 2}),
        (["ground rover=2", "ground", "ground orbiter=2"], {"rover": 0, "orbiter": 2}),
    ],
)
def test_current_and_former_names_resolve_to_current_number(scenarios, expected_numbers):
    directory = apply_scenarios(*scenarios)
    assert {
        name: directory.resolve_endpoint(f"dtn://{name}/1").node for name in expected_numbers
    } == expected_numbers


def test_retired_number_is_not_reused_while_its_bundles_are_stored():
    with pytest.raises(UserError, match="which was 'rover'"):
        apply_scenarios("ground rover=2", "ground", "ground orbiter=2", stored_destination=2)
