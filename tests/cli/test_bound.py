import json
import subprocess
import sys

from tests.support import run_cli

SCENARIO = """
duration = 100
nodes = { a = {}, b = {} }
links = [{ between = ["a", "b"], rate = "1 kB/s", contacts = [[10, 20]] }]
traffic = [{ from = "a", to = "b", size = 500, interval = 0, count = 50 }]
"""


def test_bound_reports_bundles_bytes_and_method(tmp_path):
    (tmp_path / "s.toml").write_text(SCENARIO)
    bound = json.loads(run_cli("bound", tmp_path / "s.toml", "--json", check=True).stdout)
    assert (bound["bundles"], bound["bytes"], bound["method"]) == (20, 10_000, "linear-programme")


def test_bound_requires_the_study_extra_and_a_report_does_not(tmp_path):
    (tmp_path / "s.toml").write_text(SCENARIO)
    code = "import sys; sys.modules.update(scipy=None, matplotlib=None); from dtnd.cli import main; main()"
    command_without_extra = [sys.executable, "-c", code]
    result = subprocess.run(
        [*command_without_extra, "bound", "s.toml"], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 2 and "dtnd[study]" in result.stderr
    summary = json.loads(
        subprocess.check_output(
            [*command_without_extra, "sim", "s.toml", "--out", "o", "--json"], cwd=tmp_path
        )
    )
    assert summary["bound"] is None and (tmp_path / "o/report.html").exists()
