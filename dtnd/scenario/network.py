"""A resolved scenario: numbered nodes, link settings, and the planned and actual contact plans."""

import math
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from dtnd.errors import UserError, format_suggestion
from dtnd.scenario.gc_pause import pause_gc
from dtnd.scenario.links import ContactSource, PlanBuilder
from dtnd.scenario.model import MAX_MESSAGE_BYTES, Node, Scenario
from dtnd.scenario.nodes import complete_nodes
from dtnd.scenario.plan import Pair
from dtnd.scenario.units import UNLIMITED, format_bytes


class Network:
    """A validated scenario with its nodes and contact plans. It can be pickled for another process."""

    def __init__(self, scenario: Scenario, name: str, directory: Path = Path()) -> None:
        """Resolve `scenario`, whose paths are relative to `directory`. Raise UserError if it is invalid."""
        self.scenario = scenario
        """The scenario, including the nodes and messages from its files and its mobility model."""
        self.name = name
        """The scenario's path or built-in name, for error messages and titles."""
        self.directory = directory
        """The base of relative paths in the scenario."""
        self.overrides: dict[str, Any] = {}
        """The overrides that `load` applied, by dotted key."""
        self.warnings: list[str] = []
        """Warnings about the input files. Commands print them to stderr."""
        self.imported_nodes: set[str] = set()
        """The names of the nodes that come from a file or from the mobility model."""
        with pause_gc():
            sources = self._import_sources()
            self.nodes = complete_nodes(self.scenario, self.build_config_error)
            """Node settings by name, with id, addresses and defaults filled in."""
            self.names = {node.id: name for name, node in self.nodes.items()}
            """Node names by ipn number."""
            builder = PlanBuilder(self.scenario, self.get_node_by_name, self.build_config_error)
            # Links follow `actual`. Nodes expect `planned`, and may look ahead in it unless opportunistic.
            self.planned, self.actual = builder.build_plans(sources)
        self.transport_settings = builder.transport_settings
        """The transport settings of both directions of every link, including one-way links."""
        self.link_keys = builder.link_keys
        """The key of the table that sets each direction's transport settings, such as "links.0"."""
        self._check_transports()
        self._check_traffic()
        for index, fault in enumerate(self.scenario.faults):
            self.get_node_by_name(fault.node, f"faults.{index}.node")

    def _import_sources(self) -> list[ContactSource]:
        """Add the nodes and messages of files and mobility to `scenario`, and return their contacts."""
        scenario = self.scenario
        if not (scenario.plan or scenario.mobility or any(t.file is not None for t in scenario.traffic)):
            return []
        from dtnd.scenario.sources import SourceImporter

        importer = SourceImporter(scenario, self.name, self.directory, self.warnings)
        self.scenario = importer.resolve_scenario()
        self.imported_nodes = set(importer.node_ids)
        return importer.contact_sources

    def _check_transports(self) -> None:
        """Reject a link whose two directions use different convergence layers."""
        for pair, forward in self.transport_settings.items():
            reverse = self.transport_settings[pair[::-1]]
            if forward.transport != reverse.transport and not (
                forward.tcp_algorithm and reverse.tcp_algorithm
            ):
                raise self.build_link_error(
                    pair,
                    f'it has transport = "{forward.transport}", and the return link "{reverse.transport}"; '
                    "give both the same",
                )

    def _check_traffic(self) -> None:
        """Reject oversized messages, unknown nodes, and traffic whose only destination is its source."""
        for index, traffic in enumerate(self.scenario.traffic):
            key = f"traffic.{index}"
            if traffic.max_size > MAX_MESSAGE_BYTES:
                raise self.build_config_error(
                    f"{key}.size",
                    f"{format_bytes(traffic.max_size)} is above the limit of {MAX_MESSAGE_BYTES:,} bytes; "
                    "send several smaller messages",
                )
            for _, name, source, destination, _ in traffic.messages or ():
                if self.get_node_by_name(source, key) is self.get_node_by_name(destination, key):
                    raise self.build_config_error(
                        key, f"the message '{name}' goes to its own source; name another node"
                    )
            if traffic.sources and traffic.destinations:
                sources = self.resolve_node_numbers(traffic.sources, f"{key}.from")
                destinations = set(self.resolve_node_numbers(traffic.destinations, f"{key}.to"))
                if len(destinations) == 1 and destinations == set(sources):
                    raise self.build_config_error(
                        key, "the only destination is the source itself; name another node"
                    )

    def check_tcp_links(self, pairs: Iterable[Pair]) -> None:
        """Raise UserError unless kernel TCP can serve `pairs`: it needs speed 1 and a return link."""
        for pair in pairs:
            if (speed := self.scenario.speed) != 1:
                raise self.build_link_error(
                    pair,
                    f"the kernel's TCP timers cannot run at speed {speed:g}; "
                    'set speed = 1, or transport = "ltp"',
                )
            if self.planned[pair].windows and not self.planned[pair[::-1]].windows:
                raise self.build_link_error(
                    pair,
                    "TCP needs a return link, and this link has none; "
                    'make it bidirectional, or set transport = "udp"',
                )

    def build_config_error(self, key: str, cause: str) -> UserError:
        """Return, without raising it, an error that names the scenario, the dotted `key` and `cause`."""
        return UserError(f"{self.name}: {key}: {cause}")

    def build_link_error(self, pair: Pair, cause: str) -> UserError:
        """Return, without raising it, an error that names the scenario, the direction `pair` and `cause`."""
        return self.build_config_error(f"the link from {self.names[pair[0]]} to {self.names[pair[1]]}", cause)

    def get_node_by_name(self, name: str, key: str = "nodes") -> Node:
        """Return the settings of the node `name`. If there is none, raise UserError about `key`."""
        if name not in self.nodes:
            raise self.build_config_error(
                key, f"there is no node '{name}'; {format_suggestion(name, self.nodes)}"
            )
        return self.nodes[name]

    def get_node_config(self, number: int) -> Node:
        """Return the settings of the node with ipn number `number`."""
        return self.nodes[self.names[number]]

    def resolve_node_numbers(self, names: list[str], key: str = "traffic") -> list[int]:
        """Return the ipn numbers for a traffic table's `from` or `to` list. `["*"]` means every node."""
        return list(self.names) if names == ["*"] else [self.get_node_by_name(name, key).id for name in names]

    @property
    def duration(self) -> float:
        """The length of a run in seconds. Raises UserError if the scenario sets none."""
        if self.scenario.duration is None:
            raise self.build_config_error(
                "duration", 'missing; add a line such as duration = "1h" at the top'
            )
        return self.scenario.duration

    @cached_property
    def neighbours(self) -> dict[int, list[int]]:
        """For each node number, the sorted numbers of the nodes linked to it in either direction."""
        neighbours: dict[int, list[int]] = {number: [] for number in self.names}
        for sender, receiver in sorted(self.transport_settings):
            neighbours[sender].append(receiver)
        return neighbours

    @cached_property
    def tcp_pairs(self) -> list[Pair]:
        """Both directions of every TCP link."""
        return [pair for pair, settings in self.transport_settings.items() if settings.tcp_algorithm]

    @cached_property
    def min_buffer(self) -> int:
        """The smallest buffer of any node, in bytes."""
        return min(node.buffer for node in self.nodes.values())

    @cached_property
    def min_relay_buffer(self) -> int:
        """The smallest buffer, in bytes, among the nodes that have more than one neighbour."""
        relays = (node for node in self.nodes.values() if len(self.neighbours[node.id]) > 1)
        return min((node.buffer for node in relays), default=UNLIMITED)

    @property
    def is_timed(self) -> bool:
        """Whether nodes must agree on time zero: `speed` is not 1, or a planned link is not always up."""
        windows = (w for timeline in self.planned.timelines.values() for w in timeline.windows)
        return self.scenario.speed != 1 or any(w.start > 0 or w.end < math.inf for w in windows)
