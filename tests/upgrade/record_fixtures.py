"""Records the files in fixtures/ with the installed dtnd. README.md says when and how to run it."""

import json
import sys
import tempfile
import time
from contextlib import closing
from itertools import count, pairwise
from pathlib import Path

import cbor2

from tests.cluster import UDP_PORT, Cluster
from tests.reference_codec import build_ipn_eid, encode_block, encode_bundle, get_dtn_time_ms
from tests.support import run_cli, wait_until
from tests.upgrade.store_dump import dump_store

FIXTURE_DIRECTORY = Path(__file__).with_name("fixtures")
WEEK_MS = 604_800_000
THIRD_PARTY_SOURCES = {
    "ipn": build_ipn_eid(7, 1),
    "ipn of an unknown node": build_ipn_eid(4000, 3),
    "ipn with allocator": build_ipn_eid(977_000, 5, 1),
    "dtn": [1, "//probe/camera"],
    "dtn of an unknown node": [1, "//elsewhere/"],
    "dtn:none": [1, 0],
    "ipn:0.0": build_ipn_eid(0, 0),
}
LEARNING_PAIRS = [
    ("prophet", "rrcc"),
    ("q-routing", "smart"),
    ("drq-routing", "smart-paper"),
    ("ants", "smart"),
    ("accelerated-ants", "smart-paper"),
]


def send_text(cluster, name, destination, label, bundle_count=3, **options):
    """Send `bundle_count` numbered payloads that begin with `label`, and return `{bundle_id: text}`."""
    payloads = [f"{label} {index}".encode() for index in range(bundle_count)]
    sent = cluster.send_payloads(name, destination, payloads, **options)
    return {bundle_id: payload.decode() for bundle_id, payload in sent.items()}


def wait_for_stored_count(cluster, name, expected_count):
    wait_until(lambda: cluster.count_stored_bundles(name) == expected_count)


def stop_and_dump_store(cluster, name):
    cluster.stop_node(name)
    return dump_store(cluster.get_state_directory(name))


def record_relay(cluster, node_ids):
    """Record a three-node chain with bundles at each node, and the ids of delivered ones."""
    nodes = {name: {"id": node_id} if node_id else {} for name, node_id in zip("abc", node_ids, strict=True)}
    scenario = {"nodes": nodes, "links": [["a", "b"], ["b", "c"]]}
    cluster.write_scenario(**scenario).start_nodes("a")
    destination = f"ipn:{node_ids[2] or 3}.1"

    def send_variants(label):
        return (
            send_text(cluster, "a", destination, label)
            | send_text(cluster, "a", "dtn://c/inbox", f"{label}, dtn name", 2)
            | send_text(cluster, "a", destination, f"{label}, hop limit", 1, hop_limit=9, priority="urgent")
        )

    send_variants("delivered")
    stores = {"a_unacknowledged": stop_and_dump_store(cluster, "a")}
    cluster.start_nodes("abc")
    assert len(cluster.receive_until("c", [1, "inbox"], lambda pairs: len(pairs) == 6)) == 6
    bundles = {"at_destination": send_variants("at the destination")}
    wait_for_stored_count(cluster, "c", 6)
    wait_for_stored_count(cluster, "b", 0)
    stores["c"] = stop_and_dump_store(cluster, "c")
    bundles["at_relay"] = send_variants("at the relay")
    wait_for_stored_count(cluster, "a", 0)
    stores["b"] = stop_and_dump_store(cluster, "b")
    bundles["at_source"] = send_variants("at the source")
    cluster.kill_node("a")
    stores["a"] = dump_store(cluster.get_state_directory("a"))
    return {"scenario": scenario, "stores": stores, "bundles": bundles}


