import json
import math
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

from dtnd.errors import UserError
from dtnd.scenario import text as text_file
from dtnd.scenario.check import build_plan_report
from dtnd.scenario.convert import convert_plan, open_plan
from dtnd.scenario.formats import contact_file
from dtnd.scenario.plan import Timeline, Window

HEADER = "source,destination,contact_start(s),contact_end(s),data_rate(bps),delay(s),link_type\n"
EQUIVALENT_PLANS = {
    "ion": "a range +0 +99 1 2 3\na contact +10 +20 1 2 1000\na contact +30 +45 2 1 250\n",
    "ccp": "a contact +10 +20 1 2 8000 0 3000 0\na contact 30 45 2 1 2kbit 0.0 3000 0\n",
    "csv": HEADER + "1,2,10,20,8000,3,x\n2,1,30,45,2000,3,x\n",
    "hdtn": """{"contacts": [
        {"source": 1, "dest": 2, "startTime": 10, "endTime": 20, "rateBitsPerSec": "8000", "owlt": 3},
        {"source": 2, "dest": 1, "startTime": 30, "endTime": 45, "rate": 0.002, "owlt": 3}]}""",
}
TRACES = {"one": "5 CONN a b up\n9.5 CONN b a down\n1 C M1 a b 5\n", "haggle": "1\t2\t5\t9\t1\t0\n"}
TABLE = HEADER + "a,b,1200.5,2000,2500000,1.268,rf\nb,a,0,-1,64000,0.15,rf\n"
TABLE_CONTACTS = {
    ("a", "b"): [Window(1200.5, 2000, 2.5e6, 1.268)],
    ("b", "a"): [Window(0, math.inf, 64e3, 0.15)],
}
fixture_reuse_settings = settings(
    max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture]
)


def get_warning_lines(file, substring):
    return sorted(
        {line for finding, lines in file.findings.items() if substring in finding for line in lines}
    )


def build_timelines(file):
    return {ends: Timeline(windows).windows for ends, windows in file.get_windows_by_direction().items()}


@pytest.mark.parametrize("file_format", EQUIVALENT_PLANS)
@pytest.mark.parametrize(
    "transform",
    [str, str.upper, lambda text: "\ufeff\r\n" + text.replace("\n", " \r\n\r\n")],
    ids=["", "upper", "windows"],
)
def test_equivalent_plans_parse_identically_in_every_format(read_plan, file_format, transform):
    file = read_plan(transform(EQUIVALENT_PLANS[file_format]))
    assert (file.format, file.ids) == (file_format, {"1": 1, "2": 2})
    assert file.get_windows_by_direction() == {
        ("1", "2"): [Window(10, 20, 8000, 3)],
        ("2", "1"): [Window(30, 45, 2000, 3)],
    }


def test_file_suffix_does_not_confuse_byte_and_bit_rates(read_plan):
    assert (
        read_plan(EQUIVALENT_PLANS["ccp"], "plan.ionrc").get_windows_by_direction()["1", "2"][0].rate == 8000
    )
    for text, name, options in [
        (EQUIVALENT_PLANS["ion"], "plan.ccp", {}),
        ("s loop 1\na contact +10 +20 1 2 8000\n", "plan.txt", {}),
        (EQUIVALENT_PLANS["ccp"], "plan.txt", {"format": "ion"}),
        (EQUIVALENT_PLANS["ion"] + EQUIVALENT_PLANS["ccp"], "plan.txt", {}),
    ]:
        with pytest.raises(UserError, match="a contact START"):
            read_plan(text, name, **options)


