"""The names that the manual of commit a00a98b shows still exist, and its example programs run unchanged."""

import json
import pkgutil
import subprocess
import sys
import tomllib
from dataclasses import fields
from inspect import signature
from operator import attrgetter
from pathlib import Path

import pytest
import typer

import dtnd
from dtnd.agent.congestion.controller import Controller
from dtnd.agent.routing.next_hop import NextHopRouter
from dtnd.agent.routing.router import Router
from dtnd.scenario.load import load
from tests.support import run_cli

NAMES_BY_MODULE = {
    "dtnd": "connect simulate Summary",
    "dtnd.errors": "UserError",
    "dtnd.daemon.client": "Refused Disconnected",
    "dtnd.agent.routing.next_hop": "NextHopRouter NextHopSettings",
    "dtnd.agent.hearsay": "MARKS STATES",
    "dtnd.agent.bundle": "Flow",
    "dtnd.scenario.model": "Table Seconds Bytes Share",
    "dtnd.testbed.run": "run",
    "dtnd.testbed.places": "Place",
    "dtnd.testbed.places.local": "PLACE",
    "dtnd.testbed.places.netns": "PLACE",
    "dtnd.testbed.places.docker": "PLACE",
    "dtnd.testbed.deploy.dashboard": "",
}
FUNCTION_PARAMETERS = {
    "dtnd:simulate": "scenario seed overrides",
    "dtnd.scenario.load:load": "scenario overrides",
    "dtnd.testbed.run:run": "network place",
}
ALGORITHM_HOOKS = {
    "setup": "",
    "tell": "neighbour body",
    "save": "",
    "restore": "saved",
    "on_contact": "neighbour now",
    "on_contact_end": "neighbour now",
    "on_greeting": "neighbour now",
    "on_state": "neighbour body now",
    "on_message": "neighbour message now",
    "on_stored": "bundles sender now",
    "on_removed": "bundles reason now",
    "on_duplicate": "held copy sender now",
    "on_renoted": "bundle",
    "on_send": "transfer now",
    "on_outcome": "transfer now",
}
ROUTER_HOOKS = {"forwards": "bundle neighbour now", "reconsider": "neighbour", "candidates": "neighbour"}
CONTROLLER_HOOKS = {
    "admit": "bundle now",
    "permit": "bundles transfer now",
    "order": "bundles neighbour",
    "allowance": "bundle now",
    "spills": "best now",
    "follows": "bundle route best now",
    "precedence": "bundle neighbour now",
    "wants_receipts": "",
    "room": "now",
    "q_values": "",
}
NODE_METHODS = {
    "droppable": "",
    "drop": "bundles reason now",
    "make_room": "size victims reason now",
    "migrate": "bundles neighbour",
    "renote": "bundle note",
    "timers.set": "name time callback",
    "router.retry": "neighbour",
}
CLIENT_METHODS = {
    "send": "eid data lifetime",
    "send_batch": "eid payloads lifetime",
    "send_file": "eid path lifetime",
    "receive": "service count",
    "receive_batches": "service count",
    "receive_files": "service folder count",
    "acknowledge": "",
    "status": "",
    "round_trip": "node",
    "report_radio": "neighbour snr_db csi",
}
PLAN_FLAGS = "format rate delay epoch min-duration only actual set seed"
COMPARISON_FLAGS = "vary seeds first-seed seed set on episodes out json jobs dask fresh"
FLAGS_BY_COMMAND = {
    "run": "on speed seed set json out learners capture",
    "sim": "seed set json out learners",
    "compare": COMPARISON_FLAGS,
    "study": COMPARISON_FLAGS,
    "train": "seed trace links evaluate out json",
    "bound": "seed set json",
    "gather": "json out",
    "shaper": "start speed seed set kind metrics-port spare report",
    "node": "state start speed seed set keys learners capture",
    "send": "state lifetime priority report report-to hop-limit no-fragment timeout json",
    "recv": "state out count timeout json",
    "status": "state json",
    "reload": "state json",
    "rescue": "state to json",
    "ping": "state count timeout json",
    "inspect": "json",
    "perf": "size hops transport keyed seconds loss stored json",
    "plan check": f"{PLAN_FLAGS} strict json",
    "plan show": f"{PLAN_FLAGS} out node from until rows",
    "plan convert": f"{PLAN_FLAGS} to until json",
    "plan schema": "",
    "deploy compose": "out speed seed set",
    "deploy hosts": "out start speed seed set no-shapers",
}
NODE_KEYS = """buffer router congestion settings receipts accept_dropped status_reports
    ltp_port control_port tcp_port udp_port metrics_port"""
