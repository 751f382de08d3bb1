"""A star of real daemons, with the operator's procedures for changing it. dtnd may refuse any of them."""

import re
import time
from dataclasses import dataclass, field

SPEEDS = 1, 240
HUB_BUFFER_BYTES = 2_000_000
PLAN_AGE_S = 3600


@dataclass(eq=False)
class Node:
    original_name: str
    name: str = field(default="", repr=False)
    number: int | None = None
    """As the daemon reported it at its first start."""
    speed: int = field(default=1, repr=False)
    clock_offset: float = field(default=0, repr=False)
    has_backup: bool = field(default=False, repr=False)

    def __post_init__(self):
        self.name = self.original_name


class OperatedNetwork:
    def __init__(self, cluster, has_ids, has_timed_plan):
        self.cluster, self.has_ids = cluster, has_ids
        self.time_zero = int(time.time()) - PLAN_AGE_S if has_timed_plan else None
        self.hub = Node("relay")
        self.members = [Node("ground"), self.hub, Node("rover")]
        """The scenario's nodes, in the order of the file."""
        self.non_members = [Node("orbiter"), Node("probe")]
        self.unplanned_nodes = {self.members[-1], self.non_members[-1]} if has_timed_plan else set()
        """Their last planned contact has ended."""
        self._reserved_numbers = {node: 10 * index for index, node in enumerate(self.get_all_nodes(), 1)}
        self.write_scenario()
        for node in self.members:
            assert not self.start_node(node)

    def get_all_nodes(self):
        return self.members + self.non_members

    def is_running(self, node):
        return node.name in self.cluster.processes

    def get_running_nodes(self):
        return [node for node in self.members if self.is_running(node)]

    def get_path(self, source, destination):
        return [source] if source is destination else list(dict.fromkeys([source, self.hub, destination]))

    def write_scenario(self):
        tables, links = {}, []
        for node in self.members:
            tables[node.name] = {"id": node.number or self._reserved_numbers[node]} if self.has_ids else {}
            if node is self.hub:
                tables[node.name]["buffer"] = HUB_BUFFER_BYTES
            else:
                contact = [0, 60] if node in self.unplanned_nodes else {"start": 60}
                links.append((self.hub.name, node.name, {"contacts": [contact]} if self.time_zero else {}))
        self.cluster.write_scenario(tables, links)

    def set_clock_offset(self, node, offset_seconds):
        node.clock_offset = offset_seconds
        self.cluster.set_clock_offset(node.name, offset_seconds)

    def start_node(self, node, speed=None):
        """Return the refusal, or "". A node that refuses `speed` is started at the other one."""
        self.set_clock_offset(node, node.clock_offset)
        preferred_speed = speed or node.speed
        for candidate_speed in sorted(SPEEDS, key=lambda value: value != preferred_speed):
            arguments = ["--start", str(self.time_zero), "--speed", str(candidate_speed)]
            if not (
                refusal := self.cluster.try_start_node(node.name, *(arguments if self.time_zero else []))
            ):
                number = self.cluster.fetch_status(node.name)["id"]
                assert node.number in (None, number), f"{node} became ipn:{number}"
                node.number, node.speed = number, candidate_speed
                return ""
            print(f"  {node.name} refused to start: {refusal}")
            if "speed" not in refusal:
                break
        return refusal

    def stop_node(self, node):
        if self.is_running(node):
            self.cluster.stop_node(node.name)

    def rename_node(self, node, name):
        if name != node.name:
            self.stop_node(node)
            self.cluster.rename_node(node.name, name)
            node.name = name

    def _distribute_scenario(self):
        """Reload each running member and start each stopped one. Return the first refusal, or ""."""
        self.write_scenario()
        # A node without a store cannot know the earlier numbers, so it starts once the others agree.
        for node in sorted(self.members, key=lambda member: member.number is None):
            if self.is_running(node):
                result = self.cluster.reload_node(node.name)
                refusal = result.stderr if result.returncode else ""
            else:
                refusal = self.start_node(node)
            if refusal:
                return refusal
        return ""

    def apply_change(self, revert_change=None):
        """Distribute the changed scenario. If a node refuses it, call `revert_change` and roll back."""
        if not (refusal := self._distribute_scenario()):
            return
        print(f"  refused: {refusal}")
        assert not self.has_ids and re.search(r"\bids?\b", refusal), refusal
        if revert_change:
            revert_change()
        if self._distribute_scenario():
            # The nodes disagree on the numbers, for example after a restore. Explicit ids are the remedy.
            self.has_ids = True
            self.apply_change()

    def set_members(self, members):
        def assign_members(selected):
            all_nodes = self.get_all_nodes()
            self.members, self.non_members = selected, [node for node in all_nodes if node not in selected]
            for node in self.non_members:
                self.stop_node(node)

        previous_members = self.members
        assign_members(members)
        self.apply_change(lambda: assign_members(previous_members))

    def repair_network(self):
        """Restart every node that has a store, with its original name, a contact and the right time."""
        self.members = [node for node in self.get_all_nodes() if node.number]
        self.non_members, self.unplanned_nodes, self.has_ids = [], set(), True
        for node in self.members:
            self.stop_node(node)
            self.rename_node(node, node.original_name)
            self.set_clock_offset(node, 0)
        self.write_scenario()
        for node in self.members:
            assert not self.start_node(node, speed=1)
