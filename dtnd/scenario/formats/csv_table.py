"""Contact tables in CSV, in the CCSDS reference scenarios' or PONS's format, or saved by a spreadsheet."""

import csv
import math
import re
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from functools import lru_cache
from typing import NamedTuple
from unicodedata import normalize

from dtnd.scenario.formats.contact_file import ContactFile, format_number, parse_number
from dtnd.scenario.formats.export import Export
from dtnd.scenario.formats.spreadsheet_numbers import detect_decimal_mark, normalize_number
from dtnd.scenario.plan import Window
from dtnd.scenario.units import parse_rate, parse_seconds

HEADER = "source,destination,contact_start(s),contact_end(s),data_rate(bps),delay(s),link_type"
_DEFAULT_COLUMNS = ("source", "destination", "start", "end", "rate", "delay", "label")
_COLUMN_BY_ALIAS = {
    alias: column
    for column, aliases in {
        "source": "source src from sender node1 fromnode sourcenode",
        "destination": "destination dst dest to receiver node2 tonode destinationnode",
        "start": "contactstart start starttime begin tsstart",
        "end": "contactend end endtime stop stoptime tsend",
        "duration": "duration contactduration",
        "rate": "datarate rate bw bandwidth bitrate",
        "delay": "delay owlt latency",
        "loss": "loss",
        "label": "linktype label type link",
    }.items()
    for alias in aliases.split()
}
_TITLE = re.compile(r"(.*?)[\s_]*(?:[(\[]\s*(.*?)\s*[)\]]|[\s_]([^\s_()\[\]]+))")
_IPN = re.compile(r"ipn:(\d+)(?:\.\d+)?", re.IGNORECASE)
_DATE = re.compile(r"\s*\d{4}[-/]\d\d[-/]\d\d")
_OTHER_DATE = re.compile(r"\d/\d|\d:\d|\d\.\d\d?\.\d{4}")
_MAX_HEADER_LINES = 50


class _Layout(NamedTuple):
    delimiter: str
    header_line_count: int
    """The number of lines before the first contact."""
    column_indexes: dict[str, int]
    units: dict[str, str]
    column_count: int


def _parse_column_title(title: str) -> tuple[str | None, str]:
    """Return the column that a header cell names, or None if it is unknown, and its unit."""
    title = normalize("NFKC", title).partition("#")[0].strip()[:80]
    parts = _TITLE.fullmatch(title)
    for name, unit in [(title, ""), (parts[1], parts[2] or parts[3] or "")] if parts else [(title, "")]:
        column = _COLUMN_BY_ALIAS.get(re.sub(r"[\s_-]", "", name).lower())
        if column and not (column == "label" and unit):
            return column, unit
    return None, ""


def _split_cells(line: str, delimiter: str) -> list[str]:
    """Return the cells in the first 10,000 characters of `line`, which may be a `#` comment."""
    return next(csv.reader([line[:10_000].lstrip("#")], delimiter=delimiter, skipinitialspace=True), [])


def _parse_header(file: ContactFile, line: int, delimiter: str, cells: list[str]) -> _Layout:
    """Return the layout defined by the header `cells`. Raise UserError for a duplicate or missing column."""
    column_indexes: dict[str, int] = {}
    units: dict[str, str] = {}
    for column_index, cell in enumerate(cells):
        column, unit = _parse_column_title(cell)
        if column in column_indexes:
            raise file.build_error(
                line, f"{cells[column_indexes[column]]!r} and {cell!r} both give the {column}; keep one"
            )
        if column:
            column_indexes[column], units[column] = column_index, unit
        elif cell.strip()[:1] not in ("", "#"):
            file.add_warning(line, f"the column {cell.strip()!r:.40} is unknown, so it is ignored")
    if "start" not in column_indexes or not column_indexes.keys() & {"end", "duration"}:
        raise file.build_error(line, f"the header names no start, or no end; write {HEADER}")
    return _Layout(delimiter, line, column_indexes, units, len(cells))


def _detect_layout(file: ContactFile, lines: list[str]) -> _Layout:
    """Find the delimiter and the header, or else a first contact row that has the default columns."""
    for index, text in enumerate(lines[:_MAX_HEADER_LINES]):
        for delimiter in ",;\t|":
            cells = _split_cells(text, delimiter)
            if {"source", "destination"} <= {_parse_column_title(cell)[0] for cell in cells}:
                return _parse_header(file, index + 1, delimiter, cells)
            has_numeric_times = all(re.fullmatch(r"\s*-?\d[\d.,]*\s*", cell) for cell in cells[2:4])
            if len(cells) in (6, 7) and has_numeric_times and not text.startswith("#"):
                if any(
                    len(list(filter(None, _split_cells(t, delimiter)))) > 3
                    for t in lines[:index]
                    if t[:1] != "#"
                ):
                    raise file.build_error(
                        index, f"the header names no source and destination; write {HEADER}"
                    )
                if not file.options.format and all(cell.strip()[:1].isdigit() for cell in cells):
                    raise file.build_error(
                        index + 1,
                        "rows of numbers with no header could be a table or a Haggle trace; give a table "
                        f"the header {HEADER}, and a trace integers separated by spaces or tabs",
                    )
                file.add_warning(0, f"there is no header, so the columns are taken as {HEADER}")
                return _Layout(
                    delimiter, index, {c: n for n, c in enumerate(_DEFAULT_COLUMNS[: len(cells)])}, {}, 7
                )
        if text.strip(' ,;\t|"') and not text.lower().startswith(("#", "sep=")):
            file.add_warning(index + 1, "text above the header is ignored")
    raise file.build_error(
        0,
        "not a contact plan in a known format (ION, HDTN, .ccp, CSV, ONE, Haggle); "
        f"a table needs a header such as {HEADER} in its first {_MAX_HEADER_LINES} lines",
    )


