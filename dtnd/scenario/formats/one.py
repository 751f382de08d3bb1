"""The ONE simulator's external events: bidirectional connections and message creations."""

import math
from collections import defaultdict
from operator import itemgetter

from dtnd.scenario.formats.contact_file import ContactFile, parse_number, strip_number
from dtnd.scenario.plan import Window
from dtnd.scenario.units import UNLIMITED, parse_bytes

_ROUTING_EVENTS = {"S", "DE", "A", "DR", "R"}

_Event = tuple[float, bool, int]
"""A connection event: time, whether it is "up", and line number."""


def _parse_message(file: ContactFile, line: int, fields: list[str], line_by_id: dict[str, int]) -> None:
    """Add the message of a `TIME C ID FROM TO SIZE` line to `file`, and its id to `line_by_id`."""
    if len(fields) not in (6, 7):
        raise ValueError(f"has {len(fields)} values; write 'TIME C ID FROM TO SIZE'")
    time, (name, source, destination) = parse_number(fields[0], "time"), fields[2:5]
    if (size := parse_bytes(fields[5])) == UNLIMITED or (fields[5][-1].isdigit() and float(fields[5]) % 1):
        raise ValueError(f"the size {fields[5]!r:.40} is not an integer number of bytes")
    if line_by_id.setdefault(name, line) != line:
        raise ValueError(f"line {line_by_id[name]} has the id {name!r:.40} too; give each message its own")
    if len(fields) == 7 and parse_bytes(fields[6]):
        file.add_warning(line, "the response that the message asks for is not sent")
    file.add_nodes(line, source, destination)
    if source == destination:
        file.add_warning(line, "a message to its own source is ignored")
    else:
        file.messages.append((time, name, source, destination, size))


def _add_connections(file: ContactFile, events: dict[tuple[str, str, str], list[_Event]]) -> None:
    """Pair the up and down events of each (host, host, interface) into contacts in both directions."""
    link_parameters = file.use_default_rate(), file.use_default_delay(), file.use_default_loss()
    for (a, b, interface), changes in events.items():
        intervals: list[tuple[float, float, int]] = []
        up_time, up_line = 0.0, 0
        for time, is_up, line in sorted(changes, key=itemgetter(0)):
            if is_up == bool(up_line):
                state = "up" if is_up else "down"
                file.add_warning(line, f"'{state}' for a connection that is {state} already changes nothing")
            elif is_up:
                up_time, up_line = time, line
            else:
                intervals.append((up_time, time, up_line))
                up_line = 0
        for start, end, line in [*intervals, (up_time, math.inf, up_line)] if up_line else intervals:
            if window := file.apply_min_duration(line, Window(start, end, *link_parameters)):
                file.add_contact(line, a, b, window, interface)
                file.add_contact(line, b, a, window, interface)


def parse_plan(text: str, file: ContactFile) -> None:
    """Add the connections and messages in `text` to `file`. Raise ValueError for an invalid line."""
    events: dict[tuple[str, str, str], list[_Event]] = defaultdict(list)
    line_by_id: dict[str, int] = {}
    for line, fields in file.iter_fields(text):
        action = fields[1].upper() if len(fields) > 1 else ""
        if action == "CONN" and file.messages_only:
            continue
        if action == "CONN":
            state = fields[4].lower() if len(fields) in (5, 6) else ""
            if state not in ("up", "down"):
                raise ValueError("write 'TIME CONN HOST HOST up' or 'TIME CONN HOST HOST down'")
            a, b, interface = fields[2], fields[3], fields[5] if len(fields) == 6 else ""
            key = (a, b, interface) if a < b else (b, a, interface)
            if key not in events:
                file.add_nodes(line, a, b)
            events[key].append((parse_number(fields[0], "time"), state == "up", line))
        elif action == "C":
            _parse_message(file, line, fields, line_by_id)
        elif action in _ROUTING_EVENTS:
            file.add_warning(line, "events other than CONN and C are ignored: the routers decide those")
        elif fields[0][0].isdigit() or events or line_by_id:
            raise ValueError("not an event; write 'TIME CONN HOST HOST up' or 'TIME C ID FROM TO SIZE'")
        else:
            file.add_warning(line, "text before the first event is ignored")
    if events:
        _add_connections(file, events)
    host_by_number: dict[str, str] = {}
    for name, line in file.nodes.items():
        digits = name[len(strip_number(name)) :]
        if digits and host_by_number.setdefault(digits, name) != name:
            file.add_warning(
                line, "hosts such as p1 and 1, which ONE treats as one host, are separate nodes here"
            )
