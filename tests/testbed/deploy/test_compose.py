"""A Compose deployment in Docker. Grafana is not started: its dashboard's queries go to Prometheus."""

import json
import re
import secrets
import time
from functools import partial
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import urlopen

import pytest

from tests.support import wait_until
from tests.testbed.deploy.docker_support import (
    ENVIRONMENT,
    POLL_INTERVAL_S,
    PROMETHEUS_IMAGE,
    check_cli,
    generate_subnet_prefix,
    read_cli_json,
    require_docker,
    require_program,
    run_command,
)

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

DELAY_S, FILE_BYTES, FILE_COUNT = 1.0, 50_000, 40
TIMEOUT_S = 90
SCENARIO = f"""
duration = "1h"
speed = 2
[nodes.earth]
[nodes.mars]
# This controller acts and learns from its first bundle, which gives those panels data.
[nodes.moon]
congestion = "smart-paper"
[[links]]
between = ["earth", "moon"]
[[links]]
between = ["earth", "mars"]
rate = "500 kbit/s"
delay = {2 * DELAY_S}
contacts = [[0, 3000]]
[[traffic]]
from = ["earth", "moon"]
to = "mars"
size = "1 kB"
interval = "1s"
"""
PROBE_SCRIPT = """
import socket, sys, time
start = time.monotonic()
try:
    socket.create_connection((sys.argv[1], 9), timeout=5)
except ConnectionRefusedError:
    print(time.monotonic() - start)
except OSError:
    print("null")
"""


class ComposeProject:
    """The deployment in `directory`, with a random project name and subnet."""

    def __init__(self, directory):
        self.directory, self.subnet = directory, generate_subnet_prefix()
        self.env = ENVIRONMENT | {
            "COMPOSE_PROJECT_NAME": f"dtnd-test-{secrets.token_hex(4)}",
            "DTND_SUBNET": self.subnet,
            "DTND_LEAD": "2",
            "DTND_PROMETHEUS_IMAGE": PROMETHEUS_IMAGE,
            "DTND_PROMETHEUS_PORT": "0",
        }

    def run_compose(self, *arguments, **options):
        return run_command(
            "docker", "compose", *arguments, cwd=self.directory, env=self.env, **options
        ).stdout

    def run_shell(self, service, script, **options):
        return self.run_compose("exec", "-T", service, "bash", "-c", script, **options)

    def start_services(self):
        self.run_compose("up", "--detach", "--wait", "earth", "mars", "moon", "prometheus")

    def fetch_status(self, node):
        """Return the status of `node`, or None if it does not respond."""
        return json.loads(
            self.run_shell(node, "dtnd status --state /state --json", expected_status=None) or "null"
        )

    def measure_round_trip(self):
        """Return the real seconds until a closed port of mars refuses earth, or None after a timeout."""
        return json.loads(
            self.run_compose("exec", "-T", "earth", "python", "-c", PROBE_SCRIPT, f"{self.subnet}.11")
        )

    def gather_summary(self):
        return read_cli_json("gather", self.directory, env=self.env)


def check_monitoring(project):
    """Assert that every dashboard query has data, and that every exported metric is valid and documented."""
    address = project.run_compose("port", "prometheus", "9090").strip()
    assert address.startswith("127.0.0.1:")

    def query_prometheus(expression):
        with urlopen(f"http://{address}/api/v1/query?{urlencode({'query': expression})}") as response:
            return [row for row in json.load(response)["data"]["result"] if row["value"][1] != "NaN"]

    wait_until(lambda: len(query_prometheus("up == 1")) == 6, TIMEOUT_S, POLL_INTERVAL_S)
    panels = json.loads((project.directory / "compose/grafana/dashboards/dtnd.json").read_text())["panels"]
    queries = [
        target["expr"].replace("$node", ".*") for panel in panels for target in panel.get("targets", ())
    ]
    assert len(queries) > 20
    for expression in queries:
        print(expression)
        wait_until(partial(query_prometheus, expression), TIMEOUT_S, POLL_INTERVAL_S)
    docs = Path(__file__).parents[3] / "docs"
    # operations.md lists the transports' gauges without their prefix.
    gauges = re.sub(r"`(\w+)`", r"`dtnd_link_\1`", (docs / "operations.md").read_text())
    documented = (docs / "reference.md").read_text() + gauges
    for port in (9113, 9114):
        script = (
            f"import urllib.request as r; print(r.urlopen('http://earth:{port}/metrics').read().decode())"
        )
        page = project.run_compose("exec", "-T", "earth", "python", "-c", script)
        run_command("promtool", "check", "metrics", input=page)
        assert [
            name for name in re.findall(r"# TYPE (dtnd_\w+)", page) if f"`{name}`" not in documented
        ] == []


