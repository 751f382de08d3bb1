"""Oversized input is rejected with one message and exit status 2, before it is expanded."""

import tracemalloc
from itertools import islice
from pathlib import Path

import pytest

import dtnd
from dtnd.errors import UserError
from dtnd.scenario.limits import check_run_size
from dtnd.scenario.load import load
from dtnd.scenario.traffic import iter_messages
from dtnd.sim.simulator import iter_network_changes

NESTED = "[" * 3000 + "]" * 3000
LONG_KEY = ".".join("a" * 30_000)
SHORT_REPEAT = ["repeat=1ms", "links.0.contacts=[[0,0.0005]]", "duration=1d"]
PERIODIC = ["links.0.contacts=periodic", "links.1.contacts=periodic", "periodic={length=1e-4,gap=1e-4}"]
LISTED_MESSAGE = 'traffic=[{messages=[[0,"m","a","c","5 GB"]]}]'


def assert_rejected(result, expected):
    status, stderr = result
    assert (status, stderr.count("\n")) == (2, 1) and len(stderr) < 500
    assert expected in stderr


@pytest.mark.parametrize(
    "command", [["sim"], ["run"], ["bound"], ["compare", "--jobs=1"]], ids=lambda command: command[0]
)
@pytest.mark.parametrize(
    ("assignments", "expected"),
    [
        (["repeat=1e-9", "links.0.contacts=[[0,5e-10]]"], "repeat: 1e-09 s is below"),
        (["traffic.0.size=5GB", "defaults.buffer=unlimited"], "traffic.0.size: 5 GB is above"),
        ([LISTED_MESSAGE], "traffic.0.size: 5 GB is above"),
        (["traffic.0.interval=1e-9"], "traffic.0.interval: a mean of 1e-09 s"),
        (["traffic.0.interval=1e-5"], "traffic.0: the run would offer 3.6e+08 messages"),
        (["traffic.0.interval=0", "traffic.0.count=1000000000000"], "traffic.0.interval"),
        (["duration=1e18"], "duration: 1e+18 s is above"),
        (["traffic.0.interval=[0,1e-300]", "traffic.0.start=1"], "traffic.0.interval"),
        (["traffic.0.interval=[0,1e-17]", "traffic.0.start=1", "traffic.0.end=1.0000000001"], "interval"),
        (PERIODIC, "periodic: more than 5,000,000"),
        ([f"seed={NESTED}"], "--set seed: lists or tables are nested too deeply"),
        (["defaults.settings.X.y=" + "[" * 100 + "]" * 100], "nested too deeply"),
        (["seed=" + "9" * 5000], "--set seed: an integer has more than 256 bits"),
        (["seed=0x" + "f" * 5000], "--set seed: an integer has more than 256 bits"),
        ([f"seed={{{LONG_KEY}=1}}"], "more than 32 parts"),
        (['mobility={model="grid",nodes=2,range=1e300}'], "mobility.range: 1e+300 is above"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_oversized_scenario_is_rejected(call_main, command, assignments, expected):
    assert_rejected(call_main(*command, "chain.toml", *(f"--set={text}" for text in assignments)), expected)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["sim", "chain.toml", "--set", f"{LONG_KEY}=1"], "more than 32 parts"),
        (["compare", "chain.toml", "--set", f"{LONG_KEY}=1", "--jobs=1"], "more than 32 parts"),
        (["compare", "chain.toml", "--vary", f"speed=1,{NESTED}"], "--vary speed: lists or tables"),
        (["study", "rate-control", "--seeds", 10**30], "more than 100,000 runs"),
        (["sim", "chain.toml", "--learners", "/dev/zero"], "a device"),
        (
            [
                "sim",
                "chain.toml",
                "--set=defaults.router=prophet",
                "--set=defaults.settings.prophet.refresh=1us",
            ],
            "settings.prophet.refresh",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_oversized_option_is_rejected(call_main, arguments, expected):
    assert_rejected(call_main(*arguments), expected)


@pytest.mark.parametrize("command", ["sim", "study"])
@pytest.mark.parametrize(
    "text",
    [f"{LONG_KEY}=1", f"[{LONG_KEY}]", " . ".join(['"a.b"', "'c'"] * 10_000) + "=1"],
    ids=["key", "header", "quoted"],
)
def test_a_long_dotted_key_in_a_file_is_rejected(call_main, command, text):
    Path("key.toml").write_text(f"\n{text}")
    assert_rejected(call_main(command, "key.toml"), "key.toml: line 2: a dotted key has more than 32 parts")


@pytest.mark.parametrize("command", [["sim"], ["run"], ["compare", "--jobs=1"]])
def test_too_many_plan_repetitions_are_rejected(call_main, command):
    result = call_main(*command, "chain.toml", *(f"--set={text}" for text in SHORT_REPEAT))
    assert_rejected(result, "repeat: 0.001 s gives 8.64e+07 repetitions")


def test_the_python_api_has_the_same_limits():
    with pytest.raises(UserError, match="the limit is 50,000,000"):
        dtnd.simulate("earth-mars", overrides={"traffic.0.interval": 1e-4})


def test_large_legitimate_scenarios_are_accepted():
    check_run_size(load("earth-mars", {"duration": "30d", "repeat": "12h", "traffic.0.interval": 0.1}))
    burst = load("earth-mars", {"traffic.0.interval": 1e-9, "traffic.0.count": 1000})
    assert len(list(iter_messages(burst))) == 1000


@pytest.mark.parametrize("duration", [None, "1000w"])
def test_a_long_lived_node_has_no_limit_on_totals(duration):
    network = load("earth-mars", {"duration": duration, "repeat": "12h", "traffic.0.interval": "1ms"})
    assert next(islice(iter_messages(network), 1000, None)).time == 1


def test_repetitions_are_not_expanded_in_memory():
    links = [{"between": ["base", "sat0"], "contacts": [[0, 0.5]]}]
    network = load("earth-mars", {"repeat": 1, "duration": 200_000, "links": links})
    tracemalloc.start()
    times = [change[0] for change in islice(iter_network_changes(network), 6)]
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert times == [0, 0, 0.5, 0.5, 1, 1] and peak_bytes < 1_000_000
