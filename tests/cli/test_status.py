import subprocess
import sys


def test_the_text_status_does_not_import_numpy(cluster):
    cluster.write_chain_scenario("a").start_nodes()
    state_directory = cluster.get_state_directory("a")
    command = [sys.executable, "-X", "importtime", "-m", "dtnd", "status", "--state", state_directory]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    imported_modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "smart, state NC (Non-Congested)" in result.stdout
    assert "dtnd.study.formatting" in imported_modules
    assert "numpy" not in imported_modules
