"""`dtnd plan check`: statistics and warnings about a contact plan."""

import heapq
import math
from collections import defaultdict
from typing import Any

from dtnd.scenario.formats.contact_file import ContactFile, format_list, get_natural_sort_key
from dtnd.scenario.plan import Timeline

MAX_SEARCH_STEPS = 500_000
"""The number of link directions that the reachability search may visit."""
MAX_LISTED_LINES = 1000

Outbound = dict[str, dict[str, Timeline]]


def _compute_arrival_times(outbound: Outbound, source: str, node_count: int) -> tuple[dict[str, float], int]:
    """Return the arrival time at each reachable node and the number of directions visited.

    This is Dijkstra's algorithm for a zero-size bundle created at `source` at time 0. It stops early once all
    `node_count` nodes are reached.
    """
    arrivals, heap, step_count = {source: 0.0}, [(0.0, source)], 1
    while heap and len(arrivals) < node_count:
        time, node = heapq.heappop(heap)
        if time > arrivals[node]:
            continue
        step_count += len(outbound[node])
        for neighbour, timeline in outbound[node].items():
            if window := timeline.get_next_window(time):
                arrival = max(time, window.start) + window.delay
                if arrival < arrivals.get(neighbour, math.inf):
                    arrivals[neighbour] = arrival
                    heapq.heappush(heap, (arrival, neighbour))
    return arrivals, step_count


def _warn_about_unreachable_nodes(file: ContactFile) -> None:
    """Add a warning to `file` for each node to which some other node has no route."""
    outbound: Outbound = defaultdict(dict)
    for (sender, receiver), windows in file.get_windows_by_direction().items():
        outbound[sender][receiver] = Timeline((w for w in windows if w.loss < 1), file.repeat)
    names = sorted(file.nodes, key=get_natural_sort_key)
    failed_sources: dict[str, list[str]] = defaultdict(list)
    total_step_count = 0
    for source_count, source in enumerate(names):
        if total_step_count > MAX_SEARCH_STEPS:
            file.add_warning(
                0, f"the plan is large, so routes were searched only from its first {source_count} nodes"
            )
            break
        arrivals, step_count = _compute_arrival_times(outbound, source, len(names))
        total_step_count += step_count + len(names)
        for name in file.nodes.keys() - arrivals.keys():
            failed_sources[name].append(source)
    unreachable = [name for name in names if name in failed_sources]
    for name in unreachable[:20]:
        sources_text = (
            "any other node"
            if len(failed_sources[name]) == len(names) - 1
            else format_list(failed_sources[name], 8)
        )
        file.add_warning(file.nodes[name], f"node {name} cannot be reached from {sources_text}")
    if unreachable[20:]:
        file.add_warning(
            0, f"these nodes are also unreachable from some others: {format_list(unreachable[20:], 8)}"
        )


def build_plan_report(file: ContactFile) -> dict[str, Any]:
    """Return the object that `dtnd plan check --json` prints, after adding reachability warnings to `file`.

    Contacts are counted as written, one per direction. Links that are always up are counted separately.
    """
    last_time = file.last_time
    finite_windows = [w for w in file.iter_windows() if w.start or w.end < math.inf]
    volume = math.fsum(
        w.rate / 8 * (min(w.end, last_time) - w.start)
        for w in finite_windows
        if min(w.end, last_time) > w.start
    )
    if file.tracks or not file.messages:
        _warn_about_unreachable_nodes(file)
    return {
        "file": file.name,
        "format": file.format,
        "nodes": len(file.nodes),
        "contacts": len(finite_windows),
        "permanent_links": sum(len(track.windows) for track in file.tracks.values()) - len(finite_windows),
        "volume_bytes": round(volume) if volume < math.inf else None,
        "last_end_s": last_time,
        "repeat_s": file.repeat,
        "messages": len(file.messages),
        "node_names": sorted(file.nodes, key=get_natural_sort_key),
        "warnings": file.warnings,
        "findings": [
            {"finding": finding, "lines": sorted(set(lines) - {0})[:MAX_LISTED_LINES]}
            for finding, lines in file.findings.items()
        ],
    }
