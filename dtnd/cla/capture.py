"""Writes the traffic of a node's sockets to a pcap file.

Adapters call `create_socket`, which outside `capture_packets` returns a plain socket with no overhead.
"""

import fcntl
import os
import secrets
import socket
import stat
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cached_property
from pathlib import Path
from typing import Any

from dtnd.errors import UserError
from dtnd.scenario.units import format_bytes
from dtnd.system.log import log
from dtnd.wire import BytesLike, pcap

MAX_CAPTURE_BYTES = 10**9


class CaptureFile:
    """A pcap file. Writes are unbuffered, so SIGKILL loses no packet. A restarted node appends to it."""

    def __init__(self, path: Path, max_bytes: int) -> None:
        self._path, self._max_bytes = path, max_bytes
        try:
            self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        except OSError as error:
            raise self._build_error(error.strerror) from None
        try:
            self._size = self._prepare_file()
        except (OSError, ValueError) as error:
            os.close(self._descriptor)
            raise self._build_error(getattr(error, "strerror", error)) from None
        self._is_active = True

    def _build_error(self, reason: object) -> UserError:
        return UserError(f"--capture {self._path}: {reason}; name another file")

    def _prepare_file(self) -> int:
        """Lock the file, write its header or truncate an incomplete last record, and return its size."""
        status = os.fstat(self._descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise ValueError("not a regular file")
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError("another node is writing to it") from None
        if not status.st_size:
            return os.write(self._descriptor, pcap.HEADER)
        with open(self._descriptor, "rb", closefd=False) as file:
            if file.read(len(pcap.HEADER)) != pcap.HEADER:
                raise ValueError("it exists, and is not a capture that dtnd wrote")
            size = max(pcap.iterate_record_ends(file, status.st_size))
        os.ftruncate(self._descriptor, size)
        return size

    def write_records(self, records: Iterable[bytes]) -> None:
        """Append `records`. On an error or at the size limit, end the capture at its last complete record."""
        if not self._is_active:
            return
        data = b"".join(records)
        try:
            if self._size + len(data) > self._max_bytes:
                reason: object = f"it has reached its limit of {format_bytes(self._max_bytes)}"
            elif os.write(self._descriptor, data) < len(data):
                reason = "the disk is full"
            else:
                self._size += len(data)
                return
        except OSError as error:
            reason = error.strerror
        log.warning("the capture %s has stopped: %s", self._path, reason)
        self._is_active = False
        with suppress(OSError):
            os.ftruncate(self._descriptor, self._size)

    def close(self) -> None:
        self._is_active = False
        os.close(self._descriptor)


class _CapturingUdpSocket(socket.socket):
    """A UDP socket that captures every datagram sent or received."""

    capture: CaptureFile

    @cached_property
    def _local_address(self) -> pcap.Address:
        return self.getsockname()  # type: ignore[no-any-return]

    def _capture_datagrams(
        self, source: pcap.Address, destination: pcap.Address, payload: BytesLike, ancillary_data: Any = ()
    ) -> None:
        """Capture the datagrams in `payload`. With GSO or GRO, `ancillary_data` holds their size."""
        size = int.from_bytes(ancillary_data[0][2], sys.byteorder) if ancillary_data else len(payload) or 1
        now, offsets = time.time(), range(0, len(payload) or 1, size)
        self.capture.write_records(
            pcap.encode_udp_record(now, source, destination, payload[offset : offset + size])
            for offset in offsets
        )

    def sendto(self, data: Any, *arguments: Any) -> int:
        sent_bytes = super().sendto(data, *arguments)
        self._capture_datagrams(self._local_address, arguments[-1], data)
        return sent_bytes

    def sendmsg(self, buffers: Any, ancillary_data: Any = (), flags: int = 0, address: Any = None, /) -> int:
        sent_bytes = super().sendmsg(buffers, ancillary_data, flags, address)
        self._capture_datagrams(self._local_address, address, b"".join(buffers), ancillary_data)
        return sent_bytes

    def recvfrom(self, *arguments: Any) -> Any:
        data, address = super().recvfrom(*arguments)
        self._capture_datagrams(address, self._local_address, data)
        return data, address

    def recvmsg_into(self, buffers: Any, *arguments: Any) -> Any:
        size, ancillary_data, _, address = result = super().recvmsg_into(buffers, *arguments)
        self._capture_datagrams(address, self._local_address, buffers[0][:size], ancillary_data)
        return result


class _CapturingTcpSocket(socket.socket):
    """A TCP socket that captures its byte stream, with a synthetic handshake and segment headers."""

    capture: CaptureFile
    _addresses: tuple[pcap.Address, pcap.Address] | None = None
    """The local and remote address. A `side` indexes this and `_next_sequences`: 0 is local, 1 remote."""
    _remote_address: pcap.Address
    _initiator_side = 0

    def _encode_segment(self, side: int, flags: int, data: BytesLike = b"") -> bytes:
        """Return the pcap record of one segment sent by `side`, and advance its sequence number."""
        assert self._addresses
        sequence_and_ack = (
            self._next_sequences[side],
            self._next_sequences[1 - side] if flags & pcap.ACK else 0,
        )
        self._next_sequences[side] += len(data) + bool(flags & (pcap.SYN | pcap.FIN))
        return pcap.encode_tcp_record(
            time.time(), self._addresses[side], self._addresses[1 - side], *sequence_and_ack, flags, data
        )

    def _encode_segments(self, side: int, data: BytesLike) -> Iterator[bytes]:
        """Yield the records of `data` sent by `side`, with the handshake first. An empty read is a FIN."""
        if not self._addresses:
            self._addresses = self.getsockname(), self._remote_address
            self._next_sequences = [secrets.randbits(32)] * 2
            yield self._encode_segment(self._initiator_side, pcap.SYN)
            yield self._encode_segment(1 - self._initiator_side, pcap.SYN | pcap.ACK)
            yield self._encode_segment(self._initiator_side, pcap.ACK)
        for offset in range(0, len(data), pcap.MAX_TCP_DATA_BYTES):
            yield self._encode_segment(
                side, pcap.PUSH | pcap.ACK, data[offset : offset + pcap.MAX_TCP_DATA_BYTES]
            )
            yield self._encode_segment(1 - side, pcap.ACK)
        if side and not data:
            yield self._encode_segment(side, pcap.FIN | pcap.ACK)

    def connect(self, address: Any) -> None:
        self._remote_address = address
        super().connect(address)

    def accept(self) -> tuple[socket.socket, Any]:
        plain_socket, address = super().accept()
        stream = _CapturingTcpSocket(
            plain_socket.family, plain_socket.type, plain_socket.proto, plain_socket.detach()
        )
        stream.capture, stream._remote_address, stream._initiator_side = self.capture, address, 1
        return stream, address

    def send(self, data: Any, *arguments: Any) -> int:
        sent_bytes = super().send(data, *arguments)
        self.capture.write_records(self._encode_segments(0, data[:sent_bytes]))
        return sent_bytes

    def recv_into(self, buffer: Any, *arguments: Any, **keywords: Any) -> int:
        size = super().recv_into(buffer, *arguments, **keywords)
        self.capture.write_records(self._encode_segments(1, buffer[:size]))
        return size


_current_capture: ContextVar[CaptureFile | None] = ContextVar("capture", default=None)


@contextmanager
def capture_packets(path: Path | None, max_bytes: int = MAX_CAPTURE_BYTES) -> Iterator[None]:
    """Capture to `path`, unless it is None, the traffic of sockets created in this context."""
    capture = CaptureFile(path, max_bytes) if path else None
    token = _current_capture.set(capture)
    try:
        yield
    finally:
        _current_capture.reset(token)
        if capture:
            capture.close()


def create_socket(socket_type: socket.SocketKind) -> socket.socket:
    """Return an IPv4 socket for traffic with neighbours, which is captured if a capture is active."""
    # asyncio sets TCP_NODELAY only if the socket's protocol is explicitly IPPROTO_TCP.
    protocol = socket.IPPROTO_TCP if socket_type == socket.SOCK_STREAM else socket.IPPROTO_UDP
    if not (capture := _current_capture.get()):
        return socket.socket(socket.AF_INET, socket_type, protocol)
    socket_class = _CapturingTcpSocket if socket_type == socket.SOCK_STREAM else _CapturingUdpSocket
    capturing_socket = socket_class(socket.AF_INET, socket_type, protocol)
    capturing_socket.capture = capture
    return capturing_socket
