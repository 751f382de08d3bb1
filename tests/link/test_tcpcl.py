"""TCPCLv4 sessions connected in memory, and against recorded traffic."""

import shutil
import ssl
import subprocess
from dataclasses import replace
from random import Random

import pytest
from hypothesis import given, settings, strategies as st

from dtnd.cla.tcpcl.certificates import create_tls_context, read_certificate
from dtnd.link.tcpcl import receiver
from dtnd.link.tcpcl.session import Session, SessionConfig, State
from dtnd.scenario.model import Scenario
from dtnd.scenario.network import Network
from dtnd.testbed.keys import write_keys
from dtnd.wire import tcpcl
from dtnd.wire.ids import RangeSet
from dtnd.wire.tcpcl import END, START, Ack, Init, Item, Refuse, Reject, Segment, Term

CONFIG = SessionConfig("ipn:1.0", 3_000_000, should_offer_blocks=True)


class Entity:
    def __init__(self, active, config=CONFIG):
        self.session = Session(config, active, self, 0.0)
        self.received_transfers, self.outcomes, self.sent_data = [], {}, b""

    def check_peer(self, node_id, certificate):
        self.peer_identity = node_id, certificate

    def on_transfer_received(self, block, segment, now):
        self.received_transfers.append((block, segment))

    def on_transfer_acknowledged(self, token, declined, now):
        assert token not in self.outcomes
        self.outcomes[token] = declined.boundaries if declined else "accepted"

    def on_transfer_refused(self, token, reason, now):
        assert token not in self.outcomes
        self.outcomes[token] = reason

    def exchange_messages(self, *parts):
        """Pass `parts` (messages or bytes) to the session, and return the messages that it sends."""
        self.session.receive_data(
            b"".join(p if isinstance(p, bytes) else tcpcl.encode(p) for p in parts), 0.0
        )
        return decode_messages(self.session.read_output(0.0))


def decode_messages(data):
    messages, offset = [], tcpcl.CONTACT_BYTES * data.startswith(tcpcl.MAGIC)
    while offset < len(data):
        message, offset = tcpcl.decode(data, offset)
        messages.append(message)
        offset += message.length if isinstance(message, Segment) else 0
    return messages


def exchange_until_idle(a, b, now=0.0):
    has_progressed = True
    while has_progressed:
        has_progressed = False
        for one, other in ((a, b), (b, a)):
            if data := one.session.read_output(now):
                one.sent_data += data
                other.session.receive_data(data, now)
                has_progressed = True


def connect_entities(active=CONFIG, passive=CONFIG):
    a, b = Entity(True, active), Entity(False, passive)
    exchange_until_idle(a, b)
    return a, b


def accept_third_party_session(config=CONFIG, segment_mru=1000):
    entity = Entity(False, config)
    (init,) = entity.exchange_messages(tcpcl.encode_contact(False), Init(10, segment_mru, 10**6, "ipn:2.0"))
    assert init.items == () and entity.session.is_ready and not entity.session.has_block_extension
    return entity


@pytest.fixture(scope="module")
def tls_configs(tmp_path_factory):
    """A function that returns the TLS session configuration of node `name`, which trusts node `trusted`."""
    directory = tmp_path_factory.mktemp("keys")
    links = [{"between": list(pair), "transport": "tcp-reno"} for pair in ("ab", "bc", "ac")]
    network = Network(Scenario.model_validate({"nodes": {n: {} for n in "abc"}, "links": links}), "t")
    write_keys(network, lambda name: directory / name)

    def build_config(name, trusted, active):
        context = create_tls_context(
            directory / name, name, [read_certificate(directory / name, trusted)], active
        )
        return replace(CONFIG, tls=context, is_tls_required=True)

    build_config.directory = directory
    return build_config


