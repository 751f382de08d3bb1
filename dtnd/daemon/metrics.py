"""The Prometheus endpoint. Counters are plain integers, converted to metrics only during a scrape."""

import asyncio
from bisect import bisect_left
from collections.abc import Iterable
from itertools import accumulate, groupby
from operator import attrgetter
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from dtnd.agent.algorithm import Hooks
from dtnd.agent.bundle import Bundle, Neighbour
from dtnd.agent.congestion.states import DC, NC, PC, C
from dtnd.application.services import NodeServices
from dtnd.cla.sockets import build_listen_error
from dtnd.daemon.blocked import BLOCKED_REASONS
from dtnd.wire.messages import KINDS

_LATENCY_BOUNDS_S = (
    *(0.001, 0.01, 0.1, 1, 10, 60, 300, 600, 1200, 1800),
    *(3600, 7200, 10_800, 14_400, 21_600, 28_800, 43_200, 86_400, 259_200, 604_800),
)
_SCRAPE_TIMEOUT_S = 30
_BUNDLE_COUNTERS = {
    "created": "Bundles created at this node.",
    "received": "Bundle copies accepted from neighbours.",
    "forwarded": "Bundle copies removed after forwarding to a neighbour. Sending a replica removes none.",
    "delivered": "Bundles delivered to applications at this node.",
    "fragmented": "Net bundle copies added by fragmentation.",
    "relayed": "Bundle transmissions started.",
    "declined": "Bundle copies from neighbours that were not admitted.",
    "refused": "Bundles from local applications that were not admitted.",
}
_TRAFFIC_COUNTERS = {
    "offered": "Scenario messages that were due at this node.",
    "offered_bytes": "Payload bytes of the scenario messages that were due at this node.",
    "created": "Scenario messages admitted as bundles at this node.",
    "refused": "Scenario messages that this node, their source, did not admit.",
    "throttled": "Scenario messages skipped because the congestion controller limited the source rate.",
    "delivered": "Scenario messages delivered at this node.",
    "delivered_bytes": "Payload bytes of the scenario messages delivered at this node.",
}
_LINK_COUNTERS = {
    "sent_bytes": "Payload bytes in blocks whose transmission has started.",
    "received_bytes": "Payload bytes in received blocks.",
    "retransmitted_bytes": "Bytes that LTP reports requested for retransmission.",
    "timeouts": "LTP checkpoint timeouts.",
    "send_errors": "Socket send calls that failed.",
}
_LINK_GAUGES = {
    # Metric name: key in the neighbour's status, help text.
    "link_up": ("up", "1 while a contact to the neighbour is open."),
    "link_silent": ("silent", "1 while the neighbour is unresponsive during a contact."),
    "link_in_flight_bytes": ("in_flight_bytes", "Payload bytes sent and not yet acknowledged."),
    "neighbour_free_bytes": ("free_bytes", "The neighbour's last known free buffer capacity."),
    "neighbour_clock_offset_seconds": (
        "clock_offset_s",
        "Estimated offset of the neighbour's clock, in real seconds. Positive if it is ahead.",
    ),
    "neighbour_plan_differs": ("plan_differs", "1 if the neighbour's plan, speed or time zero differs."),
}
_REJECTION_REASONS = "malformed", "forged", "replayed", "excess"


def _add_zero_defaults(counts: dict[str, int], keys: Iterable[str]) -> dict[str, int]:
    """Return `counts` with 0 for each missing key, so that its series exists before the first event."""
    return dict.fromkeys(keys, 0) | counts


