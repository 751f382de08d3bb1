"""NSE2's .ccp and .ccm contact plans.

Rates have tc's units, where a bare number is bit/s. Delays are in ms.
"""

import math
import re
from functools import lru_cache

from dtnd.scenario.formats.contact_file import ContactFile, parse_number
from dtnd.scenario.plan import Window
from dtnd.scenario.units import parse_rate

_RATE = re.compile(r"([\d.]+(?:e\+?\d+)?)(?:([kmgt]i?)?(bit|bps))?")
_LINK_FIELDS = "SRC DST RATE LOSS_PERCENT DELAY_MS JITTER_MS [=]"


@lru_cache(maxsize=4096)
def _parse_link_parameters(
    rate: str, loss: str, delay: str, jitter: str
) -> tuple[float, float, float, tuple[str, ...]]:
    """Return the rate in bit/s, the delay in seconds, the loss probability, and warnings about them."""
    match = _RATE.fullmatch(rate.lower())
    if not match:
        raise ValueError(f"cannot read the rate {rate!r:.40}; write it like 100kbit or 2.5mbit")
    unit = "B/s" if match[3] == "bps" else "bit/s"
    bit_rate = parse_number(match[1], "rate") and parse_rate(f"{match[1]} {match[2] or ''}{unit}")
    percent, milliseconds = parse_number(loss.removesuffix("%"), "loss"), parse_number(delay, "delay in ms")
    if percent > 100:
        raise ValueError(f"the loss {loss} is above 100 percent")
    warnings = {
        "a rate in 'bps' is read as bytes per second, as tc reads it; write 'bit' for bits": unit == "B/s",
        "a delay below 1 ms; this format's delays are milliseconds, not seconds": 0 < milliseconds < 1,
        "jitter is not applied": parse_number(jitter, "jitter in ms") > 0,
        "the link loses every packet": percent == 100,
    }
    return (
        bit_rate,
        milliseconds / 1000,
        percent / 100,
        tuple(text for text, applies in warnings.items() if applies),
    )


def _parse_device_name(sender: str, device: str, senders: set[str]) -> tuple[str, str]:
    """Return the remote node and the link label in an NSE2 interface name, A_B or A_B_LABEL.

    Node names may contain underscores, so the longest match among `senders` is preferred.
    """
    if device.startswith(f"{sender}_"):
        suffix = device.removeprefix(f"{sender}_")
        split_indexes = [len(suffix), *(m.start() for m in reversed(list(re.finditer("_", suffix))))]
        split_index = next((i for i in split_indexes if suffix[:i] in senders), split_indexes[-1])
        return suffix[:split_index], suffix[split_index + 1 :]
    if match := re.fullmatch(rf"(.+?)_{re.escape(sender)}(?:_(.+))?", device):
        return match[1], match[2] or ""
    raise ValueError(
        f"the name of dev:{device:.40} does not identify the remote node; write that node's name"
    )


def parse_plan(text: str, file: ContactFile) -> None:
    """Add the contacts in `text` to `file`. Raise ValueError for an invalid line."""
    should_repeat = False
    device_contacts: list[tuple[int, str, str, Window, bool]] = []

    def add_contact(
        line: int, sender: str, receiver: str, window: Window, is_bidirectional: bool, label: str = ""
    ) -> None:
        file.add_contact(line, sender, receiver, window, label)
        if is_bidirectional:
            file.add_contact(line, receiver, sender, window, label)

    for line, fields in file.iter_fields(text):
        command = " ".join(fields[:2]).lower()
        if is_bidirectional := fields[-1] == "=":
            fields.pop()
        if command == "a contact" and len(fields) == 10:
            start, end = parse_number(fields[2], "start"), parse_number(fields[3], "end")
        elif command == "a fixed" and len(fields) == 8:
            start, end = 0.0, math.inf
        elif command == "s loop":
            value = " ".join(fields[2:]).lower()
            if value not in ("0", "1", "true", "false"):
                raise ValueError("write 's loop 1' to repeat the plan, or 's loop 0'")
            should_repeat = value in ("1", "true")
            continue
        elif command == "a fixed":
            raise ValueError(f"has {len(fields) - 2} values; write 'a fixed {_LINK_FIELDS}'")
        elif command.startswith("a ") or (len(fields) in (8, 10) and fields[-1][-1].isdigit()):
            raise ValueError(
                f"write 'a contact START END {_LINK_FIELDS}'; "
                "if this is an ION plan, whose rates are bytes, set the format to 'ion'"
            )
        else:
            file.add_warning(line, "not a contact, a fixed link or 's loop', so it is ignored")
            continue
        sender, receiver = fields[-6:-4]
        rate, delay, loss, warnings = _parse_link_parameters(*fields[-4:])
        for warning in warnings:
            file.add_warning(line, warning)
        window = Window(start, end, rate, delay, loss)
        if receiver[:4].lower() == "dev:":
            device_contacts.append((line, sender, receiver[4:], window, is_bidirectional))
        else:
            add_contact(line, sender, receiver, window, is_bidirectional)
    senders = {*file.nodes, *(entry[1] for entry in device_contacts)}
    parse_device = lru_cache(maxsize=None)(lambda sender, device: _parse_device_name(sender, device, senders))
    for line, sender, device, window, is_bidirectional in device_contacts:
        file.current_line = line
        receiver, label = parse_device(sender, device)
        add_contact(line, sender, receiver, window, is_bidirectional, label)
    file.repeat = (file.last_time or None) if should_repeat else None