@settings(max_examples=60)
@given(seed=st.integers(0), is_authenticated=st.booleans(), step_count=st.integers(0, 600))
def test_sender_sees_the_receivers_outcome_for_every_transfer(
    tls_configs, seed, is_authenticated, step_count
):
    """Holds for any split of the byte stream, any commit order, and a disconnection at any step."""
    random = Random(seed)
    entities = [
        Entity(active, tls_configs(n, o, active) if is_authenticated else CONFIG)
        for n, o, active in (("a", "b", True), ("b", "a", False))
    ]
    sizes = [1, 20, 3000, 70_000, 1_200_000]
    blocks = [[bytes([n]) + random.randbytes(random.choice(sizes)) for n in range(5)] for _ in entities]
    waiting, pipes, expected_outcomes = [list(items) for items in blocks], [b"", b""], [{}, {}]

    def run_step(side, should_drain):
        entity = entities[side]
        if waiting[side] and entity.session.is_ready:
            entity.session.send(waiting[side][0][0], waiting[side].pop(0))
        pipes[side] += entity.session.read_output(0.0)
        size = len(pipes[side]) if should_drain else random.choice([1, 7, 1000, 300_000])
        entities[1 - side].session.receive_data(pipes[side][:size], 0.0)
        pipes[side] = pipes[side][size:]
        if entity.received_transfers and (should_drain or random.random() < 0.2):
            block, segment = entity.received_transfers.pop(random.randrange(len(entity.received_transfers)))
            assert block == blocks[1 - side][block[0]]
            outcome = expected_outcomes[1 - side][block[0]] = random.choice(
                ["accepted", [1, 3], tcpcl.NO_RESOURCES]
            )
            if outcome == tcpcl.NO_RESOURCES:
                entity.session.receiver.refuse_transfer(segment, outcome)
            else:
                entity.session.receiver.accept_transfer(
                    segment, RangeSet([] if outcome == "accepted" else outcome)
                )

    for _ in range(step_count):
        run_step(random.randrange(2), False)
    for side, entity in enumerate(entities):
        assert entity.outcomes.items() <= expected_outcomes[side].items()
        open_tokens = [token for token, _ in entity.session.outstanding_transfers.values()]
        assert sorted([*entity.outcomes, *open_tokens]) == list(range(5 - len(waiting[side])))
    for index in range(60):
        run_step(index % 2, True)
    assert [entity.outcomes for entity in entities] == expected_outcomes and [
        len(items) for items in expected_outcomes
    ] == [5, 5]


@given(
    st.lists(st.binary(max_size=40) | st.sampled_from([b"\x01\x03" + bytes(19), b"\x02", b"\x04", b"\x05"]))
)
def test_random_input_never_acknowledges_an_unsent_transfer(parts):
    entity = accept_third_party_session()
    entity.session.send("token", bytes(5000))
    for part in parts:
        entity.session.receive_data(part, 0.0)
    assert entity.outcomes.get("token") != "accepted"
    decode_messages(entity.session.read_output(0.0))


def test_final_acknowledgement_waits_for_the_commit_and_keeps_segment_order():
    entity = accept_third_party_session()
    first = Segment(START, 7, 2), b"ab", Segment(END | 0x40, 7, 1), b"c"
    assert entity.exchange_messages(*first, Segment(START, 8, 1), b"d") == [Ack(START, 7, 2)]
    ((block, segment),) = entity.received_transfers
    entity.session.receiver.accept_transfer(segment)
    assert block == b"abc" and entity.exchange_messages() == [Ack(END | 0x40, 7, 3), Ack(START, 8, 1)]


def build_length_item(total, flags=tcpcl.CRITICAL):
    return Item(flags, tcpcl.TRANSFER_LENGTH, total.to_bytes(8))


@pytest.mark.parametrize(
    ("items", "reason"),
    [
        ((build_length_item(10**9),), tcpcl.NO_RESOURCES),
        ((build_length_item(1),), tcpcl.NOT_ACCEPTABLE),
        ((build_length_item(4), build_length_item(4)), tcpcl.EXTENSION_FAILURE),
        ((Item(tcpcl.CRITICAL, 0x9999, b""),), tcpcl.EXTENSION_FAILURE),
    ],
)
def test_each_segment_of_a_refused_transfer_is_refused_and_the_next_transfer_accepted(items, reason):
    entity = accept_third_party_session()
    assert (
        entity.exchange_messages(Segment(START, 1, 2, items), b"ab", Segment(END, 1, 2), b"cd")
        == [Refuse(reason, 1)] * 2
    )
    entity.exchange_messages(Segment(START | END, 2, 1, (Item(0, 0x9999, b"?"), build_length_item(1))), b"e")
    assert [block for block, _ in entity.received_transfers] == [b"e"]


