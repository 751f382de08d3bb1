"""Resolves the names of routers and congestion controllers, importing each class on first use."""

import sys
from functools import cache
from importlib import import_module
from typing import Any, TypeVar

from dtnd.agent.algorithm import Algorithm
from dtnd.agent.congestion.controller import Controller
from dtnd.agent.routing.router import Router
from dtnd.errors import UserError, format_suggestion
from dtnd.scenario.network import Network
from dtnd.scenario.validation import validate_table

AlgorithmT = TypeVar("AlgorithmT", bound=Algorithm)

ROUTERS = {
    "cgr": "dtnd.agent.routing.cgr:Cgr",
    "epidemic": "dtnd.agent.routing.epidemic:Epidemic",
    "prophet": "dtnd.agent.routing.prophet:Prophet",
    "spray-and-wait": "dtnd.agent.routing.spray_and_wait:SprayAndWait",
    "q-routing": "dtnd.agent.routing.q_routing:QRouting",
    "drq-routing": "dtnd.agent.routing.q_routing:DrqRouting",
    "ants": "dtnd.agent.routing.ants:Ants",
    "accelerated-ants": "dtnd.agent.routing.ants:AcceleratedAnts",
}
CONTROLLERS = {
    "smart": "dtnd.agent.congestion.smart:Smart",
    "smart-paper": "dtnd.agent.congestion.smart_paper:SmartPaper",
    "none": "dtnd.agent.congestion.none:DropFirstReceived",
    "afner": "dtnd.agent.congestion.afner:Afner",
    "ccc": "dtnd.agent.congestion.ccc:Ccc",
    "rrcc": "dtnd.agent.congestion.rrcc:Rrcc",
    "sr": "dtnd.agent.congestion.sr:StorageRouting",
}


def get_short_name(name: str) -> str:
    """Return the key of an algorithm's settings and learned state: its built-in name or its class name."""
    return name.rpartition(":")[2]


@cache
def import_class(target: str) -> Any:
    """Import and return the class that `target` names as "package.module:Class"."""
    module, _, attribute = target.partition(":")
    if not module.startswith("dtnd.") and "" not in sys.path:
        sys.path.append("")  # A third-party module may be in the current directory.
    return getattr(import_module(module), attribute)


def _load_algorithm(
    network: Network, node: str, key: str, known_names: dict[str, str], base: type[AlgorithmT]
) -> tuple[type[AlgorithmT], Any]:
    """Return the subclass of `base` that `key` selects for the node named `node`, and its settings.

    Raise UserError if the class cannot be loaded or the settings are invalid.
    """
    config, node_table = network.nodes[node], network.scenario.nodes.get(node)
    table = f"nodes.{node}" if node_table and key in node_table.model_fields_set else "defaults"
    name, location = getattr(config, key), f"{network.name}: {table}.{key}"
    if name not in known_names and ":" not in name:
        raise UserError(f"{location}: '{name}' is unknown; {format_suggestion(name, known_names)}")
    try:
        algorithm_class = import_class(known_names.get(name, name))
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise UserError(
            f"{location}: cannot load '{name}': {error}; write package.module:Class, and put it on PYTHONPATH"
        ) from None
    if not (isinstance(algorithm_class, type) and issubclass(algorithm_class, base)):
        raise UserError(f"{location}: '{name}' must be a subclass of {base.__module__}.{base.__name__}")
    settings = config.settings.get(get_short_name(name), {})
    return algorithm_class, validate_table(
        algorithm_class.Settings, settings, f"{network.name}: settings.{get_short_name(name)}."
    )


def load_router(network: Network, node: str) -> tuple[type[Router], Any]:
    """Return the router class and settings of the node named `node`."""
    return _load_algorithm(network, node, "router", ROUTERS, Router)


def load_controller(network: Network, node: str) -> tuple[type[Controller], Any]:
    """Return the congestion controller class and settings of the node named `node`."""
    return _load_algorithm(network, node, "congestion", CONTROLLERS, Controller)


def validate_algorithms(network: Network) -> None:
    """Raise UserError for an unknown router, controller or setting."""
    in_use = {
        get_short_name(name) for node in network.nodes.values() for name in (node.router, node.congestion)
    }
    known_names = ROUTERS.keys() | CONTROLLERS.keys() | in_use
    for name, node in network.nodes.items():
        load_router(network, name)
        load_controller(network, name)
        # A capitalised name is a third-party class, whose settings may remain while it is not selected.
        for table in node.settings.keys() - known_names:
            if not table[:1].isupper() or table.lower() in known_names:
                raise network.build_config_error(
                    f"settings.{table}", f"no such algorithm; {format_suggestion(table, sorted(known_names))}"
                )
