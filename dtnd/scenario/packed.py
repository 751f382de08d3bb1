"""The packed form of a link's contacts: one string, which parses about 20 times faster than a TOML list.

Contacts are separated by commas. Each is `START END`, or `START END BIT_PER_S DELAY LOSS`.
"""

import math
from collections.abc import Iterable

from dtnd.scenario.plan import Window


def pack_windows(windows: Iterable[Window], default: Window) -> str:
    """Return `windows` as one string, omitting rate, delay and loss where they equal those of `default`."""
    return ",".join(
        " ".join([repr(value).removesuffix(".0") for value in (w[:2] if w[2:] == default[2:] else w)])
        for w in windows
    )


def unpack_windows(text: str, default: Window) -> list[Window]:
    """Parse packed `text`, taking omitted values from `default`. Raise ValueError for an invalid contact."""
    windows, default_parameters = [], default[2:]
    for part in text.split(",") if text.strip() else ():
        try:
            values = [*map(float, part.split())]
            start, end, rate, delay, loss = (*values, *default_parameters) if len(values) == 2 else values
            if not (0 <= start < end and rate > 0 and 0 <= delay < math.inf and 0 <= loss <= 1):
                raise ValueError
        except ValueError:
            raise ValueError(
                f'{part.strip()!r:.60} is not a contact; write a list such as [[0, 60]], or "periodic"'
            ) from None
        windows.append(Window(start, end, rate, delay, loss))
    return windows
