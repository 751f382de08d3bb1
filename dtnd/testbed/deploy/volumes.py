"""Compose's one-shot `setup` service, which mounts every volume.

python -m dtnd.testbed.deploy.volumes setup      assigns time zero, the addresses and the keys
python -m dtnd.testbed.deploy.volumes harvest    prints the run records and shaper reports
"""

import json
import os
import sys
import time
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path

from dtnd.errors import UserError
from dtnd.scenario import save
from dtnd.scenario.load import load, parse_value
from dtnd.scenario.network import Network
from dtnd.scenario.units import parse_seconds
from dtnd.storage.state_directory import KEYS, lock_state_directory, sync_directory
from dtnd.testbed.deploy.compose import FIRST_HOST
from dtnd.testbed.deploy.harvest import collect_results
from dtnd.testbed.deploy.roles import is_dtnd_node
from dtnd.testbed.deploy.stores import check_inventories, has_store, migrate_store, read_inventory
from dtnd.testbed.keys import write_keys

INPUT_SCENARIO = Path("/etc/dtnd/scenario.toml")
SHARED_VOLUME = Path("/testbed")
RESOLVED_SCENARIO = SHARED_VOLUME / "scenario.toml"
STATE_VOLUMES = Path("/nodes")
DTND_UID = 1113
"""The id of the image's user and group `dtnd`."""


def _get_state_directory(network: Network, name: str) -> Path:
    return STATE_VOLUMES / str(network.nodes[name].id)


def _resolve_scenario(network: Network, start: datetime | None) -> str:
    """Return the scenario as TOML, with time zero at `start` and node addresses in DTND_SUBNET."""
    data = save.flatten_network(network)
    data["start"] = start
    for host, node in enumerate(data["nodes"].values(), FIRST_HOST):
        node["address"] = f"{os.environ['DTND_SUBNET']}.{host}"
    return save.format_scenario(data)


def _migrate_stores(network: Network, previous: Network) -> None:
    """Begin the run of `network` in every store, or raise UserError before changing any."""
    directories = [directory for directory in sorted(STATE_VOLUMES.iterdir()) if has_store(directory)]
    with ExitStack() as stack:
        try:
            for directory in directories:
                stack.enter_context(lock_state_directory(directory))
        except UserError:
            raise UserError(
                "the scenario has changed, and nodes are still running; "
                "run 'docker compose down --remove-orphans' first"
            ) from None
        inventories = {
            directory: (network.names.get(int(directory.name)), inventory)
            for directory in directories
            if (inventory := read_inventory(directory, previous))
        }
        check_inventories(network, list(inventories.values()))
        for directory, (name, _) in inventories.items():
            if name:
                archive = migrate_store(directory, network, name).relative_to(directory)
                print(f"{name}: the previous run's results are in /state/{archive}")


def setup_volumes() -> None:
    """Write the keys and the resolved scenario. Begin a new run if the scenario or the speed has changed."""
    network = load(INPUT_SCENARIO, {"speed": parse_value(os.environ["DTND_SPEED"])})
    network.check_tcp_links(network.tcp_pairs)
    try:
        lead_s = parse_seconds(os.environ["DTND_LEAD"])
    except ValueError as error:
        raise UserError(f"DTND_LEAD: {error}") from None
    previous = load(RESOLVED_SCENARIO) if RESOLVED_SCENARIO.exists() else None
    start = previous.scenario.start if previous else None
    is_new_run = start is None or RESOLVED_SCENARIO.read_text("utf-8") != _resolve_scenario(network, start)
    if is_new_run:
        start = datetime.fromtimestamp(round(time.time() + lead_s), UTC)
    for directory in STATE_VOLUMES.iterdir():
        os.chown(directory, DTND_UID, DTND_UID)
    os.setegid(DTND_UID)
    os.seteuid(DTND_UID)
    if previous and is_new_run:
        _migrate_stores(load(INPUT_SCENARIO, {"speed": network.scenario.speed, "start": start}), previous)
    write_keys(network, lambda name: _get_state_directory(network, name) / KEYS)
    os.seteuid(0)
    if is_new_run:
        temporary_path = RESOLVED_SCENARIO.with_suffix(".new")
        with temporary_path.open("w", encoding="utf-8") as file:
            file.write(_resolve_scenario(network, start))
            file.flush()
            os.fsync(file)
        temporary_path.replace(RESOLVED_SCENARIO)
        sync_directory(SHARED_VOLUME)
    label = "A new run" if is_new_run else "The run continues"
    print(f"{label}: time zero is {start:%Y-%m-%dT%H:%M:%SZ}, and the speed is {network.scenario.speed:g}")


def print_results() -> None:
    """Print the resolved scenario and every node's results as JSON, for `dtnd gather`."""
    if not RESOLVED_SCENARIO.exists():
        raise UserError("this testbed has not run; start it with 'docker compose up'")
    network = load(RESOLVED_SCENARIO)
    os.seteuid(DTND_UID)
    nodes = {
        name: collect_results(
            _get_state_directory(network, name) if is_dtnd_node(node) else None,
            SHARED_VOLUME / f"shaper-{node.id}.json",
        )
        for name, node in network.nodes.items()
    }
    json.dump({"scenario": RESOLVED_SCENARIO.read_text("utf-8"), "nodes": nodes}, sys.stdout)


if __name__ == "__main__":
    try:
        {"setup": setup_volumes, "harvest": print_results}[sys.argv[1]]()
    except UserError as error:
        print(f"dtnd: {error}", file=sys.stderr)
        sys.exit(2)
