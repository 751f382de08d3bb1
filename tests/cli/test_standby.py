import subprocess
import sys


def test_standby_process_imports_its_modules_and_runs_the_command():
    command = [sys.executable, "-m", "dtnd.cli.standby", "node", "--help"]
    result = subprocess.run(command, input="x", capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")
    assert "dtnd node" in result.stdout
