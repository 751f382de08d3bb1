"""Authenticates one channel of a link with a pre-shared key, and rejects replays. There is no handshake.

The trailer is the last 32 bytes of a datagram: the sender's boot number, a counter, and an HMAC-SHA256 tag
over all preceding bytes. The tag also covers the direction and the channel, to prevent reflection and reuse.
"""

import hmac
import struct

from dtnd.wire import BytesLike
from dtnd.wire.control import AUTHENTICATION_BYTES
from dtnd.wire.ids import RangeSet

_TAG_BYTES = 16
_MAX_REPLAY_WINDOW_GAPS = 512
"""Beyond this many gaps, the oldest missing serial numbers are treated as received."""


class DatagramRejectedError(Exception):
    """A discarded datagram. The argument is the reason: "forged", "replayed", or "excess" over a limit."""


class DatagramAuthenticator:
    """Signs outbound and verifies inbound datagrams. Without a key it only numbers them."""

    def __init__(
        self,
        key: bytes | None,
        channel: bytes,
        node_number: int,
        peer_number: int,
        boot_number: int,
        highest_serial: int = 0,
    ) -> None:
        """`highest_serial` is the highest serial number that was received before a restart."""
        self.key = key
        self._outbound_context = channel + struct.pack(">QQ", node_number, peer_number)
        self._inbound_context = channel + struct.pack(">QQ", peer_number, node_number)
        self._serial = boot_number << 64
        self._received_serials = RangeSet([0, highest_serial + 1])

    @property
    def highest_serial(self) -> int:
        """The highest serial number that has been verified."""
        return self._received_serials.boundaries[-1] - 1

    def _compute_tag(self, context: bytes, data: BytesLike) -> bytes:
        return hmac.digest(self.key, context + data, "sha256")[:_TAG_BYTES] if self.key else bytes(_TAG_BYTES)

    def sign_datagram(self, datagram: bytes) -> bytes:
        """Return `datagram` with its blank trailer replaced by the next serial number and the tag."""
        self._serial += 1
        numbered = datagram[:-AUTHENTICATION_BYTES] + self._serial.to_bytes(AUTHENTICATION_BYTES - _TAG_BYTES)
        return numbered + self._compute_tag(self._outbound_context, numbered)

    def verify_datagram(self, datagram: BytesLike) -> int:
        """Return the serial number of `datagram`. Raise DatagramRejectedError if it is forged or replayed."""
        serial = int.from_bytes(datagram[-AUTHENTICATION_BYTES:-_TAG_BYTES])
        if not self.key:
            return serial
        expected_tag = self._compute_tag(self._inbound_context, datagram[:-_TAG_BYTES])
        if not hmac.compare_digest(expected_tag, datagram[-_TAG_BYTES:]):
            raise DatagramRejectedError("forged")
        if serial in self._received_serials:
            raise DatagramRejectedError("replayed")
        self._received_serials.add(serial, serial + 1)
        if len(self._received_serials.boundaries) > 2 * _MAX_REPLAY_WINDOW_GAPS:
            del self._received_serials.boundaries[1:3]
        return serial
