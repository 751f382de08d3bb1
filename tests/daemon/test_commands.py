"""End-to-end tests of the send, recv, status, ping, inspect and perf commands."""

import json
import random
import resource
from hashlib import sha256

import pytest

from tests.support import run_cli, wait_until


def test_files_and_standard_input_cross_a_relay(cluster, tmp_path):
    cluster.write_chain_scenario("abc").start_nodes()
    (tmp_path / "one").write_bytes(bytes(range(256)) * 900)
    (tmp_path / "empty").touch()
    files = tmp_path / "one", "-", tmp_path / "empty"
    assert (
        run_cli(
            "send", "--state", cluster.get_state_directory("a"), "ipn:3.4", *files, input="typed"
        ).returncode
        == 0
    )
    output_directory = tmp_path / "new" / "out"
    recv_arguments = "recv", "--state", cluster.get_state_directory("c"), 4, "--out", output_directory
    assert (
        json.loads(run_cli(*recv_arguments, "--count", 2, "--timeout", 60, "--json").stdout)["received"] == 2
    )
    assert run_cli(*recv_arguments, "--count", 1, "--timeout", 60).returncode == 0
    assert [path.read_bytes() for path in sorted(output_directory.iterdir())] == [
        files[0].read_bytes(),
        b"typed",
        b"",
    ]
    timed_out = run_cli(*recv_arguments, "--count", 1, "--timeout", 0.1)
    assert timed_out.returncode == 1 and "timed out" in timed_out.stderr
    ping = json.loads(
        run_cli("ping", "--state", cluster.get_state_directory("a"), "ipn:3.0", "--count", 1, "--json").stdout
    )
    assert ping["received"] == 1 and ping["round_trip_s"] > 0
    status_text = run_cli("status", "--state", cluster.get_state_directory("b")).stdout
    assert "c (ipn:3)" in status_text and "smart, state NC (Non-Congested)" in status_text


def test_a_bundle_is_retained_when_its_file_cannot_be_written(cluster, tmp_path):
    cluster.write_chain_scenario("a").start_nodes()
    state, output_directory = cluster.get_state_directory("a"), tmp_path / "out"
    run_cli("send", "--state", state, "ipn:1.1", "-", input="x" * 5000)
    recv_arguments = "recv", "--state", state, 1, "--out", output_directory, "--count", 1
    failed = run_cli(
        *recv_arguments, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    )
    assert failed.returncode == 2 and "Traceback" not in failed.stderr
    assert not list(output_directory.iterdir())
    assert run_cli(*recv_arguments).returncode == 0
    assert [path.stat().st_size for path in output_directory.iterdir()] == [5000]


def test_a_missing_file_aborts_the_batch(cluster):
    cluster.write_chain_scenario().start_nodes("a")
    result = run_cli(
        "send", "--state", cluster.get_state_directory("a"), "ipn:2.1", cluster.scenario_path, "missing.txt"
    )
    assert (result.returncode, result.stderr) == (2, "dtnd: missing.txt: No such file or directory\n")
    assert cluster.run_status_command("a")["buffer"]["bundles"] == 0


@pytest.mark.slow
def test_a_200_megabyte_file_is_delivered_with_default_settings(cluster, tmp_path):
    cluster.write_chain_scenario("abc").start_nodes()
    data = random.Random(1).randbytes(1_000_003) * 200
    (tmp_path / "big").write_bytes(data)
    assert (
        run_cli("send", "--state", cluster.get_state_directory("a"), "ipn:3.1", tmp_path / "big").returncode
        == 0
    )
    assert (
        run_cli(
            "recv", "--state", cluster.get_state_directory("c"), 1, "--out", tmp_path / "out", "--count", 1
        ).returncode
        == 0
    )
    assert [sha256(path.read_bytes()).digest() for path in (tmp_path / "out").iterdir()] == [
        sha256(data).digest()
    ]
    wait_until(lambda: not cluster.run_status_command("a")["buffer"]["bundles"])


def test_inspect_matches_the_manifest_and_rejects_a_truncated_bundle(shared_directory, tmp_path):
    directory = shared_directory / "data" / "wire"
    entry = json.loads((directory / "manifest.json").read_text())["captures"]["ion-ltp.pcap"]["bundles"][0]
    fields = json.loads(run_cli("inspect", directory / entry["file"], "--json").stdout)
    keys = ["source", "destination", "creation_time_ms", "sequence", "lifetime_ms"]
    keys += ["payload_length", "payload_sha256"]
    assert [fields[key] for key in keys] == [entry[key] for key in keys]
    assert len(fields["blocks"]) == len(entry["extension_blocks"]) + 1
    (tmp_path / "truncated").write_bytes((directory / entry["file"]).read_bytes()[:100])
    result = run_cli("inspect", tmp_path / "truncated")
    assert result.returncode == 2 and "ends at byte 100" in result.stderr


def test_perf_rates_match_the_bundle_count():
    fields = json.loads(run_cli("perf", "--size", "2kB", "--hops", 2, "--seconds", 0.05, "--json").stdout)
    assert fields["bundles"] > 0
    assert fields["bundles_per_s"] == pytest.approx(fields["bundles"] / fields["seconds"])
    assert fields["mbit_per_s"] == pytest.approx(fields["bundles_per_s"] * 0.016)
