"""dtnd's extensions to the LTP receiver: block authentication, declined bundles and full-scope reports."""

from collections.abc import Sequence
from hashlib import sha256
from itertools import pairwise

from dtnd.link.authentication import DatagramRejectedError
from dtnd.link.ltp.receiver import ImportSession, Receiver
from dtnd.wire import ltp
from dtnd.wire.control import AUTHENTICATION_BYTES

_MAX_CLAIMS_PER_REPORT = 120
_MAX_REPORT_BACKLOG = 2000
"""With more control segments queued, long reports are dropped. The sender retransmits their checkpoints."""
_MAX_DECLINED_BOUNDARIES = 256


class ExtendedReceiver(Receiver):
    """Runs the import sessions of a link from another dtnd node."""

    def on_data(self, segment: ltp.Segment, data: bytes, now: float) -> None:
        """Process a data segment. Every report starts at offset 0, so no scope needs tracking."""
        self._receive_data(segment, data, now)

    def _record_checkpoint(self, session: ImportSession, checkpoint: ltp.Segment) -> None:
        """Also keep the block digest, which precedes the serial number and tag in the trailer."""
        session.checkpoint_serial = checkpoint.fields[3]
        session.digest = bytes(checkpoint.trailers.get(ltp.AUTHENTICATION, b"")[:-AUTHENTICATION_BYTES][:64])

    def _deliver_block(self, number: int, session: ImportSession, block: bytes, now: float) -> None:
        """Raise DatagramRejectedError instead if `block` does not match its authenticated digest."""
        if self._link.is_authenticated and sha256(block).digest() != session.digest:
            self._cancel_session(number, ltp.SYSTEM_CANCELLED)
            raise DatagramRejectedError("forged")
        super()._deliver_block(number, session, block, now)

    def _send_reports(self, number: int, session: ImportSession, known_length: int) -> None:
        """Queue reports whose scopes together cover the first `known_length` bytes of the block."""
        if len(self._link.control_queue) > _MAX_REPORT_BACKLOG and len(session.received.boundaries) > 16:
            return
        boundaries = session.received.intersect_range(0, known_length).boundaries if known_length else []
        for start in range(0, len(boundaries), 2 * _MAX_CLAIMS_PER_REPORT):
            end = start + 2 * _MAX_CLAIMS_PER_REPORT
            lower = boundaries[start - 1] if start else 0
            upper = boundaries[end - 1] if end < len(boundaries) else known_length
            self._queue_report(number, session.checkpoint_serial, lower, upper, boundaries[start:end])

    def _decline_bundles(self, number: int, reason: int, boundaries: Sequence[int]) -> None:
        """Cancel the session with a header that lists the declined index ranges, delta-encoded."""
        if len(boundaries) > _MAX_DECLINED_BOUNDARIES:
            # Merging the last ranges is safe: the sender keeps every bundle that is listed.
            boundaries = [*boundaries[: _MAX_DECLINED_BOUNDARIES - 1], boundaries[-1]]
        header = ltp.encode_sdnvs(end - start for start, end in pairwise([0, *boundaries]))
        self._cancel_session(number, reason, {ltp.DECLINED: header})
