"""RFC 9171 conformance, large files and incorrect clocks, tested on daemon processes.

The tests act as the third-party neighbours, using the independent codec in tests/reference_codec.py.
"""

import io
import json
import os
import pty
import random
import subprocess
import time
from contextlib import suppress
from hashlib import file_digest
from pathlib import Path

import cbor2
import pytest
from pyd3tn.bundle7 import Bundle as Pyd3tnBundle

from dtnd.daemon.client import Refused
from dtnd.daemon.client.payloads import StreamedPayload
from tests.cluster import UDP_PORT
from tests.reference_codec import (
    build_ipn_eid,
    decode_extension_blocks,
    decode_status_report,
    encode_block,
    encode_bundle,
    get_dtn_time_ms,
    get_payload,
    split_blocks,
)
from tests.support import DTND, run_cli, wait_until

RECEPTION, FORWARDING, DELIVERY, DELETION, WITH_TIME = 1 << 14, 1 << 16, 1 << 17, 1 << 18, 0x40
DAY_S = 86_400


class ThirdPartyNeighbours:
    """UDP sockets that act as the third-party nodes a and c, on either side of the daemon b."""

    def __init__(self, cluster, **defaults):
        third_party = {"implementation": "other"}
        link = {"transport": "udp", "rate": "100 Mbit/s"}
        self.cluster = cluster.write_chain_scenario(
            "abc", link, defaults, nodes={"a": third_party, "c": third_party}
        )
        self.sockets = {name: cluster.bind_udp_socket(name) for name in "ac"}
        for udp_socket in self.sockets.values():
            udp_socket.settimeout(60)

    def send_bundles(self, *bundles):
        """Send each of `bundles` from a to b in its own datagram."""
        for data in bundles:
            self.sockets["a"].sendto(data, (self.cluster.addresses["b"], UDP_PORT))

    def receive_at(self, name):
        return self.sockets[name].recv(70_000)

    def relay_bundle(self, data):
        """Send the bundle `data` from a, and return the next datagram that c receives."""
        self.send_bundles(data)
        return self.receive_at("c")


def fetch_checked_status(cluster, name):
    """Return the node's status, asserting that its counters account for every stored bundle."""
    status = cluster.call_client(name, lambda client: client.status())
    counters = status["books"]
    added_count = counters["created"] + counters["received"] + counters["fragmented"]
    removed_count = counters["forwarded"] + counters["delivered"] + sum(counters["dropped"].values())
    assert added_count - removed_count == status["buffer"]["bundles"]
    return status


def count_stored_bundles(cluster, name):
    return fetch_checked_status(cluster, name)["buffer"]["bundles"]


def get_drop_counts(cluster, name):
    return fetch_checked_status(cluster, name)["books"]["dropped"]


def send_payload(cluster, name, *arguments, **options):
    return cluster.call_client(name, lambda client: client.send(*arguments, **options))


def receive_bundles(cluster, name, service, bundle_count=1):
    """Return the next `bundle_count` deliveries for `service`, with their metadata."""

    async def receive_all(client):
        return [bundle async for bundle in client.receive(service, bundle_count)]

    return cluster.call_client(name, receive_all)


