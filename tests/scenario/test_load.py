import math
import pickle
import re
import subprocess
import sys
from itertools import islice, pairwise
from pathlib import Path

import pytest

from dtnd.errors import UserError
from dtnd.scenario import save
from dtnd.scenario.load import find_built_in_scenarios, load, parse_overrides
from dtnd.scenario.model import Scenario
from dtnd.scenario.plan import Window
from dtnd.scenario.save import flatten_network, format_scenario
from dtnd.scenario.schema import format_schema
from dtnd.scenario.traffic import format_message_id, iter_messages
from dtnd.scenario.units import UNLIMITED

DOCS = Path(__file__).parents[2] / "docs"
TWO_NODES = "[nodes.a]\n[nodes.b]\n"
LINK = TWO_NODES + '[[links]]\nbetween = ["a", "b"]\n'
FLOW = '[[traffic]]\nfrom = "a"\nto = "b"\nsize = 10\n'
MOBILITY = 'duration = 60\n[mobility]\nmodel = "random-walk"\nnodes = 3\nrange = 10\n'
ION = "a range +0 +99 5 10 2\na contact +10 +20 5 10 1000\na contact +30 +40 10 5 1000\n"
TRACE = "5 CONN p0 p1 up\n9 CONN p0 p1 down\n"
FULL_SCENARIO = """
duration = "1h"
repeat = 100
start = 2027-01-02T12:00:00Z
[defaults]
buffer = "unlimited"
settings.cgr.x = 1
[nodes.a]
id = 7
address = "127.0.0.1"
[nodes.b]
buffer = "1 kB"
settings.cgr.y = 2
[nodes.c]
[[links]]
from = "a"
to = "b"
rate = "1 kB/s"
acknowledge = false
contacts = [[0, 10], {start = 5, end = 20, delay = 3, loss = 0.1}, {start = 90}]
actual = []
[[links]]
between = ["b", "c"]
[[traffic]]
from = "*"
to = ["a", "c"]
size = [1, 100]
interval = [1, 9]
priority = "urgent"
[[traffic]]
messages = [[3, "hello", "a", "b", "1 kB"]]
"""


def snapshot_network(network):
    """Return the nodes, plans, transport settings, first messages and top-level keys, for comparison."""
    return (
        list(network.nodes.items()).__repr__(),
        [
            {p: (t.windows, t.period) for p, t in plan.timelines.items()}
            for plan in (network.planned, network.actual)
        ],
        {
            pair: (settings.transport, settings.open, settings.acknowledge, settings.queue)
            for pair, settings in network.transport_settings.items()
        },
        [(m, format_message_id(network, m.number)) for m in islice(iter_messages(network), 200)],
        [getattr(network.scenario, key) for key in ("duration", "speed", "seed", "start", "opportunistic")],
    )