LINK_KEYS = (
    "rate delay loss transport open acknowledge queue rate_control rate_settings channel cross_traffic"
)
SCENARIO_KEYS_BY_TABLE = {
    "": "duration speed seed repeat start opportunistic",
    "defaults": NODE_KEYS,
    "nodes": f"{NODE_KEYS} id address listen implementation image command",
    "links": f"{LINK_KEYS} between from to contacts actual",
    "links.channel": "start end snr_db csi",
    "links.cross_traffic": "start end rate",
    "periodic": "length gap",
    "plan": f"{LINK_KEYS} file actual format epoch min_duration only",
    "mobility": f"{LINK_KEYS} model nodes fixed prefix area range speed pause leg map mo step",
    "traffic": "from to size interval lifetime priority start end count messages file",
    "faults": "node at action for",
}
NEXT_HOP_SETTINGS = "memory direct longest_rest"
ANT_SETTINGS = f"{NEXT_HOP_SETTINGS} no_return backward_steps k power hop_time"
SETTINGS_BY_ALGORITHM = {
    "router=cgr": "",
    "router=epidemic": "",
    "router=prophet": "equations p_encounter beta gamma time_unit typical_interval refresh",
    "router=spray-and-wait": "copies binary",
    "router=q-routing": f"{NEXT_HOP_SETTINGS} alpha",
    "router=drq-routing": f"{NEXT_HOP_SETTINGS} alpha beta",
    "router=ants": ANT_SETTINGS,
    "router=accelerated-ants": ANT_SETTINGS,
    "congestion=smart": """alpha threshold learning credit send_early spill triage purge notices fair reserve
        displace hand_over""",
    "congestion=smart-paper": """selection gamma alpha threshold contact_weight temperature gamma_min
        icn_lifetime largest_message discard_when_uncongested drop_oldest_fallback longest_period""",
    "congestion=none": "",
    "congestion=afner": "",
    "congestion=ccc": "penalty reward",
    "congestion=rrcc": "initial_limit increase decrease alpha renewal limit_deliveries",
    "congestion=sr": "pull_below longest_delay storage_weight",
}
BUILT_IN_SCENARIOS = """ants-grid earth-mars earth-mars-periodic lossy-links missed-contacts shifting-load
    shortened-contacts terrestrial terrestrial-sparse terrestrial-streets"""
SUMMARY_FIELDS = """offered offered_bytes created refused throttled delivered delivered_bytes delivery_ratio
    created_delivery_ratio relayed goodput latency_mean_s latency_median_s latency_p95_s latency_max_s dropped
    declined stored control_sent control_received actions sources nodes balanced corrupted duplicates
    unmatched"""

PROBE_PLUGIN = """
from dtnd.agent.congestion.controller import Controller

arguments = {}

class Probe(Controller):
    def on_send(self, transfer, now):
        arguments.update(controller=self, transfer=transfer)

    def on_stored(self, bundles, sender, now):
        if sender:
            arguments.update(bundle=bundles[0], neighbour=sender)
"""


@pytest.fixture
def released_examples(tmp_path):
    """Write the release's example files and programs to `tmp_path`, and return that directory."""
    fixture_path = Path(__file__).with_name("fixtures") / "released_examples.toml"
    (tmp_path / "examples").mkdir()
    for name, text in tomllib.loads(fixture_path.read_text()).items():
        (tmp_path / name).write_text(text)
    return tmp_path


def assert_leading_parameters(function, expected_names):
    """Assert that the parameters of `function` after `self` begin with the words of `expected_names`."""
    names = [name for name in signature(function).parameters if name != "self"]
    assert names[: len(expected_names.split())] == expected_names.split(), function


def run_program(directory, file_name):
    """Run a Python program in `directory` and return the lines of its standard output."""
    command = [sys.executable, file_name]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def find_properties(schema, definitions):
    """Return the keys of the tables that `schema` allows, through references, unions, arrays and maps."""
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    properties = dict(schema.get("properties", {}))
    patterns = schema.get("patternProperties", {}).values()
    for child in (
        *schema.get("anyOf", ()),
        *patterns,
        schema.get("items"),
        schema.get("additionalProperties"),
    ):
        if isinstance(child, dict):
            properties |= find_properties(child, definitions)
    return properties


@pytest.mark.parametrize("module_name", NAMES_BY_MODULE)
def test_module_exports_its_public_names(module_name):
    module = pkgutil.resolve_name(module_name)
    assert [name for name in NAMES_BY_MODULE[module_name].split() if not hasattr(module, name)] == []


@pytest.mark.parametrize("function_name", FUNCTION_PARAMETERS)
def test_function_keeps_its_parameters(function_name):
    assert_leading_parameters(pkgutil.resolve_name(function_name), FUNCTION_PARAMETERS[function_name])


def test_summary_keeps_its_fields():
    assert set(SUMMARY_FIELDS.split()) <= {field.name for field in fields(dtnd.Summary)}


@pytest.mark.parametrize(
    ("base_class", "hooks"),
    [
        (Router, ROUTER_HOOKS),
        (NextHopRouter, ROUTER_HOOKS | {"choose": "destination previous neighbours"}),
        (Controller, CONTROLLER_HOOKS),
    ],
)
def test_plugin_hooks_keep_their_parameters(base_class, hooks):
    for name, parameter_names in (ALGORITHM_HOOKS | hooks).items():
        assert list(signature(getattr(base_class, name)).parameters) == ["self", *parameter_names.split()]


