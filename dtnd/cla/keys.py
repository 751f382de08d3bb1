"""Reads the shared key, and resolves the neighbour's address, of each of a node's links."""

from ipaddress import ip_address
from pathlib import Path

from dtnd.cla.sockets import resolve_host
from dtnd.errors import UserError
from dtnd.scenario.network import Network

KEY_BYTES = 32


def check_key_permissions(path: Path) -> None:
    """Raise UserError if users outside the owner's group have access to the key file `path`."""
    if path.stat().st_mode & 0o007:
        raise UserError(f"{path}: other users have access to this key; run chmod 600 on it")


def read_link_key(directory: Path, neighbour: str, listen_address: str) -> bytes | None:
    """Return the key in `directory` for the link to `neighbour`. On loopback, None if it is missing."""
    path = directory / f"{neighbour}.key"
    remedy = f"both ends need the same {2 * KEY_BYTES} hex digits, which `dtnd deploy` generates"
    if not path.exists():
        if ip_address(listen_address).is_loopback:
            return None
        raise UserError(
            f"{path}: missing, and a node on {listen_address} needs a key for its link to '{neighbour}'; "
            f"{remedy}, or set open = true on the link"
        )
    check_key_permissions(path)
    try:
        key = bytes.fromhex(path.read_text(encoding="utf-8-sig"))
    except ValueError:
        key = b""
    if len(key) != KEY_BYTES:
        raise UserError(f"{path}: not a key; {remedy}")
    return key


def resolve_neighbours(network: Network, name: str, directory: Path) -> dict[int, tuple[str, bytes | None]]:
    """Return the IPv4 address and link key of each neighbour of node `name`, by number. Raise UserError.

    `directory` holds the keys. Open links and links to third-party nodes have none.
    """
    local, neighbours = network.nodes[name], {}
    listen_address = resolve_host(network, name, local.listen)
    for number in network.neighbours[local.id]:
        neighbour, config = network.names[number], network.get_node_config(number)
        is_open = network.transport_settings[local.id, number].open or config.implementation != "dtnd"
        host = resolve_host(network, neighbour, config.address)
        neighbours[number] = host, None if is_open else read_link_key(directory, neighbour, listen_address)
    return neighbours


def read_key_file_versions(directory: Path) -> dict[str, int]:
    """Return the inode change time of each key and certificate file, to detect later changes."""
    return {path.name: path.stat().st_ctime_ns for path in directory.glob("*") if path.is_file()}