def generate_payload(size, seed=1):
    return (random.Random(seed).randbytes(min(size, 100_003)) * (size // 100_003 + 1))[:size]


# Relaying


def test_relay_modifies_only_the_blocks_that_rfc_9171_specifies(cluster):
    neighbours = ThirdPartyNeighbours(cluster)
    cluster.start_nodes("b")
    for crc in (0, 1, 2):
        for source, destination in [
            (build_ipn_eid(1, 1), build_ipn_eid(3, 1)),
            (build_ipn_eid(7, 8, 9), build_ipn_eid(0, 3, 1)),
            ([1, "//far/x"], [1, "//c/in"]),
        ]:
            plain_bundle = encode_bundle(destination, b"plain", source=source, crc=crc, flags=1 << 30)
            assert neighbours.relay_bundle(plain_bundle) == plain_bundle
            blocks = (
                encode_block(10, 5, [9, 3], 0x10, crc),
                encode_block(6, 2, build_ipn_eid(1, 0), 0, crc),
                encode_block(7, 9, 1234, 1, crc),
            )
            for _ in range(3):  # Repeats exercise the scanner's fast path.
                sent = encode_bundle(destination, b"busy", *blocks, source=source, crc=crc)
                received = neighbours.relay_bundle(sent)
                assert split_blocks(received)[::4] == split_blocks(sent)[::4]
                block_values = {
                    block_type: cbor2.loads(data)
                    for block_type, data in decode_extension_blocks(received).items()
                }
                assert 1234 <= block_values.pop(7) < 61_234
                assert block_values == {10: [9, 4], 6: build_ipn_eid(2, 0)}

    kept, discarded = encode_block(222, 2, b"?", 0x02), encode_block(223, 3, b"!", 0x10)
    assert split_blocks(
        neighbours.relay_bundle(encode_bundle(build_ipn_eid(3, 1), b"unknown", kept, discarded))
    )[1:-1] == [kept]
    assert decode_status_report(neighbours.receive_at("a"))[:2] == ({"received": []}, 11)
    for blocks, reason in [
        ([encode_block(224, 2, b"", 0x14)], 11),
        ([encode_block(10, 2, [4, 4])], 9),
        ([encode_block(10, 2, [4, 1]), encode_block(10, 3, [4, 1])], 8),
        ([encode_block(7, 2, "old")], 8),
    ]:
        neighbours.send_bundles(encode_bundle(build_ipn_eid(3, 1), b"doomed", *blocks, flags=DELETION))
        assert decode_status_report(neighbours.receive_at("a"))[:2] == ({"deleted": []}, reason)
    neighbours.send_bundles(
        encode_bundle(build_ipn_eid(2, 1), b"last hop", encode_block(10, 2, [4, 4])),
        encode_bundle(build_ipn_eid(99, 1), b"no such node"),
    )
    neighbours.send_bundles(
        encode_bundle([1, "//nobody/1"], b"no such name"),
        encode_bundle([1, 0], b"nowhere"),
        encode_bundle(build_ipn_eid(5, 3, 1), b"other"),
    )
    assert receive_bundles(cluster, "b", 1)[0].payload == b"last hop"
    assert get_payload(neighbours.relay_bundle(encode_bundle(build_ipn_eid(3, 1), b"next"))) == b"next"
    assert get_drop_counts(cluster, "b") == {"unsupported-block": 1, "hop-limit": 1, "unintelligible": 2}
    wait_until(lambda: count_stored_bundles(cluster, "b") == 4)

    # A signed age block, an encrypted hop count, and security blocks flagged for removal if unsupported.
    security_blocks = [encode_block(11, 4, b"\x81\x02rest", 0x10), encode_block(12, 5, b"\x81\x03rest", 0x04)]
    secured_bundle = encode_bundle(
        build_ipn_eid(3, 1),
        b"secret",
        *security_blocks,
        encode_block(7, 2, 300),
        encode_block(10, 3, b"\xff\x00"),
    )
    assert neighbours.relay_bundle(secured_bundle) == secured_bundle

    corrupt_bundle = bytearray(encode_bundle(build_ipn_eid(3, 1), b"broken"))
    corrupt_bundle[-8] ^= 1
    neighbours.send_bundles(
        encode_bundle(build_ipn_eid(3, 1), b"before")
        + corrupt_bundle
        + encode_bundle(build_ipn_eid(3, 1), b"after")
    )
    assert {get_payload(neighbours.receive_at("c")), get_payload(neighbours.receive_at("c"))} == {
        b"before",
        b"after",
    }


@pytest.mark.slow
def test_recorded_and_published_bundles_keep_their_blocks(cluster, shared_directory):
    neighbours, data_directory = ThirdPartyNeighbours(cluster), shared_directory / "data" / "wire"
    cluster.start_nodes("b")
    examples = json.loads((data_directory / "rfc9173-vectors.json").read_text())["examples"].values()
    recorded = [(data_directory / name).read_bytes() for name in ("ion-udp-1.bundle", "hdtn-udp-1.bundle")]
    for data in [bytes.fromhex(example["final_bundle"]) for example in examples] + recorded:
        # Replace the primary block with an unexpired one addressed to c.
        blocks = split_blocks(data)[1:]
        sent = b"\x9f" + split_blocks(encode_bundle(build_ipn_eid(3, 1), b""))[0] + b"".join(blocks) + b"\xff"
        received = neighbours.relay_bundle(sent)
        per_hop_block_types = (6, 7, 10) if data in recorded else ()
        assert [
            encoded
            for encoded in split_blocks(received)[1:]
            if cbor2.loads(encoded)[0] not in per_hop_block_types
        ] == [encoded for encoded in blocks if cbor2.loads(encoded)[0] not in per_hop_block_types]


def test_status_reports_cover_each_event_and_are_rate_limited(cluster):
    neighbours = ThirdPartyNeighbours(cluster, status_reports=2)
    all_report_flags = RECEPTION | FORWARDING | DELIVERY | DELETION
    cluster.start_nodes("b")
    timestamp = [get_dtn_time_ms(), 0]
    neighbours.relay_bundle(
        encode_bundle(
            build_ipn_eid(3, 1),
            b"x",
            flags=all_report_flags | WITH_TIME,
            timestamp=timestamp,
            fragment=(5, 10),
        )
    )
    for event in ("received", "forwarded"):
        data = neighbours.receive_at("a")
        events, reason, subject = decode_status_report(data)
        assert (list(events), reason, subject) == ([event], 0, [build_ipn_eid(1, 1), timestamp, 5, 1])
        assert timestamp[0] - 1000 <= events[event][0] <= get_dtn_time_ms() + 1000
        assert Pyd3tnBundle.parse_administrative_record(get_payload(data))["record_type"] == 1
    neighbours.send_bundles(encode_bundle(build_ipn_eid(2, 1), b"x", flags=DELIVERY | DELETION))
    receive_bundles(cluster, "b", 1)
    assert decode_status_report(neighbours.receive_at("a"))[:2] == ({"delivered": []}, 0)
    # The first bundle expires in the store. The second has already expired on arrival.
    for timestamp in ([0, 1], [1000, 1]):
        neighbours.send_bundles(
            encode_bundle(
                build_ipn_eid(2, 1),
                b"x",
                encode_block(7, 2, 0),
                flags=DELETION,
                timestamp=timestamp,
                lifetime=300,
            )
        )
        assert decode_status_report(neighbours.receive_at("a")) == (
            {"deleted": []},
            1,
            [build_ipn_eid(1, 1), timestamp],
        )
    assert get_drop_counts(cluster, "b") == {"expired": 2}

    start_time = time.monotonic()
    neighbours.send_bundles(
        *(encode_bundle(build_ipn_eid(2, 1), b"flood", flags=RECEPTION) for _ in range(150))
    )
    receive_bundles(cluster, "b", 1, 150)
    assert (
        15
        <= fetch_checked_status(cluster, "b")["books"]["created"] - 5
        <= 20 + 2 * (time.monotonic() - start_time)
    )


def test_dtn_endpoints_and_status_reports_work_from_the_cli(cluster, tmp_path):
    cluster.write_chain_scenario().start_nodes()
    sent = run_cli(
        "send",
        "--state",
        cluster.get_state_directory("a"),
        "dtn://b/inbox",
        "-",
        "--report",
        "delivery",
        input="hi",
    )
    assert sent.stdout.startswith("dtn://a/inbox-"), sent.stderr
    [bundle] = receive_bundles(cluster, "b", "inbox")
    assert (bundle.id, bundle.payload) == (sent.stdout.strip(), b"hi")
    [report_bundle] = receive_bundles(cluster, "a", 0)
    assert (report_bundle.report().id, list(report_bundle.report().events)) == (bundle.id, ["delivery"])
    (tmp_path / "report").write_bytes(report_bundle.payload)
    assert json.loads(run_cli("inspect", tmp_path / "report", "--json").stdout)["report_on"] == bundle.id
    send_payload(cluster, "a", "dtn://b/128", b"echo", source_service="me")
    assert receive_bundles(cluster, "a", "me")[0][::3] == ("dtn://b/128", b"echo")
    with pytest.raises(Refused, match="no node 'z'"):
        send_payload(cluster, "a", "dtn://z/1", b"")


# Fragments


def test_fragments_in_any_order_and_overlap_are_delivered_once_across_restarts(cluster):
    neighbours = ThirdPartyNeighbours(cluster, buffer="100 kB")
    data, timestamp = generate_payload(5000), [get_dtn_time_ms(), 7]
    cluster.start_nodes("b")

    def encode_fragments(*ranges, timestamp=timestamp, total=5000):
        return [
            encode_bundle(build_ipn_eid(2, 1), data[start:end], timestamp=timestamp, fragment=(start, total))
            for start, end in ranges
        ]

    neighbours.send_bundles(
        *encode_fragments((4000, 5000), (1000, 2500), (1000, 2500), (1200, 1300), (2000, 3000))
    )
    wait_until(
        lambda: get_drop_counts(cluster, "b") == {"duplicate": 2} and count_stored_bundles(cluster, "b") == 3
    )
    cluster.call_client("b", lambda client: client.acknowledge())
    cluster.kill_node("b")
    cluster.start_nodes("b")
    neighbours.send_bundles(*encode_fragments((2900, 4100), (0, 1001)))
    [bundle] = receive_bundles(cluster, "b", 1)
    assert (bundle.id, bundle.payload) == (f"ipn:1.1-{timestamp[0]}-7", data)
    cluster.kill_node("b")
    cluster.start_nodes("b")
    neighbours.send_bundles(
        *encode_fragments((0, 2600), (2600, 5000)),
        encode_bundle(build_ipn_eid(2, 1), data, timestamp=timestamp),
    )
    neighbours.send_bundles(
        *encode_fragments((0, 10), timestamp=[timestamp[0], 8], total=100_001),
        *encode_fragments((0, 10), timestamp=[timestamp[0], 9], total=9),
    )
    # The unfragmented bundle supersedes its stored fragment.
    neighbours.send_bundles(
        *encode_fragments((0, 10), timestamp=[timestamp[0], 10]),
        encode_bundle(build_ipn_eid(2, 1), data, timestamp=[timestamp[0], 10]),
    )
    assert receive_bundles(cluster, "b", 1)[0].sequence == 10
    wait_until(lambda: not count_stored_bundles(cluster, "b"))
    assert get_drop_counts(cluster, "b") == {"duplicate": 6, "unintelligible": 1}
    assert fetch_checked_status(cluster, "b")["books"]["declined"] == 1


def test_bundle_larger_than_a_datagram_is_fragmented_unless_forbidden(cluster):
    neighbours, data = ThirdPartyNeighbours(cluster), generate_payload(200_000)
    cluster.start_nodes("b")
    send_payload(cluster, "b", "ipn:3.1", data, fragment=False)
    bundle_id = send_payload(cluster, "b", "ipn:3.1", data, hop_limit=5)
    reassembled = bytearray()
    while len(reassembled) < len(data):
        datagram = neighbours.receive_at("c")
        primary = Pyd3tnBundle.parse(datagram).primary_block
        assert (primary.fragment_offset, primary.total_payload_length) == (len(reassembled), len(data))
        assert bundle_id == "ipn:2.1-{}-{}".format(*cbor2.loads(datagram)[0][6])
        assert cbor2.loads(decode_extension_blocks(datagram)[10]) == [5, 1]
        reassembled += get_payload(datagram)
    assert reassembled == data
    assert count_stored_bundles(cluster, "b") == 1 and not get_drop_counts(cluster, "b")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("transport", "opportunistic", "router"),
    [
        ("ltp", True, "epidemic"),
        ("udp", False, "cgr"),
        ("tcp-reno", False, "cgr"),
    ],
)
def test_a_bundle_larger_than_every_contact_gets_through(cluster, transport, opportunistic, router):
    link = {"transport": transport, "rate": "2 Mbit/s", "contacts": [[0, 0.5]]}
    top_level_keys = {"repeat": 0.6, "opportunistic": opportunistic}
    cluster.write_chain_scenario("ab", link, {"router": router}, **top_level_keys).start_nodes(
        None, "--start", str(int(time.time()))
    )
    data = generate_payload(300_000)
    bundle_id = send_payload(cluster, "a", "ipn:2.1", data)
    assert [(bundle.id, bundle.payload) for bundle in receive_bundles(cluster, "b", 1)] == [(bundle_id, data)]
    assert fetch_checked_status(cluster, "a")["books"]["fragmented"] > 0


# Large files


def read_peak_memory(pid):
    """Return the peak resident set size of process `pid` in bytes."""
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def run_cli_on_terminal(*arguments, **options):
    """Run `dtnd` with stderr on a pseudo-terminal, and return that output and its peak RSS in bytes."""
    master_fd, slave_fd = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "200"}
    process = subprocess.Popen([*DTND, *map(str, arguments)], stderr=slave_fd, env=environment, **options)
    os.close(slave_fd)
    output, peak_bytes = b"", 0
    with suppress(OSError, IndexError):
        while chunk := os.read(master_fd, 4096):
            output += chunk
            with suppress(OSError, IndexError):
                peak_bytes = read_peak_memory(process.pid)
    os.close(master_fd)
    assert process.wait() == 0, output
    return output, peak_bytes


