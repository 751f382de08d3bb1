"""`ContactFile`, which every reader fills and every writer consumes: a file's contacts and warnings."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dtnd.errors import UserError
from dtnd.scenario.model import MAX_NODE_ID, MAX_NODES, NAME_PATTERN, NAME_RULE, PlanFile
from dtnd.scenario.plan import Window

MAX_ENTRIES = 5_000_000
"""The limit on lines in a text format, or on objects in JSON."""
MIN_UNIX_TIME_S = 1e9
"""If a plan's first contact is later than this (31 years), its times are taken as Unix times."""

_SPREADSHEET_ERROR = re.compile(r"#(?:REF!|N/A|DIV/0!|VALUE!|NAME\?|NUM!)")

NamePair = tuple[str, str]
"""One direction of a link: the sender's name and the receiver's."""


class Track(NamedTuple):
    """The contacts of one direction of one link, and the line number of each."""

    windows: list[Window]
    lines: list[int]


def parse_number(text: str, description: str) -> float:
    """Parse a finite, non-negative decimal. Raise ValueError, naming it by `description`, if invalid."""
    try:
        value = float(text)
    except ValueError:
        hint = "write it with a decimal point and no separators" if "," in text else "write a number"
        raise ValueError(f"cannot read the {description} {text!r:.40}; {hint}") from None
    if not 0 <= value < math.inf:
        raise ValueError(f"the {description} {text!r:.40} must be finite and not negative")
    return value


def format_number(value: float) -> str:
    """Return the shortest text that parses as exactly `value`."""
    return repr(value).removesuffix(".0")


def format_list(items: Sequence[object], max_count: int) -> str:
    """Join the first `max_count` of `items` with commas, and count the rest."""
    suffix = f" and {len(items) - max_count} more" if len(items) > max_count else ""
    return ", ".join(map(str, items[:max_count])) + suffix


def strip_number(name: str) -> str:
    """Return `name` without its trailing digits."""
    return name.rstrip("0123456789")


def get_natural_sort_key(name: str) -> tuple[str, int, str]:
    """Return a sort key that orders n2 before n10."""
    stem = strip_number(name)
    return stem, int(name[len(stem) :] or -1), name


def _merge_windows(windows: list[Window]) -> list[Window]:
    """Return the union of `windows`. A merged window keeps the parameters of its earliest part."""
    merged: list[Window] = []
    for window in sorted(windows):
        if not merged or window.start > merged[-1].end:
            merged.append(window)
        elif window.end > merged[-1].end:
            merged[-1] = merged[-1]._replace(end=window.end)
    return merged


