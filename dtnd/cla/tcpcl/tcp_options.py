"""TCP socket options: congestion control selection and TCP_INFO statistics."""

import errno
import math
import socket
import struct
from collections.abc import Iterable

from dtnd.scenario.network import Network
from dtnd.scenario.plan import Pair

_TCP_INFO_BYTES = 216
_UNSET_VALUES = 0x7FFF_FFFF, 0xFFFF_FFFF, (1 << 64) - 1
_TCP_INFO_FIELDS = {
    # Gauge name: byte offset and format in `struct tcp_info` of linux/tcp.h, and unit scale factor.
    "tcp_rto_seconds": (8, "I", 1e-6),
    "tcp_mss_bytes": (16, "I", 1),
    "tcp_unacked_segments": (24, "I", 1),
    "tcp_lost_segments": (32, "I", 1),
    "tcp_rtt_seconds": (68, "I", 1e-6),
    "tcp_rtt_variation_seconds": (72, "I", 1e-6),
    "tcp_ssthresh_segments": (76, "I", 1),
    "tcp_cwnd_segments": (80, "I", 1),
    "tcp_retransmitted_segments": (100, "I", 1),
    "tcp_pacing_rate_bytes_per_second": (104, "Q", 1),
    "tcp_acked_bytes": (120, "Q", 1),
    "tcp_unsent_bytes": (144, "I", 1),
    "tcp_min_rtt_seconds": (148, "I", 1e-6),
    "tcp_delivery_rate_bytes_per_second": (160, "Q", 1),
    "tcp_retransmitted_bytes": (208, "Q", 1),
}
_PACING_GAUGES = "tcp_pacing_rate_bytes_per_second", "tcp_cwnd_segments", "tcp_mss_bytes"


def get_algorithm(tcp_socket: socket.socket) -> str:
    return tcp_socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).rstrip(b"\0").decode()


def set_algorithm(tcp_socket: socket.socket, algorithm: str) -> None:
    """Select the congestion control `algorithm`. Raise OSError if the kernel does not apply it.

    Call before connecting: a connection that started with BBR stays paced under any other algorithm.
    """
    tcp_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, algorithm.encode())
    if (actual_algorithm := get_algorithm(tcp_socket)) != algorithm:
        raise OSError(errno.EINVAL, f"the kernel selected {actual_algorithm}")


def read_tcp_info(tcp_socket: socket.socket, names: Iterable[str] = _TCP_INFO_FIELDS) -> dict[str, float]:
    """Return the TCP_INFO gauges in `names`, omitting those that are unset or that the kernel lacks."""
    tcp_info, gauges = tcp_socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO_BYTES), {}
    for name in names:
        offset, field_format, factor = _TCP_INFO_FIELDS[name]
        if (
            offset < len(tcp_info)
            and (value := struct.unpack_from(field_format, tcp_info, offset)[0]) not in _UNSET_VALUES
        ):
            gauges[name] = value * factor
    return gauges


def estimate_sendable_bytes(tcp_socket: socket.socket, seconds: float) -> int:
    """Return the bytes that `tcp_socket` can send in `seconds` at its pacing rate.

    The congestion window caps the result, because the pacing rate is meaningless before an RTT sample.
    """
    gauges = read_tcp_info(tcp_socket, _PACING_GAUGES)
    pacing_rate, cwnd_segments, mss_bytes = (gauges.get(name, math.inf) for name in _PACING_GAUGES)
    return int(min(pacing_rate * seconds, cwnd_segments * mss_bytes, 1 << 30))


def check_algorithms(network: Network, pairs: Iterable[Pair]) -> None:
    """Raise UserError if this process cannot select the congestion control of a TCP link in `pairs`."""
    for algorithm, pair in {network.transport_settings[pair].tcp_algorithm: pair for pair in pairs}.items():
        try:
            with socket.socket() as tcp_socket:
                set_algorithm(tcp_socket, algorithm or "")
        except PermissionError:
            raise network.build_link_error(
                pair,
                f"only root may choose TCP {algorithm} here; add it to the sysctl "
                "net.ipv4.tcp_allowed_congestion_control, or choose another transport",
            ) from None
        except OSError as error:
            raise network.build_link_error(
                pair,
                f"this kernel has no TCP {algorithm} ({error.strerror}); "
                f"run 'sudo modprobe tcp_{algorithm}', or choose another transport",
            ) from None
