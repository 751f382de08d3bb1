"""The rtnetlink requests that `tc` and `ip` cannot send, or that are too frequent to start a process for.

Layouts and numbers are those of the kernel's rtnetlink.h, pkt_sched.h, pkt_cls.h, gen_stats.h and if_link.h.
pyroute2 0.9.8 is no substitute: its netem options have only the 32-bit delay and rate.
"""

import os
import socket
import struct

_HEADER = struct.Struct("IHHII")
_TCMSG = struct.Struct("BxxxiIII")
_ERROR, _DONE = 2, 3
_REQUEST, _ACK, _DUMP = 0x1, 0x4, 0x300
_SETLINK, _NEWQDISC, _GETQDISC, _GETACTION = 19, 36, 38, 50
_TCA_KIND, _TCA_OPTIONS, _TCA_STATS = 1, 2, 3
_NETEM_RATE, _NETEM_RATE64, _NETEM_LATENCY64 = 6, 8, 10
_ACT_TAB, _ACT_KIND, _ACT_INDEX, _ACT_STATS = 1, 1, 3, 4
_STATS_BASIC, _STATS_QUEUE = 1, 3
_IFLA_AF_SPEC, _IFLA_INET_CONF, _DEVCONF_RP_FILTER = 26, 1, 8
_U32_MAX = 2**32 - 1


def _encode_attributes(attributes: dict[int, bytes]) -> bytes:
    """Return the netlink encoding of `attributes`, which maps types to values."""
    return b"".join(
        struct.pack("HH", len(value) + 4, kind) + value + bytes(-len(value) % 4)
        for kind, value in attributes.items()
    )


def _decode_attributes(data: bytes) -> dict[int, bytes]:
    """Return the values of the netlink attributes in `data`, by type."""
    attributes, offset = {}, 0
    while offset < len(data):
        length, kind = struct.unpack_from("HH", data, offset)
        attributes[kind & 0x3FFF] = data[offset + 4 : offset + length]
        offset += length + -length % 4
    return attributes


class Rtnetlink:
    """A blocking NETLINK_ROUTE client. Every method raises OSError if the kernel rejects its request."""

    def __init__(self) -> None:
        self._socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)

    def _send_request(self, kind: int, body: bytes, flags: int = _ACK) -> list[bytes]:
        """Send one request, and return the replies' bodies up to the acknowledgement or the end of a dump."""
        self._socket.send(_HEADER.pack(_HEADER.size + len(body), kind, _REQUEST | flags, 0, 0) + body)
        replies: list[bytes] = []
        while True:
            data, offset = self._socket.recv(2**16), 0
            while offset < len(data):
                length, reply_kind, *_ = _HEADER.unpack_from(data, offset)
                reply = data[offset + _HEADER.size : offset + length]
                if reply_kind in (_ERROR, _DONE):
                    if code := -struct.unpack_from("i", reply)[0]:
                        raise OSError(code, f"rtnetlink: {os.strerror(code)}")
                    return replies
                replies.append(reply)
                offset += length + -length % 4

    def change_netem(
        self, ifindex: int, handle: int, *, delay: float, rate: float, loss: float, limit: int, overhead: int
    ) -> None:
        """Set a netem qdisc's `delay` (s), `rate` (bit/s), `loss`, `limit` (packets) and `overhead` (bytes).

        Packets in flight keep their due times. The delay is sent as 64-bit nanoseconds: tc before 6.9
        rejects 275 s, and wraps 4295 s to 33 ms.
        """
        byte_rate = round(rate / 8)
        options = struct.pack("6I", 0, limit, round(loss * _U32_MAX), 0, 0, 0)
        options += _encode_attributes(
            {
                _NETEM_LATENCY64: struct.pack("q", round(delay * 1e9)),
                _NETEM_RATE: struct.pack("IiIi", min(byte_rate, _U32_MAX), overhead, 0, 0),
                _NETEM_RATE64: struct.pack("Q", byte_rate),
            }
        )
        attributes = _encode_attributes({_TCA_KIND: b"netem\0", _TCA_OPTIONS: options})
        self._send_request(_NEWQDISC, _TCMSG.pack(0, ifindex, handle << 16, 0, 0) + attributes)

    def read_qdisc_drops(self, ifindex: int) -> dict[int, int]:
        """Return the dropped-packet count of each qdisc of interface `ifindex`, by handle, modulo 2**32."""
        drops = {}
        for reply in self._send_request(_GETQDISC, _TCMSG.pack(0, ifindex, 0, 0, 0), _DUMP):
            _, qdisc_ifindex, handle, _, _ = _TCMSG.unpack_from(reply)
            if qdisc_ifindex == ifindex:
                stats = _decode_attributes(reply[_TCMSG.size :])[_TCA_STATS]
                drops[handle >> 16] = struct.unpack_from("QII", stats)[2]
        return drops

    def read_policer(self, index: int) -> tuple[int, int]:
        """Return the counts of packets offered to and dropped by the policer `index`, modulo 2**32."""
        key = _encode_attributes({_ACT_KIND: b"police\0", _ACT_INDEX: struct.pack("I", index)})
        (reply,) = self._send_request(
            _GETACTION, bytes(4) + _encode_attributes({_ACT_TAB: _encode_attributes({1: key})})
        )
        (action,) = _decode_attributes(_decode_attributes(reply[4:])[_ACT_TAB]).values()
        stats = _decode_attributes(_decode_attributes(action)[_ACT_STATS])
        offered_count = struct.unpack_from("QI", stats[_STATS_BASIC])[1]
        return offered_count, struct.unpack_from("3I", stats[_STATS_QUEUE])[2]

    def set_rp_filter(self, device: str, mode: int) -> None:
        """Set the reverse-path filter of `device`. Unlike /proc/sys, this is writable in a container."""
        setting = _encode_attributes(
            {_IFLA_INET_CONF: _encode_attributes({_DEVCONF_RP_FILTER: struct.pack("I", mode)})}
        )
        header = struct.pack("BxHiII", 0, 0, socket.if_nametoindex(device), 0, 0)
        self._send_request(
            _SETLINK,
            header + _encode_attributes({_IFLA_AF_SPEC: _encode_attributes({socket.AF_INET: setting})}),
        )