def _normalize_rate_unit(unit: str) -> str:
    """Return the rate column's `unit` in a form that `parse_rate` accepts, or raise ValueError."""
    if unit == "Bps":
        raise ValueError("the unit 'Bps' could mean bits or bytes; write bit/s or B/s")
    unit = unit.lower() if unit.upper() == unit and unit.endswith("BPS") else unit or "bit/s"
    parse_rate(f"1 {unit}")
    return unit


class _CellParser:
    """Parses cells into seconds, bit/s and probabilities, using column `units` and the decimal `mark`."""

    def __init__(self, file: ContactFile, units: dict[str, str], mark: str | None) -> None:
        self.file, self.units, self.mark = file, units, mark
        self.rate_unit = _normalize_rate_unit(units.get("rate", ""))
        self.date_count = 0

    def build_time_parser(self, column: str) -> Callable[[str], float]:
        """Return a function that parses a cell of `column` into seconds. An end of -1 is infinite."""
        unit, mark = self.units.get(column, ""), self.mark
        scale = 1.0 if unit.upper() in ("", "UTC") else parse_seconds(f"1 {unit}")
        other_mark = {".": ",", ",": "."}.get(mark or "")

        def parse_time(cell: str) -> float:
            if other_mark and other_mark not in cell:
                try:
                    if 0 <= (value := float(cell.replace(",", "."))) < math.inf:
                        return value * scale
                except ValueError:
                    pass
            if column in ("start", "end") and _DATE.match(cell):
                date = datetime.fromisoformat(cell.strip().replace("/", "-"))
                self.date_count += 1
                return self.file.convert_unix_time(
                    (date if date.tzinfo else date.replace(tzinfo=UTC)).timestamp()
                )
            if _OTHER_DATE.search(cell):
                raise ValueError(
                    f"cannot read the {column} {cell!r:.40}; write seconds, or 2027-01-02 12:00:00"
                )
            text = normalize_number(cell, mark)
            if column == "end" and re.fullmatch(r"-1(\.0*)?(e\+?0+)?", text, re.IGNORECASE):
                return math.inf
            if not text:
                raise ValueError(f"the {column} is empty; fill it in")
            if text[0].isdigit() and text[-1].isalpha():
                return parse_seconds(text)
            return parse_number(text, column) * scale

        return parse_time

    def parse_rate_cell(self, cell: str) -> float:
        """Return the rate in `cell` in bit/s, or the `rate` option if the cell is empty."""
        text = normalize_number(cell, self.mark)
        if not text and self.file.options.rate is None:
            raise ValueError("the rate is empty; fill it in, or give one with plan.rate or --rate")
        if not text:
            return self.file.use_default_rate()
        if text[-1:].isalpha():
            return parse_rate(text.lower() if text.isupper() and "BIT" in text else text)
        return parse_number(text, "rate") and parse_rate(f"{text} {self.rate_unit}")

    def parse_loss_cell(self, cell: str) -> float:
        """Return the fraction or percentage in `cell` as a probability; 0 if the cell is empty."""
        text = normalize_number(cell, self.mark) or "0"
        is_percent = text.endswith("%") or self.units["loss"].lower() in ("%", "percent")
        probability = parse_number(text.rstrip("% "), "loss") / (100 if is_percent else 1)
        if probability > 1:
            raise ValueError(
                f"the loss {cell!r:.40} is above 1; write a fraction, or add % to it or its header"
            )
        return probability


@lru_cache(maxsize=4096)
def _parse_node_name(cell: str) -> str:
    """Return the node name in `cell`, with spaces replaced by underscores and ipn:N.S reduced to N."""
    name = normalize("NFC", "_".join(cell.split()))
    if not name:
        raise ValueError("a node is missing; fill it in, or start the line with #")
    return match[1] if (match := _IPN.fullmatch(name)) else name


def _is_spreadsheet_date(window: Window) -> bool:
    """Return whether the times look like spreadsheet serial dates, which count days since 1900.

    That is, they fall between the years 2000 and 2100 and span less than two days.
    """
    return 36_526 < window.start < window.end < min(73_050, window.start + 2) and window.end % 1 > 0