@pytest.mark.slow
def test_a_large_file_crosses_a_small_relay_in_little_memory(cluster, tmp_path):
    cluster.write_chain_scenario("abc", nodes={"b": {"buffer": "20 MB"}}).start_nodes()
    source_path, size = tmp_path / "big", 400_000_003
    with source_path.open("wb") as file:
        for seed in range(100):
            file.write(generate_payload(4_000_000, seed))
        file.write(b"end")
    with subprocess.Popen(["cat", source_path], stdout=subprocess.PIPE) as pipe:
        send_result = run_cli_on_terminal(
            "send", "--state", cluster.get_state_directory("a"), "ipn:3.1", "-", stdin=pipe.stdout
        )
    receive_result = run_cli_on_terminal(
        "recv", "--state", cluster.get_state_directory("c"), 1, "--out", tmp_path / "out", "--count", 1
    )
    [received_path] = (tmp_path / "out").iterdir()
    with received_path.open("rb") as received_file, source_path.open("rb") as source_file:
        assert file_digest(received_file, "sha1").digest() == file_digest(source_file, "sha1").digest()
    for output, peak_bytes in (send_result, receive_result):
        assert b"/400.0 MB" in output and peak_bytes < size / 4
    for name in "abc":
        wait_until(lambda name=name: not count_stored_bundles(cluster, name))
        assert read_peak_memory(cluster.processes[name].pid) < size * 3 / 4


