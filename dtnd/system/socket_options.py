"""Linux socket options that Python does not define. The numbers are asm-generic's, as on x86 and Arm."""

import ctypes
import socket
import struct
from collections.abc import Iterator

SO_ATTACH_FILTER = 26
SO_SNDBUFFORCE = 32
SO_RCVBUFFORCE = 33
SO_TIMESTAMPNS = 35
SO_ATTACH_REUSEPORT_CBPF = 51
SO_MEMINFO = 55
UDP_SEGMENT = 103
UDP_GRO = 104
ETH_P_ALL = 3

_TIMESPEC = struct.Struct("@ll")
_MAX_PACKET_BYTES = 2**16
_CONTROL_BYTES = socket.CMSG_SPACE(_TIMESPEC.size) + socket.CMSG_SPACE(4)


def set_buffer_size(sock: socket.socket, privileged_option: int, option: int, size: int) -> int:
    """Request `size` bytes with `privileged_option`, or else with `option`; return the size granted."""
    try:
        sock.setsockopt(socket.SOL_SOCKET, privileged_option, size)
    except PermissionError:
        sock.setsockopt(socket.SOL_SOCKET, option, size)
    return sock.getsockopt(socket.SOL_SOCKET, option)


def attach_bpf(sock: socket.socket, option: int, program: list[tuple[int, int, int, int]]) -> None:
    """Attach a classic BPF `program`, whose instructions are (code, jump if true, jump if false, k)."""
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in program))
    sock.setsockopt(socket.SOL_SOCKET, option, struct.pack("HP", len(program), ctypes.addressof(code)))


def open_tap(device: str, program: list[tuple[int, int, int, int]] | None = None) -> socket.socket:
    """Return a socket that receives timestamped copies of the packets on `device` that `program` accepts."""
    sock = socket.socket(socket.AF_PACKET, socket.SOCK_RAW | socket.SOCK_NONBLOCK, 0)
    sock.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
    if program:
        attach_bpf(sock, SO_ATTACH_FILTER, program)
    sock.bind((device, ETH_P_ALL))
    return sock


def read_timestamped(sock: socket.socket) -> Iterator[tuple[float, bytes, int, tuple[str, int]]]:
    """Yield (kernel timestamp, data, GRO segment size, source address) until `sock` would block."""
    while True:
        try:
            data, control_messages, _, source = sock.recvmsg(_MAX_PACKET_BYTES, _CONTROL_BYTES)
        except BlockingIOError:
            return
        timestamp, size = 0.0, len(data) or 1
        for level, _, value in control_messages:
            if level == socket.SOL_SOCKET:
                seconds, nanoseconds = _TIMESPEC.unpack(value)
                timestamp = seconds + nanoseconds * 1e-9
            else:
                (size,) = struct.unpack("i", value)
        yield timestamp, data, size, source


def read_drop_count(sock: socket.socket) -> int:
    """Return how many packets or GRO batches overflowed the receive buffer (SK_MEMINFO_DROPS)."""
    try:
        return int(struct.unpack("9I", sock.getsockopt(socket.SOL_SOCKET, SO_MEMINFO, 36))[8])
    except OSError:
        return 0  # The kernel lacks SO_MEMINFO.