def test_transfer_shorter_than_its_declared_length_is_refused():
    entity = accept_third_party_session()
    assert entity.exchange_messages(Segment(START | END, 1, 2, (build_length_item(3),)), b"ab") == [
        Refuse(tcpcl.NOT_ACCEPTABLE, 1)
    ]
    assert not entity.received_transfers


def test_receiver_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(receiver, "MAX_UNACKNOWLEDGED_BYTES", 150)
    entity = accept_third_party_session(replace(CONFIG, transfer_mru=100))
    responses = entity.exchange_messages(Segment(START, 0, 80), bytes(80), Segment(0, 0, 80), bytes(80))
    assert (
        responses == [Ack(START, 0, 80), Refuse(tcpcl.NO_RESOURCES, 0)]
        and entity.session.receiver.memory_bytes == 0
    )
    entity.exchange_messages(Segment(START, 1, 80), bytes(40))
    entity.session.receiver.discard_transfer()
    assert entity.exchange_messages(bytes(40)) == [Refuse(tcpcl.NO_RESOURCES, 1)]
    entity.exchange_messages(Segment(START | END, 2, 80), bytes(80), Segment(START | END, 3, 80), bytes(80))
    assert entity.session.is_congested
    entity.session.receiver.accept_transfer(entity.received_transfers[0][1])
    assert not entity.session.is_congested


def test_segments_respect_the_mru_and_stop_after_a_refusal():
    entity = accept_third_party_session()
    entity.session.send("large", bytes(500_000))
    segments = entity.exchange_messages()
    assert segments[0] == Segment(START, 0, 1000, (build_length_item(500_000, 0),))
    assert set(segments[1:]) == {Segment(0, 0, 1000)}
    assert entity.exchange_messages(Refuse(tcpcl.NO_RESOURCES, 0), Refuse(tcpcl.NO_RESOURCES, 0)) == []
    assert entity.outcomes == {"large": tcpcl.NO_RESOURCES} and entity.session.is_ready


def test_unexpected_messages_are_rejected_and_unknown_ones_end_the_session():
    entity = accept_third_party_session()
    assert entity.exchange_messages(Ack(END, 5, 1), Init(1, 1, 1, ""), tcpcl.Decline(0, ())) == [
        Reject(tcpcl.UNEXPECTED, tcpcl.XFER_ACK),
        Reject(tcpcl.UNEXPECTED, tcpcl.SESS_INIT),
        Reject(tcpcl.UNSUPPORTED, tcpcl.XFER_DECLINE),
    ]
    assert (
        entity.exchange_messages(b"\x33") == [Reject(tcpcl.TYPE_UNKNOWN, 0x33)]
        and entity.session.state is State.CLOSED
    )


@pytest.mark.parametrize(
    ("initial_data", "expected_responses", "expected_error"),
    [
        ([b"GET / HTTP/1.1"], [], "does not speak"),
        ([b"dtn!\x03\x00\x00\x0f\x07ipn:2.0"], [Term(0, tcpcl.VERSION_MISMATCH)], "version 3"),
        (
            [b"dtn!\x04\x00", Init(1, 9, 9, "", (Item(1, 5, b""),))],
            [Term(0, tcpcl.CONTACT_FAILURE)],
            "extension",
        ),
        ([b"dtn!\x04\x00", Init(1, 0, 9, "")], [Term(0, tcpcl.CONTACT_FAILURE)], "segment MRU is 0"),
    ],
)
def test_invalid_negotiation_closes_the_session(initial_data, expected_responses, expected_error):
    entity = Entity(False)
    assert entity.exchange_messages(*initial_data) == expected_responses
    assert entity.session.state is State.CLOSED and expected_error in entity.session.error


def test_ending_session_completes_its_transfer_and_refuses_new_ones():
    entity = accept_third_party_session()
    assert entity.exchange_messages(
        Segment(START | END, 0, 1), b"a", Term(0, 0), Segment(START | END, 1, 1), b"b"
    ) == [Term(1, 0)]
    assert entity.session.state is State.ENDING
    entity.session.receiver.accept_transfer(entity.received_transfers[0][1])
    assert entity.exchange_messages() == [Ack(START | END, 0, 1), Refuse(tcpcl.SESSION_TERMINATING, 1)]
    assert entity.session.state is State.CLOSED and entity.session.error is None


