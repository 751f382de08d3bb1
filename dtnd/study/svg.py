"""Charts as inline SVG, so that a minimal installation can write a report without a plotting library."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np
from markupsafe import Markup

from dtnd.study.series import FloatArray

COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"),
    *("#6a3d9a", "#333333", "#8c564b", "#9a9a00", "#e7298a", "#888888"),
)
"""The first six are from Okabe and Ito's colour-blind-safe palette."""
FULL_WIDTH, HALF_WIDTH, ROW_HEIGHT = 1040, 505, 20
_LEFT_MARGIN, _RIGHT_MARGIN = 150, 20
"""All full-width charts share these margins, so that their time axes align."""

# Each entry is (smallest axis maximum that uses the unit, unit size, unit name).
_TIME_UNITS = ((259_200, 86_400, "d"), (7200, 3600, "h"), (600, 60, "min"), (0.5, 1, "s"), (0, 1e-3, "ms"))
_COUNT_UNITS = ((1e9, 1e9, "G"), (1e6, 1e6, "M"), (1e4, 1e3, "k"), (0, 1, ""))


def choose_time_unit(max_seconds: float) -> tuple[float, str]:
    """Return the size in seconds and the name of the unit for an axis that ends at `max_seconds`."""
    return next((size, name) for threshold, size, name in _TIME_UNITS if max_seconds >= threshold)


@dataclass(frozen=True)
class Axis:
    """A linear axis from `low` to `high`. Tick labels are in multiples of `unit`, followed by `suffix`."""

    low: float
    high: float
    unit: float = 1
    suffix: str = ""
    is_integer: bool = False
    """Whether ticks must be at least 1 apart."""

    @classmethod
    def from_duration(cls, seconds: float) -> "Axis":
        """Return a time axis from 0 to `seconds`."""
        size, name = choose_time_unit(seconds or 1)
        return cls(0, seconds or 1, size, f" {name}")

    @classmethod
    def from_values(cls, arrays: Sequence[FloatArray], suffix: str = "", is_integer: bool = False) -> "Axis":
        """Return an axis that spans 0 and every value in `arrays` except NaN."""
        values = np.concatenate([[0], *arrays])
        low, high = float(np.nanmin(values)), float(np.nanmax(values))
        size, prefix = next((s, p) for threshold, s, p in _COUNT_UNITS if max(high, -low) >= threshold)
        high = 1.0 if high == low else high + (high - low) * 0.04
        return cls(low, high, size, f" {prefix}{suffix}".rstrip(), is_integer)

    def list_ticks(self, max_intervals: int) -> list[tuple[float, str]]:
        """Return (value, label) ticks spaced at 1, 2 or 5 times a power of ten."""
        min_step = max((self.high - self.low) / max_intervals, self.is_integer) / self.unit
        power = 10 ** math.floor(math.log10(min_step))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= min_step)
        first, last = math.ceil(self.low / self.unit / step), math.floor(self.high / self.unit / step + 1e-9)
        return [
            (i * step * self.unit, f"{i * step:g}{self.suffix}" if i else "0") for i in range(first, last + 1)
        ]

    def to_pixels(self, values: FloatArray, start: float, end: float) -> FloatArray:
        """Map `values` linearly, so that `low` is at pixel `start` and `high` at pixel `end`."""
        return start + (values - self.low) / (self.high - self.low) * (end - start)


class Chart(NamedTuple):
    title: str
    svg: Markup
    legend: Mapping[str, str]
    """Colours by label."""
    note: str = ""
    should_always_show_legend: bool = False
    """By default a legend with one entry is omitted."""


