"""A shaper's HTTP endpoints: /metrics for Prometheus, /report as JSON, and /ready for health checks."""

import json
import time
from collections.abc import Iterable, Iterator
from itertools import accumulate
from socketserver import TCPServer
from threading import Thread
from wsgiref.simple_server import WSGIRequestHandler
from wsgiref.types import StartResponse, WSGIEnvironment

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.exposition import ThreadingWSGIServer, make_wsgi_app
from prometheus_client.registry import CollectorRegistry

from dtnd.errors import UserError
from dtnd.link.tolerance import MAX_LATENESS_S
from dtnd.testbed.shapers.link_statistics import LATENESS_BOUNDS_S
from dtnd.testbed.shapers.shaper import Shaper

_LINK_METRICS = (
    (GaugeMetricFamily, "link_up", "is_up", "Whether a contact is open."),
    (CounterMetricFamily, "packets", "packets", "Packets forwarded."),
    (CounterMetricFamily, "late_packets", "late_over_limit", f"Packets over {MAX_LATENESS_S} real s late."),
    (
        GaugeMetricFamily,
        "planned_delay_seconds",
        "planned_delay_s",
        "The plan's mean one-way delay, in scenario time.",
    ),
    (
        GaugeMetricFamily,
        "measured_delay_seconds",
        "measured_delay_s",
        "The measured mean one-way delay, in scenario time.",
    ),
)
"""The metrics with one value per neighbour: family, name, key in a link's measurements, and help text."""


class ShaperCollector:
    """Exports a shaper's measurements as Prometheus metrics."""

    def __init__(self, shaper: Shaper) -> None:
        self._shaper = shaper

    def collect(self) -> Iterator[Metric]:
        shaper, now = self._shaper, self._shaper.to_scenario_time(time.time())
        info = GaugeMetricFamily("dtnd_shaper_info", "The shaper's kind: netem or tun.", labels=["kind"])
        info.add_metric([shaper.kind], 1)
        overruns = CounterMetricFamily(
            "dtnd_shaper_overruns",
            "Packets that the kernel dropped before the shaper read them.",
            shaper.overrun_count,
        )
        dropped = CounterMetricFamily(
            "dtnd_shaper_dropped_packets", "Packets dropped.", labels=["neighbour", "reason"]
        )
        lateness = HistogramMetricFamily(
            "dtnd_shaper_lateness_seconds",
            "Real seconds between a packet's due time and its transmission.",
            labels=["neighbour"],
        )
        families = {
            key: family(f"dtnd_shaper_{name}", help_text, labels=["neighbour"])
            for family, name, key, help_text in _LINK_METRICS
        }
        for link in shaper.link_statistics:
            values = link.to_dict() | {"is_up": link.timeline.get_window_at(now) is not None}
            for key in (key for key in families if values[key] is not None):
                families[key].add_metric([link.receiver], values[key])
            for reason, count in link.drop_counts.items():
                dropped.add_metric([link.receiver, reason], count)
            buckets = zip(
                [*map(str, LATENESS_BOUNDS_S), "+Inf"], accumulate(link.lateness_histogram), strict=True
            )
            lateness.add_metric([link.receiver], list(buckets), link.lateness_sum_s)
        yield from (info, overruns, dropped, lateness, *families.values())


class _SilentHandler(WSGIRequestHandler):
    timeout = 10

    def log_message(self, format: str, *args: object) -> None:
        """Do not log requests."""


class MetricsServer(ThreadingWSGIServer):
    """Binds its port at once but responds only after `start_serving`, so any response implies readiness."""

    def __init__(self, address: str, port: int) -> None:
        try:
            super().__init__((address, port), _SilentHandler)
        except OSError as error:
            raise UserError(
                f"TCP port {port} on {address}: {error.strerror}; check that this is the node's host, "
                "or choose another --metrics-port (0 for none)"
            ) from None

    def server_bind(self) -> None:
        """Bind without HTTPServer's reverse DNS lookup, which blocks on a host that has no resolver."""
        TCPServer.server_bind(self)
        self.server_name, self.server_port = self.socket.getsockname()
        self.setup_environ()

    def start_serving(self, shaper: Shaper) -> None:
        """Serve the endpoints of `shaper` in a daemon thread."""
        registry = CollectorRegistry()
        registry.register(ShaperCollector(shaper))

        def route_request(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
            match environ["PATH_INFO"]:
                case "/metrics":
                    return list(make_wsgi_app(registry)(environ, start_response))
                case "/report":
                    status, content_type, body = (
                        "200 OK",
                        "application/json",
                        json.dumps(shaper.build_report()),
                    )
                case "/ready":
                    status, content_type, body = "200 OK", "text/plain", f"{shaper.kind}\n"
                case path:
                    status, content_type, body = "404 Not Found", "text/plain", f"{path!r} does not exist\n"
            start_response(status, [("Content-Type", content_type)])
            return [body.encode()]

        self.set_app(route_request)
        Thread(target=self.serve_forever, args=(60,), daemon=True).start()