@pytest.fixture
def assert_round_trip(tmp_path_factory):
    """Return a function that asserts that a network is unchanged by saving and loading, and by pickling."""

    def assert_equal_after_reload(network):
        path = tmp_path_factory.mktemp("saved") / "flat.toml"
        path.write_text(format_scenario(flatten_network(network)))
        assert (
            snapshot_network(load(path))
            == snapshot_network(network)
            == snapshot_network(pickle.loads(pickle.dumps(network)))
        )
        return path

    return assert_equal_after_reload


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("duraton = 5\n" + TWO_NODES, "duraton: unknown key; did you mean 'duration'"),
        ("duration = 12h\n", "line 1.* in 'duration = 12h'.*needs quotes"),
        ("x = " + "[" * 5000, "nested too deeply"),
        ("", "nodes: there are none"),
        ("start = 2027-01-02T12:00:00\n" + TWO_NODES, "start: needs a time zone"),
        ("[nodes.a]\nbufer = 1\n", "nodes.a.bufer: unknown key; did you mean 'buffer'"),
        ('[nodes."a b"]\n', "a name has up to 63"),
        ("[nodes.a]\nid = 1\n[nodes.b]\nid = 1\n", "nodes.b.id: 'a' has id 1 too"),
        (TWO_NODES + '[links]\nbetween = ["a", "b"]\n', r"write \[\[links\]\]"),
        (TWO_NODES + '[[plan]]\nfile = "x"\n', "single brackets"),
        (
            TWO_NODES + '[[links]]\nbetween = ["a", "bb"]\n',
            "links.0: there is no node 'bb'; did you mean 'b'",
        ),
        (TWO_NODES + '[[links]]\nbetween = ["a", "a"]\n', "same node"),
        (TWO_NODES + '[[links]]\nfrom = "a"\n', "links.0: give either"),
        (LINK + "rate = 100\n", "links.0.rate: 100 needs a unit"),
        (LINK + "contacts = [0, 60]\n", r"links.0.contacts.0: 0 is not a contact"),
        (LINK + "contacts = [[60, 0]]\n", "links.0.contacts.0: it ends at 0 s"),
        (LINK + "contacts = [{start = 0, ende = 5}]\n", "ende: unknown key; did you mean 'end'"),
        (LINK + 'contacts = "often"\n', "links.0: 'often' is not a contact"),
        (LINK + 'contacts = "periodic"\n', r"links.0: .*\[periodic\] table"),
        ("repeat = 10\n" + LINK + "contacts = [[10, 20]]\n", "links.0: .*raise 'repeat'"),
        (LINK + FLOW, "traffic.0: 'interval' is missing"),
        (LINK + FLOW + "interval = 0\n", "without end"),
        (LINK + FLOW + "interval = [9, 1]\n", "traffic.0.interval: .*smaller value first"),
        (LINK + FLOW + 'file = "m.txt"\n', "have their own 'from'"),
        (LINK + '[[traffic]]\nmessages = [[0, "m", "a", "a", 1]]\n', "its own source"),
        ('[plan]\nfile = "gone.txt"\n', "gone.txt: No such file"),
        ('[plan]\nfile = "."\n', "not a regular file"),
        ('[plan]\nfiel = "x"\n', "plan.fiel: unknown key; did you mean 'file'"),
        (MOBILITY + "mo = 1\n", "'random-walk' takes no 'mo'"),
        (MOBILITY + "speed = [0, 1]\n", "minimum speed is 0"),
        (MOBILITY + "area = [20, 20]\n", "mobility: the longest leg"),
        (MOBILITY + "step = 1e-9\n", "raise 'step'"),
        (MOBILITY + "pause = 0\nleg = 1e-9\n", "longer legs"),
        (MOBILITY.replace("duration", "seed"), "needs a 'duration'"),
    ],
    ids=lambda text: text[-30:],
)
def test_invalid_scenario_error_is_one_line_with_file_and_key(load_text, tmp_path, text, message):
    with pytest.raises(UserError, match=message) as error_info:
        load_text(text)
    assert str(error_info.value).startswith(str(tmp_path)) and "\n" not in str(error_info.value)


def test_overrides_set_nested_keys():
    network = load(
        "earth-mars", parse_overrides(["traffic.0.lifetime=1h", "nodes.sat0.buffer = 5", "seed=3"])
    )
    assert network.scenario.traffic[0].lifetime == 3600 and network.scenario.seed == 3
    assert (network.nodes["sat0"].buffer, network.nodes["sat1"].buffer) == (5, 4_000_000)


@pytest.mark.parametrize(
    ("name", "assignment", "message"),
    [
        ("earth-mars", "seed", "write KEY=VALUE"),
        ("earth-mars", "traffic.1.size=1", "has 1 entries"),
        ("earth-mars", "seed.x=1", "is a value"),
        ("earth-mars", "nodes.rovr1.buffer=1", "no such node; did you mean 'rover1'"),
        ("earth-mras", "seed=1", "did you mean 'earth-mars'"),
    ],
)
def test_rejects_invalid_overrides(name, assignment, message):
    with pytest.raises(UserError, match=message):
        load(name, parse_overrides([assignment]))


