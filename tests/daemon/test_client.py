"""The Python client's public calls, against real daemons."""

import asyncio
import socket
import struct
from pathlib import Path

import msgpack
import pytest

import dtnd
from dtnd.daemon.client import Disconnected, Refused
from dtnd.errors import UserError
from dtnd.storage.state_directory import open_socket_path
from tests.cluster import generate_payloads


def encode_frame(**fields):
    encoded = msgpack.packb(fields)
    return struct.pack(">II", len(encoded), 0) + encoded


async def receive_bundles(state, service, count):
    async with asyncio.timeout(60), dtnd.connect(state) as node:
        return [bundle async for bundle in node.receive(service, count)]


async def test_bundles_arrive_in_order_with_the_ids_that_send_returned(cluster):
    cluster.write_chain_scenario().start_nodes()
    payloads = [b"", b"one", bytearray(b"two"), bytes(70_000), *(b"%d" % n for n in range(20_000))]
    async with dtnd.connect(cluster.get_state_directory("a")) as node:
        ids = [await node.send("ipn:2.1", payloads[0]), *await node.send_batch("ipn:2.1", iter(payloads[1:]))]
        ids += await asyncio.gather(*(node.send("ipn:2.1", b"at once", "1h") for _ in range(50)))
    bundles = await receive_bundles(cluster.get_state_directory("b"), 1, len(ids))
    assert {bundle.id: bundle.payload for bundle in bundles} == dict(
        zip(ids, payloads + [b"at once"] * 50, strict=True)
    )
    assert [bundle.payload for bundle in bundles if bundle.payload != b"at once"] == payloads
    assert bundles[0].source == "ipn:1.1"


async def test_concurrent_sends_keep_their_order_and_have_separate_outcomes(cluster):
    cluster.write_chain_scenario("a", defaults={"buffer": "1 MB"}).start_nodes()
    payloads = [b"a", bytes(2_000_000), b"b", bytes(300_000), b"c", *[bytes(250_000)] * 3]
    async with dtnd.connect(cluster.get_state_directory("a")) as node:
        sends = [asyncio.create_task(node.send("ipn:1.1", payload, timeout=0)) for payload in payloads]
        await asyncio.sleep(0)
        sends[4].cancel()
        outcomes = await asyncio.gather(*sends, return_exceptions=True)
    expected_types = [str, Refused, str, str, asyncio.CancelledError, str, str, Refused]
    assert [type(outcome) for outcome in outcomes] == expected_types
    assert "buffer is full" in str(outcomes[-1]) and outcomes[-1].accepted == []
    results = [
        (bundle.id, bundle.payload)
        for bundle in await receive_bundles(cluster.get_state_directory("a"), 1, 6)
        if bundle.payload != b"c"
    ]
    assert results == [pair for pair in zip(outcomes, payloads, strict=True) if type(pair[0]) is str]


async def test_a_bundle_is_redelivered_only_if_the_application_raised_on_it(cluster):
    cluster.write_chain_scenario("a").start_nodes()
    state = cluster.get_state_directory("a")
    async with dtnd.connect(state) as node:
        ids = await node.send_batch("ipn:1.5", [b"0", b"1", b"2", b"3"])
    with pytest.raises(ZeroDivisionError):
        async with dtnd.connect(state) as node:
            async for bundle in node.receive(5):
                1 / (bundle.payload != b"1")
    async with dtnd.connect(state) as node:
        async for bundle in node.receive(5):
            assert bundle.id == ids[1]
            break
    cluster.kill_node("a")
    cluster.start_nodes("a")
    assert [bundle.id for bundle in await receive_bundles(state, 5, 2)] == ids[2:]
    assert cluster.run_status_command("a")["buffer"]["bundles"] == 0


