"""Migrates the stores of a deployment's stopped nodes to another scenario or run.

A single daemon must reject any renumbering, since it cannot see other nodes' bundles. A deployment reads an
inventory of every store, and rejects only changes that would misdeliver or strand an application bundle.
The playbook runs these commands:

python -m dtnd.testbed.deploy.stores survey PREVIOUS_SCENARIO STATE
python -m dtnd.testbed.deploy.stores check SCENARIO <INVENTORIES_BY_NODE_NAME
python -m dtnd.testbed.deploy.stores begin SCENARIO STATE NODE START
"""

import json
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dtnd.daemon.new_run import begin_new_run, read_application_bundles
from dtnd.errors import UserError
from dtnd.processing.clock import CLOCK_KEY
from dtnd.processing.node_directory import DIRECTORY_KEY, NodeDirectory
from dtnd.scenario.load import load
from dtnd.scenario.network import Network
from dtnd.storage.database import Database
from dtnd.storage.record_format import META
from dtnd.storage.recovery import NEW_STORE, repair_store
from dtnd.storage.state_directory import STORE, lock_state_directory
from dtnd.testbed.deploy.roles import is_dtnd_node


class StoreInventory(NamedTuple):
    """The application bundles in one node's store. The playbook passes it as a JSON array."""

    node: int
    name: str
    destinations: list[tuple[int, str, int]]
    """Node number, node name ("" if it was never known), and the count of unexpired bundles."""


def has_store(state_directory: Path) -> bool:
    """Return whether there is a store, including a new one that a crash left for `repair_store`."""
    return any((state_directory / name).exists() for name in (STORE, NEW_STORE))


def read_inventory(state_directory: Path, previous: Network) -> StoreInventory | None:
    """Return the inventory of `state_directory`, which the caller has locked, or None if no node ran there.

    A store without node names is first assigned those of `previous`, the scenario that it last ran.
    """
    if not has_store(state_directory):
        return None
    repair_store(state_directory)
    with Database(state_directory) as database:
        if (identity := database.get(META, b"identity")) is None:
            return None
        if database.get(META, DIRECTORY_KEY) is None:
            database.commit_changes(NodeDirectory(previous, None).get_changes())
        names = dict(database.get(META, DIRECTORY_KEY)["names"])
        now = (database.get(META, CLOCK_KEY) or {"steady": 0})["steady"]
        counts = Counter(
            bundle.destination for bundle in read_application_bundles(database) if bundle.expires > now
        )
    destinations = [(number, names.get(number, ""), count) for number, count in sorted(counts.items())]
    return StoreInventory(identity["node"], names.get(identity["node"], ""), destinations)


def _build_error(cause: str, remedy: str) -> UserError:
    return UserError(
        f"{cause}; {remedy}, or deploy the previous scenario until those bundles are received or have expired"
    )


def _check_destination(network: Network, holder: str, number: int, name: str, count: int) -> None:
    """Raise UserError if `network` changes the number or name of a destination of `holder`'s bundles."""
    stored = f"'{holder}' stores {count:,} application bundles or fragments for '{name}' (ipn:{number})"
    remedy = f"keep a node '{name}' with id = {number}"
    if (new_name := network.names.get(number, name)) != name:
        raise _build_error(f"{stored}, which the new scenario would deliver to '{new_name}'", remedy)
    if name in network.nodes and network.nodes[name].id != number:
        raise _build_error(f"{stored}, which would become ipn:{network.nodes[name].id}", remedy)


def check_inventories(network: Network, inventories: Sequence[tuple[str | None, StoreInventory]]) -> None:
    """Raise UserError if `network` would misdeliver or strand a stored bundle.

    Each inventory is paired with the name of the node in `network` that inherits its store, or with None.
    """
    for _, inventory in inventories:
        for number, name, count in inventory.destinations:
            if name:
                _check_destination(network, inventory.name, number, name, count)
    destination_numbers = {number for _, inventory in inventories for number, _, _ in inventory.destinations}
    for owner, inventory in inventories:
        if owner and is_dtnd_node(network.nodes[owner]) and network.nodes[owner].id == inventory.node:
            continue
        if inventory.destinations:
            content = (
                f"{sum(count for _, _, count in inventory.destinations):,} application bundles or fragments"
            )
        elif inventory.node in destination_numbers and inventory.node in network.names:
            content = "the delivery record for application bundles that other nodes store"
        else:
            continue
        raise _build_error(
            f"the store of '{inventory.name}' (ipn:{inventory.node}) has {content}, "
            "and the new scenario removes or renumbers that node",
            f"keep '{inventory.name}' where it is, as a dtnd node with id = {inventory.node}",
        )


def _remove_conflicting_names(network: Network, directory: dict[str, Any]) -> dict[str, Any]:
    """Return the stored node directory without the entries that `network` contradicts."""

    def has_number(name: str, number: int) -> bool:
        return name not in network.nodes or network.nodes[name].id == number

    names = {
        number: name
        for number, name in directory["names"]
        if network.names.get(number, name) == name and has_number(name, number)
    }
    numbers = [pair for pair in directory["numbers"] if pair[1] in names and has_number(*pair)]
    return NodeDirectory(network, {"numbers": numbers, "names": names, "retired": ()}).export_state()


def migrate_store(state_directory: Path, network: Network, name: str) -> Path:
    """Begin a new run in a store, once `check_inventories` has passed, and return the old results' path.

    Learners start untrained, so that a deployment's runs are independent.
    """
    with Database(state_directory, readonly=True) as database:
        directory = _remove_conflicting_names(network, database.get(META, DIRECTORY_KEY))
    return begin_new_run(state_directory, network, name, {DIRECTORY_KEY: directory, b"learned": None})


def main(arguments: list[str]) -> None:
    """Run one of the commands in this module's docstring."""
    match arguments:
        case ["survey", scenario_path, state_path]:
            with lock_state_directory(Path(state_path)):
                json.dump(read_inventory(Path(state_path), load(scenario_path)), sys.stdout)
        case ["check", scenario_path]:
            decoded = {name: json.loads(text or "null") for name, text in json.load(sys.stdin).items()}
            check_inventories(
                load(scenario_path),
                [(name, StoreInventory(*fields)) for name, fields in decoded.items() if fields],
            )
        case ["begin", scenario_path, state_path, name, start]:
            with lock_state_directory(Path(state_path)):
                print(migrate_store(Path(state_path), load(scenario_path, {"start": start}), name))
        case _:
            raise UserError(f"invalid arguments {arguments}; expected a survey, check or begin command")


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except UserError as error:
        print(f"dtnd: {error}", file=sys.stderr)
        sys.exit(2)
