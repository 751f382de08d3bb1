"""A comparison's plots, sized for a two-column paper: one panel spans a column, and several span the page."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dtnd.study.compare.comparison import Comparison, Estimate, ResultRow, estimate_mean
from dtnd.study.compare.experiment import EPISODE_DIMENSION, Experiment, Plot
from dtnd.study.compare.metrics import HEADLINE_METRICS, METRICS
from dtnd.study.formatting import expand_abbreviation
from dtnd.study.series import FloatArray
from dtnd.study.svg import COLOURS, choose_time_unit

MAX_LINES = 12
MAX_PANELS = 16
MAX_BARS = 150

_RC_PARAMS: Any = {
    "font.size": 8,
    "axes.titlesize": 7,
    "legend.fontsize": 7,
    "legend.frameon": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "grid.color": "#e4e4e4",
    "lines.linewidth": 1.2,
    "lines.markersize": 3.5,
    "pdf.fonttype": 42,  # TrueType. Publishers reject the default, Type 3.
    "svg.hashsalt": "dtnd",
    "text.parse_math": False,
}
_SERIES_LABELS = {
    "deliveries": "Cumulative deliveries",
    "latency": "Mean latency",
    "reward": "Cumulative reward, node mean",
}


class SavedPlot(NamedTuple):
    title: str
    file_stem: str
    """The name of the SVG and PDF files, without the suffix."""
    is_wide: bool


def _group_rows(rows: Iterable[ResultRow], get_key: Callable[[ResultRow], str]) -> dict[str, list[ResultRow]]:
    groups = defaultdict(list)
    for row in rows:
        groups[get_key(row)].append(row)
    return groups


def _assign_line_styles(labels: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Return matplotlib properties for each distinct label. Dashes and markers vary too, for greyscale."""
    styles = zip(cycle(COLOURS), cycle(["-", "--", "-.", ":"]), cycle("osD^vPX"))
    return {
        label: dict(zip(("color", "linestyle", "marker"), style, strict=True))
        for label, style in zip(dict.fromkeys(labels), styles, strict=False)
    }


def _to_error_bars(estimates: Sequence[Estimate], unit: float) -> tuple[FloatArray, FloatArray]:
    """Return the means of `estimates` and the half-widths of their intervals, in multiples of `unit`."""
    means, _, highs, _ = np.array(estimates, float).T / unit
    return means, highs - means


def _choose_unit(kind: str, max_value: float) -> tuple[float, str]:
    """Return the unit size and the axis label suffix for a metric of this `kind`."""
    if kind == "seconds":
        size, name = choose_time_unit(max_value)
        return size, f" ({name})"
    return {"share": (0.01, " (%)"), "bytes": (1e6, " (MB)")}.get(kind, (1, ""))


def _create_panels(
    titles: Sequence[str], max_columns: int = 3, is_wide: bool = False
) -> tuple[Figure, list[Axes]]:
    """Return a figure with one panel per title. The panels share their y-axis."""
    column_count = min(max_columns, len(titles))
    row_count = math.ceil(len(titles) / column_count)
    figure = Figure(
        (7.1 if is_wide or column_count > 1 else 3.5, 0.6 + 1.9 * row_count), layout="constrained"
    )
    panels: list[Axes] = []
    for index, title in enumerate(titles, 1):
        panels.append(
            figure.add_subplot(
                row_count, column_count, index, sharey=panels[0] if panels else None, title=title
            )
        )
    return figure, panels


def _add_labels(figure: Figure, x_label: str, y_label: str, handles: dict[str, Any]) -> Figure:
    """Add the axis labels and a legend of `handles` to `figure`, and return it."""
    for panel in figure.axes:
        spec = panel.get_subplotspec()
        panel.set(xlabel=x_label, ylabel=y_label if spec and spec.is_first_col() else "")
    if any(handles):
        column_count = max(1, int(figure.get_figwidth() * 16 / (max(map(len, handles)) + 9)))
        figure.legend(handles.values(), handles.keys(), loc="outside upper center", ncols=column_count)
        figure.set_figheight(figure.get_figheight() + 0.15 * (math.ceil(len(handles) / column_count) - 1))
    return figure


