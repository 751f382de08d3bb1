"""Recorded LTP sessions of ION and HDTN, replayed against dtnd."""

import json
import math
import socket
from hashlib import sha256
from random import Random

import pytest
from pyd3tn.bundle7 import Bundle, CRCType, serialize_bundle7

from dtnd import connect
from dtnd.link.authentication import DatagramAuthenticator
from dtnd.link.ltp.engine import LtpEngine
from dtnd.link.ltp.link_state import LtpLinkState
from dtnd.link.pacer import Pacer
from dtnd.link.rate.control import RateControl
from dtnd.scenario.plan import Window
from dtnd.wire import ltp
from dtnd.wire.ids import RangeSet
from dtnd.wire.runs import Scanner
from tests.interop.wireshark import read_packet_fields

RECORDINGS = ["hdtn-ltp", "hdtn-ltp-32bit", "hdtn-ltp-loss", "ion-ltp", "ion-ltp-aggregated", "ion-ltp-loss"]


class ReplayEndpoint:
    """dtnd's LTP engine as one end of a recording, with the engine's block source and sink."""

    def __init__(self, engine_id, peer_engine_id, blocks=()):
        self.blocks, self.pending_tokens, self.acknowledged_tokens, self.received = (
            blocks,
            list(range(len(blocks))),
            [],
            [],
        )
        link_state = LtpLinkState(
            engine_id,
            peer_engine_id,
            None,
            None,
            1.0,
            0.2,
            Pacer(1.0, None),
            DatagramAuthenticator(None, b"", engine_id, peer_engine_id, 1),
        )
        self.engine = LtpEngine(
            link_state, self, self.on_block_received, self.on_rejected, RateControl(1.0), 1 << 24, Random(1)
        )
        self.engine.set_contact(Window(0, math.inf, math.inf, 0.0), 0.0)

    def on_rejected(self, reason, detail):
        raise AssertionError(detail)

    def on_block_received(self, session_number, block, now):
        self.received.append(block)
        self.engine.receiver.acknowledge_block(session_number, RangeSet())

    def get_next_block(self, now):
        return (
            (self.pending_tokens[0], self.blocks[self.pending_tokens.pop(0)]) if self.pending_tokens else None
        )

    def reload_block(self, token):
        return self.blocks[token]

    def on_transfer_acknowledged(self, token, declined, now):
        self.acknowledged_tokens.append(token)

    def exchange_segments(self, segment=None):
        """Pass `segment`, if any, to the engine, and return the last segment of each burst that it sends."""
        if segment:
            datagram = ltp.encode(segment)
            self.engine.receive_datagrams(memoryview(datagram), len(datagram), 0.0)
        bursts = iter(lambda: self.engine.build_burst(0.0), None)
        return [ltp.decode(burst[(len(burst) - 1) // 1400 * 1400 :]) for burst in bursts]


@pytest.mark.parametrize("name", RECORDINGS)
def test_either_end_of_a_recording_can_be_dtnd(shared_directory, name):
    data_directory = shared_directory / "data" / "wire"
    expected = json.loads((data_directory / "manifest.json").read_text())["captures"][f"{name}.pcap"][
        "bundles"
    ]
    datagrams = [
        bytes.fromhex(data)
        for (data,) in read_packet_fields(data_directory / f"{name}.pcap", "udp", "udp.payload")
    ]
    segments = [ltp.decode(datagram) for datagram in datagrams]
    assert list(map(ltp.encode, segments)) == datagrams
    originator = segments[0].originator

    # Serial numbers are random, so recorded ones are mapped to those that dtnd's engine chose.
    receiver, serials, replies = ReplayEndpoint(99, originator), {0: 0}, []
    for segment in segments:
        if segment.type == ltp.REPORT:
            (own_segment,) = replies
            assert own_segment.fields[1] == segment.fields[1]
            assert own_segment.fields[2:] == segment.fields[2:] or own_segment.fields[3:] == [
                0,
                1,
                0,
                own_segment.fields[2],
            ]
            serials[segment.fields[0]] = own_segment.fields[0]
        elif segment.type == ltp.CANCEL_ACK_TO_SENDER:
            assert replies == [segment]
        else:
            if segment.type not in (ltp.DATA, ltp.CANCEL_FROM_SENDER):
                segment = segment._replace(fields=[*segment.fields[:-1], serials[segment.fields[-1]]])
            replies = receiver.exchange_segments(segment)
    bundles = []
    for block in receiver.received:
        ends = [end for run in Scanner().scan_bundles(block) for end in run.rows.ends]
        bundles += [block[start:end] for start, end in zip([0, *ends], ends, strict=False)]
    assert [sha256(bundle).hexdigest() for bundle in bundles] == [
        entry["bundle_sha256"] for entry in expected
    ]

    sender = ReplayEndpoint(originator, 99, receiver.received)
    reports = [segment for segment in segments if segment.type == ltp.REPORT]
    ends = [segment for segment in sender.exchange_segments() if segment.type == ltp.END_OF_BLOCK]
    last_segments = dict(zip(dict.fromkeys(report.session for report in reports), ends, strict=True))
    for report in reports:
        own_segment, (serial, _, *other_fields) = last_segments[report.session], report.fields
        sent = sender.exchange_segments(
            report._replace(
                session=own_segment.session, fields=[serial, own_segment.fields[3], *other_fields]
            )
        )
        assert sent[0].fields == [serial]
        last_segments[report.session] = sent[-1]
    assert sender.acknowledged_tokens == list(range(len(receiver.received)))


async def test_pyd3tn_node_receives_only_standard_bundles_and_may_send_from_any_port(cluster):
    cluster.write_chain_scenario("ab", nodes={"b": {"implementation": "other"}}).start_nodes("a")
    node_address = cluster.addresses["a"], 1113
    with (
        socket.socket(type=socket.SOCK_DGRAM) as neighbour_socket,
        socket.socket(type=socket.SOCK_DGRAM) as ephemeral_socket,
    ):
        neighbour_socket.bind((cluster.addresses["b"], 1113))
        neighbour_socket.settimeout(60)
        ephemeral_socket.bind((cluster.addresses["b"], 0))
        async with connect(cluster.get_state_directory("a")) as client:
            await client.send_batch("ipn:2.1", [b"one", b"two"])
            blocks = {}
            while len(blocks) < 2:
                segment = ltp.decode(neighbour_socket.recv(2000))
                blocks[segment.session] = bundle = Bundle.parse(bytes(segment.data))
                assert len(bytes(bundle)) == len(segment.data)
                assert all(block.crc_provided == block.calculate_crc() for block in bundle)
            assert [bundle.payload_block.data for bundle in blocks.values()] == [b"one", b"two"]

            crc_types = [CRCType.CRC16, CRCType.CRC32]
            for session, crc_type in enumerate(crc_types, 1):
                options = {
                    "crc_type_primary": crc_type,
                    "crc_type_canonical": crc_type,
                    "sequence_number": session,
                }
                block = serialize_bundle7(
                    "ipn:2.1", "ipn:1.1", crc_type.name.encode(), hop_limit=9, **options
                )
                segment = ltp.Segment(ltp.END_OF_BLOCK, 2, session, (1, 0, len(block), 5, 0), block)
                ephemeral_socket.sendto(ltp.encode(segment), node_address)
            assert [bundle.payload async for bundle in client.receive(1, 2)] == [b"CRC16", b"CRC32"]
            assert not (await client.status())["books"]["control_sent"]


def test_link_to_a_third_party_node_ignores_its_key(cluster):
    cluster.write_chain_scenario("abc", nodes={"c": {"implementation": "hdtn"}}, keyed=True).start_nodes("b")
    assert [neighbour["keyed"] for neighbour in cluster.run_status_command("b")["neighbours"]] == [
        True,
        False,
    ]
