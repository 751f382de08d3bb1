"""Which settings each backend implements. A backend rejects a scenario that needs any other."""

import math
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from dtnd.agent import registry
from dtnd.application.protocol import MAX_PAYLOAD_BYTES
from dtnd.errors import UserError
from dtnd.link.rate.registry import select_rate_control
from dtnd.scenario.limits import check_run_size
from dtnd.scenario.load import format_overrides
from dtnd.scenario.network import Network
from dtnd.scenario.plan import Pair


class Backend(NamedTuple):
    title: str
    """The backend's name in error messages."""
    command: tuple[str, ...]
    """The command-line arguments between `dtnd` and the scenario."""
    options: tuple[str, ...] = ()
    needs_root: bool = False


BACKENDS = {
    "sim": Backend("the simulator", ("sim",)),
    "local": Backend("--on local", ("run",), ("--on", "local")),
    "netns": Backend("--on netns", ("run",), ("--on", "netns"), needs_root=True),
    "docker": Backend("--on docker", ("run",), ("--on", "docker")),
    "compose": Backend("a Compose deployment", ("deploy", "compose"), ("--out", "testbed")),
    "hosts": Backend("a deployment on hosts", ("deploy", "hosts"), ("--out", "site")),
    "unshaped-hosts": Backend("--no-shapers", ("deploy", "hosts"), ("--no-shapers", "--out", "site")),
}
"""The built-in backends, in order of recommendation."""

RUNNER_BACKENDS = frozenset({"sim", "local", "netns", "docker"})
"""The backends that stop at the scenario's duration."""
_DAEMONS = frozenset(BACKENDS) - {"sim"}
_SHAPED_DAEMONS = _DAEMONS - {"unshaped-hosts"}
_CONTAINERS = frozenset({"docker", "compose"})
_HOSTS = frozenset({"hosts", "unshaped-hosts"})


class Requirement(NamedTuple):
    """A setting in a scenario that only some backends implement."""

    key: str
    description: str
    backends: frozenset[str]
    """The backends that implement the setting."""
    overrides: Mapping[str, Any] = {}
    """Further keys that those backends need set, with their values."""


def _find_link_requirements(network: Network, pair: Pair) -> Iterator[Requirement]:
    link, table = network.transport_settings[pair], network.link_keys[pair]
    if link.rate_control or link.rate_settings:
        select_rate_control(network, pair)  # An invalid value is reported first: no backend would accept it.
    if link.tcp_algorithm:
        overrides = {} if network.scenario.speed == 1 else {"speed": 1}
        yield Requirement(f"{table}.transport", f'"{link.transport}"', _DAEMONS - {"local"}, overrides)
    if link.rate_control not in (None, "planned"):
        yield Requirement(f"{table}.rate_control", f'"{link.rate_control}"', _DAEMONS)
    for name, value in link.rate_settings.items():
        backends, description = _DAEMONS, "an adaptive rate control"
        if name in ("weights", "trace"):
            # Only a Compose deployment's containers have volumes that outlast the run, or the user's mounts.
            works_in_compose = name == "trace" or os.path.isabs(value)
            backends -= {"docker"} if works_in_compose else _CONTAINERS
            description = "a rate control that uses this machine's files"
        yield Requirement(f"{table}.rate_settings.{name}", description, backends)
    if link.cross_traffic:
        yield Requirement(f"{table}.cross_traffic", "cross traffic", _SHAPED_DAEMONS)
    if link.channel:
        yield Requirement(f"{table}.channel", "radio measurements", _DAEMONS)
    if link.queue is not None:
        yield Requirement(f"{table}.queue", "a packet queue", _DAEMONS)
    planned, actual = network.planned[pair].windows, network.actual[pair].windows
    if planned is actual or planned == actual:
        return
    yield Requirement(f"{table}.actual", "contacts that differ from the plan", _SHAPED_DAEMONS | {"sim"})
    # With no planned rate a simulated sender adopts the actual one. A daemon needs LTP reports for that.
    if (
        not link.acknowledge
        and any(window.rate == math.inf for window in planned)
        and any(window.rate < math.inf for window in actual)
    ):
        yield Requirement(f"{table}.rate", "an unacknowledged link with no planned rate", _SHAPED_DAEMONS)


