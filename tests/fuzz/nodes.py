"""Fuzz targets for a whole daemon: its links, agent, algorithms, store and application connections."""

import asyncio
import itertools
import json
import math
import struct
import tempfile
from pathlib import Path
from random import Random
from types import SimpleNamespace

from dtnd.agent import registry
from dtnd.agent.bundle import NOTES_SERVICE
from dtnd.application.connection import ApplicationConnection
from dtnd.wire import bundle as bp, control, ltp, reports
from dtnd.wire.eid import NONE, Ipn
from dtnd.wire.ids import ID_LIMIT
from dtnd.wire.packing import pack
from tests.fuzz.parsers import build_message_seeds, build_segment_seeds
from tests.in_process_node import DaemonHarness, build_chain_network, open_daemon

BOUNDARY_INTEGERS = [
    0,
    1,
    2,
    3,
    4,
    5,
    7,
    23,
    24,
    255,
    1000,
    65_000,
    65_001,
    10**6,
    2**31,
    2**32 - 1,
    2**32,
    2**63,
    2**64 - 1,
]
BOUNDARY_FLOATS = [
    0.0,
    -0.0,
    1e-300,
    1e-9,
    0.5,
    1.0,
    -1.0,
    300.0,
    1e17,
    -1e17,
    1e308,
    math.inf,
    -math.inf,
    math.nan,
]
EDGE_CASE_VALUES = [
    *BOUNDARY_INTEGERS,
    *BOUNDARY_FLOATS,
    -1,
    -(2**63),
    2**100,
    None,
    True,
    "",
    "smart-2",
    b"x",
    (),
    ((),),
    {},
    {"a": 1},
]
MARKS = {"copies": 4, "replicas": 2, "forwardings": 1, "lender": 1, "credit": 0.5, "back": (1, 2.0)}
MARKS |= {"visits": ((1, 0.0), (4, 1.0))}
SMART_DETAIL = (
    "smart-2",
    500,
    2,
    False,
    (4,),
    ((2, 1, 300, 0.0),),
    100,
    ((1.5, 100),),
    ((4, 1, 1, 9, 7, True),),
)
ALGORITHM_STATES = {
    "prophet": [(1.0, 0.0, 0, 1, (3, 4), (0.5, 0.7))],
    "q-routing": [((4, 2.0, 100),)],
    "drq-routing": [((4, 2.0, 100),)],
    "rrcc": [(1, 2)],
    "sr": [500],
    "smart": [
        ("links", ((3, 4, 0.5, 1.0),)),
        ("waiting", ((1, 500, 1),)),
        ("copies", ((3, 2),)),
        ("encounters", (1.0, ((4, 10, 12),))),
    ],
}
REQUESTS = [
    {"op": "receive", "service": 1, "count": None},
    {"op": "acknowledge", "service": 1, "count": 1},
    {"op": "radio", "neighbour": 1, "snr_db": 3.0, "csi": 0.5},
    {"op": "sync"},
    {"op": "status"},
    {"op": "round-trip", "destination": "ipn:4.1"},
    {"op": "piece-size", "destination": "ipn:4.1"},
    {"op": "abandon"},
]
SEND_REQUEST = {"op": "send", "source": "ipn:2.1", "lifetime": 500.0, "priority": 1}
SEND_REQUEST |= {"sizes": (0, 300), "timeout": 0.0, "follows": False}
DESTINATIONS = [
    "ipn:4.1",
    "ipn:2.1",
    "ipn:1.1",
    "ipn:3.2047",
    "ipn:2.0",
    "ipn:0.4.1",
    "dtn://a/b",
    "dtn:none",
]
SEND_OPTIONS = [
    {},
    {"report": ("delivery", "deletion"), "report_to": "ipn:1.1"},
    {"hop_limit": 1, "fragment": False},
]
SEND_OPTIONS += [{"sizes": (300,), "piece": (offset, 600), "follows": bool(offset)} for offset in (0, 300)]


