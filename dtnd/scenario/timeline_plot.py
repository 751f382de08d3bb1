"""`dtnd plan show`: draws a contact plan's timelines as text or as an image."""

import math
from pathlib import Path

from dtnd.errors import UserError, format_suggestion
from dtnd.scenario.formats.contact_file import ContactFile, get_natural_sort_key
from dtnd.scenario.plan import Timeline
from dtnd.scenario.units import format_seconds

MAX_IMAGE_ROWS = 400
_MAX_PERIODS = 1000
_SHADES = "░▒▓"

Rows = list[tuple[str, Timeline]]
"""The label and timeline of each row."""


def build_rows(file: ContactFile, nodes: list[str]) -> Rows:
    """Return a row for each direction, or one for both if their contact times are equal.

    If `nodes` is not empty, return only the links of those nodes.
    """
    for name in nodes:
        if name not in file.nodes:
            raise file.build_error(0, f"there is no node '{name}'; {format_suggestion(name, file.nodes)}")
    timelines = {
        ends: Timeline(windows, file.repeat)
        for ends, windows in file.get_windows_by_direction().items()
        if not nodes or ends[0] in nodes or ends[1] in nodes
    }
    result = []
    for a, b in sorted(
        timelines, key=lambda ends: (get_natural_sort_key(ends[0]), get_natural_sort_key(ends[1]))
    ):
        forward, reverse = timelines[a, b], timelines.get((b, a))
        if reverse is None or [w[:2] for w in forward.windows] != [w[:2] for w in reverse.windows]:
            result.append((f"{a} -> {b}", forward))
        elif get_natural_sort_key(a) < get_natural_sort_key(b):
            result.append((f"{a} <-> {b}", forward))
    return result


def _clip_windows(timeline: Timeline, start: float, end: float) -> list[tuple[float, float]]:
    """Return the (start, end) of each window, clipped to `[start, end)`."""
    if timeline.period and (end - start) / timeline.period > _MAX_PERIODS:
        raise UserError(
            f"the plan repeats over {_MAX_PERIODS} times in that interval; give an earlier --until"
        )
    return [(max(start, w.start), min(end, w.end)) for w in timeline.iter_windows_between(start, end)]


def _render_bar(timeline: Timeline, start: float, end: float, width: int) -> str:
    """Return `width` characters, shaded by the fraction of time that the link is up.

    Every contact is visible.
    """
    coverage, scale = [0.0] * width, width / (end - start)
    for window_start, window_end in _clip_windows(timeline, start, end):
        left, right = (window_start - start) * scale, (window_end - start) * scale
        for cell in range(int(left), min(width, math.ceil(right))):
            coverage[cell] += min(right, cell + 1) - max(left, cell)
    return "".join(
        "█" if fraction > 0.999 else _SHADES[int(fraction * 3)] if fraction > 1e-9 else "·"
        for fraction in coverage
    )


def render_text(timeline_rows: Rows, start: float, end: float, column_count: int) -> str:
    """Draw the interval from `start` to `end` seconds, with a time axis, in `column_count` columns."""
    label_width = max((len(label) for label, _ in timeline_rows), default=0)
    width = max(20, column_count - label_width - 2)
    axis = format_seconds(start).ljust(width // 2) + format_seconds((start + end) / 2)
    lines = [f"{'':{label_width}} {axis} {format_seconds(end):>{max(1, width - len(axis) - 1)}}"]
    return "\n".join(
        lines
        + [
            f"{label:{label_width}} {_render_bar(timeline, start, end, width)}"
            for label, timeline in timeline_rows
        ]
    )


def save_image(timeline_rows: Rows, start: float, end: float, title: str, path: Path) -> None:
    """Draw the interval from `start` to `end` seconds to the PNG, SVG or PDF file `path`."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"{path}: an image's name must end in .png, .svg or .pdf")
    if len(timeline_rows) > MAX_IMAGE_ROWS:
        raise UserError(f"an image may have at most {MAX_IMAGE_ROWS} rows; lower --rows")
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise UserError("images need matplotlib; install it with: pip install 'dtnd[study]'") from None
    units = ((86_400, "days"), (3600, "hours"), (1, "seconds"))
    unit_s, unit = next((unit_s, unit) for unit_s, unit in units if end - start >= 3 * unit_s or unit_s == 1)
    figure = Figure(figsize=(11, 1.4 + 0.24 * len(timeline_rows)), layout="constrained")
    axes = figure.subplots()
    for row, (_, timeline) in enumerate(timeline_rows):
        bars = [
            (window_start / unit_s, (window_end - window_start) / unit_s)
            for window_start, window_end in _clip_windows(timeline, start, end)
        ]
        axes.broken_barh(bars, (row - 0.35, 0.7), color="#2b6cb0", linewidth=0.3)
    axes.set_yticks(range(len(timeline_rows)), [label for label, _ in timeline_rows])
    axes.set(
        xlim=(start / unit_s, end / unit_s), ylim=(len(timeline_rows) - 0.4, -0.6), xlabel=f"time ({unit})"
    )
    axes.set_title(title, parse_math=False)
    axes.grid(axis="x", alpha=0.3)
    figure.savefig(path, dpi=120)