@pytest.mark.slow
def test_interrupted_send_leaves_no_fragments(cluster):
    cluster.write_chain_scenario(nodes={"b": {"buffer": "40 MB"}}).start_nodes()
    data = generate_payload(30_000_000)

    def build_interrupted_payload(interrupt):
        """Return a streamed payload that calls `interrupt` on every read after 20 MB."""
        stream = io.BytesIO(data)

        def read(size):
            if stream.tell() >= 20_000_000:
                interrupt()
            return stream.read(size)

        return StreamedPayload(len(data), read)

    async def send_with_failing_reader(client):
        with pytest.raises(ZeroDivisionError):
            await client.send("ipn:2.1", build_interrupted_payload(lambda: 1 / 0))
        return (await client.status())["buffer"]["bundles"]

    assert cluster.call_client("a", send_with_failing_reader) == 0

    async def send_and_abort(client):
        with pytest.raises(ConnectionError):
            await client.send("ipn:2.1", build_interrupted_payload(client.transport.abort))

    cluster.call_client("a", send_and_abort)
    wait_until(lambda: not count_stored_bundles(cluster, "a"))
    with pytest.raises(ConnectionError):
        send_payload(
            cluster,
            "a",
            "ipn:2.1",
            build_interrupted_payload(lambda: "a" in cluster.processes and cluster.kill_node("a")),
        )
    cluster.start_nodes("a")
    assert count_stored_bundles(cluster, "a") == 0 and get_drop_counts(cluster, "a")["unfinished"] > 20
    assert fetch_checked_status(cluster, "b")["books"]["received"] == 0

    with pytest.raises(Refused, match="destination's buffer of 40000000; raise 'buffer'"):
        send_payload(cluster, "a", "ipn:2.1", data + data)
    cluster.kill_node("b")
    bundle_ids = cluster.call_client(
        "a", lambda client: client.send_batch("ipn:2.1", [b"first", data, b"last"])
    )
    cluster.kill_node("a")
    cluster.start_nodes()
    assert {bundle.id: bundle.payload for bundle in receive_bundles(cluster, "b", 1, 3)} == dict(
        zip(bundle_ids, [b"first", data, b"last"], strict=True)
    )
    assert count_stored_bundles(cluster, "b") == 0


