"""An algorithm's `self.node` exposes nothing that a real node could not know."""

import inspect
import math
import re
from collections import deque
from collections.abc import Mapping
from pathlib import Path

import pytest

from dtnd.agent.agent import Agent
from dtnd.agent.algorithm import Algorithm
from dtnd.agent.bundle import Bundle, Transfer
from dtnd.agent.congestion.controller import Controller
from dtnd.agent.node_view import NodeView
from dtnd.agent.registry import CONTROLLERS, ROUTERS
from dtnd.agent.routing.router import Router
from dtnd.scenario.model import Scenario, Traffic
from dtnd.scenario.network import Network
from dtnd.scenario.plan import Timeline, Window
from dtnd.sim.simulator import Simulator
from tests.agent.simulation_run import build_link, build_network, build_traffic

# Values that occur nowhere else in the scenario, so that finding one proves a leak.
DURATION, ACTUAL_END, FUTURE_START, FUTURE_TRAFFIC_START = 98_765.25, 77.125, 4321.75, 5432.375
PAIRS = [(router, "smart") for router in ROUTERS] + [
    ("epidemic", name) for name in CONTROLLERS if name != "smart"
]


def collect_reachable(root):
    """Return every object that public attributes and container items lead to from `root`."""
    reachable, pending = {}, [root]
    while pending:
        value = pending.pop()
        if id(value) in reachable:
            continue
        reachable[id(value)] = value
        if isinstance(value, int | float | str | bytes | type | Path):
            continue
        if isinstance(value, Mapping):
            pending += [*value.keys(), *value.values()]
        elif isinstance(value, list | tuple | set | frozenset | deque):
            pending += value
        if not callable(value):
            pending += [
                getattr(value, name, None) for name in dir(value) if not name.startswith(("_", "model_"))
            ]
    return list(reachable.values())


def start_simulator(router, controller, is_opportunistic):
    """Return a simulator at 12 s, with an open contact and stored bundles."""
    actual = [[10, ACTUAL_END], [FUTURE_START, 5000]]
    links = [build_link(ends, [10, 100], actual=actual, rate="8 kbit/s") for ends in ("ab", "bc")]
    traffic = [build_traffic("ac", 20), build_traffic("ac", start=FUTURE_TRAFFIC_START)]
    defaults = {"router": router, "congestion": controller, "buffer": 100_000}
    simulator = Simulator(
        build_network(links, traffic, DURATION, defaults=defaults, opportunistic=is_opportunistic)
    )
    simulator.run_until(12.0)
    return simulator


@pytest.mark.parametrize(
    ("router", "controller", "is_opportunistic"),
    [(*pair, False) for pair in PAIRS] + [(*pair, True) for pair in PAIRS if pair[0] != "cgr"],
)
def test_actual_contacts_traffic_and_duration_are_unreachable(router, controller, is_opportunistic):
    simulator = start_simulator(router, controller, is_opportunistic)
    agent = simulator.nodes[1].agent
    assert type(agent.router.node) is NodeView and agent.controller.node is agent.router.node
    reachable = collect_reachable(agent.router.node)
    types = set(map(type, reachable))
    assert {Bundle, Window, type(agent.router), type(agent.controller)} <= types
    assert types.isdisjoint({Agent, Network, Scenario, Traffic})
    assert not any(value is simulator.network.actual for value in reachable)
    numbers = {value for value in reachable if isinstance(value, float)}
    assert numbers.isdisjoint({DURATION, ACTUAL_END, FUTURE_START, FUTURE_TRAFFIC_START})
    assert (Timeline in types) == (not is_opportunistic)


def test_the_traversal_finds_the_hidden_values_from_the_agent():
    agent = start_simulator("cgr", "smart", False).nodes[1].agent
    numbers = {value for value in collect_reachable(agent) if isinstance(value, float)}
    assert {DURATION, ACTUAL_END, FUTURE_START, FUTURE_TRAFFIC_START} <= numbers


def test_an_opportunistic_view_has_no_plan_no_route_and_no_contact_end():
    view = start_simulator("epidemic", "smart", True).nodes[1].agent.view
    assert view.plan is None
    assert view.routes.find_routes(12.0) == {}
    assert view.neighbours[2].window[:2] == (10, math.inf)


def read_table_members(heading):
    """Yield the owner, the name and the parameters of each member that a section's tables list."""
    manual = (Path(__file__).parents[2] / "docs" / "extending.md").read_text()
    section = manual.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    for table in re.findall(r"(?:^\|.*\n)+", section, re.MULTILINE):
        header, _, *rows = [line.strip("| ").split(" | ") for line in table.splitlines()]
        for first, second in rows:
            # A table of objects has their members in its second column, and any other table in its first.
            owner, cell = (first, second) if header[0] == "object" else (header[0], first)
            for name, parameters in re.findall(r"`([a-z_]+)(?:\((.*?)\))?`", cell):
                yield owner.partition("`, ")[0].replace("`", ""), name, re.findall(r"\w+", parameters)


@pytest.mark.parametrize("heading", ["A router", "A controller", "Hooks for both", "Readable fields"])
def test_the_manual_lists_only_existing_members_and_parameters(heading):
    agent = start_simulator("cgr", "smart", False).nodes[1].agent
    view, bundle = agent.view, next(iter(agent.buffer))
    objects = {
        "member": Router if heading == "A router" else Controller,
        "hook": Algorithm,
        "node": view,
        "call on node": view,
        "node.buffer": view.buffer,
        "node.topology": view.topology,
        "plan[sender, receiver]": view.plan[1, 2],
        "window": view.neighbours[2].window,
        "route": view.routes.find_routes(12.0)[3],
        "neighbour": view.neighbours[2],
        "bundle": bundle,
        "bundle.flow": bundle.flow,
        "bundle.note": bundle.note,
        "transfer": Transfer(view.neighbours[2], True, 0, None, 12.0),
    }
    members = list(read_table_members(heading))
    assert len(members) >= 4
    for owner, name, parameters in members:
        if (owner, name) == ("transfer", "on_outcome"):
            continue  # The row names the hook in which two fields are valid.
        member = getattr(objects[owner], name)
        if parameters:
            assert [p for p in inspect.signature(member).parameters if p != "self"] == parameters, name
