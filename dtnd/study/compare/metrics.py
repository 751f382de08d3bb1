"""The metrics that a comparison records for each run. Study files and output files call them figures."""

from typing import Literal, NamedTuple

from dtnd.study.results import Summary


class Metric(NamedTuple):
    """How a metric is displayed. `kind` selects its unit and precision."""

    title: str
    kind: Literal["share", "count", "bytes", "seconds", "ratio"]


METRICS = {
    "delivery_ratio": Metric("Delivered / offered", "share"),
    "created_delivery_ratio": Metric("Delivered / created", "share"),
    "bound_bytes_share": Metric("Bytes / bound", "share"),
    "bound_share": Metric("Bundles / bound", "share"),
    "latency_mean_s": Metric("Mean latency", "seconds"),
    "latency_median_s": Metric("Median latency", "seconds"),
    "goodput": Metric("Goodput", "ratio"),
    "offered": Metric("Offered", "count"),
    "offered_bytes": Metric("Offered bytes", "bytes"),
    "created": Metric("Created", "count"),
    "refused": Metric("Refused", "count"),
    "throttled": Metric("Throttled", "count"),
    "delivered": Metric("Delivered", "count"),
    "delivered_bytes": Metric("Delivered bytes", "bytes"),
    "relayed": Metric("Relayed", "count"),
    "dropped": Metric("Dropped", "count"),
    "control_sent": Metric("Control messages", "count"),
}
"""By the name of the `Summary` field, which is also the CSV column and JSON key."""
HEADLINE_METRICS = (
    "delivery_ratio",
    "created_delivery_ratio",
    "bound_bytes_share",
    "latency_mean_s",
    "goodput",
)


def extract_metrics(summary: Summary) -> dict[str, float | None]:
    """Return the value of each of METRICS in `summary`. A dictionary of counts is summed."""
    values = {name: getattr(summary, name) for name in METRICS}
    return {name: sum(v.values()) if isinstance(v, dict) else v for name, v in values.items()}