def _find_node_requirements(network: Network, name: str) -> Iterator[Requirement]:
    node, table = network.nodes[name], f"nodes.{name}"
    overrides: dict[str, Any] = {} if node.image else {f"{table}.image": "IMAGE"}
    if node.implementation != "dtnd":
        if network.scenario.speed != 1:
            overrides["speed"] = 1  # A third-party node's timers run in wall-clock time.
        for neighbour in network.neighbours[node.id]:
            link = network.transport_settings[neighbour, node.id]
            if not (link.open or link.tcp_algorithm):
                overrides[f"{network.link_keys[neighbour, node.id]}.open"] = True
        description = f'a node that runs "{node.implementation}"'
        yield Requirement(f"{table}.implementation", description, _CONTAINERS | _HOSTS, overrides)
    elif node.image or node.command:
        key = f"{table}.image" if node.image else f"{table}.command"
        yield Requirement(key, "a node in its own container", _CONTAINERS, overrides)


def _find_traffic_requirements(network: Network) -> Iterator[Requirement]:
    third_party_nodes = {name for name, node in network.nodes.items() if node.implementation != "dtnd"}
    for index, traffic in enumerate(network.scenario.traffic):
        if traffic.max_size > MAX_PAYLOAD_BYTES:
            description = f"a message of more than {MAX_PAYLOAD_BYTES:,} bytes"
            yield Requirement(f"traffic.{index}.size", description, frozenset({"sim"}))
        if third_party_nodes:
            sources = {
                network.names[number] for number in network.resolve_node_numbers(traffic.sources or [])
            }
            sources |= {source for _, _, source, _, _ in traffic.messages or ()}
            for name in sorted(sources & third_party_nodes):
                description = f"traffic from '{name}', which does not run dtnd"
                yield Requirement(f"traffic.{index}.from", description, frozenset())


def find_requirements(network: Network) -> list[Requirement]:
    """Return one requirement for each key that some backend does not implement.

    Raise UserError for an invalid algorithm or rate control.
    """
    registry.validate_algorithms(network)
    requirements = [r for pair in network.transport_settings for r in _find_link_requirements(network, pair)]
    requirements += [r for name in network.nodes for r in _find_node_requirements(network, name)]
    requirements += _find_traffic_requirements(network)
    if network.scenario.faults:
        requirements.append(Requirement("faults", "faults", RUNNER_BACKENDS))
    return list({requirement.key: requirement for requirement in requirements}.values())


def format_command(arguments: Sequence[str], backend: str) -> str:
    """Return the end of an error message that recommends running `dtnd` with `arguments` on `backend`."""
    return f"use this command{', as root' * BACKENDS[backend].needs_root}: {shlex.join(['dtnd', *arguments])}"


def check_requirements(
    scenario: str,
    requirements: Sequence[Requirement],
    backend: str,
    commands: Mapping[str, Sequence[str]],
) -> None:
    """Raise UserError unless `backend` meets every requirement.

    `commands` maps each backend that may be recommended to the arguments that run `scenario` there.
    """
    unmet = next((r for r in requirements if backend not in r.backends), None)
    if unmet is None:
        return
    cause = f"{scenario}: {unmet.key}: {BACKENDS[backend].title} cannot model {unmet.description}"
    candidates = [name for name in commands if name in unmet.backends]
    if not candidates:
        raise UserError(f"{cause}, and no other backend can; change that key")
    conflicts = {name: [r.key for r in requirements if name not in r.backends] for name in candidates}
    recommended = min(candidates, key=lambda name: len(conflicts[name]))
    overrides = {k: v for r in requirements if recommended in r.backends for k, v in r.overrides.items()}
    command = format_command([*commands[recommended], *format_overrides(overrides)], recommended)
    if conflicts[recommended]:
        command = f"change {', '.join(dict.fromkeys(conflicts[recommended]))} and {command}"
    raise UserError(f"{cause}; remove it, or {command}")


def check_backend(network: Network, backend: str) -> None:
    """Raise UserError unless `backend` can run the scenario as it is written.

    A name that is not in `BACKENDS` is a user-defined backend (a `Place`), which checks the scenario itself.
    """
    if backend not in BACKENDS:
        registry.validate_algorithms(network)
        return
    overrides = format_overrides(network.overrides)
    commands = {name: [*b.command, network.name, *b.options, *overrides] for name, b in BACKENDS.items()}
    check_requirements(network.name, find_requirements(network), backend, commands)
    if backend in RUNNER_BACKENDS:
        check_run_size(network)
