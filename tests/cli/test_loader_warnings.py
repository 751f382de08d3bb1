"""The plan loader's warnings appear in every output that contains results."""

import json
from pathlib import Path

import pytest

from dtnd.testbed.deploy.scenario_file import read_warnings

SCENARIO = """
duration = 2
[plan]
file = "plan.txt"
format = "{}"
[[traffic]]
from = "1"
to = "2"
size = 100
interval = 1
count = 1
"""
PLANS = {
    "ccp": ("a contact 0 2 1 2 1mbit 0 10 5 =\n", "jitter is not applied"),
    "ion": ("a contact +0 +2 1 2 100000 0.5\na range +0 +2 1 2 0\n", "a confidence below 1 is not applied"),
    "haggle": ("1 2 0 2\n2 1 1 1\n", "a contact of zero length is ignored"),
}
CCSDS_FILES = {
    "nodes.json": '[{"node_id": "ipn:1", "node_label": "a"}, {"node_id": "ipn:2", "node_label": "b"}]',
    "planned_contacts.csv": "source,destination,start,end,rate,delay\na,b,0,10,100000,0\n",
    "policy.json": '[{"src": "a"}]',
}


def write_scenario(plan_format):
    """Write a scenario with a plan in `plan_format`. Return its path and the expected warning."""
    if plan_format == "ccsds":
        Path("ccsds").mkdir()
        for name, text in CCSDS_FILES.items():
            Path("ccsds", name).write_text(text)
        return "ccsds", "the link policy is not applied"
    plan, warning = PLANS[plan_format]
    Path("plan.txt").write_text(plan)
    Path("plan.toml").write_text(SCENARIO.format(plan_format))
    return "plan.toml", warning


def assert_reported(call_main, plan_format, command, summary_name):
    scenario, warning = write_scenario(plan_format)
    status, stderr = call_main(*command, scenario, "--out", "out")
    assert status == 0 and warning in stderr
    assert any(warning in text for text in json.loads(Path("out", summary_name).read_text())["warnings"])
    assert warning in Path("out/report.html").read_text()


@pytest.mark.parametrize("plan_format", [*PLANS, "ccsds"])
def test_sim_reports_loader_warnings(call_main, plan_format):
    assert_reported(call_main, plan_format, ["sim"], "summary.json")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "summary_name"),
    [(["run"], "summary.json"), (["compare", "--seeds=1", "--jobs=1"], "comparison.json")],
)
def test_run_and_compare_report_loader_warnings(call_main, command, summary_name):
    assert_reported(call_main, "ccp", command, summary_name)


def test_a_deployment_keeps_the_warnings_for_gather(call_main):
    scenario, warning = write_scenario("ccp")
    assert call_main("deploy", "compose", scenario, "--out", "out")[0] == 0
    assert any(warning in text for text in read_warnings(Path("out/compose/scenario.toml")))