class _Plotter:
    """Selects the rows of one `Plot`, assigns them to panels and lines, and draws them."""

    def __init__(self, comparison: Comparison, plot: Plot) -> None:
        self._plot = plot
        self._experiment = experiment = comparison.experiment
        unused_dimensions = [d for d in experiment.dimensions if d != plot.panels and d not in plot.only]
        default_x = (
            EPISODE_DIMENSION if experiment.episodes > 1 or not unused_dimensions else unused_dimensions[0]
        )
        self._x_dimension = plot.figure and (plot.against or default_x)
        self.rows = [row for row in comparison.rows if plot.is_selected(row.coordinates)]
        if EPISODE_DIMENSION not in (self._x_dimension, plot.panels, *plot.only):
            self.rows = [row for row in self.rows if row.episode == experiment.episodes]
        self._line_dimensions = [
            key
            for key in (*experiment.dimensions, EPISODE_DIMENSION)
            if key not in (self._x_dimension, plot.panels)
            and len({row.coordinates[key] for row in self.rows}) > 1
        ]
        self._rows_by_panel = _group_rows(
            self.rows, lambda row: self._format_label(row, [plot.panels] if plot.panels else [])
        )
        self._line_styles = _assign_line_styles(map(self._format_line_label, self.rows))
        self._time_unit = choose_time_unit(max((row.runs[0]["duration"] for row in self.rows), default=0))

    def _format_label(self, row: ResultRow, dimensions: Iterable[str]) -> str:
        return self._experiment.format_coordinates({key: row.coordinates[key] for key in dimensions})

    def _format_line_label(self, row: ResultRow) -> str:
        return self._format_label(row, self._line_dimensions)

    def draw_figure(self) -> Figure | None:
        """Return the figure, or None if it has no data or exceeds MAX_LINES, MAX_PANELS or MAX_BARS."""
        if not self.rows or len(self._line_styles) > MAX_LINES or len(self._rows_by_panel) > MAX_PANELS:
            return None
        if self._plot.figure and self._x_dimension:
            return self._draw_metric(self._plot.figure, self._x_dimension)
        return (
            self._draw_q_values()
            if self._plot.series == "q-values"
            else self._draw_series(str(self._plot.series))
        )

    def _draw_metric(self, metric: str, x_dimension: str) -> Figure | None:
        """Draw `metric` as lines if `x_dimension` has three or more values, all numeric, and else as bars."""
        x_values = list(dict.fromkeys(row.coordinates[x_dimension] for row in self.rows))
        is_numeric = len(x_values) > 2 and all(value.replace(".", "", 1).isdecimal() for value in x_values)
        bar_count = 0 if is_numeric else len(x_values) * len(self._line_styles)
        if bar_count > MAX_BARS:
            return None
        title, kind = METRICS[metric]
        unit, suffix = _choose_unit(kind, max(row.estimate_metric(metric).mean or 0 for row in self.rows))
        max_columns = 1 if bar_count > 24 else 3
        figure, panels = _create_panels(list(self._rows_by_panel), max_columns, is_wide=bar_count > 12)
        handles: dict[str, Any] = {}
        for panel, panel_rows in zip(panels, self._rows_by_panel.values(), strict=True):
            for label, rows in _group_rows(panel_rows, self._format_line_label).items():
                if is_numeric:
                    rows.sort(key=lambda row: float(row.coordinates[x_dimension]))
                means, errors = _to_error_bars([row.estimate_metric(metric) for row in rows], unit)
                style, bar_width = self._line_styles[label], 0.8 / len(self._line_styles)
                if is_numeric:
                    x = [float(row.coordinates[x_dimension]) for row in rows]
                    handles[label] = panel.errorbar(x, means, errors, capsize=2, elinewidth=0.7, **style)
                else:
                    offset = (list(self._line_styles).index(label) + 0.5) * bar_width - 0.4
                    handles[label] = panel.bar(
                        [x_values.index(row.coordinates[x_dimension]) + offset for row in rows],
                        means,
                        bar_width * 0.9,
                        yerr=errors,
                        color=style["color"],
                        error_kw={"lw": 0.7, "capsize": 1.5},
                    )
            if not is_numeric:
                max_characters = 13 * figure.get_figwidth() / min(max_columns, len(panels))
                should_rotate = max(map(len, x_values)) * len(x_values) > max_characters
                tick_style: Any = {"rotation": 30, "ha": "right"} if should_rotate else {}
                panel.set_xticks(range(len(x_values)), x_values, **tick_style)
            elif x_dimension == EPISODE_DIMENSION:
                panel.locator_params(axis="x", integer=True)
        panels[0].set_ylim(0, min(panels[0].get_ylim()[1], 105 if kind == "share" else math.inf))
        return _add_labels(figure, self._experiment.get_label(x_dimension), title + suffix, handles)

    def _draw_curve(
        self, panel: Axes, row: ResultRow, series: str, unit: float, style: dict[str, Any], has_band: bool
    ) -> Any:
        """Draw the mean of `series` over the seeds, with a confidence band if `has_band`. Return the line."""
        curves = [run["series"][series] for run in row.runs if series in run["series"]]
        means, errors = _to_error_bars([estimate_mean(values) for values in zip(*curves, strict=True)], unit)
        x = np.linspace(0, row.runs[0]["duration"] / self._time_unit[0], len(means) + 1)[1:]
        if has_band:
            panel.fill_between(
                x, means - errors, means + errors, color=style["color"], alpha=0.15, linewidth=0
            )
        panel.set_xlim(0, max(x[-1], panel.get_xlim()[1] if panel.lines else 0))
        # A point between two NaN gaps is visible only if it has a marker.
        return panel.plot(
            x, means, markevery=1 if np.isnan(means[-len(means) // 2 :]).any() else 10, **style
        )[0]

    def _draw_series(self, series: str) -> Figure | None:
        """Draw the time series named `series`. Return None if no run has a value for it."""
        values = [
            v for row in self.rows for run in row.runs for v in run["series"].get(series, ()) if v is not None
        ]
        if not values:
            return None
        unit, suffix = _choose_unit("seconds" if series == "latency" else "count", max(values))
        figure, panels = _create_panels(list(self._rows_by_panel))
        handles = {
            self._format_line_label(row): self._draw_curve(
                panel, row, series, unit, self._line_styles[self._format_line_label(row)], has_band=True
            )
            for panel, rows in zip(panels, self._rows_by_panel.values(), strict=True)
            for row in rows
            if any(series in run["series"] for run in row.runs)
        }
        if series != "reward":
            panels[0].set_ylim(bottom=0)
        return _add_labels(figure, f"Time ({self._time_unit[1]})", _SERIES_LABELS[series] + suffix, handles)

    def _draw_q_values(self) -> Figure | None:
        """Draw one panel per case and state, with one line per action."""
        curves_by_panel: dict[str, list[tuple[ResultRow, str, str]]] = defaultdict(list)
        for row in self.rows:
            for key in sorted({key for run in row.runs for key in run["series"] if "/" in key}):
                state, _, action = key.partition("/")
                curves_by_panel[f"{row.case.name}\n{expand_abbreviation(state)}"].append((row, key, action))
        if not 0 < len(curves_by_panel) <= MAX_PANELS:
            return None
        styles = _assign_line_styles(sorted(a for curves in curves_by_panel.values() for *_, a in curves))
        figure, panels = _create_panels(list(curves_by_panel), 4)
        handles = {
            action: self._draw_curve(panel, row, key, 1, styles[action], has_band=False)
            for panel, curves in zip(panels, curves_by_panel.values(), strict=True)
            for row, key, action in curves
        }
        # Abbreviations are spelled out in a footnote, since long labels would leave the legend one column.
        figure.supxlabel(
            "; ".join(label for a in styles if (label := expand_abbreviation(a)) != a), fontsize=7
        )
        return _add_labels(
            figure, f"Time ({self._time_unit[1]})", "Q-value, node mean", dict(sorted(handles.items()))
        )


def _list_default_plots(experiment: Experiment) -> list[Plot]:
    """Return the plots of an experiment that defines none."""
    dimensions = list(experiment.dimensions)
    panels = dimensions[-1] if len(dimensions) + (experiment.episodes > 1) > 2 else None
    return [
        *(Plot(figure=metric, panels=panels) for metric in (*HEADLINE_METRICS, "dropped")),
        Plot(series="deliveries", panels=dimensions[-1] if len(dimensions) > 1 else None),
    ]


def list_plots(experiment: Experiment) -> dict[str, Plot]:
    """Return the experiment's plots, by the stem of their file names."""
    plots = enumerate(experiment.plots or _list_default_plots(experiment), 1)
    return {f"{number}-{plot.figure or plot.series}".replace("_", "-"): plot for number, plot in plots}


def save_plots(comparison: Comparison, directory: Path) -> tuple[list[SavedPlot], list[str]]:
    """Save each plot as SVG and PDF in `directory`. Return the saved plots and the titles of omitted ones."""
    saved_plots, omitted_titles = [], []
    directory.mkdir(exist_ok=True)
    with rc_context(_RC_PARAMS):
        for stem, plot in list_plots(comparison.experiment).items():
            title = (
                METRICS[plot.figure].title if plot.figure else f"{str(plot.series).capitalize()} over time"
            )
            plotter = _Plotter(comparison, plot)
            if (figure := plotter.draw_figure()) is None:
                omitted_titles.append(title)
                continue
            fixed_coordinates = {
                key: plotter.rows[0].coordinates[key]
                for key, v in plot.only.items()
                if not isinstance(v, list)
            }
            title = ": ".join(
                filter(None, [title, comparison.experiment.format_coordinates(fixed_coordinates)])
            )
            figure.savefig(directory / f"{stem}.svg", metadata={"Date": None})
            figure.savefig(directory / f"{stem}.pdf", metadata={"CreationDate": None})
            saved_plots.append(SavedPlot(title, stem, figure.get_figwidth() > 4))
    return saved_plots, omitted_titles