class Script:
    """Reads fuzz input as a sequence of decisions. It is false once exhausted, and then reads zeros."""

    def __init__(self, data):
        self._data, self._offset = data, 0

    def __bool__(self):
        return self._offset < len(self._data)

    def read_bytes(self, count):
        self._offset += count
        return self._data[self._offset - count : self._offset]

    def read_byte(self):
        return sum(self.read_bytes(1))

    def choose_item(self, choices):
        return choices[self.read_byte() % len(choices)]

    def read_chunk(self):
        """Return a byte string that is prefixed by its one-byte length."""
        return self.read_bytes(self.read_byte())

    def read_integer(self, default):
        """Return `default`, or about one time in five a boundary value."""
        return default if self.read_byte() < 200 else self.choose_item(BOUNDARY_INTEGERS)

    def mutate_value(self, value):
        """Return `value` with some of its nested items replaced by edge-case values."""
        if (selector := self.read_byte()) >= 250:
            return self.choose_item(EDGE_CASE_VALUES)
        if isinstance(value, dict):
            return {key: self.mutate_value(part) for key, part in value.items()}
        if isinstance(value, tuple):
            return tuple(self.mutate_value(part) for part in value)
        if selector < 210 or type(value) not in (int, float):
            return value
        return self.choose_item(BOUNDARY_INTEGERS if type(value) is int else BOUNDARY_FLOATS)

    def mutate_bytes(self, data):
        """Return `data` with up to three bytes overwritten, or occasionally an unrelated chunk."""
        offset, patch = self.read_byte() % len(data), self.read_bytes(self.read_byte() % 4)
        return self.read_chunk() if offset % 8 == 7 else data[:offset] + patch + data[offset + len(patch) :]


class _FakeTransport:
    def __init__(self):
        self.is_closed = False

    def get_extra_info(self, name):
        return SimpleNamespace(setsockopt=lambda *_: None)

    def is_closing(self):
        return self.is_closed

    def close(self):
        self.is_closed = True

    def write(self, data=None):
        pass

    pause_reading = resume_reading = write


