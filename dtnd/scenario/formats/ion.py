"""ION's ionrc commands (ionadmin, 4.1.3).

Rates are in bytes per second; delays are on separate range lines.
"""

import math
import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime
from difflib import get_close_matches
from functools import lru_cache
from itertools import pairwise
from operator import itemgetter

from dtnd.scenario.formats.contact_file import ContactFile, NamePair, Track, parse_number
from dtnd.scenario.formats.export import Export
from dtnd.scenario.model import MAX_NODE_ID
from dtnd.scenario.plan import Timeline, Window

_DATE = re.compile(r"(\d{4})/(\d\d?)/(\d\d?)-(\d\d?):(\d\d?):(\d\d?)")
_OCTAL_OR_HEX = re.compile(r"0[0-7]+|0[xX][0-9a-fA-F]{1,16}")
_VERBS = {"add": "a", "change": "c", "delete": "d"}
_IGNORED_COMMANDS = set("1smeilbhvwxtrg!?^q")
"""The commands of ionadmin and ION's other admin programs that do not change the plan."""
_SYNTAX = {
    ("a", "contact"): ((7, 8), "a contact START STOP FROM TO BYTES_PER_S [CONFIDENCE]"),
    ("a", "range"): ((7,), "a range START STOP FROM TO SECONDS"),
    ("c", "contact"): ((6, 7), "c contact START FROM TO BYTES_PER_S [CONFIDENCE]"),
    ("d", "contact"): ((5,), "d contact START FROM TO"),
    ("d", "range"): ((5,), "d range START FROM TO"),
}

_Entry = tuple[float, float, float, int]
"""A contact or range: start, stop, rate in bit/s or one-way light time, and line number."""


@lru_cache(maxsize=4096)
def _parse_node_name(field: str) -> str:
    if not (field.isdecimal() and len(field) < 20 and 0 < int(field) <= MAX_NODE_ID):
        raise ValueError(f"{field!r:.40} is not a node number; ION's are integers, here 1 to {MAX_NODE_ID}")
    return str(int(field))


