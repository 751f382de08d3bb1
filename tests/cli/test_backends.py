"""A backend rejects what it cannot model, and a comparison rejects variants that cannot differ."""

import shlex
from itertools import pairwise

import pytest

import dtnd
from dtnd.backends import check_backend
from dtnd.errors import UserError
from dtnd.scenario import model
from dtnd.scenario.load import load, parse_overrides
from dtnd.study.compare.experiment import Experiment, parse_vary
from dtnd.study.compare.validation import validate_cases
from dtnd.study.compare.workers import Workers
from dtnd.testbed.deploy.roles import check_containers

FAULT = 'faults=[{node="sat0",at=1,action="kill"}]'
CROSS_TRAFFIC = 'links.0.cross_traffic=[{rate="1 Mbit/s"}]'
COMMANDS = {
    "sim": ["sim"],
    "local": ["run"],
    "docker": ["run", "--on=docker"],
    "compose": ["deploy", "compose", "--out=out"],
    "hosts": ["deploy", "hosts", "--out=out"],
    "unshaped-hosts": ["deploy", "hosts", "--no-shapers", "--out=out"],
}


def parse_recommendation(message):
    """Return the arguments of the `dtnd` command that ends the error `message`."""
    return shlex.split(message[message.rindex(": dtnd ") + 2 :])[1:]


@pytest.mark.parametrize(
    ("backend", "assignments", "expected_backend"),
    [
        ("sim", ["links.0.transport=tcp-reno"], "netns"),
        ("sim", ["links.0.rate_control=ensemble"], "local"),
        ("sim", ["links.0.rate_control=ensemble", "links.1.transport=tcp-bbr"], "netns"),
        ("sim", [CROSS_TRAFFIC], "local"),
        ("sim", ["links.0.channel=[{snr_db=3,csi=0.5}]"], "local"),
        ("sim", ["links.0.queue=10 kB"], "local"),
        ("sim", ["nodes.sat0.implementation=ion"], "docker"),
        ("sim", ["nodes.sat0.image=mine:1"], "docker"),
        ("sim", ['nodes.sat0.command=["sleep","1"]'], "docker"),
        ("local", ["links.0.transport=tcp-cubic"], "netns"),
        ("local", ["nodes.sat0.implementation=hdtn"], "docker"),
        ("local", ["traffic.0.size=3GB"], "sim"),
        ("docker", ["links.0.rate_settings.trace=traces", "links.0.rate_control=ensemble"], "local"),
        ("compose", [FAULT], "sim"),
        ("hosts", [FAULT], "sim"),
        ("hosts", ["nodes.sat0.image=mine:1"], "docker"),
        ("unshaped-hosts", [CROSS_TRAFFIC], "local"),
        ("unshaped-hosts", ["links.0.actual=[]"], "sim"),
    ],
)
def test_the_error_names_the_key_and_a_command_that_accepts_it(
    call_main, tmp_path, backend, assignments, expected_backend
):
    status, stderr = call_main(*COMMANDS[backend], "earth-mars", *(f"--set={text}" for text in assignments))
    assert (status, stderr.count("\n")) == (2, 1) and not (tmp_path / "out").exists()
    assert f"earth-mars: {assignments[0].partition('=')[0]}: " in stderr
    arguments = parse_recommendation(stderr)
    assert (
        arguments[0] if arguments[0] == "sim" else arguments[arguments.index("--on") + 1]
    ) == expected_backend
    network = load(
        arguments[1], parse_overrides(value for flag, value in pairwise(arguments) if flag == "--set")
    )
    check_backend(network, expected_backend)
    network.check_tcp_links(network.tcp_pairs)
    if expected_backend == "docker":
        check_containers(network, len(network.nodes))