@pytest.mark.parametrize(
    "text",
    [
        TABLE.replace(",", ";").replace(".", ","),
        TABLE.replace(",", ";"),
        TABLE.replace(",", "\t"),
        TABLE.replace(",", " , "),
        TABLE.replace("\n", "\r"),
        "sep=,\nPasses in March,,,,,,\n,,,,,,\n" + TABLE + ",,,,,,\n" + HEADER,
        TABLE.removeprefix(HEADER),
        "# " + TABLE.replace("link_type", "link_type # Simulation starting time: 2027"),
        HEADER + 'a,b,"1,200.50","2,000","2,500,000",1.268,rf\nb,a,0,-1.00,6.4E+04,0.15,rf\n',
        HEADER + 'a,b,"1200,5",2000,2500000,"1,268",rf\nb,a,0,-1,64000,"0,15",rf\n',
        HEADER.replace(",", ";") + "a;b;1.200,5;2.000;2 500 000;1,268;rf\nb;a;0;-1;6,40E+04;0,15;rf\n",
        "Delay [ms],DST,Src,Start,End,Rate (Mbit/s)\n150,a,b,0,-1,0.064\n1268,b,a,1200.5,2000,2.5\n",
        "src,dst,start,end,bw,delay\na,b,1200.5,2000,2.5mbit,1268ms\nb,a,0,-1,8 kB/s,0.15\n",
    ],
    ids=range(13),
)
def test_csv_dialects_parse_identically(read_plan, text):
    assert read_plan(text).get_windows_by_direction() == TABLE_CONTACTS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        (TABLE + "#REF!,b,0,9,1,0,x\n", "line 4: starts with a spreadsheet error"),
        ("1 2 5 9 1 0\n\t2\t5\t9\t1\t0\n", "line 2: has 5 values"),
        ("1;2;100;1220;1;0\n", "could be a table or a Haggle trace"),
        ("1\t2\t1.200\t1.340\t1\t0\n", "line 1: .*integers"),
        ("n/a\t2\t5\t9\t1\t0\n1\t2\t5\t9\t1\t0\n", "line 1: .*integers"),
        ("src,dst,start,end\na,b,46389.5,46389.5416666667\n", "day numbers"),
        (HEADER + "a,b,02/01/2027 12:00,9,1,0,x\n", "line 2: .*write seconds, or 2027"),
        (HEADER + "a,b,0,9,,0,x\n", "line 2: the rate is empty"),
        ("arbitrary text\n", "not a contact plan in a known format"),
        (TABLE.encode("utf-16"), "line 1: not UTF-8"),
        (TABLE.encode("utf-16-le"), "not UTF-8"),
        (HEADER, "contains no contact"),
        (
            HEADER.replace(",", ";") + "a;b;0;1,500;100;0;x\n",
            "line 2: '1,500' could have decimals or thousands",
        ),
        (HEADER.replace(",", ";") + "a;b;0,5;1.5;100;0;x\n", "line 2: .*decimal mark is ','"),
        (HEADER + "a,b,0,10,5,100,0,15,x\n", "line 2: has more cells"),
        (HEADER + "a,b,0,10\n", "line 2: incomplete contact"),
        (HEADER + "a,b,,10,1,0,x\n", "line 2: the start is empty"),
        (HEADER + "a,b,0,nan,1,0,x\n", "line 2: .*'nan'"),
        (HEADER + 'a,b,0,9,1,0,"x\na,b,10,19,1,0,x\n', "not valid CSV"),
        (HEADER + "=cmd(),b,0,9,1,0,x\n", "line 2: .*cannot name a node"),
        (TABLE + "A,b,0,9,1,0,x\n", "line 4: 'A' and 'a' differ only in letter case"),
        (TABLE.replace("(bps)", "(Bps)"), "line 1: .*bits or bytes"),
        (TABLE.replace("source,destination", "von,nach"), "line 1: the header names no source"),
        (HEADER + "a,b,1700000000000,1700000009000,1,0,x\n", "not milliseconds"),
        (HEADER + "a,b,5,2027-01-02T12:00:00,1,0,x\n", "line 2: mixes dates with seconds"),
        ("a contact +0 +9 1 2 5\na contcat +0 +9 1 2 5\n", "line 2: .*did you mean 'a contact'"),
        ("a contact +0 +9 1 2 5\ncontact +0 +9 2 1 5\n", "line 2: 'contact' is not a command"),
        ("a contact +0 +9 0 2 5\n", "line 1: '0' is not a node number"),
        ("a contact +0 +9 1 2 1,5\n", "line 1: .*decimal point"),
        ("a contact +0 2009/01/01-00:00:00 1 2 5\n", "line 1: .*--epoch"),
        ("a fixed a dev:0a1b2c 1mbit 0 0 0\n", "line 1: .*does not identify the remote node"),
        ("a fixed a b fast 0 0 0\n", "line 1: cannot read the rate"),
        ('{"contacts": [\n{"source": 1,}]}', "line 2: not valid JSON"),
        (
            '{"contacts": [\n\n{"source": 1, "dest": 2, "start": 0, "endTime": 1}]}',
            "line 3: .*no 'startTime'",
        ),
        ('{"contacts": [7]}', "contact 1: should be an object"),
        ('{"links": []}', "not an HDTN plan"),
        ('{"a":' * 100_000, "nested too deeply"),
        ("1 CONN 0 1 up\n2 CONN 0 1 sideways\n", "line 2: write 'TIME CONN"),
        ("1 C M1 0 1 5\n2 C M1 0 1 5\n", "line 2: line 1 has the id"),
        ("1 2 5 9 1 0\n1 2 5\n", "line 2: write 'OBSERVER"),
    ],
    ids=lambda text: repr(text[-24:]),
)
def test_invalid_file_error_names_the_cause(read_plan, text, message):
    with pytest.raises(UserError, match=message):
        read_plan(text)


