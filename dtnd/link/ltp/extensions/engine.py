"""The LTP engine with dtnd's extensions, for a neighbour that is a dtnd node."""

from dtnd.link.ltp.engine import LtpEngine
from dtnd.link.ltp.extensions.authentication import encode_authenticated
from dtnd.link.ltp.extensions.receiver import ExtendedReceiver
from dtnd.link.ltp.extensions.sender import ExtendedSender
from dtnd.link.ltp.sender import T
from dtnd.scenario.plan import Window
from dtnd.wire import ltp


class ExtendedLtpEngine(LtpEngine[T]):
    """Adds segment authentication and probes, and omits the report and cancel timers."""

    _sender_class = ExtendedSender
    _receiver_class = ExtendedReceiver
    _MIN_MARGIN_S = 0.0

    def owns_datagram(self, datagram: memoryview) -> bool:
        """Return False: a dtnd node sends from its configured port, which identifies it."""
        return False

    def _send_control_segment(self, segment: ltp.Segment, window: Window, now: float) -> bytes:
        """Return the encoded segment, with no timer: a retransmitted checkpoint regenerates a lost report."""
        return encode_authenticated(self.link, segment)

    def _decode_segment(self, datagram: memoryview) -> ltp.Segment:
        """Also convert a probe to a checkpoint, and raise DatagramRejectedError if authentication fails."""
        segment = super()._decode_segment(datagram)
        if segment.headers:
            segment = ltp.convert_from_probe(segment)
        if segment.type != ltp.DATA and self.link.is_authenticated:
            self.link.authenticator.verify_datagram(datagram)
        return segment
