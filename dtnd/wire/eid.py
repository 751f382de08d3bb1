"""Endpoint IDs (RFC 9171, section 4.2.5.1). An ipn ID is an `Ipn`, and a dtn ID is its URI as a string."""

import re
from hashlib import blake2b
from typing import Any, NamedTuple

from dtnd.errors import UserError

NONE = "dtn:none"
ECHO_SERVICE = 128
"""The service number on which a node responds to pings."""
_IPN = re.compile(r"ipn:(?:([0-9]{1,10})\.)?([0-9]{1,20})\.([0-9]{1,20})", re.IGNORECASE)
_DTN = re.compile(r"dtn://([!-.0-~\w]+)(?:/([!-~\w]*))?")
_NUMBER = re.compile(r"0|[1-9][0-9]{0,19}")
MAX_NAME_BYTES = 1024


class Ipn(NamedTuple):
    node: int
    """The node number. The allocator of a three-element ID occupies the upper 32 bits."""
    service: int

    def __str__(self) -> str:
        allocator, node = divmod(self.node, 1 << 32)
        return f"ipn:{allocator}.{node}.{self.service}" if allocator else f"ipn:{node}.{self.service}"


Eid = Ipn | str


def parse_eid(text: str) -> Eid:
    """Parse `ipn:[ALLOCATOR.]NODE.SERVICE` or `dtn://NAME/SERVICE`. Raise UserError for other text."""
    if match := _IPN.fullmatch(text.strip()):
        eid = Ipn((int(match[1] or 0) << 32) + int(match[2]), int(match[3]))
        if max(eid) < 1 << 64 and not (match[1] and int(match[2]) >> 32):
            return eid
    if (parts := split_dtn_eid(text.strip())) and len(text.encode()) < MAX_NAME_BYTES:
        return "dtn://{}/{}".format(*parts)
    raise UserError(
        f"'{text}' is not an endpoint ID; write ipn:NODE.SERVICE, as in ipn:2.1, or dtn://NAME/SERVICE"
    )


def split_dtn_eid(uri: str) -> tuple[str, str] | None:
    """Return the node name and the service in `dtn://NODE/SERVICE`, or None if `uri` has another form."""
    match = _DTN.fullmatch(uri)
    return (match[1], match[2] or "") if match else None


def get_service_number(service: str) -> int:
    """Return the number of a dtn service: its value if decimal, 0 if empty, else a hash with bit 63 set."""
    if not service or (_NUMBER.fullmatch(service) and int(service) < 1 << 64):
        return int(service or 0)
    return 1 << 63 | int.from_bytes(blake2b(service.encode(errors="replace"), digest_size=8).digest())


def is_anonymous(eid: Eid) -> bool:
    """Return whether `eid` is the null endpoint, `dtn:none` or `ipn:0.0`."""
    return eid in (NONE, (0, 0))


def to_cbor(eid: Eid) -> list[Any]:
    """Return `eid` as the list [scheme code, scheme-specific part], for a CBOR encoder."""
    if isinstance(eid, Ipn):
        return [2, list(eid)]
    return [1, 0 if eid == NONE else eid.removeprefix("dtn:")]
