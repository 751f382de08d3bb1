"""Parses and formats quantities with units, such as "4 MB", "2.5 Mbit/s" and "1h30m"."""

import math
import re
from typing import Annotated, Any

from pydantic import BeforeValidator, WithJsonSchema

UNLIMITED = 1 << 62
"""The size of an unlimited buffer: an integer, so that arithmetic and serialization need no special case."""
MAX_METRES = 1e15
"""The limit on distances, and on speeds in m/s. Squares of such values cannot overflow."""

_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_QUANTITY = re.compile(rf"({_NUMBER})\s*([^\d\s,.][^\d,]*)?")
_TIME_PART = re.compile(rf"({_NUMBER})\s*([a-z]+)\s*")
_SECONDS_PER_UNIT = {
    name: seconds
    for names, seconds in [
        ("us", 1e-6),
        ("ms", 1e-3),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86_400),
        ("w week weeks", 604_800),
    ]
    for name in names.split()
}
_PREFIXES = {
    "": 1,
    "k": 10**3,
    "m": 10**6,
    "g": 10**9,
    "t": 10**12,
    "ki": 2**10,
    "mi": 2**20,
    "gi": 2**30,
    "ti": 2**40,
}
_SIZE_UNIT = re.compile(r"([kmgt]i?)?(?:b|bytes?)?", re.IGNORECASE)
_RATE_UNIT = re.compile(r"([kmgt]i?)?(bits?|bytes?|b)(/s(?:ec)?|ps)?", re.IGNORECASE)