def test_output_directory_does_not_shadow_built_in_scenario(tmp_path, monkeypatch):
    (tmp_path / "earth-mars").mkdir()
    monkeypatch.chdir(tmp_path)
    assert len(load("earth-mars").nodes) == 5


def test_nodes_get_ids_addresses_and_defaults(load_text):
    nodes = load_text(FULL_SCENARIO).nodes
    assert [(n.id, n.address, n.buffer) for n in nodes.values()] == [
        (7, "127.0.0.1", UNLIMITED),
        (1, "127.0.0.2", 1000),
        (2, "127.0.0.3", UNLIMITED),
    ]
    assert nodes["b"].settings == {"cgr": {"x": 1, "y": 2}}


def test_get_node_config_looks_up_by_ipn_number(load_text):
    network = load_text(FULL_SCENARIO)
    assert [network.get_node_config(number) for number in (7, 1, 2)] == list(network.nodes.values())


def test_a_contact_continues_into_the_next_period(load_text, assert_round_trip):
    network = load_text("repeat = 10\n" + LINK + "contacts = [[3, 4], [5, 12]]\n")
    intervals = [window[:2] for window in network.actual[1, 2].iter_windows_between(0, 20)]
    assert intervals == [(3, 4), (5, 12), (13, 14), (15, 22)] and not network.warnings
    assert_round_trip(network)
    with pytest.raises(UserError, match=r"links\.0: the contact that ends at 14 s overlaps another"):
        load_text("repeat = 10\n" + LINK + "contacts = [[3, 4], [5, 14]]\n")


def test_traffic_is_deterministic_and_consistent_per_source(load_text):
    network = load_text(FULL_SCENARIO)
    offered = list(iter_messages(network, 2000))
    assert offered == sorted(offered) == list(iter_messages(load_text(FULL_SCENARIO), 2000))
    assert offered != list(iter_messages(load_text(FULL_SCENARIO, {"seed": 2}), 2000))
    assert list(iter_messages(network, 2000, source=7)) == [m for m in offered if m.source == 7]
    assert {(m.source, m.destination) for m in offered} == {(7, 2), (7, 1), (1, 7), (1, 2), (2, 7)}
    assert len(offered) == pytest.approx(400, rel=0.1)
    assert {"M1", "hello"} < {format_message_id(network, m.number) for m in offered}


def test_traffic_respects_start_end_and_count(load_text):
    text = LINK + FLOW + "interval = 10\nstart = 5\nend = 35\n"
    assert [m.time for m in iter_messages(load_text(text))] == [5, 15, 25]
    assert [m.time for m in iter_messages(load_text(text + "count = 2\n"))] == [5, 15]


@pytest.mark.parametrize("max_listed_contacts", [0, 2000])
def test_saving_preserves_every_kind_of_key(load_text, assert_round_trip, monkeypatch, max_listed_contacts):
    monkeypatch.setattr(save, "MAX_LISTED_CONTACTS", max_listed_contacts)
    assert_round_trip(load_text(FULL_SCENARIO))


@pytest.mark.parametrize("name", find_built_in_scenarios())
def test_built_ins_load_and_save(name, assert_round_trip):
    network = load(name)
    assert network.actual.timelines and not network.warnings
    assert_round_trip(network)


def test_saved_scenario_imports_no_formats_mobility_or_numpy(assert_round_trip):
    path = assert_round_trip(load("terrestrial", {"duration": "1h"}))
    code = "import sys; from dtnd.scenario.load import load; load(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, path], text=True).split()
    assert not {"numpy", "dtnd.scenario.formats", "dtnd.scenario.mobility"} & set(modules)