class Canvas:
    """A plot area above a horizontal axis with grid lines. Coordinates are in pixels, with y downwards."""

    def __init__(self, x_axis: Axis, height: float, width: int = FULL_WIDTH) -> None:
        self.left = _LEFT_MARGIN if width == FULL_WIDTH else 56
        self.right, self.top, self.bottom = width - _RIGHT_MARGIN, 8, height + 8
        self._x_axis, self._width = x_axis, width
        self._elements: list[Markup] = []
        for value, label in x_axis.list_ticks(12 if width == FULL_WIDTH else 6):
            x = float(self._scale_x(np.array(value)))
            self._draw_grid_line(x, self.top, x, self.bottom + 4)
            self.draw_text(x, self.bottom + 15, label, "middle")

    def _scale_x(self, values: FloatArray) -> FloatArray:
        return self._x_axis.to_pixels(values, self.left, self.right)

    def _draw_grid_line(self, x1: float, y1: float, x2: float, y2: float) -> None:
        self._elements.append(
            Markup('<path class="grid-line" d="M{:.1f} {:.1f}L{:.1f} {:.1f}"/>').format(x1, y1, x2, y2)
        )

    def draw_text(self, x: float, y: float, text: str, anchor: str = "end", css_class: str = "") -> None:
        """Draw `text`. Over 22 characters, elide its middle and show it in full as a tooltip."""
        label = text if len(text) <= 22 else f"{text[:10]}…{text[-11:]}"
        tooltip = Markup("<title>{}</title>").format(text) if label != text else ""
        element = Markup('<text x="{:.1f}" y="{:.1f}" text-anchor="{}" class="{}">{}{}</text>')
        self._elements.append(element.format(x, y + 4, anchor, css_class, label, tooltip))

    def start_row(self, index: int, label: str) -> float:
        """Draw the label of row `index` in a chart with rows of ROW_HEIGHT, and return the row's baseline."""
        baseline = self.top + ROW_HEIGHT * index + 17
        self.draw_text(self.left - 8, baseline - 7, label, css_class="name")
        return baseline

    def draw_path(self, path_data: str, tooltip: str, fill: str = "none", stroke: str = "none") -> None:
        """Draw an SVG path whose `d` attribute is `path_data`, unless that is empty."""
        if path_data:
            element = Markup('<path d="{}" fill="{}" stroke="{}"><title>{}</title></path>')
            self._elements.append(element.format(path_data, fill, stroke, tooltip))

    def draw_y_axis(self, y_axis: Axis) -> None:
        for value, label in y_axis.list_ticks(6):
            y = float(y_axis.to_pixels(np.array(value), self.bottom, self.top))
            self._draw_grid_line(self.left - 4, y, self.right, y)
            self.draw_text(self.left - 8, y, label)

    def draw_bars(
        self, bin_edges: FloatArray, heights: FloatArray, baseline: float, colour: str, tooltip: str
    ) -> None:
        """Draw one bar per bin, `heights` pixels above `baseline`. Adjacent equal bars are merged."""
        x, end, commands = self._scale_x(bin_edges), 0, []
        for height, equal_bars in groupby(np.ceil(np.nan_to_num(heights) * 2) / 2):
            start, end = end, end + len(list(equal_bars))
            if height:
                commands.append(f"M{x[start]:.1f} {baseline:g}v{-height:g}H{x[end]:.1f}v{height:g}")
        self.draw_path("".join(commands), tooltip, fill=colour)

    def draw_line(self, xs: FloatArray, ys: FloatArray, y_axis: Axis, colour: str, tooltip: str) -> None:
        """Draw a polyline in axis units. NaN in `ys` leaves a gap; a point between two gaps is a dot."""
        points = zip(
            self._scale_x(xs).round(1), y_axis.to_pixels(ys, self.bottom, self.top).round(1), strict=True
        )
        commands = []
        for is_gap, segment in groupby(points, lambda point: math.isnan(point[1])):
            if not is_gap:
                # A horizontal run needs only its first and last point.
                runs = [list(run) for _, run in groupby(segment, lambda point: point[1])]
                vertices = [f"{x:g} {y:g}" for run in runs for x, y in run[:1] + run[1:][-1:]]
                commands.append(f"M{' '.join(vertices)}h0")
        self.draw_path("".join(commands), tooltip, stroke=colour)

    def build_chart(self, title: str, legend: Mapping[str, str] | None = None, note: str = "") -> Chart:
        """Return everything drawn so far as a `Chart`."""
        svg = Markup('<svg viewBox="0 0 {} {:g}" role="img" aria-label="{}">{}</svg>').format(
            self._width, self.bottom + 26, title, Markup().join(self._elements)
        )
        return Chart(title, svg, legend or {}, note)


def build_line_chart(
    title: str,
    times: FloatArray,
    series: Mapping[str, FloatArray],
    y_axis: Axis | None = None,
    width: int = HALF_WIDTH,
    colours: Mapping[str, str] | None = None,
) -> Chart:
    """Return a chart with one line for each of `series`, which maps labels to values at `times`."""
    y_axis = y_axis or Axis.from_values(list(series.values()))
    colours = colours or assign_colours(list(series))
    canvas = Canvas(Axis.from_duration(float(times[-1])), 180, width)
    canvas.draw_y_axis(y_axis)
    for label, values in series.items():
        canvas.draw_line(times, values, y_axis, colours[label], label)
    return canvas.build_chart(title, {label: colours[label] for label in series})


def build_bar_chart(title: str, bin_edges: FloatArray, values: FloatArray, y_axis: Axis) -> Chart:
    """Return a half-width chart with one bar for each bin between `bin_edges`, which are in seconds."""
    canvas = Canvas(Axis.from_duration(float(bin_edges[-1])), 180, HALF_WIDTH)
    canvas.draw_y_axis(y_axis)
    canvas.draw_bars(bin_edges, y_axis.to_pixels(values, 0, 180), canvas.bottom, COLOURS[0], title)
    return canvas.build_chart(title)


def assign_colours(labels: Sequence[str]) -> dict[str, str]:
    """Map `labels` to COLOURS in order, repeating the colours if necessary."""
    return {label: COLOURS[index % len(COLOURS)] for index, label in enumerate(labels)}
