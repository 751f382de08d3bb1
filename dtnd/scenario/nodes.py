"""Completes the `[nodes.NAME]` tables with defaults, ipn numbers and addresses."""

from ipaddress import IPv4Address
from itertools import count

from dtnd.scenario.model import MAX_NODES, Node, Scenario
from dtnd.scenario.validation import ErrorFactory


def complete_nodes(scenario: Scenario, build_error: ErrorFactory) -> dict[str, Node]:
    """Return every node by name, with `[defaults]` applied and a missing id or address assigned.

    Raise UserError if there is no node, there are more than MAX_NODES, or two have the same id.
    """
    declared, defaults = scenario.nodes, scenario.defaults
    if not declared:
        raise build_error("nodes", "there are none; add a table such as [nodes.earth]")
    if len(declared) > MAX_NODES:
        raise build_error("nodes", f"there are {len(declared):,}, and the limit is {MAX_NODES:,}")
    name_by_id: dict[int, str] = {}
    for name, node in declared.items():
        if node.id and name_by_id.setdefault(node.id, name) != name:
            raise build_error(f"nodes.{name}.id", f"'{name_by_id[node.id]}' has id {node.id} too; change one")
    used_addresses = {node.address for node in declared.values()}
    free_ids = (number for number in count(1) if number not in name_by_id)
    loopback_addresses = (str(IPv4Address("127.0.0.1") + offset) for offset in count())
    free_addresses = (address for address in loopback_addresses if address not in used_addresses)
    nodes = {}
    for name, node in declared.items():
        inherited = {key: value for key, value in defaults if key not in node.model_fields_set}
        address = node.address or next(free_addresses)
        computed = {
            "id": node.id or next(free_ids),
            "address": address,
            "listen": node.listen or address,
            "settings": {
                algorithm: defaults.settings.get(algorithm, {}) | node.settings.get(algorithm, {})
                for algorithm in defaults.settings | node.settings
            },
        }
        nodes[name] = node.model_copy(update=inherited | computed)
    return nodes