def test_keepalives_maintain_a_session_and_the_idle_timeout_ends_it():
    a, b = connect_entities(replace(CONFIG, keepalive_interval=5))
    for _ in range(40):
        now = a.session.deadline
        a.session.handle_timer(now)
        b.session.handle_timer(now)
        exchange_until_idle(a, b, now)
    assert now == 200 and a.session.is_ready and b.session.is_ready
    while a.session.state is not State.CLOSED:
        a.session.handle_timer(now := a.session.deadline)
    assert now == 260 and decode_messages(a.session.read_output(now))[-1] == Term(0, tcpcl.IDLE_TIMEOUT)


def test_tls_encrypts_the_session_and_exposes_the_peer_certificate(tls_configs):
    a, b = connect_entities(tls_configs("a", "b", True), tls_configs("b", "a", False))
    a.session.send(1, b"a secret")
    exchange_until_idle(a, b)
    assert (
        b.received_transfers[0][0] == b"a secret"
        and b"secret" not in a.sent_data
        and b"ipn:" not in a.sent_data + b.sent_data
    )
    assert b.peer_identity[1] == read_certificate(tls_configs.directory / "b", "a")
    assert a.peer_identity[1] == read_certificate(tls_configs.directory / "a", "b")


def test_authenticated_entity_rejects_plaintext_and_untrusted_certificates(tls_configs):
    anonymous = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    anonymous.check_hostname, anonymous.verify_mode = False, ssl.CERT_NONE
    for active, passive in [
        (tls_configs("a", "b", True), CONFIG),
        (CONFIG, tls_configs("b", "a", False)),
        (tls_configs("c", "b", True), tls_configs("b", "a", False)),
        (tls_configs("a", "b", True), tls_configs("c", "a", False)),
        (replace(CONFIG, tls=anonymous), tls_configs("b", "a", False)),
    ]:
        for entity in connect_entities(active, passive):
            assert (
                entity.session.state is State.CLOSED
                and entity.session.error
                and not hasattr(entity, "peer_identity")
            )


@pytest.fixture
def hdtn_recording(shared_directory):
    """The TCP payloads of HDTN's sender and of its receiver, and the bundles that were transferred."""
    if not shutil.which("tshark"):
        pytest.skip("needs tshark")
    directory = shared_directory / "data" / "wire"
    fields = ["-T", "fields", "-e", "tcp.srcport", "-e", "tcp.payload"]
    listing = subprocess.check_output(
        ["tshark", "-r", directory / "hdtn-tcpclv4.pcap", "-Y", "tcp.len>0", *fields]
    )
    rows = [
        (port == b"4556", bytes.fromhex(data.decode()))
        for port, data in map(bytes.split, listing.splitlines())
    ]
    sent_data = [[data for passive, data in rows if passive == side] for side in (False, True)]
    return *sent_data, [path.read_bytes() for path in sorted(directory.glob("hdtn-tcpclv4-*.bundle"))]


def test_session_reproduces_both_sides_of_the_hdtn_recording(hdtn_recording):
    sender, receiver, bundles = hdtn_recording
    entity, responses, blocks = Entity(False), [], []
    for data in sender:
        responses += entity.exchange_messages(data)
        while entity.received_transfers:
            block, segment = entity.received_transfers.pop()
            blocks.append(block)
            entity.session.receiver.accept_transfer(segment)
    assert blocks == bundles and len(bundles) == 3 and entity.peer_identity == ("ipn:1.0", None)
    assert responses[1:] == decode_messages(b"".join(receiver))[1:]
    assert entity.session.state is State.CLOSED and entity.session.error is None

    entity = Entity(True)
    entity.exchange_messages(*receiver[:2])
    sent_segments = []
    for number, bundle in enumerate(bundles):
        entity.session.send(number, bundle)
        sent_segments += entity.exchange_messages()
    recorded_segments = [
        message for message in decode_messages(b"".join(sender)) if isinstance(message, Segment)
    ]
    assert [segment[:3] for segment in sent_segments] == [segment[:3] for segment in recorded_segments]
    entity.exchange_messages(*receiver[2:])
    assert entity.outcomes == dict.fromkeys(range(3), "accepted")