class _CommandInterpreter:
    """Executes ionrc commands in order, as ionadmin does. `noun` parameters are "contact" or "range"."""

    def __init__(self, file: ContactFile) -> None:
        self.file = file
        self.reference_time, self.is_absolute = 0.0, False
        self.first_line_by_kind: dict[bool, int] = {}
        """The first line with an absolute time (key True), and with a relative time (key False)."""
        self.contacts: dict[NamePair, list[_Entry]] = defaultdict(list)
        self.ranges: dict[NamePair, list[_Entry]] = defaultdict(list)
        self.start_indexes: dict[tuple[str, NamePair], tuple[dict[float, list[int]], int]] = {}
        """For each noun and direction: entry positions by start time, and the number of entries indexed."""
        self.deleted_lines: set[int] = set()

    def add_warning(self, finding: str) -> None:
        self.file.add_warning(self.file.current_line, finding)

    def parse_integer(self, field: str, description: str) -> float:
        """Parse a decimal, octal or hexadecimal integer as ION does. A fraction is kept, with a warning."""
        if field.isdecimal() and field[0] != "0" and len(field) < 20:
            return float(field)
        if _OCTAL_OR_HEX.fullmatch(field):
            self.add_warning("a number with a leading 0 is read as octal or hexadecimal, as ION reads it")
            return float(int(field[:24], 16 if field[1] in "xX" else 8))
        value = parse_number(field, description)
        if not field.isdecimal():
            self.add_warning(
                "a non-integer number is read as written; ION would keep only its leading digits"
            )
        return value

    def resolve_time(self, field: str) -> tuple[float, bool]:
        """Return the time in `field`, +SECONDS or a date, and whether it derives from a date."""
        if field[0] == "+":
            return self.reference_time + self.parse_integer(field[1:], "time"), self.is_absolute
        if date := _DATE.fullmatch(field):
            year, month, day, hour, minute, second = map(int, date.groups())
            unix_time = datetime(year, month, day, hour, minute, second, tzinfo=UTC).timestamp()
            return self.file.convert_unix_time(unix_time), True
        if not field.replace(".", "", 1).isdecimal():
            raise ValueError(f"cannot read the time {field!r:.40}; write +SECONDS or yyyy/mm/dd-hh:mm:ss")
        self.add_warning("a time with no + is read as seconds; ION would reject it")
        return self.reference_time + parse_number(field, "time"), self.is_absolute

    def parse_time(self, field: str) -> float:
        """Return the time in `field` in seconds, and record whether it is absolute or relative."""
        time, is_absolute = self.resolve_time(field)
        self.first_line_by_kind.setdefault(is_absolute, self.file.current_line)
        return time

    def check_confidence(self, fields: list[str]) -> None:
        """Validate the optional confidence in `fields[0]`, and warn that a value below 1 is not applied."""
        value = parse_number(fields[0], "confidence") if fields else 1
        if value > 1:
            raise ValueError(
                f"the confidence {fields[0]} is above 1; is this a .ccp file? Then set that format"
            )
        if value < 1:
            self.add_warning("a confidence below 1 is not applied: the contact is planned, and happens")

    def add_entry(self, noun: str, fields: list[str]) -> None:
        """Execute `a contact` or `a range`."""
        ends = _parse_node_name(fields[4]), _parse_node_name(fields[5])
        if noun == "range":
            delay = self.parse_integer(fields[6], "range")
            self.ranges[ends].append(
                (self.parse_time(fields[2]), self.parse_time(fields[3]), delay, self.file.current_line)
            )
            return
        if ends not in self.contacts:
            self.file.add_nodes(self.file.current_line, *ends)
        if fields[2] == "0":
            self.add_warning("a hypothetical contact (start 0, with no +) has no capacity and is ignored")
        elif fields[2] != "-1":
            if len(fields) > 7:
                self.check_confidence(fields[7:])
            rate = 8 * self.parse_integer(fields[6], "rate")
            self.contacts[ends].append(
                (self.parse_time(fields[2]), self.parse_time(fields[3]), rate, self.file.current_line)
            )

    def find_entries(self, noun: str, field: str, ends: NamePair) -> tuple[list[_Entry], list[int]]:
        """Return the entries of direction `ends`, and the positions of those that start at time `field`.

        The field "*" matches every start time.
        """
        entries = (self.contacts if noun == "contact" else self.ranges)[ends]
        # Most files have no change commands, so the index is built lazily and incrementally.
        index, indexed_count = self.start_indexes.get((noun, ends), ({}, 0))
        for position in range(indexed_count, len(entries)):
            index.setdefault(entries[position][0], []).append(position)
        self.start_indexes[noun, ends] = ({} if field == "*" else index), len(entries)
        if field in ("0", "-1"):
            return entries, []
        positions = (
            [p for ps in index.values() for p in ps]
            if field == "*"
            else index.get(self.parse_time(field), [])
        )
        positions = [position for position in positions if entries[position][3] not in self.deleted_lines]
        if not positions:
            self.add_warning(f"there is no such {noun} to change or delete")
        return entries, positions

    def change_or_delete(self, verb: str, noun: str, fields: list[str]) -> None:
        """Execute `c contact`, `d contact` or `d range`."""
        if verb == "c" and fields[2] == "*":
            raise ValueError("a change needs the contact's start, not *")
        entries, positions = self.find_entries(
            noun, fields[2], (_parse_node_name(fields[3]), _parse_node_name(fields[4]))
        )
        if verb == "d":
            self.deleted_lines.update(entries[position][3] for position in positions)
        elif positions:
            self.check_confidence(fields[6:])
            start, stop, _, line = entries[positions[0]]
            entries[positions[0]] = start, stop, 8 * self.parse_integer(fields[5], "rate"), line

    def execute_command(self, fields: list[str]) -> None:
        """Execute one line. Raise ValueError if it is invalid."""
        verb, noun = fields[0].lower(), fields[1].lower() if len(fields) > 1 else ""
        verb = _VERBS.get(verb, verb)
        if syntax := _SYNTAX.get((verb, noun)):
            if len(fields) not in syntax[0]:
                raise ValueError(f"has {len(fields) - 2} values; write '{syntax[1]}'")
            if verb == "a":
                self.add_entry(noun, fields)
            else:
                self.change_or_delete(verb, noun, fields)
        elif verb[0] == "@":
            if verb != "@" or len(fields) != 2:
                raise ValueError("write '@ TIME', with a space after the @")
            self.reference_time, self.is_absolute = (0.0, False) if noun == "0" else self.resolve_time(noun)
        elif verb in _IGNORED_COMMANDS:
            if verb in "q^":
                self.add_warning("'q' and regions ('^') are not applied: every contact in the file is read")
        elif verb not in ("a", "c", "d"):
            if re.search(r"(contact|range)\W+[-+\d]", " ".join(fields), re.IGNORECASE) and len(fields) > 4:
                raise ValueError(f"{fields[0]!r:.40} is not a command; start the line with a, c, d or #")
            self.add_warning("not an ION command, so it is ignored")
        elif close_matches := get_close_matches(noun, ("contact", "range"), n=1, cutoff=0.75):
            raise ValueError(
                f"'{verb} {fields[1]}' is not a command of ION's; did you mean 'a {close_matches[0]}'?"
            )
        else:
            self.add_warning("a command for another of ION's programs is ignored")

    def resolve_overlaps(self, overlapping: list[_Entry], noun: str) -> list[_Entry]:
        """Return a disjoint subset of `overlapping`, preferring earlier lines, and warn about the rest."""
        kept: list[_Entry] = []
        for entry in sorted(overlapping, key=itemgetter(3)):
            start, stop, _, line = entry
            position = bisect_left(kept, (start,))
            if (position and kept[position - 1][1] > start) or (
                position < len(kept) and kept[position][0] < stop
            ):
                self.file.add_warning(
                    line, f"the {noun} overlaps an earlier line's, so it is ignored, as in ION"
                )
                if noun == "contact":
                    self.file.ignored_lines.add(line)
            else:
                kept.insert(position, entry)
        return kept

    def select_valid_entries(self, entries: list[_Entry], noun: str) -> list[_Entry]:
        """Return, in time order, the entries that ION keeps: non-empty and overlapping no earlier line."""
        kept: list[_Entry] = []
        overlapping: list[_Entry] = []
        group_end = -math.inf
        for entry in sorted(entries):
            if entry[1] <= entry[0]:
                if noun == "range":
                    self.file.add_warning(
                        entry[3], "the range does not end after its start, so it is ignored"
                    )
                continue
            if entry[0] >= group_end:
                kept += self.resolve_overlaps(overlapping, noun) if len(overlapping) > 1 else overlapping
                overlapping = []
            overlapping.append(entry)
            group_end = max(group_end, entry[1])
        return kept + self.resolve_overlaps(overlapping, noun)

    def find_delay(self, range_lists: list[list[_Entry]], start: float, line: int) -> float:
        """Return the one-way light time at `start` from the first of `range_lists` that covers it.

        If none does, warn about `line` and return the `delay` option, or else the nearest range's value.
        """
        nearby_ranges: list[_Entry] = []
        for ranges in range_lists:
            position = bisect_right(ranges, (start, math.inf))
            if position and ranges[position - 1][1] > start:
                return ranges[position - 1][2]
            nearby_ranges += ranges[max(0, position - 1) : position + 1]
        if self.file.options.delay is not None or not nearby_ranges:
            delay = self.file.use_default_delay()
            self.file.add_warning(
                line, f"the contact starts with no range in force; its delay is {delay:g} s"
            )
            return delay
        self.file.add_warning(
            line, "the contact starts with no range in force; the pair's nearest range is used"
        )
        return min(nearby_ranges, key=lambda entry: max(entry[0] - start, start - entry[1]))[2]

    def build_tracks(self) -> None:
        """Fill `file.tracks` with the remaining contacts and their delays, after the last command."""
        file, deleted_lines = self.file, self.deleted_lines
        if len(self.first_line_by_kind) == 2 and file.options.epoch is None:
            raise file.build_error(
                self.first_line_by_kind[True],
                f"has a date, but the +N on line {self.first_line_by_kind[False]} counts from ION's start; "
                "set that time with plan.epoch or --epoch, such as 2027-01-02T12:00:00Z",
            )
        ranges = {
            ends: self.select_valid_entries(
                [entry for entry in entries if entry[3] not in deleted_lines], "range"
            )
            for ends, entries in self.ranges.items()
        }
        loss = file.use_default_loss()
        for (sender, receiver), all_entries in self.contacts.items():
            entries = [entry for entry in all_entries if entry[3] not in deleted_lines]
            kept = self.select_valid_entries([entry for entry in entries if entry[2]], "contact")
            for previous_entry, entry in pairwise(kept):
                if previous_entry[1] == entry[0]:
                    file.add_warning(
                        max(previous_entry[3], entry[3]), "the contact touches another; ION would ignore it"
                    )
            # A range from the lower number to the higher is symmetric, unless the reverse has its own.
            pairs = [(sender, receiver), (receiver, sender)][: 1 + (int(receiver) < int(sender))]
            range_lists = [ranges[pair] for pair in pairs if pair in ranges]
            windows = [
                Window(start, stop, rate, self.find_delay(range_lists, start, line), loss)
                for start, stop, rate, line in entries
            ]
            if windows:
                file.tracks[sender, receiver, ""] = Track(windows, [entry[3] for entry in entries])