def record_fragments(cluster):
    """Record the source and destination of one bundle at each stage of fragmentation and reassembly."""
    nodes = {"a": {"id": 1}, "b": {"id": 2}}
    scenario = {"nodes": nodes, "links": [["a", "b"]]}
    cluster.write_scenario(**scenario).start_nodes("a")
    payload = " ".join(map(str, range(1300)))
    (bundle_id,) = cluster.send_payloads("a", "ipn:2.1", [payload.encode()])
    stores = {"a_unfragmented": stop_and_dump_store(cluster, "a")}
    # The small queue forces fragmentation, and the low rate leaves time to stop between two fragments.
    cluster.write_scenario(nodes, [("a", "b", {"transport": "udp", "queue": 2800, "rate": "8 kbit/s"})])
    cluster.start_nodes("b").start_nodes("a")
    wait_for_stored_count(cluster, "b", 2)
    stores["a_remainder"] = stop_and_dump_store(cluster, "a")
    assert cluster.count_stored_bundles("b") == 2
    stores["b_partial"] = stop_and_dump_store(cluster, "b")
    cluster.write_scenario(**scenario).start_nodes("ab")
    wait_for_stored_count(cluster, "a", 0)
    stores["b_complete"] = stop_and_dump_store(cluster, "b")
    assert cluster.start_nodes("b").receive_bundles("b", 1, 1) == {bundle_id: payload.encode()}
    stores["b_delivered"] = stop_and_dump_store(cluster, "b")
    return {"scenario": scenario, "stores": stores, "bundles": {bundle_id: payload}}


def build_third_party_bundles(state, destinations, sequence_numbers):
    """Yield a whole bundle, and a fragmented one where RFC 9171 allows it, for each kind of source."""
    variants = [(label, source, get_dtn_time_ms(), []) for label, source in THIRD_PARTY_SOURCES.items()]
    variants.append(("no clock", build_ipn_eid(7, 1), 0, [encode_block(7, 2, 1000)]))
    for label, source, creation_time, blocks in variants:
        destination = destinations["dtn" if label.startswith("dtn") else "ipn"]
        is_anonymous = label in ("dtn:none", "ipn:0.0")
        for is_fragmented in (False,) if is_anonymous else (False, True):
            payload = f"{state}, from {label}, {'fragmented' if is_fragmented else 'whole'}".encode()
            options = {"source": source, "timestamp": [creation_time, next(sequence_numbers)]}
            options |= {"lifetime": WEEK_MS, "flags": 4 * is_anonymous}
            encoded = encode_bundle(destination, payload, *blocks, **options)
            fragments = [
                encode_bundle(
                    destination, payload[start:end], *blocks, fragment=(start, len(payload)), **options
                )
                for start, end in pairwise([0, 10, len(payload)] if is_fragmented else [])
            ]
            yield describe_bundle(state, encoded, fragments)


def describe_bundle(state, encoded, fragments=()):
    """Return the fixture entry of the bundle `encoded`: its state, id, payload and wire bytes."""
    primary, *_, payload_block = cbor2.loads(encoded)
    (scheme, name), (creation_time, sequence_number) = primary[4], primary[6]
    source = f"dtn:{name or 'none'}" if scheme == 1 else "ipn:" + ".".join(map(str, name))
    return {
        "state": state,
        "id": f"{source}-{creation_time}-{sequence_number}",
        "payload": payload_block[4].decode(),
        "whole": encoded.hex(),
        "fragments": [fragment.hex() for fragment in fragments],
    }


def record_third_party(cluster):
    """Record a node that holds third-party bundles and fragments in each delivery state."""
    nodes = {"a": {"id": 1}, "probe": {"id": 7, "implementation": "other"}, "b": {"id": 2}, "c": {"id": 3}}
    udp_link = {"transport": "udp"}
    scenario = {"nodes": nodes, "links": [["a", "probe", udp_link], ["probe", "b", udp_link], ["b", "c"]]}
    probe = cluster.write_scenario(**scenario).bind_udp_socket("probe")
    cluster.start_nodes("ab")
    bundles, sequence_numbers, stored_count = [], count(1), 0
    for state in ("delivered", "awaiting_application", "partial", "in_transit"):
        name, node_id = ("c", 3) if state == "in_transit" else ("b", 2)
        destinations = {"ipn": build_ipn_eid(node_id, 1), "dtn": [1, f"//{name}/inbox"]}
        group = list(build_third_party_bundles(state, destinations, sequence_numbers))
        if state == "partial":
            group = [bundle for bundle in group if bundle["fragments"]]
        else:
            for destination in (f"ipn:{node_id}.1", f"dtn://{name}/inbox"):
                send_text(cluster, "a", destination, f"{state}, with an origin block", 1)
                group.append(describe_bundle(state, probe.recv(65_536)))
        for bundle in group:
            datagrams = bundle["fragments"] or [bundle["whole"]]
            for datagram in datagrams[:1] if state == "partial" else datagrams:
                probe.sendto(bytes.fromhex(datagram), (cluster.addresses["b"], UDP_PORT))
                stored_count += 1
        wait_for_stored_count(cluster, "b", stored_count)
        if state == "delivered":
            pairs = cluster.receive_until("b", [1, "inbox"], lambda _: not cluster.count_stored_bundles("b"))
            assert sorted(pairs) == sorted((bundle["id"], bundle["payload"].encode()) for bundle in group)
            stored_count = 0
        bundles += group
    return {"scenario": scenario, "stores": {"b": stop_and_dump_store(cluster, "b")}, "bundles": bundles}