class ScriptedHarness(DaemonHarness):
    """Drives node b as its neighbours a and c and as its applications. Each public method is a step."""

    def __init__(self, daemon, script, connections):
        super().__init__(daemon)
        self.script, self.connections = script, connections
        self.serials, self.application = itertools.count(1), None

    def _choose_peer(self):
        return self.daemon.peers[self.script.choose_item((1, 3))]

    def _receive_ltp_datagram(self, peer, datagram):
        self.daemon.links.adjacencies[peer.number].link.receive_datagrams(
            memoryview(datagram), len(datagram) or 1, self.now
        )

    def advance_time(self):
        self.now += self.script.choose_item((0.01, 0.3, 2, 30, 250, 700))
        self.daemon.run_maintenance()

    def inject_mutated_segment(self):
        self._receive_ltp_datagram(
            self.daemon.peers[1], self.script.mutate_bytes(self.script.choose_item(build_segment_seeds()))
        )

    def inject_data_segment(self):
        script, data = self.script, bytes(self.script.read_byte() % 8)
        kind = script.choose_item((ltp.DATA, ltp.CHECKPOINT, ltp.END_OF_RED, ltp.END_OF_BLOCK))
        fields = script.read_integer(1), script.read_integer(script.read_byte() % 16), len(data)
        fields += (script.read_integer(1), script.read_integer(0)) if kind else ()
        self._receive_ltp_datagram(
            self.daemon.peers[1],
            ltp.encode(ltp.Segment(kind, 1, 10**6 + script.read_byte() % 3, fields, data)),
        )

    def inject_reply(self):
        """Reply to a recently sent segment with a report, a cancellation or a report acknowledgement."""
        script = self.script
        for host, segment in self.sent_segments[-1 - script.read_byte() % 4 :][:1]:
            peer = next(peer for peer in self.daemon.peers.values() if peer.host == host)
            if segment.type in (ltp.CHECKPOINT, ltp.END_OF_BLOCK) and script.read_byte() < 180:
                end = segment.fields[1] + segment.fields[2]
                fields = next(self.serials), *map(script.read_integer, (segment.fields[3], end, 0)), 1
                reply = (
                    ltp.REPORT,
                    2,
                    segment.session,
                    (*fields, script.read_integer(0), script.read_integer(end)),
                )
            elif segment.originator == 2:
                headers = (
                    {ltp.DECLINED: script.read_bytes(script.read_byte() % 5)}
                    if script.read_byte() & 1
                    else {}
                )
                reply = ltp.CANCEL_FROM_RECEIVER, 2, segment.session, (), b"\0", headers
            else:
                reply = (
                    ltp.REPORT_ACK,
                    peer.number,
                    segment.session,
                    (script.read_integer(sum(segment.fields[:1])),),
                )
            self._receive_ltp_datagram(peer, ltp.encode(ltp.Segment(*reply)))

    def _build_bundle(self):
        script, read_integer = self.script, self.script.read_integer
        flags = script.choose_item((0, 0, 0, 1, 1, 2, 4, 0x74040, 0x74041, read_integer(0)))
        endpoints = [
            Ipn(read_integer(script.choose_item(nodes)), read_integer(script.choose_item((1, 1, 0, 2047))))
            for nodes in ((2, 3, 4, 1), (1, 4, 3), (1,))
        ]
        endpoints = [name if script.read_byte() < 240 else NONE for name in endpoints]
        creation_time_ms = read_integer(int((self.daemon.clock.epoch + self.now) // 256 * 256_000))
        fragment = (read_integer(script.choose_item((0, 100))), read_integer(200)) if flags & 1 else None
        primary = bp.Primary(
            flags,
            script.choose_item((2, 1)),
            *endpoints,
            creation_time_ms,
            read_integer(script.read_byte() % 8),
            read_integer(900_000),
            fragment,
        )
        blocks = b""
        for number in range(2, 2 + script.read_byte() % 3):
            kind, value = script.choose_item(
                [
                    (bp.ORIGIN, b"\x82\x07\x01"),
                    (bp.HOP_COUNT, b"\x82\x05\x01"),
                    (bp.BUNDLE_AGE, b"\x1b" + bytes(8)),
                    (bp.PREVIOUS_NODE, b"\x82\x02\x82\x01\x00"),
                    (bp.CONFIDENTIALITY, b"\x81\x02"),
                    (77, b"?"),
                ]
            )
            value = value if script.read_byte() < 200 else script.mutate_bytes(value)
            blocks += bp.encode_block(
                kind, read_integer(number), script.choose_item((0, 0, 1, 2, 4, 16)), 0, value
            )
        report = reports.encode(reports.Report({"delivery": 5}, 0, Ipn(2, 1), 7, 3, None))
        return bp.encode(
            primary,
            script.mutate_bytes(report) if flags & 2 else bytes(script.choose_item((100, 100, 0, 900))),
            blocks,
        )

    def inject_block(self):
        """Inject an LTP block of one to three bundles, optionally followed by a notes bundle."""
        script, peer = self.script, self._choose_peer()
        bundles = [self._build_bundle() for _ in range(1 + script.read_byte() % 3)]
        if script.read_byte() & 1:
            marks = {
                name: script.mutate_value(value) for name, value in MARKS.items() if script.read_byte() & 1
            }
            note = bool(script.read_byte() & 1), script.mutate_value(1), script.mutate_value((4,)), marks
            endpoints = Ipn(2, NOTES_SERVICE), Ipn(peer.number, NOTES_SERVICE), NONE
            bundles.append(bp.encode(bp.Primary(0, 2, *endpoints, 1, 0, 1), pack(((len(bundles), note),))))
        data = b"".join(bundles)
        fields = 1, 0, len(data), 1, 0
        self._receive_ltp_datagram(
            peer, ltp.encode(ltp.Segment(ltp.END_OF_BLOCK, peer.number, next(self.serials), fields, data))
        )

    def _receive_control_datagram(self, peer, datagram):
        self.daemon.links.receive_control_datagram(datagram, (peer.host, peer.config.control_port))

    def inject_mutated_message(self):
        self._receive_control_datagram(
            self.daemon.peers[1], self.script.mutate_bytes(self.script.choose_item(build_message_seeds()))
        )

    def inject_message(self):
        script, peer, agent = self.script, self._choose_peer(), self.daemon.agent
        time = self.daemon.clock.epoch + self.now
        states = [
            (algorithm.name, body)
            for algorithm in (agent.router, agent.controller)
            for body in ALGORITHM_STATES.get(algorithm.name, ())
        ]
        kind, body = script.choose_item(
            [
                ("availability", (2000, 2000, None)),
                ("availability", (900, 900, SMART_DETAIL)),
                ("summary", (0, ID_LIMIT, ())),
                ("summary", (0, ID_LIMIT, (1, 2**100))),
                ("receipts", (time + 600, (1, 2**120))),
                ("query", (True,)),
                ("icn", (5.0,)),
                ("dcn", ()),
                *(("state", state) for state in states * 3),
            ]
        )
        envelope = control.VERSION, peer.number, script.mutate_value(time), 0, kind, script.mutate_value(body)
        self._receive_control_datagram(peer, pack((*envelope, next(self.serials).to_bytes(16) + bytes(16))))

    def _write_to_application_socket(self, data):
        """Pass `data` to the application connection, reconnecting if the daemon has closed it."""
        if self.application and self.application.transport.is_closed:
            self.application.connection_lost(None)
            self.application = None
        if not self.application:
            self.application = ApplicationConnection(lambda: self.daemon.services, self.connections)
            self.application.connection_made(_FakeTransport())
        while data and not self.application.transport.is_closed:
            buffer = self.application.get_buffer(-1)
            chunk, data = data[: len(buffer)], data[len(buffer) :]
            buffer[: len(chunk)] = chunk
            self.application.buffer_updated(len(chunk))

    def _build_request_frame(self):
        is_send = self.script.read_byte() & 1
        send = (
            SEND_REQUEST
            | {"destination": self.script.choose_item(DESTINATIONS)}
            | self.script.choose_item(SEND_OPTIONS)
        )
        fields = send if is_send else self.script.choose_item(REQUESTS)
        packed, data = pack(self.script.mutate_value(fields)), bytes(300 * is_send)
        return struct.pack(">II", len(packed), len(data)) + packed + data

    def inject_request(self):
        self._write_to_application_socket(self._build_request_frame())

    def inject_mutated_request(self):
        self._write_to_application_socket(self.script.mutate_bytes(self._build_request_frame()))
        if self.script.read_byte() & 1:
            self.application.transport.close()


async def _run_script(script, steps, state_directory):
    """Run up to 200 of `steps`, as `script` selects, then restart the daemon and check its counters."""
    loop, exceptions = asyncio.get_running_loop(), []
    loop.set_exception_handler(lambda _, context: exceptions.append(context["exception"]))
    network = build_chain_network(
        script.choose_item(list(registry.ROUTERS)),
        script.choose_item(["smart", *registry.CONTROLLERS]),
        script.read_byte() % 4,
    )
    counters = None
    # The second pass runs no steps: it checks that the daemon restarts from the resulting store.
    for active_steps in (steps, ()):
        async with open_daemon(network, "b", state_directory, connections := set()) as daemon:
            assert counters is None or daemon.agent.accounting.counters.stored == len(daemon.agent.buffer)
            harness = ScriptedHarness(daemon, script, connections)
            daemon.start()
            for step_index in range(200):
                if active_steps and script:
                    getattr(harness, script.choose_item(active_steps))()
                daemon.scheduler.schedule_poll()
                await asyncio.sleep(0)
                if active_steps and step_index % 4 == 3:
                    daemon.store.committer.add_commit_callback((committed := asyncio.Event()).set)
                    while not (committed.is_set() or exceptions):
                        daemon.scheduler.schedule_poll()
                        await asyncio.sleep(0.0001)
                if exceptions:
                    raise exceptions[0]
                if not (active_steps and script):
                    break
            json.dumps(daemon.services.get_status(), allow_nan=False)
            counters = daemon.agent.accounting.counters
            assert counters.stored == len(daemon.agent.buffer), counters
    assert not exceptions, exceptions


def _build_target(*steps):
    """Return a fuzz target that selects among the `ScriptedHarness` methods named by `steps`."""

    def fuzz_daemon(data):
        with tempfile.TemporaryDirectory(dir="/dev/shm") as state_directory:
            asyncio.run(_run_script(Script(data), steps, Path(state_directory)))

    return fuzz_daemon


fuzz_links = _build_target(
    "inject_mutated_segment",
    "inject_data_segment",
    "inject_data_segment",
    "inject_reply",
    "inject_reply",
    "inject_block",
    "inject_request",
    "advance_time",
)
fuzz_blocks = _build_target(
    "inject_block",
    "inject_block",
    "inject_block",
    "inject_reply",
    "inject_request",
    "inject_message",
    "advance_time",
)
fuzz_algorithms = _build_target(
    "inject_message",
    "inject_message",
    "inject_message",
    "inject_mutated_message",
    "inject_block",
    "inject_request",
    "inject_reply",
    "advance_time",
)
fuzz_applications = _build_target(
    "inject_request",
    "inject_request",
    "inject_request",
    "inject_mutated_request",
    "inject_block",
    "inject_reply",
    "advance_time",
)


def build_script_seeds():
    return [Random(seed).randbytes(600) for seed in range(12)]
