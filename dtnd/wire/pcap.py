"""The pcap file format, with synthetic IPv4, UDP and TCP headers, which a socket does not expose."""

import socket
import struct
from collections.abc import Iterator
from typing import BinaryIO

from dtnd.wire import BytesLike

Address = tuple[str, int]

_RAW_IP = 101
HEADER = struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 0xFFFF, _RAW_IP)
MAX_TCP_DATA_BYTES = 0xFFFF - 40
FIN, SYN, PUSH, ACK = 1, 2, 8, 16

_RECORD_HEADER = struct.Struct("<IIII")
_IP_HEADER = struct.Struct(">BxH2xHBBH4s4s")
_DONT_FRAGMENT = 0x4000


def _encode_record(
    time: float, source: str, destination: str, protocol: int, transport_header: bytes, data: BytesLike
) -> bytes:
    """Return a pcap record of an IPv4 packet with `transport_header` and `data`, at Unix time `time`."""
    length, addresses = (
        _IP_HEADER.size + len(transport_header) + len(data),
        (socket.inet_aton(source), socket.inet_aton(destination)),
    )
    fields = 0x45, length, _DONT_FRAGMENT, 64, protocol
    # The one's complement sum of the 16-bit words equals the header, read as one integer, modulo 0xFFFF.
    checksum = -int.from_bytes(_IP_HEADER.pack(*fields, 0, *addresses)) % 0xFFFF
    record_header = _RECORD_HEADER.pack(*divmod(int(time * 1e6), 1_000_000), length, length)
    return b"".join((record_header, _IP_HEADER.pack(*fields, checksum, *addresses), transport_header, data))


def encode_udp_record(time: float, source: Address, destination: Address, data: BytesLike) -> bytes:
    """Return the pcap record of a UDP datagram captured at Unix time `time`."""
    transport_header = struct.pack(">HHH2x", source[1], destination[1], 8 + len(data))
    return _encode_record(time, source[0], destination[0], socket.IPPROTO_UDP, transport_header, data)


def encode_tcp_record(
    time: float, source: Address, destination: Address, sequence: int, ack: int, flags: int, data: BytesLike
) -> bytes:
    """Return the pcap record of a TCP segment at Unix time `time`. `sequence` and `ack` wrap at 32 bits."""
    numbers = sequence & 0xFFFF_FFFF, ack & 0xFFFF_FFFF
    transport_header = struct.pack(">HHIIBBH4x", source[1], destination[1], *numbers, 5 << 4, flags, 0xFFFF)
    return _encode_record(time, source[0], destination[0], socket.IPPROTO_TCP, transport_header, data)


def iterate_record_ends(file: BinaryIO, size: int) -> Iterator[int]:
    """Yield the end offsets of the file header and of each complete record, in a file of `size` bytes."""
    end = len(HEADER)
    while end <= size:
        yield end
        file.seek(end)
        if len(record_header := file.read(_RECORD_HEADER.size)) < _RECORD_HEADER.size:
            return
        end += _RECORD_HEADER.size + _RECORD_HEADER.unpack(record_header)[2]
