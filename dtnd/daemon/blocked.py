"""Finds stored bundles that cannot be forwarded or delivered, for `status`, the log and the metrics."""

from collections import Counter
from collections.abc import Iterable
from operator import attrgetter
from typing import NamedTuple

from dtnd.agent.agent import Agent
from dtnd.agent.algorithm import Hooks
from dtnd.agent.bundle import Bundle, Neighbour, split_runs
from dtnd.agent.totals import add_to_total
from dtnd.processing.node_directory import NodeDirectory

BLOCKED_REASONS = "unknown-destination", "no-route", "too-large", "no-receiver"
UNKNOWN_DESTINATION, NO_ROUTE, TOO_LARGE, NO_RECEIVER = BLOCKED_REASONS
_EXPLANATIONS = {
    UNKNOWN_DESTINATION: "the scenario has no such node; restore its id or name, and reload",
    NO_ROUTE: "the plan has no route to it; add contacts, and reload",
    TOO_LARGE: "they exceed its buffer, or a relay's and cannot be fragmented; raise 'buffer', and reload",
    NO_RECEIVER: "no application receives on that service",
}
_MAX_BLOCKAGE_COUNT = 100


class Blockage(NamedTuple):
    """The number of bundles blocked for one destination and reason. Fields are keys of `status --json`."""

    destination: str
    reason: str
    bundles: int

    def format_message(self) -> str:
        return f"{self.bundles} bundles wait for {self.destination}: {_EXPLANATIONS[self.reason]}"


class BlockageMonitor(Hooks):
    """Counts stored bundles by destination, so that finding blockages needs no buffer scan."""

    def __init__(self, agent: Agent, directory: NodeDirectory) -> None:
        """`agent` must already hold the bundles restored from the store."""
        self._agent = agent
        self._directory = directory
        self._bundle_counts: dict[tuple[int, int], int] = {}
        """Bundle counts by (destination node, service). The service is 0 for other nodes."""
        self._logged_keys: set[tuple[str, str]] = set()
        self._count_bundles(agent.buffer, 1)

    def _count_bundles(self, bundles: Iterable[Bundle], sign: int) -> None:
        for run in split_runs(bundles):
            service = run[0].flow.service if run[0].destination == self._agent.number else 0
            add_to_total(self._bundle_counts, (run[0].destination, service), sign * len(run))

    def on_stored(self, bundles: list[Bundle], sender: Neighbour | None, now: float) -> None:
        self._count_bundles(bundles, 1)

    def on_removed(self, bundles: list[Bundle], reason: str, now: float) -> None:
        self._count_bundles(bundles, -1)

    def find_blockages(self, now: float) -> list[Blockage]:
        """Return up to _MAX_BLOCKAGE_COUNT blockages, in descending order of bundle count."""
        agent, names = self._agent, self._agent.network.names
        has_transit = any(number != agent.number and number in names for number, _ in self._bundle_counts)
        routable = agent.routes.find_routes(now) if agent.plan and has_transit else names
        blockages = []
        for (number, service), count in self._bundle_counts.items():
            if number == agent.number:
                if service not in agent.inbox.receiver_counts:
                    blockages.append(Blockage(f"service {service}", NO_RECEIVER, count))
            elif number not in routable:
                reason = NO_ROUTE if number in names else UNKNOWN_DESTINATION
                blockages.append(Blockage(self._directory.describe_node(number), reason, count))
        oversized_counts = Counter(bundle.destination for bundle in agent.fragmentation.oversized_bundles)
        blockages += [
            Blockage(self._directory.describe_node(number), TOO_LARGE, count)
            for number, count in oversized_counts.items()
        ]
        return sorted(blockages, key=attrgetter("bundles"), reverse=True)[:_MAX_BLOCKAGE_COUNT]

    def collect_warnings(self, now: float) -> list[str]:
        """Return a warning for each blockage that is new since the last call and needs a scenario change."""
        blockages = {entry[:2]: entry for entry in self.find_blockages(now) if entry.reason != NO_RECEIVER}
        logged_keys, self._logged_keys = self._logged_keys, set(blockages)
        return [blockage.format_message() for key, blockage in blockages.items() if key not in logged_keys]
