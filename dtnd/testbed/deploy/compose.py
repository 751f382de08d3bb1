"""`dtnd deploy compose`: generates a Docker Compose project for a scenario."""

import hashlib
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from dtnd.backends import check_backend
from dtnd.scenario import save
from dtnd.scenario.network import Network
from dtnd.testbed.deploy import software, tree
from dtnd.testbed.deploy.roles import check_containers, get_host_name, is_dtnd_node
from dtnd.testbed.deploy.scenario_file import encode_scenario

MAX_NODES = 240
FIRST_HOST = 10
"""The last byte of the first node's address. Lower ones are reserved for the gateway and Prometheus."""
_NODE_METRICS_PORT = 9113


def _build_repeating_scenario(network: Network) -> dict[str, Any]:
    """Return the scenario with a repeating plan, and without the addresses that `setup` assigns."""
    data = save.flatten_network(network)
    for name, node in data["nodes"].items():
        node.pop("address", None)
        node.pop("listen", None)
        # The health check requests /metrics.
        if not network.nodes[name].metrics_port:
            node["metrics_port"] = _NODE_METRICS_PORT
    timelines = [*network.planned.timelines.values(), *network.actual.timelines.values()]
    windows = [window for timeline in timelines for window in timeline.windows]
    period = max([data.get("duration", 0), *(window.end for window in windows if window.end < math.inf)])
    # Without a duration, a window that starts last and never ends leaves no period to repeat.
    if "repeat" not in data and all(window.start < period for window in windows) and period:
        data["repeat"] = period
    return data


def _escape_variables(text: str) -> str:
    """Escape `$`, so that Compose does not interpolate `$NAME`."""
    return text.replace("$", "$$")


def _read_volume_ids(path: Path) -> list[int]:
    """Return the node ids for which the Compose file at `path`, if it exists, has state volumes."""
    text = path.read_text("utf-8", "replace") if path.is_file() else ""
    return [int(node_id) for node_id in re.findall(r"- state-(\d+):/nodes/", text)]


def build_compose_files(network: Network, previous_ids: Iterable[int] = ()) -> tree.FileTree:
    """Return the project's files, except the dtnd package that building the image also needs.

    `setup` also mounts the volumes of `previous_ids`, to find the bundles that a removed node still stores.
    """
    check_backend(network, "compose")
    check_containers(network, MAX_NODES)
    data = _build_repeating_scenario(network)
    scenario = f"{tree.GENERATED_HEADER}.\n{encode_scenario(data, network.warnings)}".encode()
    services = {name: get_host_name(network, name) for name in network.nodes}
    ports = {name: node.metrics_port or _NODE_METRICS_PORT for name, node in network.nodes.items()}
    nodes = [
        {
            "name": name,
            "id": node.id,
            "service": services[name],
            "host": host,
            "port": ports[name],
            "image": None if is_dtnd_node(node) else _escape_variables(node.image or ""),
            "command": node.command and [_escape_variables(argument) for argument in node.command],
            "neighbours": [services[network.names[number]] for number in network.neighbours[node.id]],
        }
        for host, (name, node) in enumerate(network.nodes.items(), FIRST_HOST)
    ]
    compose = tree.render_template(
        "compose.yaml.jinja",
        project=re.sub(r"[^a-z0-9_-]", "-", f"dtnd-{Path(network.name).stem.lower()}"),
        nodes=nodes,
        volume_ids=list(dict.fromkeys([*(node.id for node in network.nodes.values()), *previous_ids])),
        speed=f"{network.scenario.speed:.12g}",
        digest=hashlib.sha256(scenario).hexdigest()[:16],
        shaper_port=software.SHAPER_METRICS_PORT,
    )
    dtnd_ports = {name: ports[name] for name, node in network.nodes.items() if is_dtnd_node(node)}
    return {
        "compose.yaml": compose,
        ".dockerignore": b"*\n!compose\n!dtnd\n**/__pycache__\n",
        "compose/scenario.toml": scenario,
        **software.read_image_files(network),
        **software.build_monitoring_files(services, dtnd_ports, has_shapers=True, prefix="compose/"),
    }


def write_compose(network: Network, output_directory: Path) -> None:
    """Write the Compose project. Raise UserError if that would overwrite a file of the user's."""
    files = build_compose_files(network, _read_volume_ids(output_directory / "compose.yaml"))
    # A checkout builds its image from its own source.
    is_checkout = all((output_directory / name).exists() for name in ("pyproject.toml", "dtnd/__init__.py"))
    tree.write_tree(files if is_checkout else files | software.read_package(), output_directory)
