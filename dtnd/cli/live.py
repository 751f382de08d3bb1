"""Shows a run's progress on standard error: a live view on a terminal, and plain lines otherwise."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from dtnd.scenario.network import Network
from dtnd.scenario.units import UNLIMITED, format_bytes, format_seconds
from dtnd.study.formatting import expand_abbreviation
from dtnd.testbed.run import Progress

_LINE_INTERVAL_S = 10.0
_STATE_STYLES = {"NC": "green", "PC": "yellow", "DC": "cyan", "C": "bold red", "down": "red", "paused": "red"}
_FIXED_LINE_COUNT = 11
"""The number of lines reserved for everything but the node and link rows."""


def _format_clock(seconds: float) -> str:
    """Format `seconds` as H:MM:SS."""
    total_s = int(max(0, seconds))
    return f"{total_s // 3600}:{total_s // 60 % 60:02}:{total_s % 60:02}"


def _format_totals(progress: Progress) -> str:
    """Return the network-wide bundle counts, and up to three nodes that are down or paused."""
    statuses = progress.nodes.values()
    offered, delivered = (
        sum(status["traffic"][key] for status in statuses) for key in ("offered", "delivered")
    )
    stored = sum(status["buffer"]["bundles"] for status in statuses)
    faults = "".join(f"; {name} is {state}" for name, state in list(progress.fault_states.items())[:3])
    return f"{offered} offered, {delivered} delivered, {stored} stored{faults}"


def _create_table(left_columns: list[str], right_columns: list[str], omitted_count: int) -> Table:
    """Return an empty table with left- and right-justified columns, captioned with `omitted_count`."""
    caption = f"and {omitted_count} more" if omitted_count else None
    table = Table(box=None, header_style="dim", pad_edge=False, caption=caption)
    for title in left_columns + right_columns:
        table.add_column(title, justify="left" if title in left_columns else "right", no_wrap=True)
    return table


def _build_node_table(progress: Progress, max_rows: int) -> Table:
    """Return one row per node, or the `max_rows` nodes that store the most bytes."""
    rows = list(progress.nodes.items())
    if len(rows) > max_rows:
        rows.sort(key=lambda row: -row[1]["buffer"]["used_bytes"])
    table = _create_table(
        ["node", "state", "buffer"], ["", "bundles", "offered", "delivered"], len(rows[max_rows:])
    )
    for name, status in rows[:max_rows]:
        used_bytes, capacity = status["buffer"]["used_bytes"], status["buffer"]["capacity_bytes"] or UNLIMITED
        state = progress.fault_states.get(name) or status["congestion"]["state"] or "-"
        table.add_row(
            Text(name),
            Text(state, _STATE_STYLES.get(state, "")),
            ProgressBar(capacity, used_bytes, width=16, complete_style="blue", finished_style="red"),
            f"{format_bytes(used_bytes)} / {format_bytes(capacity)}",
            str(status["buffer"]["bundles"]),
            str(status["traffic"]["offered"]),
            str(status["traffic"]["delivered"]),
        )
    return table


def _build_state_legend(progress: Progress) -> Text:
    """Spell out the current congestion states, whose full names would not fit the table in 80 columns."""
    states = {status["congestion"]["state"] for status in progress.nodes.values()}
    return Text(", ".join(expand_abbreviation(state) for state in _STATE_STYLES if state in states), "dim")


def _build_link_table(network: Network, progress: Progress, max_rows: int) -> Table:
    """Return one row per link, or the `max_rows` links whose contacts start first.

    The two directions of a link share a row if their current or next contacts coincide.
    """
    now = max(0.0, progress.time)
    rows: dict[tuple[frozenset[str], float, float], list[dict[str, Any]]] = {}
    for link in progress.links:
        window = network.actual[network.nodes[link["from"]].id, network.nodes[link["to"]].id].get_next_window(
            now
        )
        start, end = window[:2] if window else (math.inf, math.inf)
        rows.setdefault((frozenset((link["from"], link["to"])), start, end), []).append(link)
    ordered_rows = (
        list(rows.items()) if len(rows) <= max_rows else sorted(rows.items(), key=lambda row: row[0][1])
    )
    table = _create_table(
        ["link", "contact"], ["delay", "measured", "packets", "lost"], len(ordered_rows[max_rows:])
    )
    for (_, start, end), links in ordered_rows[:max_rows]:
        if start <= now:
            contact = Text("up" if end == math.inf else f"up for {_format_clock(end - now)}", "bold green")
        else:
            contact = Text("down" if start == math.inf else f"opens in {_format_clock(start - now)}", "dim")
        busiest_link = max(links, key=lambda link: link["packets"])
        table.add_row(
            Text(f"{links[0]['from']} {'-' if len(links) > 1 else '>'} {links[0]['to']}"),
            contact,
            format_seconds(busiest_link["planned_delay_s"]),
            "-"
            if busiest_link["measured_delay_s"] is None
            else format_seconds(busiest_link["measured_delay_s"]),
            *(str(sum(link[counter] for link in links)) for counter in ("packets", "lost")),
        )
    return table


def render_view(network: Network, backend: str, progress: Progress, height: int) -> RenderableType:
    """Return one frame of the live view, with as many nodes and links as fit in `height` lines."""
    shaper = f" ({progress.shaper})" if progress.shaper else ""
    title = Text.assemble(
        (network.name, "bold"), f" on {backend}{shaper} at speed {network.scenario.speed:g}"
    )
    clock = Table.grid(padding=(0, 2))
    clock.add_row(
        ProgressBar(network.duration, max(0.0, progress.time), width=20),
        f"{_format_clock(progress.time)} / {_format_clock(network.duration)}",
        progress.activity or _format_totals(progress),
    )
    if not progress.nodes:
        return Group(title, clock)
    max_rows = max(2, height - _FIXED_LINE_COUNT)
    node_row_count = min(len(progress.nodes), max_rows // 2)
    return Group(
        title,
        clock,
        "",
        _build_node_table(progress, node_row_count),
        _build_state_legend(progress),
        "",
        _build_link_table(network, progress, max_rows - node_row_count),
    )


def _create_line_printer(network: Network, console: Console) -> Callable[[Progress], None]:
    """Return a callback that prints each new activity, and otherwise the totals every `_LINE_INTERVAL_S`."""
    last_activity = ""
    next_line_time = 0.0

    def print_progress(progress: Progress) -> None:
        nonlocal last_activity, next_line_time
        if progress.activity and progress.activity != last_activity:
            console.out(progress.activity)
        elif not progress.activity and time.monotonic() >= next_line_time:
            next_line_time = time.monotonic() + _LINE_INTERVAL_S
            console.out(
                f"{_format_clock(progress.time)} / {_format_clock(network.duration)}  "
                + _format_totals(progress)
            )
        last_activity = progress.activity

    return print_progress


@contextmanager
def open_live_view(network: Network, backend: str) -> Iterator[Callable[[Progress], None]]:
    """Yield the callback that displays each `Progress` update of a run."""
    console = Console(stderr=True, highlight=False)
    if not console.is_interactive:
        yield _create_line_printer(network, console)
        return
    # The runner forks, so there must be no refresh thread.
    with Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False) as live:
        yield lambda progress: live.update(
            render_view(network, backend, progress, console.height), refresh=True
        )