def test_csv_accepts_dates_and_spaces_in_node_names(read_plan):
    file = read_plan("From,To,Start (UTC),Duration (min)\nGround Station 1,ipn:7.0,2027/01/02 12:00:00,2\n")
    assert file.get_windows_by_direction() == {("Ground_Station_1", "7"): [Window(0, 120)]} and file.ids == {
        "7": 7
    }


def test_rejects_files_above_entry_and_size_limits(read_plan, monkeypatch):
    monkeypatch.setattr(contact_file, "MAX_ENTRIES", 1)
    for text in EQUIVALENT_PLANS.values():
        with pytest.raises(UserError, match="the limit is 1; split"):
            read_plan(text)
    monkeypatch.setattr(text_file, "MAX_FILE_BYTES", 10)
    with pytest.raises(UserError, match="larger than the limit"):
        read_plan(TABLE)


@settings(fixture_reuse_settings, max_examples=400)
@given(st.sampled_from([*EQUIVALENT_PLANS.values(), *TRACES.values()]), st.data())
def test_corrupted_file_parses_or_raises_user_error(read_plan, text, data):
    invalid_tokens = st.sampled_from(
        [*' \n,;"-+.0e#@*=:{}[]_²٣', "1e999", "9" * 5000, "null", "d contact * 1 2\n", "dev:"]
    )
    for _ in range(data.draw(st.integers(1, 3))):
        offset = data.draw(st.integers(0, len(text)))
        text = text[:offset] + data.draw(invalid_tokens) + text[offset + data.draw(st.integers(0, 4)) :]
    with suppress(UserError):
        file = read_plan(text)
        json.dumps(build_plan_report(file), allow_nan=False)
        assert all(
            0 <= w.start < w.end and w.rate > 0 for ws in file.get_windows_by_direction().values() for w in ws
        )


def test_ion_reference_times_accumulate_and_reset(read_plan):
    file = read_plan("@ +100\n@ +50\na contact +0 +010 1 2 1\n@ 0\na contact +1 +2 1 2 0x10\n")
    assert build_timelines(file)["1", "2"] == [Window(1, 2, 128), Window(150, 158, 8)]
    assert get_warning_lines(file, "octal") == [3, 5]


def test_ion_dates_are_relative_to_epoch(read_plan):
    text = "@ 2027/01/02-12:00:00\na contact +60 2027/01/02-12:05:00 1 2 1\n"
    assert read_plan(text).get_windows_by_direction()["1", "2"] == [Window(0, 240, 8)]
    assert read_plan(text, epoch="2027-01-02T11:00:00Z").get_windows_by_direction()["1", "2"] == [
        Window(3660, 3900, 8)
    ]
    assert read_plan(text, epoch="2027-01-02T12:02:00Z").get_windows_by_direction()["1", "2"] == [
        Window(0, 180, 8)
    ]