@pytest.mark.slow
def test_two_files_that_together_exceed_the_destination_both_arrive(cluster):
    cluster.write_chain_scenario(
        "abc", nodes={"b": {"buffer": "12 MB"}}, link={"rate": "100 Mbit/s"}
    ).start_nodes("ac")
    files = {name: generate_payload(10_000_000, name) for name in "ac"}
    for name, data in files.items():
        send_payload(cluster, name, "ipn:2.1", data)
    cluster.start_nodes("b")
    assert {bundle.payload for bundle in receive_bundles(cluster, "b", 1, 2)} == set(files.values())


# Clock errors


class ClockOffsetNode:
    """A daemon, started with `arguments`, whose wall clock is offset from the host's."""

    def __init__(self, cluster, name, *arguments):
        self.cluster, self.name, self.arguments = cluster, name, arguments

    def restart_with_offset(self, offset_s):
        if self.name in self.cluster.processes:
            self.cluster.kill_node(self.name)
        self.cluster.set_clock_offset(self.name, offset_s)
        self.cluster.start_nodes([self.name], *self.arguments)

    def step_clock(self, offset_s):
        """Change the running daemon's clock offset, and wait until it logs the step."""
        step_count = self.cluster.read_log(self.name).count("the clock stepped")
        self.cluster.set_clock_offset(self.name, offset_s)
        wait_until(lambda: self.cluster.read_log(self.name).count("the clock stepped") > step_count)

    def send_payload(self, payload, lifetime="1h"):
        return send_payload(self.cluster, self.name, "ipn:2.1", payload, lifetime)


