"""One TCPCLv4 session (RFC 9174), without I/O.

The caller passes in bytes with `receive_data`, writes what `read_output` returns, and calls `handle_timer` at
`deadline`.
"""

import math
import ssl
from dataclasses import dataclass
from enum import Enum, auto
from typing import Generic, Protocol, TypeVar

from dtnd.errors import DecodeError
from dtnd.link.tcpcl.receiver import ReceivedSegment, Receiver
from dtnd.link.tcpcl.tls import TlsLayer
from dtnd.wire import BytesLike, tcpcl
from dtnd.wire.ids import RangeSet

T = TypeVar("T")
T_contra = TypeVar("T_contra", contravariant=True)

_MAX_SEGMENT_BYTES = 1 << 20
"""Limits sent segments and the advertised segment MRU. Larger ones are accepted if the transfer fits."""
_OUTPUT_BATCH_BYTES = 1 << 16
_MAX_QUEUED_MESSAGES = 50_000
_TERMINATION_REASONS = (
    "unknown",
    "idle timeout",
    "version mismatch",
    "busy",
    "contact failure",
    "resource exhaustion",
)


class State(Enum):
    """The session states of section 3.3, in the order in which they occur."""

    CONTACT_NEGOTIATING = auto()
    TLS_HANDSHAKE = auto()
    SESSION_NEGOTIATING = auto()
    ESTABLISHED = auto()
    ENDING = auto()
    CLOSED = auto()


@dataclass(frozen=True)
class SessionConfig:
    """The local entity's session parameters."""

    node_id: str
    transfer_mru: int
    keepalive_interval: int = 30
    """The keepalive interval to propose, in seconds."""
    idle_timeout: float = 60.0
    """Seconds without received data that end the session. At least two keepalive intervals apply."""
    should_offer_blocks: bool = False
    """Whether to offer dtnd's block extension, with which one transfer carries many bundles."""
    tls: ssl.SSLContext | None = None
    is_tls_required: bool = False


class SessionHandler(Protocol[T_contra]):
    """Receives a session's events. A token identifies one outgoing transfer."""

    def check_peer(self, node_id: str, certificate: bytes | None) -> str | None:
        """Return the reason to reject the peer with `node_id` and the DER `certificate`, or else None."""

    def on_transfer_received(self, block: bytes, segment: ReceivedSegment, now: float) -> None:
        """Handle a complete transfer, and accept or refuse it at any time through `Session.receiver`."""

    def on_transfer_acknowledged(self, token: T_contra, declined: RangeSet | None, now: float) -> None:
        """Handle a transfer that the peer has stored, except for the bundles at the indices `declined`."""

    def on_transfer_refused(self, token: T_contra, reason: int, now: float) -> None:
        """Handle an XFER_REFUSE with the reason code `reason`."""


