"""`dtnd status`."""

import asyncio
from pathlib import Path
from typing import Any

from dtnd.cli import console, options
from dtnd.daemon.client import connect


async def _fetch_status(state_directory: Path) -> dict[str, Any]:
    async with connect(state_directory) as node:
        return await node.status()


def _format_next_contacts(neighbour: dict[str, Any]) -> str:
    intervals = [
        f"from {contact['start_s']:g} s on"
        if contact["end_s"] is None
        else f"{contact['start_s']:g} to {contact['end_s']:g} s"
        for contact in neighbour["next_contacts"]
    ]
    return ", ".join(intervals) or "none planned"


def _format_link_details(neighbour: dict[str, Any]) -> str:
    """Return whether the link is authenticated, followed by each problem that the node has detected."""
    details = ["keyed" if neighbour["keyed"] else "no key"]
    if neighbour["clock_differs"]:
        details.append(f"clock offset {neighbour['clock_offset_s']:+.1f} s")
    if neighbour["plan_differs"]:
        details.append("contact plan differs")
    if deferred_count := neighbour["gauges"].get("transfers_kept_back"):
        details.append(f"{deferred_count} too large or rejected: see the log")
    return ", ".join(details + [f"{count} {reason}" for reason, count in neighbour["rejected"].items()])


def _print_status_text(status: dict[str, Any]) -> None:
    from rich.console import Console
    from rich.table import Table

    from dtnd.scenario.units import format_bytes
    from dtnd.study.formatting import expand_abbreviation

    buffer, counters, congestion = status["buffer"], status["books"], status["congestion"]
    counter_names = ("created", "received", "forwarded", "delivered", "refused", "declined")
    fields = {
        "node": f"{status['name']} (ipn:{status['id']}) at {status['time_s']:.1f} s",
        "speed": f"{status['speed']:g}",
        "buffer": f"{format_bytes(buffer['used_bytes'])} of {format_bytes(buffer['capacity_bytes'])}, "
        f"{buffer['bundles']} bundles",
        "router": status["router"],
        "congestion": congestion["controller"]
        + (f", state {expand_abbreviation(congestion['state'])}" if congestion["state"] else ""),
        "bundles": ", ".join(f"{counters[name]} {name}" for name in counter_names),
        "dropped": ", ".join(f"{count} {reason}" for reason, count in counters["dropped"].items()) or "none",
    }
    if status["store"]["failure"]:
        fields["store error"] = status["store"]["failure"]
    rows = [*fields.items()] + [
        ("blocked", f"{entry['bundles']} bundles for {entry['destination']}: {entry['reason']}")
        for entry in status["blocked"]
    ]
    print("".join(f"{label:<12}{text}\n" for label, text in rows))
    table = Table("neighbour", "link", "free", "in flight", "next contacts", "", box=None, pad_edge=False)
    for neighbour in status["neighbours"]:
        table.add_row(
            f"{neighbour['name']} (ipn:{neighbour['id']})",
            "silent" if neighbour["silent"] else "up" if neighbour["up"] else "down",
            format_bytes(max(0, neighbour["free_bytes"])),
            format_bytes(neighbour["in_flight_bytes"]),
            _format_next_contacts(neighbour),
            _format_link_details(neighbour),
        )
    Console(markup=False, highlight=False).print(table)


def print_status(state_directory: options.StateDirectory, as_json: options.Json = False) -> None:
    """Show a node's buffer, neighbours, next contacts and congestion state."""
    (console.print_json if as_json else _print_status_text)(asyncio.run(_fetch_status(state_directory)))
