"""TCP and plain UDP in the scenario, and on shaped links."""

import tomllib

import pytest
from cryptography import x509

from dtnd.errors import UserError
from dtnd.scenario.model import Scenario
from dtnd.scenario.network import Network
from dtnd.scenario.save import flatten_network, format_scenario
from dtnd.scenario.validation import validate_table
from dtnd.testbed.keys import write_keys
from dtnd.testbed.run import run


def build_network(*links, **top_level_keys):
    return Network(
        validate_table(
            Scenario,
            {"duration": 5, "nodes": {name: {} for name in "abc"}, "links": links} | top_level_keys,
            "",
        ),
        "t",
    )


def build_link(transport, ends="ab", **keys):
    return {"between": list(ends), "transport": transport} | keys


def build_directed_link(transport, ends="ab"):
    return {"from": ends[0], "to": ends[1], "transport": transport}


def test_saving_preserves_transport_settings():
    keys = {
        "rate_control": "planned",
        "rate_settings": {"x": 1},
        "channel": [{"start": 1, "end": "1min", "snr_db": -3, "csi": 0.5}],
        "cross_traffic": [{"start": 2, "rate": "1.5 Mbit/s"}],
    }
    network = build_network(build_link("ltp", **keys), build_link("udp", "bc"), build_link("tcp-bbr", "ac"))
    reloaded = Network(
        Scenario.model_validate(saved := tomllib.loads(format_scenario(flatten_network(network)))), "t"
    )
    assert flatten_network(reloaded) == flatten_network(network) and "acknowledge" not in str(saved)
    assert (
        reloaded.transport_settings[2, 1].cross_traffic[0].rate == 1.5e6
        and reloaded.transport_settings[1, 2].channel[0].end == 60
    )
    assert (
        not reloaded.transport_settings[3, 2].acknowledge
        and reloaded.transport_settings[3, 1].tcp_algorithm == "bbr"
    )


@pytest.mark.parametrize(
    ("links", "expected_message"),
    [
        ([build_link("udp", acknowledge=True)], "no acknowledgements"),
        ([build_link("tcp-reno", acknowledge=False)], "always acknowledges"),
        ([build_directed_link("tcp-reno"), build_directed_link("ltp", "ba")], "give both the same"),
        ([build_link("ltp", cross_traffic=[{"rate": "unlimited"}])], "rate"),
        ([build_link("ltp", channel=[{"start": 5, "end": 5, "snr_db": 1, "csi": 1}])], "not after its start"),
    ],
)
def test_contradictory_transport_settings_are_rejected(links, expected_message):
    with pytest.raises(UserError, match=expected_message):
        build_network(*links)


@pytest.mark.parametrize(
    ("backend", "links", "top_level_keys", "expected_message"),
    [
        ("local", [build_link("tcp-reno")], {}, "cannot model .*--on netns"),
        ("netns", [build_link("tcp-reno")], {"speed": 10}, "cannot run at speed 10"),
        ("netns", [build_directed_link("tcp-reno")], {}, "needs a return link"),
    ],
)
def test_unsupported_tcp_links_are_rejected_before_launch(backend, links, top_level_keys, expected_message):
    with pytest.raises(UserError, match=expected_message):
        run(build_network(*links, **top_level_keys), backend)


def test_certificates_name_their_node_are_private_and_survive_a_rewrite(tmp_path):
    def write_and_read_keys():
        write_keys(
            build_network(build_link("tcp-reno"), build_link("tcp-bbr", "bc", open=True)),
            lambda name: tmp_path / name,
        )
        return {str(path.relative_to(tmp_path)): path.read_bytes() for path in tmp_path.glob("*/*")}

    files = write_and_read_keys()
    assert files.keys() == {"a/a.pem", "a/b.crt", "a/b.key", "b/b.pem", "b/a.crt", "b/a.key"}
    assert files["a/b.crt"] in files["b/b.pem"] and b"PRIVATE" not in files["a/b.crt"]
    assert all(path.stat().st_mode & 0o077 == 0 for path in tmp_path.rglob("*"))
    extensions = x509.load_pem_x509_certificate(files["a/b.crt"]).extensions
    (name,) = extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    assert (name.type_id.dotted_string, name.value) == ("1.3.6.1.5.5.7.8.11", b"\x16\x07ipn:2.0")
    assert write_and_read_keys() == files


def count_delivered(outcome):
    return sum(record.traffic_counters.delivered for record in outcome.records)


@pytest.mark.slow
def test_udp_is_paced_and_fragmented_to_fit_a_shaped_link():
    traffic = [{"from": "a", "to": "b", "size": [1000, 100_000], "interval": 0, "count": 10}]
    shaped_link = build_link("udp", rate="2 Mbit/s", delay=0.1, queue=30_000)
    outcome = run(build_network(shaped_link, traffic=traffic, duration=8))
    assert count_delivered(outcome) == 10 and not any(link["dropped"]["queue"] for link in outcome.links)


@pytest.mark.slow
def test_tcp_delivers_every_bundle_over_lossy_intermittent_links(namespaces):
    link_keys = {"rate": "4 Mbit/s", "delay": 0.02, "loss": 0.01}
    links = (
        build_link("tcp-reno", contacts=[[0, 2], [3, 60]], **link_keys),
        build_link("tcp-reno", "bc", **link_keys),
    )
    traffic = [{"from": "a", "to": "c", "size": 5000, "interval": 0, "count": 200}]
    assert count_delivered(run(build_network(*links, traffic=traffic, duration=15), "netns")) == 200
