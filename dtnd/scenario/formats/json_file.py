"""JSON parsing for HDTN plans and CCSDS directories."""

import json
import math
from typing import Any

from dtnd.errors import UserError
from dtnd.scenario.formats.contact_file import parse_number


def parse_json(text: str, file_name: object) -> Any:
    """Parse `text`, or raise a UserError that names `file_name`."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(f"{file_name}: line {error.lineno}: not valid JSON: {error.msg}") from None
    except (RecursionError, ValueError):
        raise UserError(f"{file_name}: its lists are nested too deeply, or a number is too long") from None


def parse_json_number(value: object, key: str) -> float:
    """Return `value`, a non-negative number that may be quoted. Raise ValueError about `key` if invalid."""
    if type(value) is int and 0 <= value < 1 << 64:
        return float(value)
    if type(value) is float and 0 <= value < math.inf:
        return value
    return parse_number(value if isinstance(value, str) else json.dumps(value), key)