def test_ion_range_is_symmetric_only_from_lower_node_number(read_plan):
    contact_lines = "".join(
        f"a contact +0 +9 {a} {b} 1\na contact +0 +9 {b} {a} 1\n" for a, b in ("12", "13", "14")
    )
    file = read_plan(
        contact_lines + "a range +0 +9 1 2 5\na range +0 +9 3 1 6\na range +0 +9 1 4 7\na range +0 +9 4 1 8\n"
    )
    delays = {a + b: windows[0].delay for (a, b), windows in file.get_windows_by_direction().items()}
    assert delays == {"12": 5, "21": 5, "13": 0, "31": 6, "14": 7, "41": 8}
    assert get_warning_lines(file, "no range") == [3]


def test_ion_contact_without_range_uses_nearest_range_or_delay_option(read_plan):
    text = "a range +0 +9 1 2 5\na range +90 +99 1 2 7\na contact +20 +30 1 2 1\na contact +70 +80 1 2 1\n"
    assert [w.delay for w in read_plan(text).get_windows_by_direction()["1", "2"]] == [5, 7]
    assert [w.delay for w in read_plan(text, delay=2).get_windows_by_direction()["1", "2"]] == [2, 2]


def test_ion_changes_and_deletions_are_applied(read_plan):
    file = read_plan(
        "a contact +0 +9 1 2 1\na contact +20 +29 1 2 1\na contact +0 +9 2 1 1\na range +0 +99 1 2 4\n"
        "c contact +20 1 2 5\nd contact +0 1 2\nd contact * 2 1\nd range * 1 2\nd contact +7 1 2\n"
        "a contact +2 +3 2 1 1\n"
    )
    assert file.get_windows_by_direction() == {
        ("1", "2"): [Window(20, 29, 40)],
        ("2", "1"): [Window(2, 3, 8)],
    }
    assert get_warning_lines(file, "no such contact") == [9]


def test_ion_keeps_the_earlier_line_of_an_overlap(read_plan):
    file = read_plan(
        "a contact +5 +15 1 2 1\na contact +0 +9 1 2 2\na contact +15 +20 1 2 3\na contact +0 +4 1 2 4\n"
    )
    assert [w.rate / 8 for w in build_timelines(file)["1", "2"]] == [4, 1, 3]
    assert (get_warning_lines(file, "overlaps"), get_warning_lines(file, "touches")) == ([2], [3])


def test_ccp_parses_devices_units_and_loop(read_plan):
    file = read_plan(
        "s loop 1\na contact 0 9 gs_1 dev:sat_gs_1_hi 1mbps 50 1263 2\n"
        "a contact 0 9 sat dev:sat_gs_1_lo 1kibit 0 0 0"
    )
    assert file.get_windows_by_direction() == {
        ("gs_1", "sat"): [Window(0, 9, 8e6, 1.263, 0.5)],
        ("sat", "gs_1"): [Window(0, 9, 1024)],
    }
    assert (file.repeat, get_warning_lines(file, "bytes per second"), get_warning_lines(file, "jitter")) == (
        9,
        [2],
        [2],
    )


def test_one_connections_have_no_reference_count(read_plan):
    events = ["30 CONN 0 1 up", "1 CONN 0 1 up", "2 CONN 1 0 UP", "3 CONN 1 0 down", "4 CONN 0 1 down"]
    file = read_plan("\n".join([*events, "5 CONN 0 1 up", "5 CONN 0 1 down"]), rate="1 kB/s", delay=1)
    expected = [Window(1, 3, 8000, 1), Window(30, math.inf, 8000, 1)]
    assert file.get_windows_by_direction() == {("0", "1"): expected, ("1", "0"): expected}
    assert (get_warning_lines(file, "already"), get_warning_lines(file, "zero length")) == ([3, 5], [6])


def test_haggle_sightings_merge_into_bidirectional_contacts(read_plan):
    text = "2\t1\t150\t300\t1\t0\r\n1\t2\t100\t200\t1\t0\r\n1\t2\t500\t500\t2\t300\r\n1\t44\t0\t50\t1\t0\r\n"
    file = read_plan(text, rate="8 bit/s", only=[1, 2])
    assert file.get_windows_by_direction() == {
        ends: [Window(100, 300, 8)] for ends in (("1", "2"), ("2", "1"))
    }
    assert build_plan_report(file)["contacts"] == 2 and get_warning_lines(file, "zero length") == [3]
    assert read_plan(text, min_duration=120).get_windows_by_direction()["2", "1"] == [
        Window(100, 300),
        Window(500, 620),
    ]


