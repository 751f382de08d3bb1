"""The files that `dtnd deploy` generates. No test here starts a deployment."""

import json
import re
import shutil
import sys
import tarfile
import tomllib
from importlib.metadata import requires
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from dtnd.errors import UserError
from dtnd.scenario.load import load
from dtnd.testbed.deploy.compose import build_compose_files, write_compose
from dtnd.testbed.deploy.gather import gather_results
from dtnd.testbed.deploy.hosts import write_hosts
from dtnd.testbed.deploy.tree import read_tree
from tests.testbed.deploy.docker_support import check_cli, require_program, run_command

ROOT = Path(__file__).parents[3]
REQUIREMENTS_PATH = ROOT / "compose" / "requirements.txt"
NODE_NAMES = "base", "sat0", "sat1", "rover1", "rover2"
ADDRESSES = {f"nodes.{name}.address": f"192.0.2.{n}" for n, name in enumerate(NODE_NAMES, 1)}
OPEN_LINKS = {"links.0.open": True, "links.2.open": True}


def build_services(network):
    return yaml.safe_load(build_compose_files(network)["compose.yaml"])["services"]


def test_the_committed_compose_files_match_the_generated_ones():
    committed = read_tree(ROOT / "compose", "compose")
    committed |= {name: (ROOT / name).read_bytes() for name in ("compose.yaml", ".dockerignore")}
    assert committed == build_compose_files(load("earth-mars")), "run: dtnd deploy compose earth-mars --out ."


def test_the_package_copy_in_a_deployment_writes_the_same_deployment(tmp_path):
    original, copy = tmp_path / "original", tmp_path / "copy"
    write_compose(load("earth-mars"), original)
    shutil.move(original / "compose", tmp_path / "expected")
    (original / "dtnd" / "contact-plans").symlink_to(ROOT / "contact-plans")
    check_cli("deploy", "compose", "earth-mars", "--out", copy, cwd=original)
    assert read_tree(copy / "compose") == read_tree(tmp_path / "expected") == read_tree(ROOT / "compose")


# File provisioning requires the classic schema.
@pytest.mark.filterwarnings("ignore:Prefer using dashboardv2")
def test_the_committed_dashboard_matches_the_generated_one():
    from dtnd.testbed.deploy import dashboard

    assert dashboard.DASHBOARD_PATH.read_text() == dashboard.build_dashboard(), (
        "run: python -m dtnd.testbed.deploy.dashboard"
    )


def test_node_requirements_list_every_dependency_at_its_pinned_version():
    pending = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    required_names = set()
    while pending:
        requirement = Requirement(pending.pop())
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            required_names.add(canonicalize_name(requirement.name))
            pending += requires(requirement.name) or []
    pins = {
        canonicalize_name(pin.split("==")[0]): pin for pin in (ROOT / "constraints.txt").read_text().split()
    }
    assert set(REQUIREMENTS_PATH.read_text().split()) == {pins[name] for name in required_names}


@pytest.mark.slow
def test_every_dependency_has_a_wheel_for_a_raspberry_pi(tmp_path):
    platforms = [f"--platform=manylinux{tag}_aarch64" for tag in ("2014", "_2_26", "_2_28", "_2_31", "_2_34")]
    options = "--only-binary=:all:", "--no-deps", "--python-version=3.11", *platforms
    run_command(
        sys.executable, "-m", "pip", "download", *options, "--dest", tmp_path, "-r", REQUIREMENTS_PATH
    )
    assert len(list(tmp_path.glob("*.whl"))) == len(REQUIREMENTS_PATH.read_text().split())


def test_containers_have_minimal_privileges():
    services = build_services(load("earth-mars"))
    assert len(services) == 2 * len(NODE_NAMES) + 3
    for name, service in services.items():
        assert service["cap_drop"] == ["ALL"] and not service.get("privileged")
        assert all(port.startswith("127.0.0.1:") for port in service.get("ports", ()))
        assert not any("docker.sock" in volume for volume in service["volumes"])
        if name in NODE_NAMES:
            assert service["network_mode"] == f"service:shaper-{name}" and service["healthcheck"]["test"]
            assert not {"cap_add", "user", "devices"} & service.keys()
    for name in ("prometheus", "grafana"):
        assert re.search(r":v?\d+\.\d+\.\d+}$", services[name]["image"])


@pytest.mark.parametrize(
    ("top_level_keys", "contacts", "repeat"),
    [
        ("duration = 100", "[[10, 20]]", 100),
        ("duration = 100", "[[10, 20], [150, 160]]", 160),
        ("duration = 100\nrepeat = 30", "[[10, 20]]", 30),
        ("", "[[10, 20]]", 20),
        ("", "[{start = 10}]", None),
    ],
)
def test_a_compose_deployment_repeats_its_plan(tmp_path, top_level_keys, contacts, repeat):
    path = tmp_path / "plan.toml"
    path.write_text(
        f'{top_level_keys}\n[nodes.a]\n[nodes.b]\n[[links]]\nbetween = ["a", "b"]\ncontacts = {contacts}'
    )
    write_compose(load(path), tmp_path)
    assert load(tmp_path / "compose" / "scenario.toml").scenario.repeat == repeat


def test_reserved_and_invalid_node_names_get_distinct_service_names(tmp_path):
    names = ["grafana", "Mars", "mars", "火星", "shaper-mars", "no", "7", "a.b"]
    path = tmp_path / "My plan.toml"
    path.write_text("".join(f'[nodes."{name}"]\n' for name in names), encoding="utf-8")
    services = build_services(load(path))
    assert len(services) == 2 * len(names) + 3
    assert all(re.fullmatch(r"[a-z0-9-]+", name) for name in services)
    assert [service["command"][-1] for service in services.values() if service.get("init")] == names


