import subprocess
from pathlib import Path

from tests.support import DTND, run_cli


def test_recv_reconnects_after_the_node_restarts(cluster, tmp_path):
    cluster.write_chain_scenario("a").start_nodes()
    arguments = "--state", cluster.get_state_directory("a"), "1", "--out", tmp_path / "out"
    command = [*DTND, "recv", *arguments, "--count", "2", "--timeout", "60"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        cluster.send_payloads("a", "ipn:1.1", [b"before"])
        first_path = process.stdout.readline()
        cluster.stop_node("a")
        cluster.start_nodes()
        cluster.send_payloads("a", "ipn:1.1", [b"after"])
        paths = (first_path + process.stdout.read()).splitlines()
    assert process.returncode == 0
    assert [Path(path).read_bytes() for path in paths] == [b"before", b"after"]


def test_recv_fails_if_no_node_is_running(tmp_path):
    result = run_cli("recv", "--state", tmp_path, 1, "--out", tmp_path / "out")
    assert result.returncode == 2 and "no node is running there" in result.stderr
