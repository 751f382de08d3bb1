"""Resolves endpoint IDs to node numbers across scenario changes. Node `rover` is also `dtn://rover/`.

Bundles outlive a scenario file, so a node stores every node name and number that it has known.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from dtnd.agent.bundle import Bundle, Flow
from dtnd.errors import DecodeError
from dtnd.scenario.network import Network
from dtnd.storage.database import Change
from dtnd.storage.record_format import META
from dtnd.wire import BytesLike
from dtnd.wire.bundle import read_primary
from dtnd.wire.eid import Eid, Ipn, get_service_number, split_dtn_eid
from dtnd.wire.packing import pack

DIRECTORY_KEY = b"nodes"
UNKNOWN_NODE = 0
"""An unassigned node number. A bundle for it is stored until its destination is defined or it expires."""
_MAX_UNKNOWN_NAMES = 16


def resolve_endpoint(eid: Eid, get_number: Callable[[str], int]) -> Ipn:
    """Return the `ipn:` form of `eid`. `get_number` maps a node name to its number."""
    if isinstance(eid, Ipn):
        return eid
    name, service = split_dtn_eid(eid) or ("", "")
    return Ipn(get_number(name), get_service_number(service))


class NodeDirectory:
    """The current and former names and numbers of the scenario's nodes."""

    def __init__(self, network: Network, saved: Any) -> None:
        """`saved` is this node's last `export_state` result, or None."""
        self._network = network
        self._saved = saved = saved or {"numbers": (), "names": (), "retired": ()}
        self._numbers: dict[str, int] = dict(saved["numbers"])
        """The node number for each current or former name."""
        self._names: dict[int, str] = dict(saved["names"])
        """The latest name for each current or former node number."""
        for name, config in network.nodes.items():
            if config.id in saved["retired"] and self._numbers.get(name) != config.id:
                # A new node reuses the number, and must not inherit the removed node's names.
                self._numbers = {
                    alias: number for alias, number in self._numbers.items() if number != config.id
                }
        new_numbers = {
            old_number: network.nodes[name].id
            for old_number, name in self._names.items()
            if name in network.nodes
        }
        self._numbers = {
            name: number if number in network.names else new_numbers.get(number, number)
            for name, number in self._numbers.items()
        }
        self._numbers |= {name: number for number, name in network.names.items()}
        self._names |= network.names
        self._is_stored = False
        self.unknown_names: dict[str, None] = {}
        """The most recent destination names that matched no node, as an ordered set."""

    def export_state(self) -> dict[str, Any]:
        """Return the state to store under DIRECTORY_KEY. Its keys are part of the store format."""
        return {
            "numbers": tuple(self._numbers.items()),
            "names": tuple(self._names.items()),
            "retired": tuple(self._names.keys() - self._network.names.keys()),
        }

    def get_changes(self) -> list[Change]:
        """Return the database change on the first call, if the state differs from the stored one."""
        was_stored, self._is_stored = self._is_stored, True
        return (
            []
            if was_stored or self.export_state() == self._saved
            else [(META, DIRECTORY_KEY, pack(self.export_state()))]
        )

    def get_number(self, name: str) -> int:
        return self._numbers.get(name, UNKNOWN_NODE)

    def resolve_endpoint(self, eid: Eid) -> Ipn:
        """Return the `ipn:` form of `eid`. A former name resolves to the node that had it."""
        return resolve_endpoint(eid, self.get_number)

    def resolve_destination(self, eid: Eid) -> Ipn:
        """Resolve `eid` as `resolve_endpoint` does, and record an unknown name for `describe_node`."""
        endpoint = self.resolve_endpoint(eid)
        if endpoint.node == UNKNOWN_NODE:
            name = (
                str(eid)
                if isinstance(eid, Ipn) or not (parts := split_dtn_eid(eid))
                else f"dtn://{parts[0]}/"
            )
            self.unknown_names[name if name.isprintable() else ascii(name)] = None
            if len(self.unknown_names) > _MAX_UNKNOWN_NAMES:
                del self.unknown_names[next(iter(self.unknown_names))]
        return endpoint

    def describe_node(self, number: int) -> str:
        """Return a label such as `ipn:2 (rover)`, or the recent unknown names for UNKNOWN_NODE."""
        if number == UNKNOWN_NODE:
            return ", ".join(self.unknown_names)
        address = str(Ipn(number, 0)).removesuffix(".0")
        return f"{address} ({self._names[number]})" if number in self._names else address

    def check_numbers(self, bundles: Iterable[Bundle]) -> None:
        """Raise UserError if renumbering could misdeliver `bundles` or bundles stored on other nodes."""
        network = self._network
        old_numbers, old_names = dict(self._saved["numbers"]), dict(self._saved["names"])
        for name, config in network.nodes.items():
            if old_numbers.get(name, config.id) != config.id and not network.scenario.nodes[name].id:
                raise network.build_config_error(
                    f"nodes.{name}.id",
                    f"missing, so '{name}' would change from ipn:{old_numbers[name]} to ipn:{config.id}, and "
                    f"stored bundles would reach the wrong node; give it id = {old_numbers[name]}, each "
                    "other node the id that it had, and a new node an unused id",
                )
        reused_numbers = set()
        for name, config in network.nodes.items():
            old_name, is_retired = old_names.get(config.id, name), config.id in self._saved["retired"]
            if old_name == name or old_numbers.get(name) == config.id:
                continue
            if not network.scenario.nodes[name].id or (old_name in network.nodes and not is_retired):
                raise self._build_reuse_error(config.id, old_name)
            if is_retired:
                reused_numbers.add(config.id)
        for bundle in bundles if reused_numbers else ():
            if bundle.destination in reused_numbers:
                raise self._build_reuse_error(bundle.destination, old_names[bundle.destination])

    def _build_reuse_error(self, number: int, old_name: str) -> Exception:
        """Return the error for assigning `number`, which belonged to `old_name`, to another node."""
        network, name = self._network, self._network.names[number]
        message = (
            f"'{name}' would be ipn:{number}, which was '{old_name}', and would receive that node's bundles; "
            f"give it an unused id, such as id = {max(self._names) + 1}"
        )
        if not network.scenario.nodes[name].id and old_name not in network.nodes:
            message += f", or id = {number} if it is that node under a new name"
        return network.build_config_error(f"nodes.{name}.id", message)

    def readdress_bundles(self, bundles: list[Bundle], read_header: Callable[[Bundle], BytesLike]) -> bool:
        """Resolve the `dtn:` destinations of stored `bundles` again, and return whether any changed.

        `read_header` returns the bytes of a bundle's primary block.
        """
        flows: dict[tuple[Flow, int], Flow] = {}
        for bundle in [bundle for bundle in bundles if bundle.flow.destination not in self._network.names]:
            number = bundle.destination
            if number == UNKNOWN_NODE or (
                number in self._names and self.get_number(self._names[number]) != number
            ):
                # A corrupt bundle is dropped later, when a full read verifies its checksum.
                with suppress(DecodeError):
                    number = self.resolve_destination(read_primary(read_header(bundle)).destination).node
            if number != bundle.destination:
                bundle.flow = flows.setdefault(
                    (bundle.flow, number), bundle.flow._replace(destination=number)
                )
        return bool(flows)