def test_report_lists_line_numbers_of_warnings(read_plan):
    rows = [
        "a,b,0,10,8,0,x",
        "a,b,5,15,8,0,x",
        "a,b,5,15,8,0,y",
        "a,b,9,3,8,0,x",
        "a,b,4,4,8,0,x",
        "b,a,20,30,8,0,x",
    ]
    file = read_plan(HEADER + "\n".join([*rows, "b,c,0,1,8,0,x", "c,b,50,60,8,0,x"]), rate="1 bit/s")
    result = build_plan_report(file)
    assert (result["contacts"], result["volume_bytes"]) == (8, 51)
    assert [get_warning_lines(file, w) for w in ("overlaps", "ends before", "zero length")] == [[3], [5], [6]]
    assert [w.split(": ", 1)[1] for w in result["warnings"][3:]] == [
        "the rate option is not used: the file has its own, or needs none",
        "line 2: node a cannot be reached from c",
    ]


def open_plan_file(path, **options):
    return open_plan(str(path), options, {}, False)


@fixture_reuse_settings
@given(
    st.lists(
        st.tuples(
            st.permutations([1, 2, 30]), *[st.integers(0, 40)] * 2, st.integers(1, 9), st.integers(0, 3)
        ),
        min_size=1,
        max_size=8,
    ),
    st.sampled_from(["plan.ionrc", "plan.json", "plan.csv", "plan.toml"]),
)
def test_conversion_round_trip_preserves_timelines(write_file, rows, name):
    body = "".join(
        f"{a},{b},{t},{t + 1 + length},{8 * rate},{delay},\n" for (a, b, _), t, length, rate, delay in rows
    )
    original = open_plan_file(write_file("first.csv", HEADER + body))
    target = {"ionrc": "ion", "json": "hdtn"}.get(suffix := name.split(".")[1], suffix)
    converted = open_plan_file(write_file(name, convert_plan(original, target, None)[0]))
    restored = open_plan_file(write_file("back.csv", convert_plan(converted, "csv", None)[0]))
    assert build_timelines(restored.file) == build_timelines(original.file)


def test_conversion_reports_information_loss(write_file):
    source = open_plan_file(
        write_file("plan.ccp", "s loop 1\na fixed a b 1001 5 1263 0\na contact 0.4 9 b a 8 0 0 0\n")
    )
    losses = {
        target: " ".join(convert_plan(source, target, None)[1]) for target in ("ion", "hdtn", "csv", "toml")
    }
    for substring in ("repetition", "a is 1, b is 2", "never close", "packet loss", "delays are", "ends are"):
        assert substring in losses["ion"] and substring in losses["hdtn"]
    assert "byte per second" in losses["ion"]
    assert (losses["csv"], losses["toml"]) == ("repetition: one period of 9 s is written", "")


def test_public_plans_match_expected_counts_and_convert_losslessly(shared_directory, write_file):
    directory = shared_directory / "data/plans"
    for name, expected in json.loads((directory / "expected.json").read_text())["files"].items():
        source = open_plan_file(
            directory / name, **{"epoch": "2008-12-31T00:00:00Z"} if "absolute" in name else {}
        )
        result = build_plan_report(source.file)
        assert result["format"] == name.split("/")[0]
        for key in ("nodes", "contacts", "volume_bytes", "last_end_s"):
            assert result[key] == expected[key], (name, key)
        assert result["permanent_links"] == expected.get("permanent_links", 0)
        assert len(get_warning_lines(source.file, "no range")) == expected.get(
            "contacts_without_range_at_start", 0
        )
        integer_formats = ["hdtn"] * (result["format"] in ("ion", "hdtn")) + ["ion"] * (
            result["format"] == "ion"
        )
        for target in ["csv", "toml", *integer_formats]:
            copy = open_plan_file(write_file(f"copy.{target}", convert_plan(source, target, None)[0]))
            if not (target == "toml" and source.file.repeat):
                assert build_timelines(copy.file) == build_timelines(source.file), (name, target)
