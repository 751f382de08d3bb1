"""`dtnd shaper`: shapes the traffic from one host to its node's neighbours."""

import logging
import os
import socket
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from dtnd.errors import UserError
from dtnd.scenario.network import Network
from dtnd.system.linux import NET_ADMIN, NET_RAW, has_capabilities
from dtnd.testbed.shapers.netem import NetemShaper, NetemUnsupportedError, remove_netem
from dtnd.testbed.shapers.shaper import Shaper, open_stop_socket
from dtnd.testbed.shapers.steering import Steering, find_routes
from dtnd.testbed.shapers.tun import TunShaper

METRICS_PORT = 9114

log = logging.getLogger(__name__)


def _create_shaper(network: Network, start: float, steering: Steering, kind: str) -> Shaper:
    """Return a shaper of `kind`: "netem", "tun", or "auto" for netem with TUN as the fallback."""
    if kind != "tun":
        try:
            return NetemShaper(network, start, steering)
        except NetemUnsupportedError as reason:
            if kind == "netem":
                remove_netem()
                steering.remove()
                raise UserError(f"--kind netem: {reason}; omit the option to use the TUN shaper") from None
            log.warning("using the TUN shaper, because %s", reason)
    remove_netem()
    return TunShaper(network, start, steering)


def _notify_systemd() -> None:
    """Report readiness to a unit of Type=notify, so that the node starts only once its links are shaped."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
            sock.sendto(b"READY=1", "\0" + address[1:] if address.startswith("@") else address)


def shape_host(
    network: Network,
    name: str,
    start: float,
    *,
    kind: str = "auto",
    metrics_port: int = METRICS_PORT,
    unshaped_ports: Iterable[int] = (),
    report: Path | None = None,
) -> None:
    """Shape node `name`'s outbound links until SIGTERM, SIGINT or SIGHUP, and then remove the shaping.

    After any other exit the links stay closed. `start` is the Unix time of time zero. TCP traffic on
    `unshaped_ports`, the SSH port and the metrics ports is exempt. The report is written to `report`.
    """
    stop_socket, node = open_stop_socket(), network.get_node_by_name(name)
    if not has_capabilities(NET_ADMIN, NET_RAW):
        raise UserError("shaping needs root; use sudo, or grant the capabilities NET_ADMIN and NET_RAW")
    routes = find_routes(network, name)
    server = None
    if metrics_port:
        from dtnd.testbed.shapers.metrics import MetricsServer

        server = MetricsServer(node.listen, metrics_port)
    metrics_ports = {METRICS_PORT, metrics_port, *(other.metrics_port for other in network.nodes.values())}
    steering = Steering(routes, metrics_ports.union(unshaped_ports))
    shaper = _create_shaper(network, start, steering, kind)
    steering.start_monitor()
    if report:
        shaper.resume_measurements(name, report)
    with suppress(PermissionError):
        os.nice(-10)
    if server:
        server.start_serving(shaper)
    _notify_systemd()
    log.info("%s: shaping %d links with %s", name, len(routes), shaper.kind)
    shaper.run(stop_socket, report)
    remove_netem()
    steering.remove()
    log.info("%s: stopped; its links are no longer shaped", name)
