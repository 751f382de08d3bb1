"""Detects a plan file's format, parses it, and applies the checks common to all formats."""

import math
import re
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path

from dtnd.errors import format_suggestion
from dtnd.scenario.formats import ccp, csv_table, haggle, hdtn, ion, one
from dtnd.scenario.formats.contact_file import MIN_UNIX_TIME_S, ContactFile
from dtnd.scenario.gc_pause import pause_gc
from dtnd.scenario.model import PlanFile
from dtnd.scenario.text import read_text

READERS: dict[str, Callable[[str, ContactFile], None]] = {
    "ion": ion.parse_plan,
    "hdtn": hdtn.parse_plan,
    "ccp": ccp.parse_plan,
    "csv": csv_table.parse_plan,
    "one": one.parse_plan,
    "haggle": haggle.parse_plan,
}
_SAMPLE_LENGTH = 1_000_000
_MAX_UNIX_TIME_S = 2e11


def detect_format(text: str, suffix: str) -> str:
    """Return the format of `text`, judged by its content and the lower-case file `suffix`.

    ION and .ccp lines start alike but their rates differ by a factor of 8, so fields are counted.
    """
    sample = text[:_SAMPLE_LENGTH]

    def find_line(pattern: str) -> re.Match[str] | None:
        return re.search(r"^[ \t]*" + pattern.replace(" ", r"[ \t]+"), sample, re.IGNORECASE | re.MULTILINE)

    if suffix == ".json" or re.match(r"\s*(\{|\[\s*[{\]])", sample):
        return "hdtn"
    contact = find_line(r"a(?:dd)? contact ([^#\n]*)")
    if (
        (contact and len(contact[1].split()) >= 8)
        or suffix in (".ccp", ".ccm")
        or find_line("(a fixed|s loop) ")
    ):
        return "ccp"
    if contact or find_line("a range ") or suffix in (".ionrc", ".rc"):
        return "ion"
    if find_line(r"[-+\d.,e]+ (CONN|C) \S+ \S+ \S"):
        return "one"
    # A table with tabs and numbered nodes differs from a Haggle trace only in having a header.
    if find_line(r"\d+ \d+ [\d.]+ [\d.]+\s") and not find_line(
        r"[^\n]{0,200}\b(source|src|from|sender)\b[^\n]{0,40}\t"
    ):
        return "csv" if suffix in (".csv", ".tsv") else "haggle"
    return "csv"


def _filter_nodes(file: ContactFile, names: list[str]) -> None:
    """Remove from `file` every node that is not in `names`, with its contacts."""
    kept = set(names)
    if unknown := sorted(kept - file.nodes.keys()):
        raise file.build_error(
            0, f"has no node '{unknown[0]}' to keep; {format_suggestion(unknown[0], file.nodes)}"
        )
    file.nodes = {name: line for name, line in file.nodes.items() if name in kept}
    file.ids = {name: number for name, number in file.ids.items() if name in kept}
    file.tracks = {key: track for key, track in file.tracks.items() if kept.issuperset(key[:2])}


def _shift_to_epoch(file: ContactFile) -> None:
    """Convert absolute times to seconds since the `epoch` option, or else since the first contact."""

    def iter_start_times() -> Iterator[float]:
        return (w.start for w in file.iter_windows() if w.start or w.end < math.inf)

    if file.epoch is None and any(start < MIN_UNIX_TIME_S for start in iter_start_times()):
        return
    first_start, shift = min(iter_start_times(), default=0.0), 0.0
    if MIN_UNIX_TIME_S <= first_start < _MAX_UNIX_TIME_S and file.epoch is None:
        shift = file.epoch = file.options.epoch.timestamp() if file.options.epoch else first_start
        if not file.options.epoch:
            date = f"{datetime.fromtimestamp(first_start, UTC):%Y-%m-%dT%H:%M:%SZ}"
            file.add_warning(
                0, f"times are absolute; time zero is the first contact, {date}, unless you set an epoch"
            )
    elif first_start >= _MAX_UNIX_TIME_S:
        raise file.build_error(
            0, f"its first contact is at {first_start:.0f}; times must be seconds, not milliseconds"
        )
    if file.epoch is None:
        return
    file.used_options.add("epoch")
    for windows, lines in file.tracks.values():
        for index, window in enumerate(windows):
            if window.start < shift and window.end < math.inf:
                file.add_warning(lines[index], "the part of the contact before the epoch is ignored")
            start, end = (max(0.0, round(time - shift, 6)) for time in window[:2])
            windows[index] = window._replace(start=start, end=end)


def _check_contacts(file: ContactFile) -> None:
    """Warn about self-contacts and overlaps, and ignore contacts with no capacity.

    Raise UserError if two node names differ only in letter case.
    """
    for (sender, receiver, _), (windows, lines) in file.tracks.items():
        if sender == receiver:
            file.findings["a contact from a node to itself is not needed, and is ignored"] += lines
        if len(windows) == 1 and windows[0].start < windows[0].end and windows[0].rate:
            continue
        open_until = 0.0
        for (start, end, rate, _, _), line in sorted(zip(windows, lines, strict=True)):
            if end <= start or not rate:
                problem = (
                    "ends before it starts"
                    if end < start
                    else "has zero length"
                    if rate
                    else "has a rate of 0"
                )
                file.add_warning(line, f"the contact {problem}, so it has no capacity")
                file.ignored_lines.add(line)
            elif line not in file.ignored_lines:
                if start < open_until and not file.is_symmetric:
                    file.add_warning(
                        line, "the contact overlaps another of the same link; their rates add up"
                    )
                if end > open_until:
                    open_until = end
    spellings: dict[str, str] = {}
    for name, line in file.nodes.items():
        if (other_spelling := spellings.setdefault(name.lower(), name)) != name:
            raise file.build_error(
                line,
                f"'{name}' and '{other_spelling}' differ only in letter case; use one spelling for each node",
            )


def read_plan_file(
    path: Path, options: PlanFile, epoch: datetime | None = None, messages_only: bool = False
) -> ContactFile:
    """Read a plan or trace in any supported format. Raise UserError if it is invalid.

    `epoch` applies if `options` has none. With `messages_only`, read only the messages of a ONE event file.
    """
    text, explicit_options = read_text(path), options
    options = options.model_copy(update={"epoch": options.epoch or epoch})
    file = ContactFile(
        str(path), options.format or detect_format(text, path.suffix.lower()), options, messages_only
    )
    if "\0" in text:
        raise file.build_error(0, "not UTF-8 text; save the file as UTF-8")
    if not text or text.isspace():
        raise file.build_error(0, "the file is empty")
    with pause_gc():
        try:
            READERS[file.format](text, file)
        except ValueError as error:
            raise file.build_error(file.current_line, error) from None
        if file.format != "one":
            file.assign_numeric_ids()
        if options.only:
            _filter_nodes(file, options.only)
        _shift_to_epoch(file)
        _check_contacts(file)
    if not (messages_only or file.nodes):
        raise file.build_error(0, f"read as the format '{file.format}', it contains no contact")
    for key in ("rate", "delay", "loss", "min_duration", "epoch"):
        if getattr(explicit_options, key) is not None and key not in file.used_options:
            file.add_warning(0, f"the {key} option is not used: the file has its own, or needs none")
    return file