@dataclass
class ContactFile:
    """The contents of one plan or trace file. `line` parameters count from 1; 0 means the entire file."""

    name: str
    format: str
    options: PlanFile
    messages_only: bool = False
    """Whether to skip connections: `[plan]` and `[[traffic]]` may name the same ONE event file."""
    current_line: int = 0
    """The line that `iter_fields` yielded last, to which a reader's ValueError refers."""
    tracks: dict[tuple[str, str, str], Track] = field(default_factory=dict)
    """Contacts by sender, receiver and the label that distinguishes parallel links."""
    nodes: dict[str, int] = field(default_factory=dict)
    """The line number of each node's first occurrence, by name."""
    ids: dict[str, int] = field(default_factory=dict)
    """The ipn numbers that the file specifies, by node name."""
    messages: list[tuple[float, str, str, str, int]] = field(default_factory=list)
    """Each message's time, id, source, destination and size."""
    ignored_lines: set[int] = field(default_factory=set)
    """Lines whose contacts are counted but never occur, because the format's own tool would ignore them."""
    is_symmetric: bool = False
    """Whether each contact opens the link in both directions, as a sighting in a trace does."""
    repeat: float | None = None
    epoch: float | None = None
    """The Unix time of time zero, where the file has absolute times."""
    findings: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    """The line numbers to which each warning text applies."""
    location_unit: str = "line"
    """What the numbers in `findings` count: "line", or "contact" if lines cannot be determined."""
    inherited_warnings: list[str] = field(default_factory=list)
    """Warnings about the other files from which this plan was built."""
    used_options: set[str] = field(default_factory=set)
    """The keys of `options` that supplied a value which the file lacks."""

    def build_error(self, line: int, cause: object) -> UserError:
        """Return, without raising it, an error that names the file, `line` and `cause`."""
        return UserError(
            f"{self.name}: {self.location_unit} {line}: {cause}" if line else f"{self.name}: {cause}"
        )

    def add_warning(self, line: int, finding: str) -> None:
        self.findings[finding].append(line)

    @property
    def warnings(self) -> list[str]:
        """One message for each distinct finding, with its first line numbers."""
        warnings = list(self.inherited_warnings)
        for finding, finding_lines in self.findings.items():
            lines = sorted(set(finding_lines) - {0})
            location = f"{self.location_unit}{'s' * (len(lines) > 1)} {format_list(lines, 6)}"
            warnings.append(f"{self.name}: {location}: {finding}" if lines else f"{self.name}: {finding}")
        return warnings

    def check_entry_count(self, entry_count: int, entry_kind: str) -> None:
        """Raise UserError if `entry_count` exceeds MAX_ENTRIES."""
        if entry_count > MAX_ENTRIES:
            raise self.build_error(
                0, f"has {entry_count:,} {entry_kind}, and the limit is {MAX_ENTRIES:,}; split the plan"
            )

    def split_lines(self, text: str) -> list[str]:
        """Return the lines of `text`.

        Raise UserError if there are too many, or one starts with `#REF!` or similar.
        """
        self.check_entry_count(text.count("\n"), "lines")
        # A spreadsheet error value would parse as a comment, and its row would be dropped silently.
        for error in _SPREADSHEET_ERROR.finditer(text):
            if error.start() == 0 or text[error.start() - 1] == "\n":
                line = text.count("\n", 0, error.start()) + 1
                raise self.build_error(line, f"starts with a spreadsheet error, {error[0]}; fix that cell")
        return text.split("\n")

    def iter_fields(self, text: str) -> Iterator[tuple[int, list[str]]]:
        """Yield the number and whitespace-separated fields of each non-empty line, without `#` comments."""
        for line, content in enumerate(self.split_lines(text), 1):
            if fields := (content.partition("#")[0] if "#" in content else content).split():
                self.current_line = line
                yield line, fields

    def add_nodes(self, line: int, *names: str) -> None:
        """Register each new node in `names`. Raise UserError for an invalid name or too many nodes."""
        for name in names:
            if name not in self.nodes:
                if not re.fullmatch(NAME_PATTERN, name):
                    raise self.build_error(line, f"{name!r:.70} cannot name a node; {NAME_RULE}")
                if len(self.nodes) >= MAX_NODES:
                    raise self.build_error(line, f"more than {MAX_NODES:,} nodes, which is the limit")
                self.nodes[name] = line

    def add_contact(self, line: int, sender: str, receiver: str, window: Window, label: str = "") -> None:
        """Append `window` to the track from `sender` to `receiver`, and register both nodes."""
        if track := self.tracks.get((sender, receiver, label)):
            track[0].append(window)
            track[1].append(line)
        else:
            self.add_nodes(line, sender, receiver)
            self.tracks[sender, receiver, label] = Track([window], [line])

    def apply_min_duration(self, line: int, window: Window) -> Window | None:
        """Return a trace's `window` extended to `min_duration`.

        Warn and return None if it is reversed or empty.
        """
        self.used_options.add("min_duration")
        if window.end < window.start:
            self.add_warning(line, "the contact ends before it starts, so it is ignored")
            return None
        if (end := window.start + (self.options.min_duration or 0)) > window.end:
            return window._replace(end=end)
        if window.end == window.start:
            self.add_warning(
                line, "a contact of zero length is ignored; plan.min_duration or --min-duration keeps it"
            )
            return None
        return window

    def use_default_rate(self, line: int = 0) -> float:
        """Return the `rate` option in bit/s and mark it as used. If it is unset, warn and return infinity."""
        self.used_options.add("rate")
        if self.options.rate is None:
            self.add_warning(
                line, "no rate is specified, so it is unlimited; set one with plan.rate or --rate"
            )
        return self.options.rate or math.inf

    def use_default_delay(self) -> float:
        """Return the `delay` option in seconds, or 0, and mark it as used."""
        self.used_options.add("delay")
        return self.options.delay or 0.0

    def use_default_loss(self) -> float:
        """Return the `loss` option, or 0, and mark it as used."""
        self.used_options.add("loss")
        return self.options.loss or 0.0

    def convert_unix_time(self, unix_time: float) -> float:
        """Return `unix_time` as seconds since the `epoch` option.

        Without that option, return it unchanged: all times are shifted later, once the earliest is known.
        """
        if self.options.epoch is None:
            return unix_time
        self.epoch = self.options.epoch.timestamp()
        return unix_time - self.epoch

    def assign_numeric_ids(self) -> None:
        """Set `ids` for the nodes whose names are valid ipn numbers."""
        numeric = (name for name in self.nodes if name.isdecimal() and name == str(int(name)))
        self.ids = {name: int(name) for name in numeric if 0 < int(name) <= MAX_NODE_ID}

    def iter_windows(self) -> Iterable[Window]:
        return (window for track in self.tracks.values() for window in track.windows)

    @property
    def last_time(self) -> float:
        """The time at which the last contact starts or ends, in seconds."""
        return max((w.end if w.end < math.inf else w.start for w in self.iter_windows()), default=0.0)

    def get_usable_tracks(self) -> dict[tuple[str, str, str], list[Window]]:
        """Return each track's windows without the ignored lines, mirrored and merged if `is_symmetric`."""
        tracks: dict[tuple[str, str, str], list[Window]] = {}
        for key, (windows, lines) in self.tracks.items():
            if ignored_lines := self.ignored_lines:
                windows = [w for w, line in zip(windows, lines, strict=True) if line not in ignored_lines]
            if windows:
                tracks[key] = windows
        if not self.is_symmetric:
            return tracks
        combined = {key: tracks[key] + tracks.get((key[1], key[0], key[2]), []) for key in tracks}
        return {
            key: _merge_windows(windows)
            for (a, b, label), windows in combined.items()
            for key in ((a, b, label), (b, a, label))
        }

    def get_windows_by_direction(self) -> dict[NamePair, list[Window]]:
        """Return the usable windows by direction, with parallel links joined and self-contacts omitted."""
        directions: dict[NamePair, list[Window]] = {}
        for (sender, receiver, _), windows in self.get_usable_tracks().items():
            if sender != receiver:
                ends = sender, receiver
                directions[ends] = directions[ends] + windows if ends in directions else windows
        return directions