async def test_sending_ten_times_the_buffer_times_out_or_gets_backpressure(cluster):
    cluster.write_chain_scenario("abc", defaults={"buffer": "200 kB"}).start_nodes()
    payloads = [bytes([n]) * 10_000 for n in range(200)]
    async with asyncio.timeout(120), dtnd.connect(cluster.get_state_directory("a")) as node:
        with pytest.raises(Refused, match="buffer is full") as refusal:
            await node.send_batch("ipn:3.1", payloads, timeout=1)
        accepted = len(refusal.value.accepted)
        assert 20 <= accepted <= 60
        remaining_send = asyncio.create_task(node.send_batch("ipn:3.1", payloads[accepted:]))
        assert (
            sorted(
                bundle.payload for bundle in await receive_bundles(cluster.get_state_directory("c"), 1, 200)
            )
            == payloads
        )
        await remaining_send
    for name in "abc":
        assert set(cluster.run_status_command(name)["books"]["dropped"]) <= {"duplicate"}
    assert cluster.scrape_metric("a", "dtnd_bundles_refused_total") > 0
    assert cluster.scrape_metric("a", "dtnd_control_messages_received_total", kind="availability") > 0


async def test_two_full_nodes_still_deliver_to_each_other(cluster):
    cluster.write_chain_scenario(defaults={"buffer": "100 kB"}).start_nodes()

    async def send_payloads(source_name, destination_number):
        async with dtnd.connect(cluster.get_state_directory(source_name)) as node:
            await node.send_batch(f"ipn:{destination_number}.1", [bytes(10_000)] * 50)

    async with asyncio.timeout(120):
        results = await asyncio.gather(
            send_payloads("a", 2),
            send_payloads("b", 1),
            receive_bundles(cluster.get_state_directory("a"), 1, 50),
            receive_bundles(cluster.get_state_directory("b"), 1, 50),
        )
    assert [[bundle.payload for bundle in bundles] for bundles in results[2:]] == [[bytes(10_000)] * 50] * 2


async def test_invalid_arguments_raise_errors_that_name_the_cause(cluster):
    cluster.write_chain_scenario("a", defaults={"buffer": "1 kB"}).start_nodes()
    async with dtnd.connect(cluster.get_state_directory("a")) as node:
        for arguments, cause in [
            (("ipn:9.1", b""), "no node ipn:9"),
            (("rover", b""), "write ipn:NODE.SERVICE"),
            (("ipn:1.1", bytes(1001)), "raise 'buffer'"),
            (("ipn:1.1", b"", "soon"), "lifetime"),
            (("ipn:1.65000", b""), "reserved for"),
        ]:
            with pytest.raises(UserError, match=cause):
                await node.send(*arguments)
        assert await node.send("ipn:1.1", b"still works")
    cluster.stop_node("a")
    with pytest.raises(Disconnected, match="no node is running"):
        async with dtnd.connect(cluster.get_state_directory("a")):
            pass


@pytest.mark.parametrize("size", [0, 1000, 5_000_000])
async def test_send_file_and_receive_files_preserve_the_contents(cluster, tmp_path, size):
    cluster.write_chain_scenario().start_nodes()
    source_path, output_directory = tmp_path / "input", tmp_path / "output"
    source_path.write_bytes(*generate_payloads("file", 1, size))
    output_directory.mkdir()
    async with asyncio.timeout(60):
        async with dtnd.connect(cluster.get_state_directory("a")) as node:
            bundle_id = await node.send_file("ipn:2.8", source_path, "1h", source_service=3)
            with pytest.raises(FileNotFoundError):
                await node.send_file("ipn:2.8", tmp_path / "missing")
        async with dtnd.connect(cluster.get_state_directory("b")) as node:
            ((path,),) = [paths async for paths in node.receive_files(8, folder=output_directory, count=1)]
    source, creation_time, sequence = bundle_id.split("-")
    assert source == "ipn:1.3"
    assert list(output_directory.iterdir()) == [Path(path)]
    assert Path(path).name == f"ipn-1.3-{creation_time}-{int(sequence):010d}"
    assert Path(path).read_bytes() == source_path.read_bytes()


async def test_receive_batches_stops_at_count_and_acknowledge_deletes_what_it_yielded(cluster):
    cluster.write_chain_scenario("a").start_nodes()
    payloads = generate_payloads("batch", 5)
    async with asyncio.timeout(60), dtnd.connect(cluster.get_state_directory("a")) as node:
        ids = await node.send_batch("ipn:1.1", payloads)
        batches = node.receive_batches(1, count=3)
        batch = await anext(batches)
        assert [(bundle.id, bundle.payload) for bundle in batch] == list(zip(ids, payloads, strict=True))[:3]
        assert (await node.status())["buffer"]["bundles"] == 5
        await node.acknowledge()
        assert (await node.status())["buffer"]["bundles"] == 2
        assert await anext(batches, None) is None
        with pytest.raises(UserError, match="already received into memory"):
            node.receive_files(1, cluster.get_state_directory("a"))


