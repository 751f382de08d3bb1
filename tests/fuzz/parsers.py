"""Fuzz targets for the parsers. Each accepts arbitrary bytes and must not raise."""

import math
import tempfile
import textwrap
from contextlib import suppress
from pathlib import Path

from dtnd.errors import DecodeError, UserError
from dtnd.link.tcpcl import session
from dtnd.scenario.check import build_plan_report
from dtnd.scenario.convert import open_plan
from dtnd.wire import bundle as bp, control, extensions, fragments, ltp, reports, tcpcl
from dtnd.wire.eid import NONE, Ipn
from dtnd.wire.ids import ID_LIMIT, RangeSet
from dtnd.wire.messages import Availability, Dcn, Icn, Query, Receipts, State, Summary
from dtnd.wire.runs import Scanner

PRIMARY = bp.Primary(0, bp.CRC32C, Ipn(2, 1), Ipn(1, 1), NONE, 8 * 10**11, 3, 10**9)


def fuzz_bundle(data):
    """Decode `data` as a status report and as bundles, then forward and fragment each bundle."""
    with suppress(DecodeError):
        reports.decode(data)
    # After a valid primary block, mutations reach the decoders of blocks that have no CRC.
    for block in (data, b"\x9f" + bp.encode_primary(PRIMARY) + data):
        Scanner().scan_bundles(bp.extract_valid_bundles(block))
        with suppress(DecodeError):
            ends = [end for run in Scanner().scan_bundles(block) for end in run.rows.ends]
            for start, end in zip([0, *ends], ends, strict=False):
                decoded = bp.decode(block, start)
                assert decoded.end == end
                extensions.encode_forwarded_blocks(
                    block, decoded, extensions.decode_extension_blocks(block, decoded), Ipn(2, 0), 5
                )
                for fragment, _ in fragments.fragment_bundle(block, decoded, 100):
                    bp.decode(fragment)


def build_bundle_seeds():
    examples = (
        (bp.HOP_COUNT, b"\x82\x05\x01"),
        (bp.BUNDLE_AGE, b"\x07"),
        (bp.PREVIOUS_NODE, b"\x82\x02\x82\x01\x00"),
    )
    blocks = b"".join(
        bp.encode_block(block_type, 2 + index, 0, 0, value)
        for index, (block_type, value) in enumerate(examples)
    )
    return [
        bp.encode(PRIMARY, b"one") + bp.encode(PRIMARY._replace(sequence=4), b"two"),
        bp.encode(PRIMARY._replace(crc_type=0, flags=1, fragment=(3, 9)), b"abc", blocks),
        blocks + bp.encode_block(bp.PAYLOAD, 1, 0, 0, b"x") + b"\xff",
        reports.encode(reports.Report({"delivery": 5}, 0, Ipn(1, 1), 7, 3, None)),
    ]


def fuzz_ltp_segment(data):
    """Check that a segment that decodes also survives an encode/decode round trip."""
    with suppress(DecodeError):
        segment = ltp.decode(data)
        round_tripped = ltp.decode(ltp.encode(segment))
        assert round_tripped[:4] == segment[:4] and round_tripped.data == segment.data
        if segment.type < ltp.REPORT:
            ltp.decode_burst(segment, data * 2, len(data))


def build_segment_seeds():
    return [
        ltp.encode(ltp.Segment(*fields))
        for fields in [
            (ltp.DATA, 1, 5, (1, 0, 300), bytes(300)),
            (ltp.CHECKPOINT, 1, 5, (1, 400, 2, 9, 0), b"ab"),
            (ltp.END_OF_BLOCK, 1, 5, (1, 300, 2, 10, 0), b"ab", {}, {ltp.AUTHENTICATION: bytes(64)}),
            (ltp.REPORT, 2, 5, (7, 9, 500, 0, 2, 0, 10, 20, 30)),
            (ltp.REPORT_ACK, 1, 5, (7,)),
            (ltp.CANCEL_FROM_SENDER, 1, 5, (), b"\0"),
            (ltp.CANCEL_FROM_RECEIVER, 2, 5, (), b"\0", {ltp.DECLINED: b"\0\1"}),
        ]
    ]


def fuzz_control_message(data):
    """Check that every page of a message that decodes keeps its type in a round trip."""
    with suppress(DecodeError):
        envelope = control.decode(data)
        assert math.isfinite(envelope.time)
        for page in control.split_into_pages(envelope.message):
            assert type(control.decode(control.encode(envelope._replace(message=page))).message) is type(page)


def build_message_seeds():
    examples = (
        Availability(5, 6),
        Query(True),
        Icn(2.0),
        Dcn(),
        Summary(0, ID_LIMIT, [3, 9]),
        Receipts(9e8, [1, 1 << 90]),
    )
    return [
        control.encode(control.Envelope(1, 8e8, 7, message)) for message in (*examples, State("rrcc", (1, 2)))
    ]


