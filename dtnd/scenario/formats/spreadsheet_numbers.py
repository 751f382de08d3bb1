"""Parses spreadsheet numbers, which have a decimal point or comma and may have thousands separators."""

import re
from collections.abc import Iterable

_GROUP_SEPARATORS = " '\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
_AMBIGUOUS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}(?![\d.,eE])")
_DIGITS = re.compile(r"[\d.,]*")
_PATTERN_BY_MARK = {
    mark: re.compile(
        rf"\+?([1-9]\d{{0,2}}(?:[{separator}{_GROUP_SEPARATORS}]\d{{3}})+|\d*)(?:[{mark}](\d*))?([^\d.,].*)?"
    )
    for mark, separator in {".": ",", ",": "."}.items()
}
"""For each decimal mark, a pattern that captures the integer part, the fraction and the unit."""


def detect_decimal_mark(cells: Iterable[str]) -> str | None:
    """Return the decimal mark of the first unambiguous cell, or None if there is no such cell."""
    for cell in cells:
        if ("," in cell or "." in cell) and not _AMBIGUOUS.fullmatch(_DIGITS.findall(cell.strip())[0]):
            matching_marks = [
                mark
                for mark, pattern in _PATTERN_BY_MARK.items()
                if pattern.fullmatch(cell.strip().lstrip("-"))
            ]
            if len(matching_marks) == 1:
                return matching_marks[0]
    return None


def normalize_number(cell: str, mark: str | None) -> str:
    """Return `cell` with a decimal point and no thousands separators, keeping any unit.

    `mark` is the file's decimal mark, or None if unknown. Raise ValueError for an ambiguous or invalid
    number.
    """
    cell = cell.strip()
    if cell.isdecimal():
        return cell
    if cell.startswith(("-", "\N{MINUS SIGN}")):
        return "-" + normalize_number(cell[1:].lstrip("-\N{MINUS SIGN}"), mark)
    if mark is None and _AMBIGUOUS.match(cell):
        raise ValueError(
            f"{cell!r:.40} could have decimals or thousands, and no other number in the file shows which; "
            "write it with no thousands separator, or with a fourth decimal"
        )
    match = _PATTERN_BY_MARK[mark or "."].fullmatch(cell)
    if not match:
        raise ValueError(f"cannot read {cell!r:.40}; this file's decimal mark is '{mark or '.'}'")
    integer_part = match[1] if match[1].isdecimal() else "".join(filter(str.isdecimal, match[1]))
    return f"{integer_part}{'.' + match[2] if match[2] else ''}{match[3] or ''}"