def _tabulate_metrics(status: dict[str, Any]) -> dict[str, tuple[Any, ...]]:
    """Return (help text, values, *label names) by metric name, without the `dtnd_` prefix.

    The values are a number if there is no label, else a dict keyed by label value or by a tuple of them.
    """
    buffer, counters, congestion = status["buffer"], status["books"], status["congestion"]
    links = {link["name"]: link for link in status["neighbours"]}
    return {
        "node_info": (
            "Always 1. The labels name the router and the congestion controller.",
            {(status["router"], congestion["controller"]): 1},
            "router",
            "congestion",
        ),
        "scenario_time_seconds": ("Scenario seconds since time zero; negative before it.", status["time_s"]),
        "buffer_used_bytes": ("Payload bytes in the buffer.", buffer["used_bytes"]),
        "buffer_capacity_bytes": ("Buffer capacity in payload bytes.", buffer["capacity_bytes"]),
        "buffer_bundles": ("Bundles in the buffer.", buffer["bundles"]),
        "bundles_blocked": (
            "Stored bundles that cannot be forwarded or delivered.",
            {
                reason: sum(entry["bundles"] for entry in status["blocked"] if entry["reason"] == reason)
                for reason in BLOCKED_REASONS
            },
            "reason",
        ),
        **{f"bundles_{key}_total": (text, counters[key]) for key, text in _BUNDLE_COUNTERS.items()},
        "bundles_dropped_total": (
            "Bundle copies dropped.",
            _add_zero_defaults(counters["dropped"], ["expired"]),
            "reason",
        ),
        **{
            f"traffic_{key}_total": (_TRAFFIC_COUNTERS[key], count)
            for key, count in status["traffic"].items()
        },
        **{
            f"control_messages_{direction}_total": (
                f"Control messages {direction}.",
                _add_zero_defaults(counters[f"control_{direction}"], KINDS.values()),
                "kind",
            )
            for direction in ("sent", "received")
        },
        "congestion_state": (
            "1 for the current congestion state, 0 for the others. Absent if the controller has no states.",
            _add_zero_defaults({congestion["state"]: 1}, (NC, PC, DC, C)) if congestion["state"] else {},
            "state",
        ),
        "congestion_actions_total": ("Actions of the congestion controller.", counters["actions"], "action"),
        "congestion_reward": ("The congestion controller's cumulative reward.", congestion["reward"]),
        "congestion_q_value": (
            "The congestion controller's Q-values. Absent until it has learned one.",
            {key.partition("/")[::2]: value for key, value in congestion["q"].items()},
            "state",
            "action",
        ),
        **{
            metric_name: (text, {name: link[key] for name, link in links.items()}, "neighbour")
            for metric_name, (key, text) in _LINK_GAUGES.items()
        },
        **{
            f"link_{key}": (
                f"Transport gauge: {key.replace('_', ' ')}.",
                {name: link["gauges"][key] for name, link in links.items() if key in link["gauges"]},
                "neighbour",
            )
            for key in sorted({key for link in links.values() for key in link["gauges"]})
        },
        **{
            f"link_{key}_total": (
                text,
                {name: link["counts"].get(key, 0) for name, link in links.items()},
                "neighbour",
            )
            for key, text in _LINK_COUNTERS.items()
        },
        "datagrams_rejected_total": (
            "Received datagrams that were discarded. Reason `stranger` is an unknown source address.",
            {
                (name, reason): count
                for name, link in links.items()
                for reason, count in _add_zero_defaults(link["rejected"], _REJECTION_REASONS).items()
            }
            | {("", "stranger"): status["datagrams_from_strangers"]},
            "neighbour",
            "reason",
        ),
        "store_commits_total": ("Store commits synced to disk.", status["store"]["commits"]),
        "store_failing": (
            "1 while the disk is full or the last commit failed.",
            bool(status["store"]["failure"]),
        ),
    }


def _build_family(node_name: str, name: str, help_text: str, values: Any, *label_names: str) -> Metric:
    """Convert an entry of `_tabulate_metrics` to a counter if `name` ends in `_total`, else to a gauge."""
    family_class = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = family_class(f"dtnd_{name}", help_text, labels=["node", *label_names])
    for key, value in values.items() if label_names else [((), values)]:
        family.add_metric([node_name, *(key if isinstance(key, tuple) else [key])], value)
    return family


class MetricsExporter(Hooks, Collector):
    """Serves /metrics on its own thread, and maintains the delivery latency histogram."""

    def __init__(self, address: tuple[str, int], node: NodeServices) -> None:
        self.address, self.node = address, node
        """`node` is replaced when the node restarts."""
        self._loop = asyncio.get_running_loop()
        self._bucket_counts = [0] * (len(_LATENCY_BOUNDS_S) + 1)
        self._latency_sum = 0.0
        registry = CollectorRegistry(auto_describe=False)
        registry.register(self)
        ProcessCollector(registry=registry)
        try:
            self._server, _ = start_http_server(address[1], address[0], registry)
        except OSError as error:
            raise build_listen_error(error, address, "metrics_port") from None

    def close(self) -> None:
        self._server.server_close()

    async def stop_server(self) -> None:
        """Stop the server thread and close its socket, for use when the process keeps running."""
        await asyncio.to_thread(self._server.shutdown)
        self.close()

    def on_stored(self, bundles: list[Bundle], sender: Neighbour | None, now: float) -> None:
        """Add the `bundles` destined for this node to the latency histogram."""
        agent, flow = self.node.agent, bundles[0].flow
        if flow.destination == agent.number:
            if flow.assembly_id:
                # Count a fragmented bundle once, when its last fragment arrives.
                reassembly = agent.inbox.reassemblies.get(flow.assembly_id)
                bundles = bundles[:1] if reassembly and reassembly.is_complete else []
            for expires, run in groupby(bundles, attrgetter("expires")):
                latency, count = max(0.0, now - expires + flow.lifetime), len(list(run))
                self._bucket_counts[bisect_left(_LATENCY_BOUNDS_S, latency)] += count
                self._latency_sum += latency * count

    async def _build_families(self) -> list[Metric]:
        status = self.node.get_status()
        latency = HistogramMetricFamily(
            "dtnd_delivery_latency_seconds",
            "Scenario seconds from bundle creation to arrival at this node, its destination.",
            labels=["node"],
        )
        bounds = [*map(str, map(float, _LATENCY_BOUNDS_S)), "+Inf"]
        buckets = list(zip(bounds, accumulate(self._bucket_counts), strict=True))
        latency.add_metric([status["name"]], buckets, self._latency_sum)
        table = _tabulate_metrics(status)
        return [*(_build_family(status["name"], name, *entry) for name, entry in table.items()), latency]

    def collect(self) -> list[Metric]:
        """Return the metric families. Called on the server thread; reads the node on its event loop."""
        return asyncio.run_coroutine_threadsafe(self._build_families(), self._loop).result(_SCRAPE_TIMEOUT_S)