class _Handler:
    """A `SessionHandler` that accepts any peer and records its callbacks."""

    def __init__(self):
        self.received_segments, self.completed_tokens = [], []

    def check_peer(self, node_id, certificate):
        return None

    def on_transfer_received(self, block, segment, now):
        self.received_segments.append(segment)

    def on_transfer_acknowledged(self, token, *_):
        self.completed_tokens.append(token)

    on_transfer_refused = on_transfer_acknowledged


def fuzz_tcpcl_stream(data):
    """Feed `data[1:]` to a session. `data[0]` selects its role, configuration, chunk size and time step."""
    mode, handler, now = data[0] if data else 0, _Handler(), 0.0
    tcpcl_session = session.Session(
        session.SessionConfig("ipn:2.0", 5000, should_offer_blocks=bool(mode & 2)),
        bool(mode & 1),
        handler,
        now,
    )
    chunk_bytes = (1, 7, 50, 10_000)[mode >> 2 & 3]
    for offset in range(1, len(data), chunk_bytes):
        tcpcl_session.receive_data(data[offset : offset + chunk_bytes], now)
        while handler.received_segments:
            tcpcl_session.receiver.accept_transfer(
                handler.received_segments.pop(0), RangeSet([0, 1] if mode & 16 else [])
            )
        if tcpcl_session.is_ready and len(tcpcl_session.outstanding_transfers) < 3:
            tcpcl_session.send(offset, bytes(10))
        tcpcl_session.read_output(now)
        tcpcl_session.handle_timer(now := now + (mode >> 5))
    assert len(set(handler.completed_tokens)) == len(handler.completed_tokens)


def build_stream_seeds():
    handshake = tcpcl.encode_contact(False) + tcpcl.encode(
        tcpcl.Init(30, 4, 1000, "ipn:1.0", (tcpcl.Item(0, tcpcl.BLOCKS, b""),))
    )
    length_item = tcpcl.Item(0, tcpcl.TRANSFER_LENGTH, (4).to_bytes(8))
    transfer = tcpcl.encode(tcpcl.Segment(tcpcl.START, 0, 2, (length_item,))) + b"ab"
    transfer += tcpcl.encode(tcpcl.Segment(tcpcl.END, 0, 2)) + b"cd"
    other_messages = (
        tcpcl.Ack(3, 0, 10),
        tcpcl.Refuse(2, 1),
        tcpcl.Decline(2, (0, 1)),
        tcpcl.Keepalive(),
        tcpcl.Term(0, 1),
    )
    return [
        bytes([mode]) + handshake + transfer + b"".join(map(tcpcl.encode, other_messages))
        for mode in (2, 7, 22, 45)
    ]


_PLAN_TEXTS = {
    ".toml": """
        duration = "1h"
        repeat = 100
        defaults = {buffer = "4 MB"}
        nodes = {a = {id = 4}, b = {}}
        faults = [{node = "a", at = 5, action = "kill", for = 2}]
        traffic = [{from = "a", to = "*", size = ["1 kB", 2000], interval = 5}]
        [[links]]
        between = ["a", "b"]
        rate = "1 Mbit/s"
        delay = "2s"
        contacts = [[0, 9], {start = 20, end = 30, loss = 0.1}]
    """,
    ".ionrc": """
        @ 2027/01/02-12:00:00
        a contact +1 +60 1 2 1000 0.9
        a range +0 +99 1 2 3
        d contact +1 1 2
    """,
    ".json": """
        {"contacts": [{"source": 1, "dest": 2, "startTime": 0, "endTime": 9, "rateBitsPerSec": 8, "owlt": 1}]}
    """,
    ".csv": """
        from,to,start,end,rate (kbit/s),delay
        a,b,0,10,5.5,1
        b,a,2027-01-02T12:00:00Z,2027-01-02T13:00:00Z,1,0
    """,
    ".ccp": "s loop 1\na contact +0 +20 n1 n2 1mbit 0.0 100 0\na fixed n2 n3 2mbit 1.0 5 0\n",
    ".txt": "0.5 CONN a b up\n3 C M1 a b 100\n9 CONN a b down\n",
    ".dat": "1 2 10 20 1 0\n2 3 15 15\n",
}


def fuzz_plan_file(data):
    """Load and check `data[1:]` as a plan file, whose suffix `data[0]` selects."""
    with (
        tempfile.NamedTemporaryFile(suffix=list(_PLAN_TEXTS)[sum(data[:1]) % len(_PLAN_TEXTS)]) as file,
        suppress(UserError),
    ):
        Path(file.name).write_bytes(data[1:])
        build_plan_report(open_plan(file.name, {}, {}, False).file)


def build_plan_seeds():
    return [
        bytes([index]) + textwrap.dedent(text).lstrip().encode()
        for index, text in enumerate(_PLAN_TEXTS.values())
    ]