def test_a_node_may_run_its_own_image():
    node_keys = {"image": "ion:4", "command": ["sh", "-c", 'echo "$HOME": #'], "implementation": "ion"}
    network = load("earth-mars", {"nodes.sat0": node_keys} | OPEN_LINKS)
    node = build_services(network)["sat0"]
    assert (node["image"], node["command"][2]) == ("ion:4", 'echo "$$HOME": #')
    targets = json.loads(build_compose_files(network)["compose/prometheus/targets.json"])
    assert [target["labels"]["job"] for target in targets if target["labels"]["node"] == "sat0"] == [
        "dtnd-shaper"
    ]
    with pytest.raises(UserError, match="set open = true on the link with 'base'"):
        build_compose_files(load("earth-mars", {"nodes.sat0": node_keys}))
    with pytest.raises(UserError, match=r"nodes\.sat0\.image: missing"):
        build_compose_files(load("earth-mars", {"nodes.sat0.implementation": "ion"} | OPEN_LINKS))


def test_a_plugin_module_is_copied_into_the_deployment(tmp_path, monkeypatch):
    (tmp_path / "user_router.py").write_text("from dtnd.agent.routing.cgr import Cgr\nclass Mine(Cgr): ...\n")
    monkeypatch.syspath_prepend(tmp_path)
    network = load("earth-mars", {"defaults.router": "user_router:Mine"} | ADDRESSES)
    assert b"class Mine" in build_compose_files(network)["compose/modules/user_router.py"]
    write_hosts(network, tmp_path / "out")
    with tarfile.open(tmp_path / "out" / "files" / "dtnd.tar") as tar:
        assert {"user_router.py", "dtnd/daemon/node.py"} <= set(tar.getnames())


def test_user_files_are_not_overwritten(tmp_path):
    (tmp_path / "compose.yaml").write_text("services: {}")
    with pytest.raises(UserError, match=r"would overwrite compose\.yaml"):
        write_compose(load("earth-mars"), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["compose.yaml"]


def test_hosts_require_distinct_non_loopback_addresses(tmp_path):
    with pytest.raises(UserError, match=r"--set nodes\.base\.address="):
        write_hosts(load("earth-mars"), tmp_path)
    with pytest.raises(UserError, match="'base' is at"):
        write_hosts(load("earth-mars", ADDRESSES | {"nodes.sat1.address": "192.0.2.1"}), tmp_path)


def test_rewriting_hosts_keeps_keys_and_resets_time_zero_only_if_the_speed_changes(tmp_path):
    write_hosts(load("earth-mars", ADDRESSES | {"start": "2027-01-02T12:00:00Z"}), tmp_path)
    keys = read_tree(tmp_path / "keys")
    assert keys["base/sat0.key"] == keys["sat0/base.key"] != keys["base/sat1.key"]
    assert not any(path.stat().st_mode & 0o077 for path in (tmp_path / "keys").rglob("*"))
    write_hosts(load("earth-mars", ADDRESSES | {"defaults.buffer": "8 MB"}), tmp_path)
    assert (tmp_path / "start").read_text().startswith("2027-01-02T12:00:00")
    write_hosts(load("earth-mars", ADDRESSES | {"speed": 1}), tmp_path)
    assert not (tmp_path / "start").exists() and read_tree(tmp_path / "keys") == keys
    targets = json.loads((tmp_path / "prometheus" / "targets.json").read_text())
    assert [target["targets"] for target in targets[:2]] == [["192.0.2.1:9113"], ["192.0.2.1:9114"]]


def test_gather_rejects_a_directory_without_a_deployment(tmp_path):
    with pytest.raises(UserError, match="contains no deployment"):
        gather_results(tmp_path, [])


def test_the_prometheus_configuration_is_valid_and_its_alerts_fire(tmp_path):
    require_program("promtool")
    directory = ROOT / "compose" / "prometheus"
    run_command("promtool", "check", "config", directory / "prometheus.yml")
    series = {
        'dtnd_congestion_state{node="stuck",state="C"}': "1x60",
        'dtnd_congestion_state{node="passing",state="C"}': "1x10 0x50",
        'dtnd_buffer_used_bytes{node="full"}': "99x60",
        'dtnd_buffer_capacity_bytes{node="full"}': "100x60",
    }
    for node, late_step in (("late", 2), ("timely", 0)):
        for name, step in (("late_packets", late_step), ("packets", 100), ("overruns", 0)):
            series[f'dtnd_shaper_{name}_total{{node="{node}"}}'] = f"0+{step}x60"
    firing = [("NodeStaysCongested", "stuck"), ("NodeStaysCongested", "full"), ("ShaperRunsLate", "late")]
    expected = {
        "expr": 'count by (alertname, node) (ALERTS{alertstate="firing"})',
        "eval_time": "6m",
        "exp_samples": [
            {"labels": f'{{alertname="{alert}",node="{node}"}}', "value": 1} for alert, node in firing
        ],
    }
    inputs = [{"series": name, "values": values} for name, values in series.items()]
    rule_test = {"interval": "10s", "input_series": inputs, "promql_expr_test": [expected]}
    rules = {
        "rule_files": [str(directory / "alerts.yml")],
        "evaluation_interval": "10s",
        "tests": [rule_test],
    }
    (tmp_path / "test.yml").write_text(json.dumps(rules))
    run_command("promtool", "test", "rules", tmp_path / "test.yml")
