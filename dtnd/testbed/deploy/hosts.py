"""`dtnd deploy hosts`: generates an Ansible project that installs a scenario on one host per node."""

import re
import tomllib
from pathlib import Path

from dtnd.backends import check_backend
from dtnd.scenario import save
from dtnd.scenario.network import Network
from dtnd.testbed.deploy import software, tree
from dtnd.testbed.deploy.roles import check_links, get_host_name, is_dtnd_node
from dtnd.testbed.deploy.scenario_file import encode_scenario
from dtnd.testbed.keys import write_keys

_HOST_PATTERN = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")
_LOOPBACK_PATTERN = re.compile(r"localhost|127(\.\d+){3}")


def _check_addresses(network: Network) -> None:
    """Raise UserError unless every node has a distinct address that is not loopback."""
    names_by_address: dict[str, str] = {}
    for name, node in network.nodes.items():
        key = f"nodes.{name}.address"
        if _LOOPBACK_PATTERN.fullmatch(node.address) or not _HOST_PATTERN.fullmatch(node.address):
            raise network.build_config_error(
                key, f"give the IPv4 address or name of this node's host, as with --set {key}=192.168.1.20"
            )
        if (other := names_by_address.setdefault(node.address, name)) != name:
            raise network.build_config_error(
                key, f"'{other}' is at {node.address} too; give each node its own host"
            )


def write_hosts(network: Network, output_directory: Path, has_shapers: bool = True) -> None:
    """Write the playbooks, inventory, software and keys. Raise UserError rather than overwrite user files.

    Existing keys are kept, and so is time zero unless the speed has changed.
    """
    check_backend(network, "hosts" if has_shapers else "unshaped-hosts")
    _check_addresses(network)
    check_links(network)
    nodes = [
        {
            "name": name,
            "host": get_host_name(network, name),
            "address": node.address,
            "is_dtnd": is_dtnd_node(node),
        }
        for name, node in network.nodes.items()
    ]
    addresses = {name: node.address for name, node in network.nodes.items()}
    ports = {name: node.metrics_port for name, node in network.nodes.items() if is_dtnd_node(node)}
    files = {
        "inventory.yml": tree.render_template("inventory.yml.jinja", nodes=nodes, has_shapers=has_shapers),
        ".gitignore": b"/keys/\n",
        "files/scenario.toml": encode_scenario(save.flatten_network(network), network.warnings).encode(),
        "files/dtnd.tar": tree.build_archive(software.read_package() | software.read_plugins(network)),
        **software.read_compose_files(software.INSTALLER_FILES, "files/"),
        **tree.read_tree(software.find_asset_directory("deploy")),
        **software.build_monitoring_files(addresses, ports, has_shapers),
    }
    # An unprivileged node can select only a TCP congestion control that is loaded and allowed.
    algorithms = {link.tcp_algorithm for link in network.transport_settings.values() if link.tcp_algorithm}
    files["files/dtnd-tcp.conf"] = b"tcp_bbr\n" if "bbr" in algorithms else b""
    if algorithms:
        allowed = " ".join(sorted(algorithms | {"reno", "cubic"}))
        files["files/60-dtnd.conf"] += f"net.ipv4.tcp_allowed_congestion_control = {allowed}\n".encode()
    if start := network.scenario.start:
        files["start"] = f"{start.isoformat()}\n".encode()
    scenario_path = output_directory / "files" / "scenario.toml"
    previous_scenario = scenario_path.read_bytes() if scenario_path.is_file() else b""
    tree.write_tree(files, output_directory, ["start"] if previous_scenario else [])
    previous_speed = tomllib.loads(previous_scenario.decode()).get("speed", network.scenario.speed)
    # At another speed the old time zero would make the clock jump, so the playbook must choose a new one.
    if previous_speed != network.scenario.speed and not start:
        (output_directory / "start").unlink(missing_ok=True)
    (output_directory / "keys").mkdir(mode=0o700, exist_ok=True)
    write_keys(network, lambda name: output_directory / "keys" / get_host_name(network, name))
