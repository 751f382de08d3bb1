"""A send that fails part-way reports which payloads were accepted, and which are uncertain."""

import asyncio
import json
import os
import signal
import socket
import subprocess
from contextlib import contextmanager

import pytest

from dtnd import connect
from dtnd.daemon.client import Disconnected, Refused
from dtnd.daemon.client.payloads import StreamedPayload
from tests.support import DTND, run_cli, wait_until

DESTINATION = "ipn:1.1"
FRAME_SIZE = 1_100_000
"""A payload of this size has a frame to itself."""


def create_files(cluster, sizes):
    paths = [cluster.directory / f"file-{index}" for index in range(len(sizes))]
    for index, (path, size) in enumerate(zip(paths, sizes, strict=True)):
        path.write_bytes(bytes([index]) * size)
    return paths


@contextmanager
def start_send(cluster, *arguments):
    command = [*DTND, "send", "--state", cluster.get_state_directory("a"), DESTINATION, *arguments]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    # The test run may have inherited an ignored signal, which `send` would leave ignored.
    with subprocess.Popen(["env", "--default-signal", *command], text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def read_report(process, expected_status):
    assert process.wait(30) == expected_status
    assert "Traceback" not in process.stderr.read()
    return json.load(process.stdout)


def drain_node(cluster):
    """Receive until node a is empty, and return `{bundle_id: payload}`."""
    return dict(cluster.receive_until("a", [1], lambda _: not cluster.count_stored_bundles("a")))


def assert_exact_report(cluster, report, paths):
    """Assert that the node stores exactly the files reported as accepted, and the rest count as not sent."""
    accepted_paths = paths[: report["sent"]]
    assert [bundle["file"] for bundle in report["bundles"]] == list(map(str, accepted_paths))
    assert (report["uncertain"], report["not_sent"]) == ([], list(map(str, paths[report["sent"] :])))
    ids = [bundle["id"] for bundle in report["bundles"]]
    assert drain_node(cluster) == dict(zip(ids, [path.read_bytes() for path in accepted_paths], strict=True))


def test_invalid_file_is_detected_before_anything_is_sent(cluster):
    cluster.write_chain_scenario("a", defaults={"buffer": "5 MB"}).start_nodes()
    *valid_paths, oversized_path = create_files(cluster, [FRAME_SIZE, FRAME_SIZE, 5_000_001])
    with socket.socket(socket.AF_UNIX) as unreadable, oversized_path.open() as oversized_file:
        unreadable.bind(str(cluster.directory / "socket"))
        for name, cause, options in [
            (cluster.directory / "socket", "No such device", {}),
            (cluster.directory, "is a directory", {}),
            (oversized_path, "raise 'buffer'", {}),
            ("-", "raise 'buffer'", {"stdin": oversized_file}),
            ("-", "is closed", {"preexec_fn": lambda: os.close(0)}),
        ]:
            result = run_cli(
                "send",
                "--state",
                cluster.get_state_directory("a"),
                DESTINATION,
                *valid_paths,
                name,
                **options,
            )
            (message,) = result.stderr.splitlines()
            assert (result.returncode, result.stdout) == (2, "")
            assert message.startswith(f"dtnd: {name}: ") and cause in message
    assert cluster.count_stored_bundles("a") == 0


def test_timeout_lists_each_file_with_its_outcome(cluster):
    cluster.write_chain_scenario("a", defaults={"buffer": "10 kB"}).start_nodes()
    first, second, third = create_files(cluster, [6000, 6000, 10])
    result = run_cli(
        "send", "--state", cluster.get_state_directory("a"), DESTINATION, first, second, third, "--timeout", 0
    )
    (bundle_id,) = drain_node(cluster)
    message, *outcomes = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (2, f"{bundle_id}\n")
    assert message.startswith(f"dtnd: {second}: not accepted: ")
    assert outcomes == [f"accepted: {first} as {bundle_id}", f"not sent: {second}", f"not sent: {third}"]


@pytest.mark.parametrize("input_size", [10_001, 5_000_000])
def test_oversized_standard_input_is_named_as_the_cause(cluster, input_size):
    cluster.write_chain_scenario("a", defaults={"buffer": "10 kB"}).start_nodes()
    paths = [*create_files(cluster, [10, 10]), "-"]
    result = run_cli(
        "send",
        "--state",
        cluster.get_state_directory("a"),
        DESTINATION,
        *paths,
        "--json",
        input="x" * input_size,
    )
    report = json.loads(result.stdout)
    assert (result.returncode, report["sent"]) == (2, 2) and report["error"].startswith("-: ")
    assert_exact_report(cluster, report, paths)


def test_file_deleted_after_validation_is_reported_as_not_sent(cluster):
    cluster.write_chain_scenario("a").start_nodes()
    paths = create_files(cluster, [10, 0, 10, 10])
    paths[1].unlink()
    os.mkfifo(paths[1])
    with start_send(cluster, *paths, "--json") as process:
        with paths[1].open("wb"):
            paths[2].unlink()
        report = read_report(process, 2)
    paths[1].unlink()
    paths[1].touch()
    assert (report["sent"], report["error"]) == (2, f"{paths[2]}: No such file or directory")
    assert_exact_report(cluster, report, paths)


@pytest.mark.parametrize(
    ("signal_number", "sizes"),
    [
        (signal.SIGINT, [100_000] * 80),
        (signal.SIGTERM, [3_000_000] * 8),
        pytest.param(signal.SIGHUP, [3_000_000, 5_000_000, 10], marks=pytest.mark.slow),
    ],
)
def test_signal_while_the_buffer_is_full_gives_an_exact_report(cluster, signal_number, sizes):
    cluster.write_chain_scenario("a", defaults={"buffer": "6.55 MB"}).start_nodes()
    paths = create_files(cluster, sizes)
    with start_send(cluster, *paths, "--json") as process:
        wait_until(lambda: cluster.fetch_status("a")["buffer"]["used_bytes"] >= 3_000_000)
        process.send_signal(signal_number)
        report = read_report(process, 128 + signal_number)
    assert report["sent"] > 0 and signal_number.name in report["error"]
    assert_exact_report(cluster, report, paths)


def test_signal_while_reading_standard_input_gives_an_exact_report(cluster):
    cluster.write_chain_scenario("a").start_nodes()
    paths = [*create_files(cluster, [FRAME_SIZE, 10]), "-"]
    with start_send(cluster, *paths, "--json") as process:
        process.stdin.write("x" * 200_000)  # It exceeds the pipe's capacity, so `send` is reading.
        process.send_signal(signal.SIGINT)
        report = read_report(process, 130)
    assert report["sent"] == 1
    assert_exact_report(cluster, report, paths)


@pytest.mark.parametrize("failure", ["killed", pytest.param("unresponsive", marks=pytest.mark.slow)])
def test_files_without_a_response_are_uncertain(cluster, failure):
    cluster.write_chain_scenario("a", defaults={"buffer": "4 MB"}).start_nodes()
    paths = create_files(cluster, [3_000_000] * 7)
    with start_send(cluster, *paths, "--json") as process:
        assert "waiting" in process.stderr.readline()
        if failure == "unresponsive":
            cluster.processes["a"].send_signal(signal.SIGSTOP)
            process.send_signal(signal.SIGINT)
            process.send_signal(signal.SIGTERM)
            process.wait(30)
        cluster.kill_node("a")
        report = read_report(process, 2 if failure == "killed" else 130)
    assert report["uncertain"] and report["not_sent"]
    assert report["uncertain"] + report["not_sent"] == list(map(str, paths[1:]))
    assert list(drain_node(cluster.start_nodes())) == [bundle["id"] for bundle in report["bundles"]]


def test_reload_during_a_large_payload_rejects_it_and_later_payloads(cluster):
    cluster.write_chain_scenario("a").start_nodes()
    read_sizes = []

    def read_and_reload(count):
        read_sizes.append(count)
        if len(read_sizes) == 4:
            wait_until(lambda: cluster.run_status_command("a")["buffer"]["bundles"] > 1)
            assert cluster.reload_node("a").returncode == 0
        return bytes(count)

    with pytest.raises(Refused, match="reloaded") as refusal:
        cluster.send_payloads(
            "a", DESTINATION, [b"first", StreamedPayload(8_000_000, read_and_reload), b"last"]
        )
    assert refusal.value.uncertain_count == 0
    assert drain_node(cluster) == dict(zip(refusal.value.accepted, [b"first"], strict=True))


def raise_read_error(_count=None):
    raise LookupError("the payload source failed")


@pytest.mark.parametrize("fails_in", ["iterable", "read"])
def test_exception_from_the_payloads_lists_the_accepted_ids(cluster, fails_in):
    cluster.write_chain_scenario("a").start_nodes()
    payloads = [bytes(FRAME_SIZE), b"one", b"two"]

    def generate_payloads():
        yield from payloads
        yield raise_read_error() if fails_in == "iterable" else StreamedPayload(5_000_000, raise_read_error)

    with pytest.raises(LookupError, match="3 accepted") as failure:
        cluster.call_client("a", lambda client: client.send_batch(DESTINATION, generate_payloads()))
    assert failure.value.uncertain_count == 0
    assert drain_node(cluster) == dict(zip(failure.value.accepted, payloads, strict=True))


def test_each_call_has_its_own_outcome_when_the_connection_drops(cluster):
    cluster.write_chain_scenario("a", defaults={"buffer": "2 MB"}).start_nodes()

    async def send_until_killed(client):
        is_waiting = asyncio.Event()
        client.on_waiting = lambda _: is_waiting.set()
        batch = client.send_batch(DESTINATION, [bytes(FRAME_SIZE)] * 3)
        outcomes = asyncio.gather(batch, client.send(DESTINATION, b"queued"), return_exceptions=True)
        await is_waiting.wait()
        cluster.kill_node("a")
        return await outcomes

    batch_error, single_error = cluster.call_client("a", send_until_killed)
    assert type(batch_error) is type(single_error) is Disconnected
    assert (batch_error.uncertain_count, single_error.uncertain_count, single_error.accepted) == (2, 1, [])
    assert list(drain_node(cluster.start_nodes())) == batch_error.accepted != []


async def test_cancellation_reports_the_outcome(cluster):
    cluster.write_chain_scenario("a", defaults={"buffer": "10 kB"}).start_nodes()
    async with connect(cluster.get_state_directory("a")) as client:
        sending = asyncio.create_task(client.send_batch(DESTINATION, [bytes(6000)] * 2))
        await asyncio.sleep(0)
        client.cancel_sends()
        with pytest.raises(Refused) as refusal:
            await sending
        assert (len(refusal.value.accepted), refusal.value.uncertain_count) == (1, 0)

        with pytest.raises(TimeoutError) as timeout:
            async with asyncio.timeout(0.05):
                await client.send_batch(DESTINATION, [bytes(6000)] * 2)
        assert (timeout.value.__cause__.accepted, timeout.value.__cause__.uncertain_count) == ([], 2)