def parse_plan(text: str, file: ContactFile) -> None:
    """Add the contacts in `text` to `file`. Raise ValueError for an invalid line."""
    interpreter = _CommandInterpreter(file)
    for _, fields in file.iter_fields(text):
        interpreter.execute_command(fields)
    interpreter.build_tracks()


def _format_ranges(a: int, b: int, forward: list[Window], backward: list[Window]) -> Iterator[str]:
    """Yield the range commands for the windows from node `a` to `b` (`forward`) and from `b` to `a`.

    ION derives the reverse range from the forward one and accepts an override only for the same interval, so
    both directions are split at the same times.
    """
    spans: list[tuple[float, list[float]]] = []
    delays = [(forward or backward)[0].delay, (backward or forward)[0].delay]
    starts = sorted(
        (w.start, direction, w.delay) for direction, ws in enumerate((forward, backward)) for w in ws
    )
    for start, direction, delay in starts:
        delays = [delay, delays[1]] if direction == 0 else [delays[0], delay]
        if spans and spans[-1][0] == start:
            spans.pop()
        if not spans or spans[-1][1] != delays:
            spans.append((start, delays))
    stops = [start for start, _ in spans[1:]] + [max(w.end for w in forward + backward)]
    for (start, (forward_delay, backward_delay)), stop in zip(spans, stops, strict=True):
        yield f"a range +{start:.0f} +{stop:.0f} {a} {b} {forward_delay:.0f}"
        if backward_delay != forward_delay:
            yield f"a range +{start:.0f} +{stop:.0f} {b} {a} {backward_delay:.0f}"


def format_plan(export: Export) -> Iterator[str]:
    """Yield the lines of an ionrc file."""
    ids, directions = export.build_integer_plan()
    for pair, windows in directions.items():
        directions[pair] = Timeline(windows).windows
        if directions[pair] != sorted(windows):
            export.record_loss("overlapping contacts: they are split into segments whose rates add up")
    yield from (f"# ipn:{number} is {name}" for name, number in ids.items() if name != str(number))
    for (a, b), windows in sorted(directions.items()):
        backward = directions.get((b, a), [])
        if windows and (a <= b or not backward):
            yield from (
                _format_ranges(a, b, windows, backward) if a <= b else _format_ranges(b, a, backward, windows)
            )
    for (a, b), windows in sorted(directions.items()):
        previous = -1.0
        for start, end, rate, _, _ in windows:
            if start == previous:
                export.record_loss("contacts that touch: they are written, but ION ignores the later one")
            if rate == math.inf:
                export.record_loss("an unlimited rate: it is written as 1 Gbit/s")
                rate = 1e9
            elif rate % 8:
                export.record_loss("fractions of a byte per second: rates are rounded")
            previous = end
            yield f"a contact +{start:.0f} +{end:.0f} {a} {b} {max(1, round(rate / 8))}"
