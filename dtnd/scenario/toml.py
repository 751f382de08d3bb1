"""Parses TOML within limits on nesting, and formats single values for the command line."""

import json
import re
import tomllib
from datetime import date, time
from typing import Any

from dtnd.errors import UserError

MAX_DEPTH = 32
"""The limit on levels of nested lists and tables, and on parts of a dotted key."""
MAX_INTEGER_BITS = 256

_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_LONG_KEY = re.compile(rf"\.(?:[ \t]*+{_KEY_PART}[ \t]*+\.){{{MAX_DEPTH - 1}}}")
_TOO_DEEP = f"lists or tables are nested too deeply; use at most {MAX_DEPTH} levels"
_TOO_LARGE = f"an integer has more than {MAX_INTEGER_BITS} bits; use a smaller one"


def check_value(value: Any, prefix: str) -> None:
    """Raise UserError if `value` is nested beyond MAX_DEPTH or has an integer beyond MAX_INTEGER_BITS.

    Such values break recursive code and conversion to text. `prefix` starts the error message.
    """
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        children: list[Any] = []
        for item in level:
            if isinstance(item, list | tuple):
                children += item
            elif isinstance(item, dict):
                children += item.values()
            elif isinstance(item, int) and item.bit_length() > MAX_INTEGER_BITS:
                raise UserError(prefix + _TOO_LARGE)
        if not (level := children):
            return
    raise UserError(prefix + _TOO_DEEP)


def parse_toml(text: str, prefix: str) -> dict[str, Any]:
    """Parse a TOML document. Raise UserError or tomllib.TOMLDecodeError if it is invalid.

    `prefix` starts the message of a UserError.
    """
    # tomllib's memory use is quadratic in the length of a dotted key, so this check precedes parsing.
    if match := _LONG_KEY.search(text):
        line_number = text.count("\n", 0, match.start()) + 1
        raise UserError(
            f"{prefix}line {line_number}: a dotted key has more than {MAX_DEPTH} parts; shorten it"
        )
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        raise
    except RecursionError:
        raise UserError(prefix + _TOO_DEEP) from None
    except ValueError:
        raise UserError(prefix + _TOO_LARGE) from None  # Python's own limit on an integer's digits.
    check_value(document, prefix)
    return document


def format_inline(value: Any) -> str:
    """Return `value` as one line of TOML."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{json.dumps(k)}={format_inline(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(format_inline, value)) + "]"
    if isinstance(value, date | time):
        return value.isoformat()
    return repr(value) if isinstance(value, float) else json.dumps(value, ensure_ascii=False, default=str)
