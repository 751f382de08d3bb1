"""Draws a run's node faults and timing deviations on the report's time axis."""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from dtnd.study.results import Summary
from dtnd.study.series import FloatArray
from dtnd.study.svg import ROW_HEIGHT, Axis, Canvas, Chart

_FAULT_LABELS = {"kill": "killed", "restart": "restarting", "pause": "paused", "down": "down"}
_DEVIATION_LABELS = {"late-start": "not started", "stall": "stalled", "shaper-down": "shaper down"}
_LATE_LABEL = "late packets or late fault injection"
"""The label of every other deviation cause, during which the node itself is running."""
_COLOURS = {
    "killed": "#222222",
    "down": "#5a3a22",
    "restarting": "#6a3d9a",
    "paused": "#cc79a7",
    "not started": "#8c8c8c",
    "stalled": "#e7298a",
    "shaper down": "#9a9a00",
    _LATE_LABEL: "#e69f00",
}


class OutageOverlay:
    """A mask over the time bins for each node and outage label. A zero-length outage covers one bin."""

    def __init__(self, summary: Summary, bin_edges: FloatArray) -> None:
        self._bin_edges = bin_edges
        self._masks: dict[str, dict[str, NDArray[np.bool_]]] = defaultdict(dict)
        for fault in summary.faults:
            if fault.start_s is not None:
                self._add_interval(fault.node, _FAULT_LABELS[fault.action], *fault.get_span())
        for deviation in summary.timing.deviations if summary.timing else ():
            label = _DEVIATION_LABELS.get(deviation.cause, _LATE_LABEL)
            self._add_interval(deviation.node, label, deviation.start_s, deviation.end_s)

    def _add_interval(self, node: str, label: str, start: float, end: float) -> None:
        mask = self._masks[node].setdefault(label, np.zeros(len(self._bin_edges) - 1, bool))
        first_bin = int(np.searchsorted(self._bin_edges, start, "right")) - 1
        mask[first_bin : max(first_bin + 1, int(np.searchsorted(self._bin_edges, end)))] = True

    def draw_outages(
        self, canvas: Canvas, node: str, heights: FloatArray, baseline: float, is_translucent: bool = False
    ) -> dict[str, str]:
        """Draw bars of `heights` in the bins where `node` was out of service. Return the legend entries."""
        legend = {}
        for label, mask in self._masks.get(node, {}).items():
            if label != _LATE_LABEL and (mask * heights).any():
                colour = _COLOURS[label] + ("38" if is_translucent else "")
                canvas.draw_bars(self._bin_edges, mask * heights, baseline, colour, f"{node}: {label}")
                legend[f"node {label}" if label != "shaper down" else label] = _COLOURS[label]
        return legend

    def build_charts(self, max_rows: int) -> list[Chart]:
        """Return one chart with a row per affected node, up to `max_rows`, or no chart if there is none."""
        nodes = list(self._masks)[:max_rows]
        canvas = Canvas(Axis.from_duration(self._bin_edges[-1]), ROW_HEIGHT * len(nodes))
        legend: dict[str, str] = {}
        for index, node in enumerate(nodes):
            baseline = canvas.start_row(index, node)
            legend |= self.draw_outages(canvas, node, np.full(len(self._bin_edges) - 1, 14.0), baseline)
            if (mask := self._masks[node].get(_LATE_LABEL)) is not None:
                colour = legend[_LATE_LABEL] = _COLOURS[_LATE_LABEL]
                canvas.draw_bars(
                    self._bin_edges, np.where(mask, 5.0, 0.0), baseline, colour, f"{node}: {_LATE_LABEL}"
                )
        note = f"The first {max_rows} of {len(self._masks)} nodes." if len(self._masks) > max_rows else ""
        chart = canvas.build_chart("Faults and timing deviations", legend, note)
        return [chart._replace(should_always_show_legend=True)] if nodes else []