def parse_creation_time(bundle_id):
    return int(bundle_id.split("-")[1])


@pytest.mark.parametrize("has_contact_plan", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_node_that_boots_in_1970_and_sets_its_clock_loses_nothing(cluster, has_contact_plan):
    cluster.write_chain_scenario(link={"contacts": [[0, DAY_S]]} if has_contact_plan else None)
    arguments = ["--start", str(int(time.time()))] * has_contact_plan
    offset_node, offset_to_1970 = ClockOffsetNode(cluster, "a", *arguments), 100 - time.time()
    offset_node.restart_with_offset(offset_to_1970)
    bundle_ids = [offset_node.send_payload(b"in 1970")]
    offset_node.send_payload(b"short-lived", 0.5)
    offset_node.step_clock(0)
    bundle_ids.append(offset_node.send_payload(b"once set"))
    if has_contact_plan:
        offset_node.restart_with_offset(offset_to_1970)
        bundle_ids.append(offset_node.send_payload(b"in 1970 again"))
        offset_node.step_clock(0)
    offset_node.restart_with_offset(0)
    creation_times = map(parse_creation_time, bundle_ids)
    accuracy = [abs(time_ms - get_dtn_time_ms()) < 600_000 if time_ms else None for time_ms in creation_times]
    assert accuracy == [None, True, None][: len(bundle_ids)]
    cluster.start_nodes("b", *arguments)
    assert sorted(bundle.id for bundle in receive_bundles(cluster, "b", 1, len(bundle_ids))) == sorted(
        set(bundle_ids)
    )
    assert get_drop_counts(cluster, "a") == {"expired": 1} and not get_drop_counts(cluster, "b")


@pytest.mark.slow
def test_clock_steps_cause_no_early_expiry_or_duplicate_id(cluster):
    cluster.write_chain_scenario()
    offset_node = ClockOffsetNode(cluster, "a")
    offset_node.restart_with_offset(-3 * DAY_S)  # A host without an RTC resumes from its shutdown time.
    bundle_ids = [offset_node.send_payload(b"stale")]
    offset_node.step_clock(0)
    bundle_ids.append(offset_node.send_payload(b"right"))
    offset_node.step_clock(-DAY_S)
    bundle_ids.append(offset_node.send_payload(b"behind"))
    offset_node.restart_with_offset(-2 * DAY_S)
    bundle_ids.append(offset_node.send_payload(b"further behind"))
    offset_node.step_clock(3000 * DAY_S)
    cluster.start_nodes("b")
    assert sorted(bundle.id for bundle in receive_bundles(cluster, "b", 1, 4)) == sorted(set(bundle_ids))
    assert [bool(parse_creation_time(bundle_id)) for bundle_id in bundle_ids] == [True, True, False, False]
    assert not get_drop_counts(cluster, "a") and not get_drop_counts(cluster, "b")


@pytest.mark.slow
def test_node_without_a_clock_adds_an_age_block_and_relays_timestamped_bundles(cluster):
    neighbours = ThirdPartyNeighbours(cluster)
    offset_node = ClockOffsetNode(cluster, "b")
    offset_node.restart_with_offset(100 - time.time())
    first_id = send_payload(cluster, "b", "ipn:3.1", b"ours")
    data = neighbours.receive_at("c")
    assert cbor2.loads(data)[0][6][0] == 0 and 7 in decode_extension_blocks(data)
    timestamped_bundle = encode_bundle(build_ipn_eid(3, 1), b"theirs")
    assert neighbours.relay_bundle(timestamped_bundle) == timestamped_bundle
    offset_node.step_clock(0)
    offset_node.step_clock(3000 * DAY_S)
    timestamped_bundle = encode_bundle(build_ipn_eid(3, 1), b"while it is ahead")
    assert neighbours.relay_bundle(timestamped_bundle) == timestamped_bundle
    cluster.kill_node("b")
    cluster.get_state_directory("b").rename(cluster.directory / "wiped")
    offset_node.restart_with_offset(100 - time.time())
    assert send_payload(cluster, "b", "ipn:3.1", b"ours") != first_id
