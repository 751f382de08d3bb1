"""Validates the arguments of a send call, and builds the fields of its `send` frames."""

from collections.abc import Iterable
from typing import Any, TypedDict

from dtnd.errors import UserError, format_suggestion
from dtnd.wire import eid as eids
from dtnd.wire.reports import REQUEST_FLAGS

_PRIORITIES = "bulk", "normal", "urgent"


class SendOptions(TypedDict, total=False):
    """The keyword arguments of the send calls."""

    priority: str
    """bulk, normal or urgent."""
    source_service: int | str | None
    """The service of the source endpoint. The default is the destination's service."""
    timeout: float | None
    """The real seconds for which the call waits while the node is full, before it raises `Refused`."""
    report: Iterable[str]
    """The events for which status reports are requested: reception, forwarding, delivery, deletion."""
    report_to: str | None
    """The endpoint that receives status reports. The default is service 0 of this node."""
    fragment: bool
    """False forbids every node to fragment the bundle."""
    hop_limit: int | None


def build_send_request(
    node_number: int, node_name: str, eid: str, lifetime: float | str, options: SendOptions
) -> dict[str, Any]:
    """Return the fields common to the frames of one send from this node to `eid`.

    Raise TypeError for an unknown option, and UserError for an invalid value.
    """
    if unknown_options := options.keys() - SendOptions.__annotations__.keys():
        raise TypeError(f"'{unknown_options.pop()}' is not an option of send")
    destination, service = eids.parse_eid(eid), options.get("source_service")
    if isinstance(destination, str):
        source = f"dtn://{node_name}/{destination.split('/', 3)[3] if service is None else service}"
    else:
        source = f"ipn:{node_number}.{destination.service if service is None else parse_service(service)}"
    priority, events = options.get("priority", "normal"), options.get("report", ())
    if priority not in _PRIORITIES:
        raise UserError(f"priority '{priority}' is unknown; {format_suggestion(priority, _PRIORITIES)}")
    events = [events] if isinstance(events, str) else list(events)
    if unknown_events := [event for event in events if event not in REQUEST_FLAGS]:
        raise UserError(
            f"report event '{unknown_events[0]}' is unknown; "
            f"{format_suggestion(unknown_events[0], REQUEST_FLAGS)}"
        )
    if (hop_limit := options.get("hop_limit")) is not None and not 1 <= hop_limit <= 255:
        raise UserError(f"the hop limit is {hop_limit}, expected a value between 1 and 255")
    return {
        "op": "send",
        "destination": str(destination),
        "source": source,
        "follows": False,
        "lifetime": _parse_lifetime(lifetime),
        "priority": _PRIORITIES.index(priority),
        "timeout": options.get("timeout"),
        "fragment": options.get("fragment", True),
        "report": events,
        "report_to": options.get("report_to") or "",
        "hop_limit": hop_limit or 0,
    }


def parse_service(service: int | str) -> int:
    """Return the number of a service given by number or by name. Raise UserError if it is out of range."""
    number = eids.get_service_number(service) if isinstance(service, str) else service
    if not 0 <= number < 1 << 64:
        raise UserError(f"{service} is not a service number; use 0 to 2**64 - 1")
    return number


def _parse_lifetime(lifetime: float | str) -> float:
    """Return `lifetime` in seconds, rounded to milliseconds. Raise UserError if it is invalid."""
    try:
        if isinstance(lifetime, str):
            # Deferred, so that a client that passes numbers does not import the scenario package.
            from dtnd.scenario.units import parse_seconds

            lifetime = parse_seconds(lifetime)
        if not 0.001 <= lifetime <= 1e12:
            raise ValueError(f"{lifetime} s is not between a millisecond and 1e12 s")
    except ValueError as error:
        raise UserError(f"lifetime: {error}") from None
    return round(float(lifetime), 3)