def check_recovery_from_a_kill_during_a_contact(project):
    create_files = f"for n in $(seq {FILE_COUNT}); do head -c {FILE_BYTES} /dev/urandom >$n; done"
    list_digests = "sha256sum * | cut -c-64 | sort"
    sent_digests = project.run_shell(
        "earth",
        f"mkdir out && cd out && {create_files} && dtnd send --state .. ipn:2.7 * >&2 && {list_digests}",
    )
    received_bytes = wait_until(
        lambda: project.fetch_status("mars")["buffer"]["awaiting_application_bytes"],
        TIMEOUT_S,
        POLL_INTERVAL_S,
    )
    project.run_compose("kill", "mars")
    assert received_bytes < FILE_COUNT * FILE_BYTES
    project.run_compose("kill", "earth")
    project.run_compose("start", "earth", "mars")
    wait_until(lambda: project.fetch_status("mars"), TIMEOUT_S, POLL_INTERVAL_S)
    receive_command = f"dtnd recv --state /state 7 --out in --count {FILE_COUNT} --timeout 200 >&2"
    assert project.run_shell("mars", f"{receive_command} && cd in && {list_digests}") == sent_digests
    assert project.measure_round_trip() >= 2 * DELAY_S
    (neighbour,) = project.fetch_status("mars")["neighbours"]
    assert neighbour["up"] and neighbour["keyed"] and not neighbour["plan_differs"]


def check_links_close_while_a_shaper_is_down(project):
    # While the container's supervisor script is suspended, it cannot restart the shaper.
    container = project.run_compose("ps", "--quiet", "shaper-earth").strip()
    run_command("docker", "kill", "--signal", "STOP", container)
    project.run_shell("shaper-earth", "kill -KILL $(cat /proc/1/task/1/children)")
    assert project.measure_round_trip() is None
    run_command("docker", "kill", "--signal", "CONT", container)
    assert wait_until(project.measure_round_trip, TIMEOUT_S, POLL_INTERVAL_S) >= 2 * DELAY_S
    project.run_compose("kill", "shaper-earth")
    assert project.measure_round_trip() is None
    project.run_compose("restart", "shaper-earth")
    wait_until(lambda: project.fetch_status("earth"), TIMEOUT_S, POLL_INTERVAL_S)
    assert wait_until(project.measure_round_trip, TIMEOUT_S, POLL_INTERVAL_S) >= 2 * DELAY_S


def check_removal_of_a_destination_is_rejected(project, scenario_path):
    scenario_path.write_text(SCENARIO.replace("mars", "venus"))
    check_cli("deploy", "compose", scenario_path, "--out", project.directory)
    project.run_compose("down", "--remove-orphans", "--timeout", "2")
    result = run_command(
        "docker",
        "compose",
        "run",
        "--rm",
        "-T",
        "setup",
        cwd=project.directory,
        env=project.env,
        expected_status=2,
    )
    assert "keep a node 'mars' with id = 2" in result.stderr
    scenario_path.write_text(SCENARIO)
    check_cli("deploy", "compose", scenario_path, "--out", project.directory)


def test_a_compose_deployment_delivers_is_monitored_and_survives_kills_and_redeployment(tmp_path):
    require_docker()
    require_program("promtool")
    (tmp_path / "pair.toml").write_text(SCENARIO)
    check_cli("deploy", "compose", tmp_path / "pair.toml", "--out", tmp_path / "out")
    project = ComposeProject(tmp_path / "out")
    try:
        project.run_compose("build", "setup")
        project.start_services()
        time_zero = time.time() - project.fetch_status("earth")["time_s"] / 2
        assert project.run_shell(
            "earth", "id -u; grep CapEff /proc/self/status; stat -c %a keys/mars.key"
        ).split() == [*("1113", "CapEff:", "0000000000000000", "600")]
        project.run_shell("earth", "dtnd deploy compose /testbed/scenario.toml --out /state/deployment")
        check_recovery_from_a_kill_during_a_contact(project)
        check_monitoring(project)
        assert (
            time.time() - time_zero - 10
            < project.fetch_status("mars")["time_s"] / 2
            < time.time() - time_zero + 10
        )
        summary = project.gather_summary()
        assert summary["delivered"] > 0 and summary["balanced"] and not summary["corrupted"]
        check_links_close_while_a_shaper_is_down(project)

        project.run_shell("earth", "echo -n kept | dtnd send --state /state ipn:2.8 -")
        check_removal_of_a_destination_is_rejected(project, tmp_path / "pair.toml")
        project.env["DTND_SPEED"] = "1"
        project.start_services()
        status = project.fetch_status("mars")
        assert status["speed"] == 1 and status["time_s"] < time.time() - time_zero - 10
        old_record = json.loads(project.run_shell("mars", "dtnd record --state earlier/*"))
        assert old_record["tally"]["delivered"] >= summary["delivered"]
        receive_command = "dtnd recv --state /state 8 --out kept --count 1 --timeout 60 >&2 && cat kept/*"
        assert project.run_shell("mars", receive_command) == "kept"
    except BaseException:
        print(project.run_compose("logs", "--tail", "20", expected_status=None))
        raise
    finally:
        project.run_compose("down", "--volumes", "--timeout", "2")
        run_command(
            "docker",
            "rmi",
            "--no-prune",
            f"{project.env['COMPOSE_PROJECT_NAME']}-image",
            expected_status=None,
        )
