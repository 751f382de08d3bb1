"""dtnd's extensions to the LTP sender.

A partial report claims bytes that are only in the receiver's memory. Claims therefore do not accumulate: a
retransmission carries what the latest reports lack, and only a report that claims the entire block completes
the session. Only the latest checkpoint is retransmitted.

A probe is a discretionary checkpoint in a private format, which the rate control requests. It has no timer,
and its report only measures the path and starts no retransmission.
"""

import math
from hashlib import sha256
from itertools import accumulate

from dtnd.link.ltp.extensions.authentication import encode_authenticated
from dtnd.link.ltp.sender import MAX_CHECKPOINT_DATA_BYTES, ExportSession, Sender, T
from dtnd.link.model import MAX_DATAGRAM_BYTES
from dtnd.scenario.plan import Window
from dtnd.wire import BytesLike, ltp
from dtnd.wire.ids import RangeSet

_ROUND_BYTES_PER_GAP = 200
"""Each report lists all gaps of its block. The minimum round grows with them, to bound the overhead."""


class ExtendedSender(Sender[T]):
    """Runs the export sessions of a link to another dtnd node."""

    def _should_defer_new_session(self, window: Window) -> bool:
        """Return False: a dtnd receiver needs no limit beyond the rate control's."""
        return False

    def _start_session(self, token: T, data: BytesLike, window: Window) -> ExportSession[T]:
        session = super()._start_session(token, data, window)
        session.digest = sha256(data).digest() if self._link.is_authenticated else b""
        return session

    def _send_range(
        self, session: ExportSession[T], data: BytesLike, start: int, end: int, max_segments: int, now: float
    ) -> bytes:
        """Return data segments up to the end of the round, or the probe that ends it."""
        if self.control.round_bytes < math.inf:
            round_limit = max(self.control.round_bytes, session.gap_count * _ROUND_BYTES_PER_GAP)
            remaining_segments = int(round_limit - session.round_bytes) // MAX_DATAGRAM_BYTES - 1
            if remaining_segments > 0:
                max_segments = min(max_segments, remaining_segments)
            elif self._expects_prompt_report(now):
                checkpoint = self._end_round(
                    session, data, start, min(end, start + MAX_CHECKPOINT_DATA_BYTES), now
                )
                self._tracker.probes.append((session.number, session.unreported_rounds[-1]))
                return encode_authenticated(self._link, ltp.convert_to_probe(checkpoint), session.digest)
        return super()._send_range(session, data, start, end, max_segments, now)

    def _send_checkpoint(self, session: ExportSession[T], segment: ltp.Segment, now: float) -> bytes:
        self._end_transmission(session, segment, now)
        return encode_authenticated(self._link, segment, session.digest)

    def _process_cancel(self, session: ExportSession[T], segment: ltp.Segment, now: float) -> None:
        """Complete the session if `segment` lists declined bundles, else fail it without a backoff."""
        if (header := segment.headers.get(ltp.DECLINED)) is not None:
            deltas, _ = ltp.read_sdnvs(header, 0, sum(byte < 0x80 for byte in header) // 2 * 2)
            self._complete_session(session, RangeSet(list(accumulate(deltas))), now)
        else:
            self._close_session(session)
            self._source.on_transfer_failed(session.token, False, now)

    def _process_report(
        self, session: ExportSession[T], report: ltp.Segment, missing: RangeSet, now: float
    ) -> None:
        """Complete the session, or retransmit `missing` if the report is for the latest checkpoint."""
        serial, checkpoint_serial, upper, lower = report.fields[:4]
        self._measure_rounds(session, checkpoint_serial, upper, missing, now)
        if not missing and lower == 0 and upper == session.length:
            self._complete_session(session, None, now)
            return
        if checkpoint_serial == session.checkpoint_serial != session.repair_serial:
            session.repair_serial, session.reported_scope = checkpoint_serial, RangeSet()
        if checkpoint_serial == session.repair_serial and (missing := missing - session.reported_scope):
            session.reported_scope.add(lower, upper)
            session.unsent.update(missing)
            session.report_serial = serial
            session.timer.on_partial_response()
            self._link.counts["retransmitted_bytes"] += missing.count_values()
            self._requeue_or_fail(session, now)

    def _measure_rounds(
        self, session: ExportSession[T], checkpoint_serial: int, upper: int, missing: RangeSet, now: float
    ) -> None:
        """Update the rate control with the reported round, and any earlier ones whose reports were lost."""
        rounds = session.unreported_rounds
        count = checkpoint_serial - rounds[0].checkpoint_serial + 1 if rounds else 0
        if 0 < count <= len(rounds) and upper >= rounds[count - 1].end_offset:
            current_rounds = (entry for entry in rounds[:count] if entry.start_time >= self._path_reset_time)
            start, end = next(current_rounds, rounds[0]).start_offset, rounds[count - 1].end_offset
            # A late report can add lower offsets to a transmission in progress, so `start` may exceed `end`.
            lost_bytes = missing.intersect_range(start, end).count_values() if missing and start < end else 0
            self._update_rate_control(session, lost_bytes, now, count)