def parse_plan(text: str, file: ContactFile) -> None:
    """Add the contacts in `text` to `file`. Raise UserError for an invalid row."""
    lines = file.split_lines(text)
    layout = _detect_layout(file, lines)
    column_indexes, line = layout.column_indexes, layout.header_line_count
    body = ["" if content.startswith("#") else content for content in lines[layout.header_line_count :]]
    rows = csv.reader(body, delimiter=layout.delimiter, skipinitialspace=True, strict=True)
    numeric_indexes = [
        column_index
        for column, column_index in column_indexes.items()
        if column not in ("source", "destination", "label")
    ]
    try:
        mark: str | None = "."
        if layout.delimiter != "," or '"' in text:
            scan = csv.reader(body, delimiter=layout.delimiter, skipinitialspace=True)
            mark = detect_decimal_mark(
                row[column_index]
                for row in scan
                for column_index in numeric_indexes
                if column_index < len(row)
            )
            if mark is None and layout.delimiter == "," and not re.search(r'"\d+,\d+"', text):
                mark = "."
        parser = _CellParser(file, layout.units, mark)
        end_column = "end" if "end" in column_indexes else "duration"
        parse_start, parse_end = parser.build_time_parser("start"), parser.build_time_parser(end_column)
        cached = lru_cache(maxsize=4096)
        get_rate, get_delay, get_loss = (
            cached(parser.parse_rate_cell),
            cached(parser.build_time_parser("delay")),
            cached(parser.parse_loss_cell),
        )
        source_index, destination_index, start_index, end_index = (
            column_indexes[c] for c in ("source", "destination", "start", end_column)
        )
        rate_index, delay_index, loss_index, label_index = (
            column_indexes.get(c) for c in ("rate", "delay", "loss", "label")
        )
        default_rate = file.use_default_rate() if rate_index is None else 0.0
        default_delay = file.use_default_delay() if delay_index is None else 0.0
        default_loss = file.use_default_loss() if loss_index is None else 0.0
        min_cell_count = max(source_index, destination_index, *numeric_indexes) + 1
        header = _split_cells(lines[layout.header_line_count - 1], layout.delimiter) if layout.units else None
        time_count = 0
        for row in rows:
            line = layout.header_line_count + rows.line_num
            if len(row) < min_cell_count or not row[source_index] or row == header:
                if row == header or not "".join(row).strip():
                    continue
                raise ValueError("incomplete contact; fill in its columns, or start the line with #")
            if len(row) > layout.column_count and "".join(row[layout.column_count :]).strip():
                raise ValueError("has more cells than the header; put a number with a comma in quotes")
            start, end = parse_start(row[start_index]), parse_end(row[end_index])
            if end_column == "duration":
                end += start
            time_count += (start != 0 or end < math.inf) + (end_column == "end" and end < math.inf)
            window = Window(
                start,
                end,
                default_rate if rate_index is None else get_rate(row[rate_index]),
                default_delay if delay_index is None else get_delay(row[delay_index]),
                default_loss if loss_index is None else get_loss(row[loss_index]),
            )
            label = row[label_index].strip() if label_index is not None and label_index < len(row) else ""
            file.add_contact(
                line,
                _parse_node_name(row[source_index]),
                _parse_node_name(row[destination_index]),
                window,
                label,
            )
            if 0 < parser.date_count < time_count and file.options.epoch is None:
                raise ValueError("mixes dates with seconds; give time zero with plan.epoch or --epoch")
    except csv.Error as error:
        raise file.build_error(
            layout.header_line_count + rows.line_num, f"not valid CSV: {error}; check its quotes"
        ) from None
    except ValueError as error:
        raise file.build_error(line, error) from None
    if file.tracks and all(map(_is_spreadsheet_date, file.iter_windows())) and not layout.units.get("start"):
        raise file.build_error(
            0, "the times look like a spreadsheet's day numbers; save dates, or title the column start(s)"
        )


def format_plan(export: Export) -> Iterator[str]:
    """Yield the lines of a CSV table in the CCSDS format, with a loss column if any contact has loss."""
    has_loss = any(window.loss for windows in export.tracks.values() for window in windows)
    if any(name != str(ipn) for name, ipn in export.file.ids.items()):
        export.record_loss("ipn numbers of named nodes: they are omitted")
    yield HEADER + ",loss" * has_loss
    contacts = sorted((window, key) for key, windows in export.tracks.items() for window in windows)
    for (start, end, rate, delay, loss), (sender, receiver, label) in contacts:
        # Unlike a node name, a label could contain a delimiter or start a spreadsheet formula.
        if (safe_label := re.sub(r"^\W+|[^\w .+/-]", "_", normalize("NFC", label))) != label:
            export.record_loss("punctuation in link types: it is written as _")
        cells = [
            sender,
            receiver,
            format_number(start),
            "-1" if end == math.inf else format_number(end),
            "unlimited" if rate == math.inf else format_number(rate),
            format_number(delay),
            safe_label,
        ]
        yield ",".join([*cells, format_number(loss)] if has_loss else cells)