async def test_a_status_report_names_the_bundle_and_the_event(cluster):
    cluster.write_chain_scenario("a", defaults={"status_reports": True}).start_nodes()
    async with dtnd.connect(cluster.get_state_directory("a")) as node:
        bundle_id = await node.send("ipn:1.1", b"tracked", report="delivery")
    (bundle,) = await receive_bundles(cluster.get_state_directory("a"), 1, 1)
    with pytest.raises(ValueError, match="status report"):
        bundle.report()
    (report_bundle,) = await receive_bundles(cluster.get_state_directory("a"), 0, 1)
    assert (report_bundle.report().id, list(report_bundle.report().events)) == (bundle_id, ["delivery"])


async def test_round_trip_is_the_planned_delay_in_both_directions(cluster):
    cluster.write_chain_scenario(link={"delay": "3s"}).start_nodes("a")
    async with dtnd.connect(cluster.get_state_directory("a")) as node:
        assert await node.round_trip(1) == 0
        assert await node.round_trip(2) == pytest.approx(6, abs=0.01)


async def test_report_radio_writes_the_documented_frame(tmp_path):
    requests = []

    async def serve_client(reader, writer):
        writer.write(encode_frame(op="hello", version=2, node=1, name="a", capacity=1000))
        for _ in range(2):
            length, _ = struct.unpack(">II", await reader.readexactly(8))
            requests.append(msgpack.unpackb(await reader.readexactly(length)))
        writer.write(encode_frame(op="status", status=0.0))
        writer.close()

    with open_socket_path(tmp_path) as path:
        server = await asyncio.start_unix_server(serve_client, path)
    async with asyncio.timeout(60), server, dtnd.connect(tmp_path) as node:
        await node.report_radio(2, -3, 0.5)
    assert requests[0] == {"op": "radio", "neighbour": 2, "snr_db": -3.0, "csi": 0.5}


async def test_report_radio_returns_if_valid_and_raises_otherwise(cluster):
    cluster.write_chain_scenario().start_nodes("a")
    for arguments, cause in [((9, 10, 0.5), "ipn:9 is not a neighbour"), ((2, 10, 1.5), "csi")]:
        async with asyncio.timeout(60), dtnd.connect(cluster.get_state_directory("a")) as node:
            await node.report_radio(2, 10, 0.5)
            with pytest.raises(UserError, match=cause):
                await node.report_radio(*arguments)


@pytest.mark.parametrize("reason_bytes", [10, 40_000])
@pytest.mark.parametrize(
    "call_client",
    [
        lambda node: node.status(),
        lambda node: node.report_radio(2, 10, 0.5),
        lambda node: node.send_batch("ipn:2.1", [b"payload"]),
        lambda node: anext(node.receive(1)),
    ],
    ids=["status", "report_radio", "send_batch", "receive"],
)
async def test_frames_that_precede_a_failed_write_are_handled(tmp_path, call_client, reason_bytes):
    reason, waiting_reasons = "x" * reason_bytes, []
    with socket.socket(socket.AF_UNIX) as listener, open_socket_path(tmp_path) as path:
        listener.bind(path)
        listener.listen()
        listener.setblocking(False)

        async def accept_client():
            peer, _ = await asyncio.get_running_loop().sock_accept(listener)
            peer.sendall(encode_frame(op="hello", version=2, node=1, name="a", capacity=1000))
            return peer

        accept_task = asyncio.create_task(accept_client())
        with pytest.raises(UserError) as raised:
            async with asyncio.timeout(60), dtnd.connect(tmp_path) as node:
                node.on_waiting = waiting_reasons.append
                # The loop does not run between the close and the client's write, so that write gets EPIPE.
                with await accept_task as peer:
                    peer.sendall(encode_frame(op="waiting", reason="full"))
                    peer.sendall(encode_frame(op="refused", error=reason))
                await call_client(node)
    assert (str(raised.value), waiting_reasons) == (reason, ["full"])