def test_every_link_and_node_key_has_been_classified():
    """A new key needs a decision in `dtnd.backends` and in `dtnd.study.compare.variants`."""
    modelled = {
        "acknowledge",
        "buffer",
        "router",
        "congestion",
        "settings",
        "receipts",
        "accept_dropped",
        "id",
    }
    irrelevant = {"open", "status_reports", "address", "listen"}
    irrelevant |= {f"{name}_port" for name in ("ltp", "tcp", "udp", "control", "metrics")}
    restricted = {"transport", "queue", "rate_control", "rate_settings", "channel", "cross_traffic"}
    restricted |= {"implementation", "image", "command"}
    assert {
        *model.TransportSettings.model_fields,
        *model.Node.model_fields,
    } == modelled | irrelevant | restricted


def test_the_simulator_accepts_modelled_and_irrelevant_keys():
    overrides = {"links.0.rate_control": "planned", "links.1.open": True, "defaults.ltp_port": 9, "speed": 3}
    assert dtnd.simulate("earth-mars", overrides=overrides) == dtnd.simulate("earth-mars")
    check_backend(load("earth-mars", {"links.0.transport": "udp"}), "sim")


@pytest.mark.parametrize(
    ("scenario", "overrides", "expected"),
    [
        ("terrestrial", {"duration": 60, "mobility.transport": "tcp-bbr"}, r"mobility\.transport"),
        ("earth-mars", {"links.0.rate_control": "plan"}, "did you mean 'planned'"),
        ("earth-mars", {"nodes.base.implementation": "ion"}, r"change traffic\.0\.from and use"),
    ],
)
def test_the_python_api_rejects_unsupported_keys(scenario, overrides, expected):
    with pytest.raises(UserError, match=expected):
        dtnd.simulate(scenario, overrides=overrides)


def test_a_comparison_recommends_its_own_command_line(call_main):
    arguments = ["compare", "earth-mars", "--vary", "links.0.transport=ltp,tcp-reno,tcp-bbr"]
    status, stderr = call_main(*arguments, "--jobs", 1, "--on=sim")
    assert status == 2
    assert parse_recommendation(stderr) == [*arguments, "--on", "netns", "--set", "speed=1"]


def validate_variants(*assignments, backend="sim", **keys):
    """Validate an earth-mars comparison with the `--vary` `assignments`."""
    experiment = Experiment(title="t", scenario="earth-mars", seeds=2, vary=parse_vary(assignments), **keys)
    return validate_cases(experiment, backend, Workers(), ["compare"])[0]


@pytest.mark.parametrize(
    "assignments",
    [
        ["speed=1,2"],
        ["defaults.ltp_port=1,2"],
        ["links.0.open=true,false"],
        ["defaults.buffer=1MB,2MB,1000kB"],
        ["defaults.settings.prophet.beta=0.1,0.2"],
        ["defaults.accept_dropped=true,false"],
        ["traffic.0.count=10000,20000"],
        ["periodic={length=1,gap=1},{length=2,gap=2}"],
        ['faults=[],[{node="base",at="1d",action="kill"}]'],
        ["defaults.router=cgr,epidemic", "defaults.status_reports=0,1"],
    ],
)
def test_variants_that_cannot_differ_are_rejected(assignments):
    with pytest.raises(
        UserError, match=f"{assignments[-1].partition('=')[0]}: the variants .* cannot differ"
    ):
        validate_variants(*assignments)


def test_a_varied_key_that_affects_any_case_is_accepted():
    assert validate_variants("defaults.router=cgr,prophet", "defaults.settings.prophet.beta=0.1,0.2")
    assert validate_variants("links.0.transport=ltp,udp")
    assert validate_variants("speed=100,200", backend="local")
    with pytest.raises(UserError, match="command: dtnd compare --on local"):
        validate_variants("speed=100,200")
    with pytest.raises(UserError, match="cannot differ"):
        validate_variants("defaults.ltp_port=1,2", backend="local")


def test_identical_named_cases_and_episodes_without_a_learner_are_rejected():
    with pytest.raises(UserError, match="case: the variants a and b cannot differ"):
        validate_variants(cases=[{"name": "a"}, {"name": "b", "set": {"defaults.router": "cgr"}}])
    with pytest.raises(UserError, match="episodes cannot differ"):
        validate_variants(episodes=2, set={"defaults.congestion": "none"})
