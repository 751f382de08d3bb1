"""Bundle status reports (RFC 9171, section 6.1.1)."""

from typing import NamedTuple

import cbor2

from dtnd.errors import DecodeError
from dtnd.wire import BytesLike, bundle as bp
from dtnd.wire.cbor import ARRAY, UNSIGNED, Cursor
from dtnd.wire.eid import Eid, to_cbor

REQUEST_FLAGS = {
    "reception": bp.REPORT_RECEPTION,
    "forwarding": bp.REPORT_FORWARDING,
    "delivery": bp.REPORT_DELIVERY,
    "deletion": bp.REPORT_DELETION,
}
"""The request flag of each event, in the order of a report's status assertions."""

NO_INFORMATION, LIFETIME_EXPIRED, TRANSMISSION_CANCELED, DEPLETED_STORAGE = 0, 1, 3, 4
BLOCK_UNINTELLIGIBLE, HOP_LIMIT_EXCEEDED, BLOCK_UNSUPPORTED = 8, 9, 11
REASONS = (
    *("no additional information", "lifetime expired", "forwarded over unidirectional link"),
    *("transmission canceled", "depleted storage", "destination endpoint ID unavailable"),
    *("no known route to destination from here", "no timely contact with next node on route"),
    *("block unintelligible", "hop limit exceeded", "traffic pared", "block unsupported"),
)
_STATUS_REPORT = 1
_FALSE, _TRUE = 0xF4, 0xF5


class Report(NamedTuple):
    events: dict[str, int | None]
    """The asserted events, each with its time in milliseconds since 2000 if the bundle requested that."""
    reason: int
    source: Eid
    """The source of the subject bundle. With `creation_time` and `sequence` it identifies that bundle."""
    creation_time: int
    sequence: int
    fragment: tuple[int, int] | None = None
    """The fragment offset and the payload length, if the subject bundle is a fragment."""

    @property
    def id(self) -> str:
        """The id of the subject bundle, as `send` returned it."""
        return f"{self.source}-{self.creation_time}-{self.sequence}"


def encode(report: Report) -> bytes:
    """Encode `report` as an administrative record."""
    status = [
        [event in report.events] if report.events.get(event) is None else [True, report.events[event]]
        for event in REQUEST_FLAGS
    ]
    subject = to_cbor(report.source), [report.creation_time, report.sequence], *(report.fragment or ())
    return cbor2.dumps([_STATUS_REPORT, [status, report.reason, *subject]])


def decode(payload: BytesLike) -> Report:
    """Decode an administrative record. Raise DecodeError unless it is a valid status report."""
    cursor, field_name = Cursor(payload), "a status report"
    if cursor.read(ARRAY, field_name) != 2 or cursor.read(UNSIGNED, field_name) != _STATUS_REPORT:
        raise DecodeError("the administrative record is not a status report")
    count, assertion_count = cursor.read(ARRAY, field_name), cursor.read(ARRAY, field_name)
    if count not in (4, 6) or assertion_count < len(REQUEST_FLAGS):
        raise DecodeError(
            f"a status report has {count} elements and {assertion_count} assertions, "
            "expected 4 or 6 elements and at least 4 assertions"
        )
    events, event_names = {}, iter(REQUEST_FLAGS)
    for _ in range(assertion_count):
        size, asserted, event = (
            cursor.read(ARRAY, field_name),
            cursor.peek(field_name),
            next(event_names, None),
        )
        if size not in (1, 2) or asserted not in (_FALSE, _TRUE):
            raise DecodeError("a status report's assertion is not [boolean] or [boolean, time]")
        cursor.offset += 1
        time = cursor.read(UNSIGNED, field_name) if size == 2 else None
        if event and asserted == _TRUE:
            events[event] = time
    reason, source = cursor.read(UNSIGNED, field_name), bp.read_eid(cursor, "the subject's source")
    if cursor.read(ARRAY, field_name) != 2:
        raise DecodeError("the subject's timestamp should have two elements")
    time, sequence, *rest = (cursor.read(UNSIGNED, field_name) for _ in range(count - 2))
    return Report(events, reason, source, time, sequence, (rest[0], rest[1]) if rest else None)
