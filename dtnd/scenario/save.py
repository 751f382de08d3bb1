"""Serializes a network as a self-contained scenario file that loads as the same network."""

import math
from typing import Any

import tomli_w

from dtnd.scenario.model import Defaults, Node, TransportSettings
from dtnd.scenario.network import Network
from dtnd.scenario.packed import pack_windows
from dtnd.scenario.plan import Pair, Window
from dtnd.scenario.units import UNLIMITED, format_rate

MAX_LISTED_CONTACTS = 2000
"""A plan with more contacts is saved in the packed form, so that a daemon still starts quickly."""


def _serialize_parameters(window: Window) -> dict[str, Any]:
    return {"rate": format_rate(window.rate), "delay": window.delay, "loss": window.loss}


def _serialize_contact(window: Window, default: Window) -> Any:
    """Return `[start, end]`, or a table if `window` has no end or its parameters differ from `default`'s."""
    overrides = {
        key: value
        for key, value in _serialize_parameters(window).items()
        if value != _serialize_parameters(default)[key]
    }
    if window.end == math.inf:
        return {"start": window.start} | overrides
    return {"start": window.start, "end": window.end} | overrides if overrides else [window.start, window.end]


def _serialize_contacts(windows: list[Window], default: Window, is_packed: bool) -> Any:
    return (
        pack_windows(windows, default)
        if is_packed
        else [_serialize_contact(window, default) for window in windows]
    )


def _serialize_link(network: Network, pair: Pair, is_packed: bool) -> dict[str, Any]:
    """Return the `[[links]]` keys of one direction, without its node names."""
    planned, actual = network.planned[pair].windows, network.actual[pair].windows
    default = next(iter(planned + actual), Window(0, 0))
    link = network.transport_settings[pair].model_dump(
        include=set(TransportSettings.model_fields), exclude_defaults=True
    )
    if link.get("transport") == "udp":
        del link["acknowledge"]  # Implied by "udp"; it must not persist if the transport is overridden.
    link |= {
        key: value for key, value in _serialize_parameters(default).items() if value not in (0, "unlimited")
    }
    if len(planned) != 1 or planned[0][:2] != (0, math.inf):
        link["contacts"] = _serialize_contacts(planned, default, is_packed)
    if actual != planned:
        link["actual"] = _serialize_contacts(actual, default, is_packed)
    return link


def _serialize_links(network: Network) -> list[dict[str, Any]]:
    """Return the `[[links]]` tables. Two directions with equal settings share one table."""
    timelines = network.actual.timelines | network.planned.timelines
    is_packed = sum(len(timeline.windows) for timeline in timelines.values()) > MAX_LISTED_CONTACTS
    link_by_pair = {pair: _serialize_link(network, pair, is_packed) for pair in timelines}
    links = []
    for (sender, receiver), link in sorted(link_by_pair.items()):
        ends = [network.names[sender], network.names[receiver]]
        if link_by_pair.get((receiver, sender)) != link:
            links.append({"from": ends[0], "to": ends[1]} | link)
        elif sender < receiver:
            links.append({"between": ends} | link)
    return links


def _serialize_node_settings(table: Defaults) -> dict[str, Any]:
    """Return the keys that `table` sets explicitly."""
    data = table.model_dump(exclude_unset=True, exclude_none=True)
    return data | {"buffer": "unlimited"} if data.get("buffer") == UNLIMITED else data


def flatten_network(network: Network) -> dict[str, Any]:
    """Return the scenario as plain values with every node, contact and listed message explicit.

    The caller may edit the result before passing it to `format_scenario`.
    """
    scenario = network.scenario
    tables = {"defaults", "nodes", "links", "periodic", "plan", "mobility", "traffic", "faults"}
    data = scenario.model_dump(exclude=tables, exclude_none=True) | {
        "defaults": _serialize_node_settings(scenario.defaults),
        "nodes": {
            name: _serialize_node_settings(scenario.nodes.get(name, Node())) | {"id": node.id}
            for name, node in network.nodes.items()
        },
        "links": _serialize_links(network),
        "traffic": [t.model_dump(by_alias=True, exclude_defaults=True) for t in scenario.traffic],
    }
    if scenario.faults:
        data["faults"] = [fault.model_dump(by_alias=True, exclude_none=True) for fault in scenario.faults]
    return data


def format_scenario(data: dict[str, Any]) -> str:
    """Return the result of `flatten_network` as TOML text."""
    return tomli_w.dumps(data)