def test_periodic_contacts_keep_their_length_and_gap_at_seeded_phases():
    network = load("earth-mars-periodic", {"periodic.gap": "3000s", "periodic.length": 500})
    assert len(network.planned.timelines) == 12
    for timeline in network.planned.timelines.values():
        windows = timeline.windows
        assert windows[0].start <= 3000 and windows[-1].end >= 43_200 - 3000
        for a, b in pairwise(windows):
            assert (b.start - a.end, b.end - b.start) == pytest.approx((3000, 500))
    assert len({t.windows[1].start for t in network.planned.timelines.values()}) == 6
    seeded = [load("earth-mars-periodic", {"seed": seed}).actual[1, 2].windows for seed in (1, 1, 2)]
    assert seeded[0] == seeded[1] != seeded[2]


def test_plan_file_defines_nodes_and_ipn_numbers(load_text, write_file, assert_round_trip):
    write_file("plan.rc", ION)
    network = load_text('[plan]\nfile = "plan.rc"\nacknowledge = false\n', {"nodes.10.buffer": "1 kB"})
    assert network.names == {5: "5", 10: "10"} and network.nodes["10"].buffer == 1000
    assert network.planned[5, 10].windows == [Window(10, 20, 8000, 2)]
    assert not network.transport_settings[10, 5].acknowledge
    assert_round_trip(network)
    with pytest.raises(UserError, match="no such node"):
        load_text('[plan]\nfile = "plan.rc"\n', {"nodes.11.buffer": 1})


def test_declared_node_with_matching_id_renames_plan_node(load_text, write_file):
    write_file("plan.rc", ION)
    network = load_text('[plan]\nfile = "plan.rc"\n[nodes.earth]\nid = 5\n[nodes.erth]\n')
    assert network.names == {5: "earth", 10: "10", 1: "erth"}
    assert "nodes.erth: it has no link; did you mean 'earth'" in network.warnings[0]


def test_planned_and_actual_files_share_time_zero(load_text, write_file, assert_round_trip):
    write_file("planned.rc", "a contact 2027/01/02-12:00:00 2027/01/02-12:10:00 1 2 1\n")
    write_file("actual.rc", "a contact 2027/01/02-12:05:00 2027/01/02-12:10:00 2 1 1\n")
    network = load_text('[plan]\nfile = "planned.rc"\nactual = "actual.rc"\n')
    assert (network.planned[1, 2].windows, network.actual[1, 2].windows) == ([Window(0, 600, 8)], [])
    assert (network.planned[2, 1].windows, network.actual[2, 1].windows) == ([], [Window(300, 600, 8)])
    assert_round_trip(network)


def test_a_looping_plan_repeats(load_text, write_file, assert_round_trip):
    write_file("plan.ccp", "s loop 1\na fixed a b 1mbit 0 0 0 =\na contact 20 40 b c 1mbit 0 0 0\n")
    network = load_text('[plan]\nfile = "plan.ccp"\n')
    assert (
        network.actual[2, 3].get_next_window(41)[:2] == (60, 80)
        and network.actual[1, 2].get_window_at(99).end == math.inf
    )
    assert_round_trip(network)


def test_override_path_is_relative_to_working_directory(load_text, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("elsewhere"))
    Path("plan.rc").write_text(ION)
    assert len(load_text("", {"plan.file": "plan.rc"}).nodes) == 2


def test_messages_from_a_file_keep_their_ids(load_text, write_file, assert_round_trip):
    write_file("events.txt", TRACE + "7 C late p1 p0 2k\n2 C early p0 p2 10\n")
    network = load_text('[plan]\nfile = "events.txt"\n[[traffic]]\nfile = "events.txt"\nlifetime = 50\n')
    offered = [(format_message_id(network, m.number), m.time, *m[2:6]) for m in iter_messages(network)]
    assert offered == [("early", 2, 1, 3, 10, 50), ("late", 7, 2, 1, 2000, 50)]
    assert not any("only if" in warning for warning in network.warnings)
    assert_round_trip(network)


