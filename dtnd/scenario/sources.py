"""Imports the nodes, contacts and messages of other tools' files and of mobility models.

This module is imported only for a scenario that uses one of these, and numpy only for mobility.
"""

from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from dtnd.errors import UserError, format_suggestion
from dtnd.scenario.formats.contact_file import (
    MIN_UNIX_TIME_S,
    ContactFile,
    get_natural_sort_key,
    strip_number,
)
from dtnd.scenario.formats.reading import read_plan_file
from dtnd.scenario.links import ContactSource, NamedContacts
from dtnd.scenario.model import Mobility, Node, PlanFile, Scenario, Traffic


class SourceImporter:
    """Resolves a scenario's `[plan]`, `[mobility]` and traffic files, appending to the list `warnings`."""

    def __init__(self, scenario: Scenario, name: str, directory: Path, warnings: list[str]) -> None:
        self.scenario, self.name, self.directory, self.warnings = scenario, name, directory, warnings
        self.contact_sources: list[ContactSource] = []
        self.node_ids: dict[str, int] = {}
        """The imported nodes, each with the ipn number from its file, or 0."""
        self.host_prefixes: set[str] = set()
        """The host names of a trace without their numbers, such as "p" for p1."""
        self.epoch = scenario.start.timestamp() if scenario.start else None
        """The Unix time of time zero."""
        self.updates: dict[str, Any] = {}
        """Top-level keys of the scenario that the imported sources imply."""

    def _import_contacts(self, file: ContactFile) -> NamedContacts:
        """Register the nodes and warnings of `file`, and return its contacts under the scenario's names.

        The file's node 5 is the scenario's node with `id = 5`, whatever its name.
        """
        declared = self.scenario.nodes
        name_by_id = {node.id: name for name, node in declared.items() if node.id}
        renamed = {
            name: name_by_id[ipn]
            for name, ipn in file.ids.items()
            if ipn in name_by_id and name not in declared
        }
        for name in file.nodes:
            if renamed.get(name) in file.nodes:
                raise UserError(
                    f"{self.name}: nodes.{renamed[name]}.id: {file.name} has a node {name} too; change the id"
                )
            self.node_ids.setdefault(renamed.get(name, name), file.ids.get(name, 0))
        if file.format in ("one", "haggle"):
            self.host_prefixes.update(map(strip_number, file.nodes))
        self.warnings += file.warnings
        contacts = file.get_windows_by_direction()
        if not renamed:
            return contacts
        return {(renamed.get(a, a), renamed.get(b, b)): windows for (a, b), windows in contacts.items()}

    def _import_plan(self, options: PlanFile) -> None:
        """Read the planned and actual files of `[plan]`, with one epoch for both."""
        start = self.scenario.start
        file = read_plan_file(self.directory / options.file, options, start)
        planned = actual = self._import_contacts(file)
        self.epoch = file.epoch or self.epoch
        if options.actual is not None:
            epoch = start if file.epoch is None else datetime.fromtimestamp(file.epoch, UTC)
            actual = self._import_contacts(read_plan_file(self.directory / options.actual, options, epoch))
        if file.messages and not any(table.file for table in self.scenario.traffic):
            self.warnings.append(
                f"{file.name}: its messages are sent only if a [[traffic]] table names the file"
            )
        if file.repeat and not self.scenario.repeat:
            self.updates["repeat"] = file.repeat
        self.contact_sources.append(ContactSource("plan", options, planned, actual))

    def _import_mobility(self, mobility: Mobility) -> None:
        from dtnd.scenario.mobility.contacts import generate_contacts

        scenario = self.scenario
        try:
            if scenario.duration is None or scenario.repeat:
                raise ValueError("it needs a 'duration' at the top of the file, and no 'repeat'")
            contacts = generate_contacts(
                mobility, scenario.duration, scenario.seed, self.directory, self.warnings
            )
        except ValueError as error:
            raise UserError(f"{self.name}: mobility: {error}") from None
        self.node_ids |= {name: 0 for name in mobility.names if name not in self.node_ids}
        if "opportunistic" not in scenario.model_fields_set:
            self.updates["opportunistic"] = True
        self.contact_sources.append(ContactSource("mobility", mobility, contacts, contacts))

    def _import_traffic(self, traffic: Traffic) -> Traffic:
        """Return `traffic` with its `file`, if it has one, replaced by the messages in that file."""
        if traffic.file is None:
            return traffic
        file = read_plan_file(
            self.directory / traffic.file, PlanFile(file=traffic.file, format="one"), messages_only=True
        )
        if not file.messages:
            raise file.build_error(0, "contains no message; write lines such as '10 C M1 a b 1000'")
        for host, line in file.nodes.items():
            if host not in self.node_ids and host not in self.scenario.nodes:
                # A trace omits hosts that have no contact, so accept any host with a known prefix.
                if strip_number(host) == host or strip_number(host) not in self.host_prefixes:
                    known = [*self.scenario.nodes, *self.node_ids]
                    raise file.build_error(
                        line, f"there is no node '{host}'; {format_suggestion(host, known)}"
                    )
                file.add_warning(line, "a host that is in no contact is added as a node with no link")
                self.node_ids[host] = 0
        if self.epoch and min(file.messages)[0] >= max(self.epoch, MIN_UNIX_TIME_S):
            file.messages = [(round(m[0] - self.epoch, 6), *m[1:]) for m in file.messages]
        if min(file.messages)[0] >= (self.scenario.duration or float("inf")):
            file.add_warning(0, "every message is created after the end of the run")
        self.warnings += file.warnings
        return traffic.model_copy(update={"file": None, "messages": file.messages})

    def resolve_scenario(self) -> Scenario:
        """Return the scenario with every node and listed message explicit, and fill `contact_sources`."""
        scenario = self.scenario
        if scenario.plan:
            self._import_plan(scenario.plan)
        if scenario.mobility:
            self._import_mobility(scenario.mobility)
        traffic = [self._import_traffic(table) for table in scenario.traffic]
        # Random traffic draws from this order, so a `[nodes.NAME]` table must not change it.
        nodes = dict.fromkeys(sorted(self.node_ids, key=get_natural_sort_key), Node()) | scenario.nodes
        for name, ipn in self.node_ids.items():
            if ipn and not nodes[name].id:
                nodes[name] = nodes[name].model_copy(update={"id": ipn})
        return scenario.model_copy(update=self.updates | {"nodes": nodes, "traffic": traffic})