class Session(Generic[T]):
    """Negotiates and terminates the session, and sends transfers. `receiver` reassembles incoming ones."""

    def __init__(
        self, config: SessionConfig, is_active: bool, handler: SessionHandler[T], now: float
    ) -> None:
        """`is_active` is True for the entity that opened the TCP connection."""
        self._config, self._is_active, self._handler = config, is_active, handler
        self.state = State.CONTACT_NEGOTIATING
        self.error: str | None = None
        """Why the session ended, or None after an orderly termination."""
        self.peer_init: tcpcl.Init | None = None
        """The peer's SESS_INIT, once it is accepted."""
        self.has_block_extension = False
        """Whether both entities offered the block extension."""
        self.outstanding_transfers: dict[int, tuple[T, int]] = {}
        """The token and length of each outgoing transfer, by ID. Any left at closing have failed."""
        self._output_queue: list[BytesLike] = []
        self.receiver = Receiver(config.transfer_mru, self._queue_message)
        self._tls: TlsLayer | None = None
        self._unsent_contact_header = tcpcl.encode_contact(config.tls is not None) if is_active else b""
        self._unparsed = b""
        self._transfer_id, self._unsent_data, self._sent_bytes = -1, memoryview(b""), 0
        self._keepalive_interval = 0
        self._last_receive_time = self._last_send_time = now

    # Reception

    @property
    def is_congested(self) -> bool:
        """Whether reading must pause, because of a slow disk or a peer that does not read its responses."""
        return self.receiver.is_congested or len(self._output_queue) > _MAX_QUEUED_MESSAGES

    def receive_data(self, data: BytesLike, now: float) -> None:
        """Process `data` from the connection, keeping no reference to it. An error closes the session."""
        if self.peer_init:
            self._last_receive_time = now
        try:
            if self.state is State.CONTACT_NEGOTIATING:
                data = self._read_contact_header(data)
            if self._tls and self.state is not State.CLOSED:
                data = self._tls.decrypt_data(data)
                if self.state is State.TLS_HANDSHAKE and self._tls.peer_certificate:
                    self._start_session_negotiation()
            self._read_messages(memoryview(self._unparsed + data if self._unparsed and data else data), now)
        except ssl.SSLError as error:
            self._output_queue.clear()
            self._close(f"TLS failed ({error.reason}); check that each node has the other's certificate")
        except tcpcl.UnknownMessageTypeError as error:
            self._queue_message(tcpcl.Reject(tcpcl.TYPE_UNKNOWN, error.message_type))
            self._close(str(error))
        except DecodeError as error:
            self.terminate_session(tcpcl.UNKNOWN if self.peer_init else tcpcl.CONTACT_FAILURE, str(error))

    def _read_contact_header(self, data: BytesLike) -> bytes:
        """Buffer `data` until the contact header is complete, validate it (section 4.3), return the rest."""
        self._unparsed += data
        if len(self._unparsed) < tcpcl.CONTACT_BYTES:
            return b""
        header = tcpcl.decode_contact(self._unparsed)
        remainder, self._unparsed = self._unparsed[tcpcl.CONTACT_BYTES :], b""
        config = self._config
        if not self._is_active:
            self._unsent_contact_header = tcpcl.encode_contact(config.tls is not None)
        if header.version != tcpcl.VERSION:
            if not self._is_active:
                self._queue_message(tcpcl.Term(0, tcpcl.VERSION_MISMATCH))
            self._close(f"the peer uses TCPCL version {header.version}, expected 4; use ltp or udp")
        elif config.tls and header.can_tls:
            self.state, self._tls = State.TLS_HANDSHAKE, TlsLayer(config.tls, self._is_active)
        elif config.is_tls_required:
            self._queue_message(tcpcl.Term(0, tcpcl.CONTACT_FAILURE))
            self._close(
                "the peer offers no TLS on an authenticated link; "
                "install its keys, or set open = true at both ends"
            )
        else:
            self._start_session_negotiation()
        return remainder

    def _start_session_negotiation(self) -> None:
        self.state = State.SESSION_NEGOTIATING
        if self._is_active:
            self._send_sess_init(self._config.should_offer_blocks)

    def _send_sess_init(self, should_offer_blocks: bool) -> None:
        config, items = self._config, (tcpcl.Item(0, tcpcl.BLOCKS, b""),) * should_offer_blocks
        segment_mru = min(config.transfer_mru, _MAX_SEGMENT_BYTES)
        self._queue_message(
            tcpcl.Init(config.keepalive_interval, segment_mru, config.transfer_mru, config.node_id, items)
        )

    def _read_messages(self, data: memoryview, now: float) -> None:
        """Process the messages and segment data in the plaintext `data`, and buffer the remainder."""
        if not data:
            return
        offset, receiver = 0, self.receiver
        while self.state is not State.CLOSED:
            if not receiver.remaining_bytes:
                if (decoded := tcpcl.decode(data, offset)) is None:
                    break
                message, offset = decoded
                if not (isinstance(message, tcpcl.Segment) and self.peer_init):
                    self._on_message(message, now)
                    continue
                receiver.start_segment(message, self.state is State.ENDING)
            elif offset == len(data):
                break
            chunk = data[offset : offset + receiver.remaining_bytes]
            offset += len(chunk)
            if transfer := receiver.append_data(chunk):
                self._handler.on_transfer_received(*transfer, now)
        self._unparsed = bytes(data[offset:])

    def _on_message(self, message: tcpcl.Message, now: float) -> None:
        """Dispatch any message except a segment of an established session, or reject it (section 5.1.2)."""
        if isinstance(message, tcpcl.Term):
            self._on_sess_term(message)
        elif isinstance(message, tcpcl.Reject):
            self.terminate_session(tcpcl.UNKNOWN, f"the peer rejected a message of type {message.rejected}")
        elif self.peer_init is None:
            if not isinstance(message, tcpcl.Init):
                self._queue_message(tcpcl.Reject(tcpcl.UNEXPECTED, tcpcl.TYPES[type(message)]))
                raise DecodeError(
                    f"the first message has type {tcpcl.TYPES[type(message)]}, expected SESS_INIT"
                )
            self._on_sess_init(message, now)
        elif isinstance(message, tcpcl.Decline) and not self.has_block_extension:
            self._queue_message(tcpcl.Reject(tcpcl.UNSUPPORTED, tcpcl.XFER_DECLINE))
        elif (
            isinstance(message, tcpcl.Ack | tcpcl.Refuse | tcpcl.Decline)
            and message.transfer <= self._transfer_id
        ):
            self._on_transfer_response(message, now)
        elif not isinstance(message, tcpcl.Keepalive):
            self._queue_message(tcpcl.Reject(tcpcl.UNEXPECTED, tcpcl.TYPES[type(message)]))

    def _on_sess_init(self, init: tcpcl.Init, now: float) -> None:
        """Negotiate the session parameters (section 4.7). Raise DecodeError if the peer is unacceptable."""
        for item in init.items:
            if item.flags & tcpcl.CRITICAL and item.type != tcpcl.BLOCKS:
                raise DecodeError(f"the peer requires the unknown session extension {item.type}")
        if not init.segment_mru:
            raise DecodeError("the peer's segment MRU is 0, expected at least 1")
        certificate = self._tls.peer_certificate if self._tls else None
        if rejection_reason := self._handler.check_peer(init.node_id, certificate):
            raise DecodeError(rejection_reason)
        self.has_block_extension = self._config.should_offer_blocks and any(
            item.type == tcpcl.BLOCKS for item in init.items
        )
        if not self._is_active:
            self._send_sess_init(self.has_block_extension)
        self.state, self.peer_init, self._last_receive_time = State.ESTABLISHED, init, now
        self._keepalive_interval = min(init.keepalive, self._config.keepalive_interval)

    def _on_sess_term(self, term: tcpcl.Term) -> None:
        if self.state is not State.ENDING:
            self._queue_message(tcpcl.Term(term.flags | tcpcl.REPLY, term.reason))
        if term.reason != tcpcl.UNKNOWN:
            reason = dict(enumerate(_TERMINATION_REASONS)).get(term.reason, f"reason code {term.reason}")
            self.error = f"the peer terminated the session ({reason}); see its log"
        self.state = State.ENDING if self.peer_init else State.CLOSED

    def _on_transfer_response(self, response: tcpcl.Ack | tcpcl.Refuse | tcpcl.Decline, now: float) -> None:
        """Complete an outgoing transfer, unless `response` acknowledges only part of it."""
        if response.transfer not in self.outstanding_transfers:
            return  # The peer sends XFER_REFUSE for each segment of a refused transfer.
        token, length = self.outstanding_transfers[response.transfer]
        is_sending = response.transfer == self._transfer_id and bool(self._unsent_data)
        if isinstance(response, tcpcl.Refuse):
            if is_sending:
                self._unsent_data = memoryview(b"")
            del self.outstanding_transfers[response.transfer]
            self._handler.on_transfer_refused(token, response.reason, now)
        elif isinstance(response, tcpcl.Decline) or response.length >= length:
            if is_sending or (isinstance(response, tcpcl.Ack) and response.length > length):
                raise DecodeError(f"the peer acknowledged unsent bytes of transfer {response.transfer}")
            del self.outstanding_transfers[response.transfer]
            declined = RangeSet(list(response.boundaries)) if isinstance(response, tcpcl.Decline) else None
            self._handler.on_transfer_acknowledged(token, declined, now)

    # Transmission

    @property
    def is_ready(self) -> bool:
        """Whether `send` may start a transfer."""
        return self.state is State.ESTABLISHED and not self._unsent_data

    def send(self, token: T, data: BytesLike) -> None:
        """Start a transfer of the non-empty `data`. The handler receives its outcome with `token`."""
        assert self.is_ready
        assert data
        self._transfer_id += 1
        self._unsent_data, self._sent_bytes = memoryview(data), 0
        self.outstanding_transfers[self._transfer_id] = token, len(data)

    def _queue_message(self, message: tcpcl.Message) -> None:
        if self.state is not State.CLOSED:
            self._output_queue.append(tcpcl.encode(message))

    def _queue_segments(self) -> None:
        """Queue one batch of segments, so that a refusal can stop the rest and responses can interleave."""
        assert self.peer_init
        size, batch_end = (
            min(self.peer_init.segment_mru, _MAX_SEGMENT_BYTES),
            self._sent_bytes + _OUTPUT_BATCH_BYTES,
        )
        while self._unsent_data and self._sent_bytes < batch_end:
            chunk, remainder = self._unsent_data[:size], self._unsent_data[size:]
            flags = tcpcl.START * (not self._sent_bytes) | tcpcl.END * (not remainder)
            length_item = tcpcl.Item(0, tcpcl.TRANSFER_LENGTH, len(self._unsent_data).to_bytes(8))
            self._queue_message(
                tcpcl.Segment(flags, self._transfer_id, len(chunk), (length_item,) * (flags == tcpcl.START))
            )
            self._output_queue.append(chunk)
            self._unsent_data, self._sent_bytes = remainder or memoryview(b""), self._sent_bytes + len(chunk)

    def read_output(self, now: float) -> bytes:
        """Return the next bytes to write. If there are none and the state is CLOSED, close the connection."""
        if self._unsent_data:
            self._queue_segments()
        if self.state is State.ENDING and self.receiver.is_idle and not self.outstanding_transfers:
            self._close(None)
        data, self._output_queue = b"".join(self._output_queue), []
        if data:
            self._last_send_time = now
        if tls := self._tls:
            try:
                if data:
                    tls.encrypt_data(data)
            except ssl.SSLError as error:
                self._close(f"TLS failed ({error.reason})")
            if self.state is State.CLOSED:
                tls.close()
                self._tls = None
            data = tls.read_output()
        header, self._unsent_contact_header = self._unsent_contact_header, b""
        return header + data if header else data

    # Timers and termination

    @property
    def _idle_deadline(self) -> float:
        """When the idle timeout expires. Without keepalives it runs only while a transfer is outstanding."""
        if self._keepalive_interval or self.state is not State.ESTABLISHED:
            return self._last_receive_time + max(self._config.idle_timeout, 2 * self._keepalive_interval)
        last_activity_time = max(self._last_receive_time, self._last_send_time)
        return last_activity_time + self._config.idle_timeout if self.outstanding_transfers else math.inf

    @property
    def _keepalive_deadline(self) -> float:
        return self._last_send_time + self._keepalive_interval if self._keepalive_interval else math.inf

    @property
    def deadline(self) -> float:
        """The time at which `handle_timer` is next due."""
        return math.inf if self.state is State.CLOSED else min(self._idle_deadline, self._keepalive_deadline)

    def handle_timer(self, now: float) -> None:
        """Terminate an idle session, or queue a KEEPALIVE if one is due (section 5.1.1)."""
        if self.state is State.CLOSED:
            return
        if now >= self._idle_deadline:
            self.terminate_session(
                tcpcl.IDLE_TIMEOUT, f"the peer sent nothing for {now - self._last_receive_time:.0f} s"
            )
        elif now >= self._keepalive_deadline:
            self._last_send_time = now
            self._queue_message(tcpcl.Keepalive())

    def terminate_session(self, reason: int = tcpcl.UNKNOWN, error: str | None = None) -> None:
        """Queue SESS_TERM with the code `reason`, and close with the description `error`.

        Do not wait for the reply (section 6.1), which a contact that is ending would not deliver.
        """
        if self.state in (State.SESSION_NEGOTIATING, State.ESTABLISHED):
            self._queue_message(tcpcl.Term(0, reason))
        self._close(error)

    def _close(self, error: str | None) -> None:
        self.state, self.error, self._unsent_data = State.CLOSED, self.error or error, memoryview(b"")