def test_message_host_without_contacts_requires_known_prefix(load_text, write_file):
    text = '[plan]\nfile = "trace.txt"\nrate = "1 kbit/s"\n[[traffic]]\nfile = "messages.txt"\n'
    write_file("trace.txt", TRACE)
    write_file("messages.txt", "1 C M1 p0 p7 5\n")
    assert "line 1: a host that is in no contact" in load_text(text).warnings[0]
    write_file("messages.txt", "\n1 C M1 p0 q1 5\n")
    with pytest.raises(UserError, match=r"messages\.txt: line 2: there is no node 'q1'"):
        load_text(text)


def test_unix_message_times_use_the_trace_epoch(load_text, write_file):
    write_file("e.txt", "1700000000 CONN 0 1 up\n1700000009 CONN 0 1 down\n1700000004 C M1 0 1 5\n")
    network = load_text('[plan]\nfile = "e.txt"\n[[traffic]]\nfile = "e.txt"\n')
    assert network.actual[1, 2].windows == [Window(0, 9)] and next(iter_messages(network)).time == 4


@pytest.mark.parametrize(("name", "nodes", "flows"), [("mars", 12, 12), ("lunar", 14, 15), ("leo", 5, 3)])
def test_loads_ccsds_reference_scenarios(shared_directory, assert_round_trip, name, nodes, flows):
    network = load(shared_directory / "data/ccsds" / name)
    assert (len(network.nodes), len(network.scenario.traffic), network.duration) == (nodes, flows, 2_592_000)
    assert network.planned is not network.actual
    assert {node.buffer for node in network.nodes.values()} == {UNLIMITED}
    assert any("policy is not applied" in warning for warning in network.warnings) == (name == "leo")
    assert_round_trip(network)


def test_loads_and_validates_custom_ccsds_directory(write_file, tmp_path):
    with pytest.raises(UserError, match="must be a CCSDS scenario"):
        load(tmp_path)
    header = "source,destination,contact_start(s),contact_end(s),data_rate(bps),delay(s),link_type\n"
    write_file(
        "nodes.json",
        '[{"node_label": "a", "node_id": "ipn:10.0"}, {"node_label": "b", "node_id": "ipn:20.0"}]',
    )
    write_file("planned_contacts.csv", header + "a,b,0,90,100,1,low\na,b,50,90,900,1,high\n")
    write_file("actual_contacts.csv", header + "a,b,0,90,100,1,low\n")
    write_file(
        "traffic.json",
        '[{"src": "ipn:10.1", "dst": "ipn:20.1", "end_time": 3, "adu_size": 5, "interval": 2}]',
    )
    network = load(tmp_path, {"nodes.b.buffer": 7})
    assert (
        network.planned[10, 20].get_window_at(60).rate,
        network.actual[10, 20].get_window_at(60).rate,
    ) == (1000, 100)
    assert [(m.time, *m[2:6]) for m in iter_messages(network)] == [(0, 10, 20, 5, 3600), (2, 10, 20, 5, 3600)]
    assert network.nodes["b"].buffer == 7 and "no ttl" in network.warnings[0]
    write_file("traffic.json", '[{"src": "ipn:11.1"}]')
    with pytest.raises(UserError, match=r"traffic\.json: entry 1: ipn:11\.1 is not in nodes\.json"):
        load(tmp_path)


def test_the_committed_schema_is_current():
    remedy = "run: dtnd plan schema > docs/scenario.schema.json"
    assert (DOCS / "scenario.schema.json").read_text() == format_schema(), remedy


def test_every_key_has_a_description():
    json_schema = Scenario.model_json_schema()
    for table in (json_schema, *json_schema["$defs"].values()):
        for variant in table.get("anyOf", [table]):
            assert [
                key for key, field in variant.get("properties", {}).items() if "description" not in field
            ] == []


def test_the_reference_names_every_key():
    json_schema = Scenario.model_json_schema()
    tables = [json_schema, *json_schema["$defs"].values()]
    keys = {key for table in tables for key in table.get("properties", ())}
    text = (DOCS / "reference.md").read_text()
    assert keys <= set(re.findall(r"`\[*(\w+)", text))
