"""The software in a deployment: the running dtnd, the user's plug-ins, the installer and the monitoring."""

import json
import sys
from collections.abc import Mapping
from pathlib import Path

from dtnd.agent import registry
from dtnd.scenario.network import Network
from dtnd.testbed.deploy.tree import FileTree, read_tree

PACKAGE_DIRECTORY = Path(__file__).parents[2]
SHAPER_METRICS_PORT = 9114
INSTALLER_FILES = "install.sh", "requirements.txt"
DASHBOARD_FILE = "grafana/dashboards/dtnd.json"
MONITORING_FILES = (
    DASHBOARD_FILE,
    "grafana/dashboards/provider.yml",
    "grafana/datasources/prometheus.yml",
    "prometheus/alerts.yml",
    "prometheus/prometheus.yml",
)
COMPOSE_FILES = "Dockerfile", "container.sh", *INSTALLER_FILES, *MONITORING_FILES
"""The source files in `compose/`. Its other files are generated from a scenario."""


def find_asset_directory(name: str) -> Path:
    """Return the directory `name`: inside the package if dtnd is installed, beside it in a checkout."""
    installed = PACKAGE_DIRECTORY / name
    return installed if installed.is_dir() else PACKAGE_DIRECTORY.parent / name


def read_compose_files(names: tuple[str, ...], prefix: str = "") -> FileTree:
    """Return the files `names` of `compose/`, with `prefix` prepended to each path."""
    return {prefix + name: (find_asset_directory("compose") / name).read_bytes() for name in names}


def read_package() -> FileTree:
    """Return the files of the dtnd package, including those that a checkout has in `compose/`."""
    return read_tree(PACKAGE_DIRECTORY, "dtnd") | read_compose_files(COMPOSE_FILES, "dtnd/compose/")


def read_plugins(network: Network, prefix: str = "") -> FileTree:
    """Return the top-level module or package of each `package.module:Class` algorithm, under `prefix`."""
    registry.validate_algorithms(network)
    references = {
        name for node in network.nodes.values() for name in (node.router, node.congestion) if ":" in name
    }
    files: FileTree = {}
    for module_name in sorted({name.partition(":")[0].partition(".")[0] for name in references} - {"dtnd"}):
        module = sys.modules[module_name]
        if hasattr(module, "__path__"):
            for directory in module.__path__:
                files |= read_tree(Path(directory), str(Path(prefix, module_name)))
        else:
            path = Path(module.__file__ or "")
            files[str(Path(prefix, path.name))] = path.read_bytes()
    return files


def read_image_files(network: Network) -> FileTree:
    """Return the build context of the node and shaper image, except the files of `read_package`."""
    return read_compose_files(COMPOSE_FILES, "compose/") | read_plugins(network, "compose/modules")


def build_monitoring_files(
    hosts: Mapping[str, str], ports: Mapping[str, int], has_shapers: bool, prefix: str = ""
) -> FileTree:
    """Return the Prometheus and Grafana configuration, with `prefix` prepended to each path.

    `hosts` has every node's address or host name, and `ports` each dtnd node's metrics port.
    """
    targets = [
        {"targets": [f"{host}:{port}"], "labels": {"job": job, "node": name}}
        for name, host in hosts.items()
        for job, port in (("dtnd", ports.get(name)), ("dtnd-shaper", has_shapers and SHAPER_METRICS_PORT))
        if port
    ]
    text = "[\n" + ",\n".join(f"  {json.dumps(target)}" for target in targets) + "\n]\n"
    return read_compose_files(MONITORING_FILES, prefix) | {f"{prefix}prometheus/targets.json": text.encode()}