def test_plugin_can_read_the_documented_attributes(released_examples, monkeypatch):
    (released_examples / "probe_plugin.py").write_text(PROBE_PLUGIN)
    monkeypatch.syspath_prepend(released_examples)
    overrides = {"defaults.router": "epidemic", "defaults.congestion": "probe_plugin:Probe"}
    dtnd.simulate("lossy-links", overrides=overrides | {"duration": "1h"})
    arguments = sys.modules.pop("probe_plugin").arguments
    attributes_by_argument = {
        "controller": """Settings settings sees_every_arrival doubts advertises period state reward
            node.random.random node.router.replicates""",
        "neighbour": "number",
        "bundle": "size destination note.spare note.path note.marks note.marked",
        "transfer": "notes taken returned",
    }
    for name, attributes in attributes_by_argument.items():
        attrgetter(*attributes.split())(arguments[name])
    for name, parameter_names in NODE_METHODS.items():
        assert_leading_parameters(attrgetter(name)(arguments["controller"].node), parameter_names)


@pytest.mark.parametrize("command_name", FLAGS_BY_COMMAND)
def test_command_keeps_its_flags(command_name, call_main, monkeypatch):
    applications = []
    monkeypatch.setattr(typer.Typer, "__call__", lambda app, *_, **__: sys.exit(applications.append(app)))
    call_main(*command_name.split())
    command = typer.main.get_command(*applications)
    for name in command_name.split():
        command = command.commands[name]
    flags = {flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)}
    assert {f"--{name}" for name in FLAGS_BY_COMMAND[command_name].split()} <= flags


def test_scenario_schema_keeps_its_keys():
    schema = json.loads(run_cli("plan", "schema").stdout)
    for table_path, expected_keys in SCENARIO_KEYS_BY_TABLE.items():
        properties = schema["properties"]
        for name in filter(None, table_path.split(".")):
            properties = find_properties(properties[name], schema["$defs"])
        assert set(expected_keys.split()) <= properties.keys(), table_path


@pytest.mark.parametrize("assignment", SETTINGS_BY_ALGORITHM)
def test_algorithm_keeps_its_settings(assignment, call_main):
    algorithm_name = assignment.partition("=")[2]
    arguments = "sim", "chain.toml", "--set", "duration=1s", "--set", f"defaults.{assignment}"
    assert not call_main(*arguments)[0]

    def get_error(key):
        """No setting takes a list, so the error shows whether the key or its value was rejected."""
        exit_status, message = call_main(*arguments, "--set", f"defaults.settings.{algorithm_name}.{key}=[]")
        assert exit_status == 2
        return message

    assert "unknown" in get_error("no_such_key")
    assert [key for key in SETTINGS_BY_ALGORITHM[assignment].split() if "unknown" in get_error(key)] == []


@pytest.mark.parametrize("scenario_name", BUILT_IN_SCENARIOS.split())
def test_built_in_scenario_loads_as_a_network(scenario_name):
    assert type(load(scenario_name, {"duration": "10s"})).__name__ == "Network"


def test_released_plugins_give_the_released_result(released_examples):
    result = run_cli("sim", "examples/ferry.toml", "--json", cwd=released_examples)
    assert result.returncode == 0, result.stderr
    summary = json.loads(result.stdout)
    assert {key: summary[key] for key in ("offered", "delivered", "relayed")} == {
        "offered": 18,
        "delivered": 18,
        "relayed": 36,
    }


def test_released_simulation_program_runs(released_examples):
    assert len(run_program(released_examples, "simulation_program.py")) == 1


def test_released_client_programs_run(released_examples, cluster):
    cluster.write_scenario({"earth": {"id": 1}, "rover": {"id": 2}}, [("earth", "rover")]).start_nodes()
    (released_examples / "pair.toml").write_text("file contents")
    (released_examples / "got").mkdir()  # In the manual, an earlier `dtnd recv` creates it.
    bundle_id, delivery, *batch_sizes, _, report = run_program(released_examples, "client_program.py")
    assert delivery == f"{bundle_id} ipn:1.7 b'hello'"
    assert sum(map(int, batch_sizes)) == 1000
    (received_path,) = (released_examples / "got").iterdir()
    assert received_path.read_text() == "file contents"
    assert report.startswith("ipn:1.8-") and "delivery" in report

    hello_frame, response_frame = run_program(released_examples, "socket_program.py")
    assert "'op': 'hello'" in hello_frame and "'error': ''" in response_frame
    assert list(cluster.receive_bundles("rover", 9, 1).values()) == [b"hello"]

    async def check_client(client):
        for name, parameter_names in CLIENT_METHODS.items():
            assert_leading_parameters(getattr(client, name), parameter_names)
        options = {
            "priority": "urgent",
            "timeout": 20,
            "hop_limit": 5,
            "fragment": False,
            "source_service": 3,
        }
        return await client.send("ipn:2.9", b"", report=["deletion"], report_to="ipn:1.0", **options)

    assert cluster.call_client("earth", check_client).startswith("ipn:1.3-")
