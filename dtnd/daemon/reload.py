"""`dtnd reload` and SIGHUP: a running node reads its scenario and keys again.

If only contacts have changed, the node applies them as a plan update. Otherwise it restarts from its store.
"""

from collections.abc import Callable
from random import Random
from typing import Any

from dtnd.agent import registry
from dtnd.agent.agent import Agent
from dtnd.cla.keys import read_key_file_versions, resolve_neighbours
from dtnd.cla.sockets import resolve_host
from dtnd.daemon.node import Daemon, ProcessState
from dtnd.daemon.supervisor import Supervisor
from dtnd.errors import UserError
from dtnd.link.rate.registry import select_rate_control
from dtnd.processing.node_directory import NodeDirectory
from dtnd.scenario.network import Network
from dtnd.system.log import log


def _validate_network(network: Network, daemon: Daemon, process: ProcessState) -> None:
    """Raise UserError for most of what would keep `network` from starting. `daemon` stays untouched."""
    name, config = process.name, network.get_node_by_name(process.name)
    speed, start = network.scenario.speed, network.scenario.start
    if config.id != daemon.agent.number:
        cause = f"it would become ipn:{config.id}; give it id = {daemon.agent.number}"
        raise network.build_config_error(f"nodes.{name}", cause)
    if speed != daemon.clock.speed or (speed != 1 and start and start.timestamp() != daemon.clock.time_zero):
        raise network.build_config_error(
            "speed", "changing speed, or start at a speed other than 1, requires stopping the node"
        )
    NodeDirectory(network, daemon.directory.export_state()).check_numbers(daemon.agent.buffer)
    registry.validate_algorithms(network)
    Agent(network, name, Random())
    resolve_neighbours(network, name, process.key_directory)
    if daemon.store.committer.failure:
        raise UserError(f"{daemon.store.check_capacity(0)}; reload once the store accepts writes")


def _describe_without_contacts(network: Network, daemon: Daemon) -> object:
    """Return all of `network` that a plan update leaves unchanged, in a form that can be compared.

    That includes each link's rate control, which depends on its contacts. Raise UserError if one is invalid.
    """
    links = {"__all__": {"contacts", "actual", "rate", "delay", "loss"}}
    settings = network.scenario.model_dump(exclude={"links": links, "periodic": True})
    used_pairs = {pair for pair, timeline in network.planned.timelines.items() if timeline.windows}
    pairs = [pair for pair in network.transport_settings if pair[0] == daemon.agent.number]
    rate_controls = [select_rate_control(network, pair) for pair in pairs]
    return settings, network.nodes, used_pairs, network.is_timed, rate_controls


def _is_plan_update(network: Network, daemon: Daemon, process: ProcessState) -> bool:
    """Return whether `network` changes planned contacts, and no other setting, key or address."""
    old = daemon.network
    return (
        _describe_without_contacts(network, daemon) == _describe_without_contacts(old, daemon)
        and any(
            timeline.windows != old.planned[pair].windows
            for pair, timeline in network.planned.timelines.items()
        )
        and read_key_file_versions(process.key_directory) == daemon.key_file_versions
        and all(
            resolve_host(network, peer.name, peer.config.address) == peer.host
            for peer in daemon.peers.values()
        )
    )


def _report_error(error: Exception) -> dict[str, Any]:
    """Log why the reload failed, and return the response that says so."""
    is_expected = isinstance(error, UserError | OSError)
    cause = str(error) if is_expected else f"{error!r}; the node's log has the traceback"
    log.error("not reloaded: %s", cause, exc_info=None if is_expected else error)
    return {"error": cause}


async def reload_node(supervisor: Supervisor, load_network: Callable[[], Network]) -> dict[str, Any]:
    """Switch the node to the scenario from `load_network`, and return the object that `dtnd reload` prints.

    On any exception, even from a user's algorithm, the node keeps its scenario and the result has "error".
    """
    old_names = {peer.name for peer in supervisor.daemon.peers.values()}
    try:
        network = load_network()
        _validate_network(network, supervisor.daemon, supervisor.process)
        is_plan_update = _is_plan_update(network, supervisor.daemon, supervisor.process)
    except Exception as error:
        return _report_error(error)
    switch_network = supervisor.apply_plan_update if is_plan_update else supervisor.restart_daemon
    if switch_error := await switch_network(network):
        return _report_error(switch_error)
    daemon = supervisor.daemon
    new_names = {peer.name for peer in daemon.peers.values()}
    warnings = network.warnings + daemon.blockages.collect_warnings(daemon.clock.get_time())
    for warning in warnings:
        log.warning("%s", warning)
    log.info("reloaded %s", network.name)
    return {
        "scenario": network.name,
        "bundles": len(daemon.agent.buffer),
        "neighbours_added": sorted(new_names - old_names),
        "neighbours_removed": sorted(old_names - new_names),
        "warnings": warnings,
    }