def _split_quantity(value: object, example: str) -> tuple[float, str]:
    """Return the non-negative number and the unit in `value`, or raise ValueError quoting `example`."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        number, unit = float(value) if abs(value) < 1e308 else math.inf, ""
    elif isinstance(value, str) and len(value) < 100 and (match := _QUANTITY.fullmatch(value.strip())):
        number, unit = float(match[1]), (match[2] or "").replace(" ", "")
    else:
        raise ValueError(f"cannot read {value!r:.60}; write it like {example}")
    if not 0 <= number < math.inf:
        raise ValueError(f"{value!r:.60} must be finite and not negative")
    return number, unit


def _is_unlimited(value: object) -> bool:
    return isinstance(value, str) and value.strip().lower() == "unlimited"


def parse_seconds(value: object) -> float:
    """Parse a time into seconds, which is also the unit of a bare number. Raise ValueError if invalid."""
    if isinstance(value, str) and len(value) < 100:
        text = value.strip().lower()
        parts = _TIME_PART.findall(text)
        if parts and not _TIME_PART.sub("", text) and all(unit in _SECONDS_PER_UNIT for _, unit in parts):
            value = sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in parts)
    number, unit = _split_quantity(value, '"240s", "20min" or "12h"')
    if unit:
        raise ValueError(f"{value!r} has no known unit of time; use ms, s, min, h, d or w")
    return number


def parse_bytes(value: object) -> int:
    """Parse a size into bytes: kB is 1000, KiB is 1024, and a bare number is bytes.

    Raise ValueError if invalid.
    """
    if _is_unlimited(value):
        return UNLIMITED
    number, unit = _split_quantity(value, '"4 MB"')
    match = _SIZE_UNIT.fullmatch(unit)
    if not match:
        raise ValueError(f"{value!r} has no known unit of size; use B, kB, MB, GB, KiB, MiB or GiB")
    if unit.endswith("b") and unit[0].isupper():
        raise ValueError(f"{value!r} could mean bits; write {unit[:-1]}B for bytes")
    return round(min(UNLIMITED, number * _PREFIXES[(match[1] or "").lower()]))


def parse_rate(value: object) -> float:
    """Parse a data rate into bit/s. Raise ValueError if invalid.

    The unit is required, because other tools disagree on whether a bare number is bits or bytes.
    """
    if _is_unlimited(value):
        return math.inf
    number, unit = _split_quantity(value, '"2.5 Mbit/s"')
    if not unit:
        raise ValueError(f'{value!r} needs a unit, such as "{number:g} bit/s" or "{number:g} Mbit/s"')
    match = _RATE_UNIT.fullmatch(unit)
    if not match or not (match[3] or match[2].lower().startswith("bit")):
        raise ValueError(f"{value!r} has no known unit of rate; use bit/s, kbit/s, Mbit/s, Gbit/s or MB/s")
    if match[2] == "B" and (match[3] or "").isupper():
        raise ValueError(f"{value!r} could mean bits or bytes; write bit/s or B/s")
    if number == 0:
        raise ValueError("a rate must be above zero; omit it for an unlimited rate")
    is_byte_rate = match[2] == "B" or match[2].lower().startswith("byte")
    return number * _PREFIXES[(match[1] or "").lower()] * (8 if is_byte_rate else 1)


def _parse_metric_quantity(value: object, example: str, units: dict[str, float]) -> float:
    """Parse a distance or speed. `units` maps each unit to its factor, with the base unit first."""
    number, unit = _split_quantity(value, example)
    if unit and unit.lower() not in units:
        raise ValueError(f"{value!r} has no known unit; use {' or '.join(units)}")
    if (quantity := number * units.get(unit.lower(), 1)) > MAX_METRES:
        raise ValueError(
            f"{value!r} is above the limit of {MAX_METRES:g} {next(iter(units))}; use a smaller value"
        )
    return quantity


def parse_metres(value: object) -> float:
    """Parse a distance into metres, which is also the unit of a bare number."""
    return _parse_metric_quantity(value, '"150 m"', {"m": 1, "km": 1000})


def parse_speed(value: object) -> float:
    """Parse a speed into m/s, which is also the unit of a bare number."""
    return _parse_metric_quantity(value, '"1.5 m/s"', {"m/s": 1, "km/h": 1 / 3.6})


def format_rate(rate: float) -> str:
    """Return text that `parse_rate` reads back as exactly `rate` bit/s."""
    return "unlimited" if rate == math.inf else f"{rate!r}".removesuffix(".0") + " bit/s"


def format_bytes(size: float) -> str:
    """Format `size` bytes for display, with three significant digits and a decimal prefix."""
    if size >= UNLIMITED // 2:
        return "unlimited"
    units = "B", "kB", "MB", "GB", "TB", "PB"
    power = next((p for p in range(len(units)) if size < 999.5 * 1000**p), len(units) - 1)
    return f"{size / 1000**power:.3g} {units[power]}"


def format_seconds(seconds: float) -> str:
    """Format a duration for display, with three significant digits and a unit from ms to days."""
    for limit, size, unit in [(172_800, 86_400, "d"), (7200, 3600, "h"), (600, 60, "min"), (1, 1, "s")]:
        if abs(seconds) >= limit:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1000:.3g} ms" if seconds else "0 s"


def _parse_range(value: Any, parse: Any) -> Any:
    """Parse one value or `[low, high]` into (low, high), applying `parse` to each bound."""
    low, high = value if isinstance(value, list | tuple) and len(value) == 2 else (value, value)
    bounds = parse(low), parse(high)
    if bounds[0] > bounds[1]:
        raise ValueError(f"the range {value!r} ends below its start; write the smaller value first")
    return bounds


_SCALAR_SCHEMA: dict[str, Any] = {"type": ["number", "string"]}
_RANGE_SCHEMA = WithJsonSchema(
    {"anyOf": [_SCALAR_SCHEMA, {"type": "array", "items": _SCALAR_SCHEMA, "minItems": 2, "maxItems": 2}]}
)

Seconds = Annotated[float, BeforeValidator(parse_seconds), WithJsonSchema(_SCALAR_SCHEMA)]
Bytes = Annotated[int, BeforeValidator(parse_bytes), WithJsonSchema(_SCALAR_SCHEMA)]
Rate = Annotated[float, BeforeValidator(parse_rate), WithJsonSchema({"type": "string"})]
SecondsRange = Annotated[
    tuple[float, float], BeforeValidator(lambda v: _parse_range(v, parse_seconds)), _RANGE_SCHEMA
]
Metres = Annotated[float, BeforeValidator(parse_metres), WithJsonSchema(_SCALAR_SCHEMA)]
MetresRange = Annotated[
    tuple[float, float], BeforeValidator(lambda v: _parse_range(v, parse_metres)), _RANGE_SCHEMA
]
SpeedRange = Annotated[
    tuple[float, float], BeforeValidator(lambda v: _parse_range(v, parse_speed)), _RANGE_SCHEMA
]
BytesRange = Annotated[
    tuple[int, int], BeforeValidator(lambda v: _parse_range(v, parse_bytes)), _RANGE_SCHEMA
]
