"""Host names and validation of a deployment's dtnd and third-party nodes."""

import re

from dtnd.scenario.model import Node
from dtnd.scenario.network import Network

_VALID_NAME = re.compile(r"[a-z][a-z0-9_-]{0,50}")
_RESERVED_NAME = re.compile(r"(shaper|node)-.*|setup|prometheus|grafana|all|ungrouped|localhost|nodes")


def get_host_name(network: Network, name: str) -> str:
    """Return the node's `name`, or `node-ID` if it is invalid or reserved in DNS, Compose or Ansible."""
    is_usable = _VALID_NAME.fullmatch(name) and not _RESERVED_NAME.fullmatch(name)
    return name if is_usable else f"node-{network.nodes[name].id}"


def is_dtnd_node(node: Node) -> bool:
    """Return whether the deployment runs its own dtnd for `node`, rather than third-party software."""
    return node.implementation == "dtnd" and not node.image


def check_links(network: Network) -> None:
    """Raise UserError if a TCP link cannot work, or if a link to a third-party node would use a dtnd key."""
    network.check_tcp_links(network.tcp_pairs)
    # The dtnd end would reject every segment from the third-party end as unauthenticated.
    for pair, link in network.transport_settings.items():
        sender, receiver = (network.names[number] for number in pair)
        if (
            network.nodes[receiver].implementation != "dtnd"
            and is_dtnd_node(network.nodes[sender])
            and not (link.open or link.tcp_algorithm)
        ):
            raise network.build_config_error(
                f"nodes.{receiver}.implementation",
                f"only dtnd supports dtnd's link keys; set open = true on the link with '{sender}'",
            )


def check_containers(network: Network, max_nodes: int) -> None:
    """Raise UserError if `network` has over `max_nodes` nodes or cannot otherwise run in containers."""
    if len(network.nodes) > max_nodes:
        raise network.build_config_error(
            "nodes",
            f"containers run {max_nodes} at most, not {len(network.nodes)}; use 'dtnd run' or 'dtnd sim'",
        )
    for name, node in network.nodes.items():
        if not node.image and (node.command or node.implementation != "dtnd"):
            raise network.build_config_error(
                f"nodes.{name}.image", "missing; name the image that this node runs"
            )
    check_links(network)