def record_traffic(cluster):
    """Record two nodes 1500 s into a scenario: 7 messages are due by then, and 6 more by 3300 s."""
    scenario = {
        "nodes": {"a": {"id": 1}, "b": {"id": 2}},
        "links": [["a", "b"]],
        "duration": "30d",
        "seed": 5,
        "traffic": [
            {"from": "a", "to": "b", "size": [50, 90], "interval": "600s", "count": 6, "lifetime": "2d"},
            {"from": ["a"], "to": "*", "size": 40, "interval": [1000, 1100], "start": 5, "end": 3400},
            {"messages": [[at, f"m{at}", "a", "b", 30] for at in (10, 20, 2500)], "priority": "urgent"},
        ],
    }
    start = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() - 1500))
    cluster.write_scenario(**scenario).start_nodes("ab", "--start", start)
    wait_until(lambda: cluster.fetch_status("b")["traffic"]["delivered"] == 7)
    wait_for_stored_count(cluster, "a", 0)
    stores = {name: stop_and_dump_store(cluster, name) for name in "ab"}
    return {"scenario": scenario, "start": start, "stores": stores}


def record_learners(cluster, router, controller):
    """Record a simulation's learners.json, and the store of a daemon that loaded it."""
    nodes = {name: {"id": node_id} for node_id, name in enumerate("abcd", 1)}
    defaults = {"router": router, "congestion": controller, "buffer": "20 kB"}
    contacts = [[start, start + 60] for start in range(0, 1000, 100)]
    link = {"rate": "10 kbit/s", "delay": 1, "loss": 0.05, "contacts": contacts}
    links = [[*pair, link] for pair in ("ab", "bc", "cd", "bd")]
    traffic = [{"from": "*", "to": "*", "size": 1000, "interval": 2, "lifetime": 300}]
    cluster.write_scenario(nodes, links, defaults=defaults, traffic=traffic, duration=1000)
    assert run_cli("sim", cluster.scenario_path, "--out", cluster.directory / "results").returncode == 0
    learners_path = cluster.directory / "results" / "learners.json"
    scenario = {"nodes": nodes, "links": [[*link[:2], {"contacts": []}] for link in links]}
    scenario |= {"defaults": defaults, "start": "2027-01-01T00:00:00Z"}
    cluster.write_scenario(**scenario).start_nodes("b", "--learners", learners_path)
    stores = {"b": stop_and_dump_store(cluster, "b")}
    return {"scenario": scenario, "stores": stores, "learners_json": learners_path.read_text()}


RECORDERS = {
    "relay": (record_relay, (30, 20, 10)),
    "relay_without_ids": (record_relay, (None, None, None)),
    "fragments": (record_fragments,),
    "third_party": (record_third_party,),
    "traffic": (record_traffic,),
    **{f"learners_{pair[0]}_{pair[1]}": (record_learners, *pair) for pair in LEARNING_PAIRS},
}

if __name__ == "__main__":
    for fixture_name in sys.argv[1:] or RECORDERS:
        recorder, *arguments = RECORDERS[fixture_name]
        with tempfile.TemporaryDirectory() as directory, closing(Cluster(Path(directory))) as daemons:
            fixture = recorder(daemons, *arguments) | {"recorded_at": int(time.time())}
        (FIXTURE_DIRECTORY / f"{fixture_name}.json").write_text(json.dumps(fixture, indent=1) + "\n")
