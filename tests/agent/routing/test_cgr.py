"""Contact graph routing, its route search and its bundle queue."""

import math
from collections import Counter
from itertools import permutations

import pytest
from hypothesis import given, settings, strategies as st

from dtnd.agent.bundle import Bundle, Flow
from dtnd.agent.routes import RouteSearch
from dtnd.agent.routing.bundle_queue import BundleQueue, RouteKey
from tests.agent.simulation_run import SimulationRun, build_link, build_network, build_traffic


def build_unlimited_link(ends, *contacts, **keys):
    """Return a link with an infinite rate, so that transmission takes no time."""
    link = build_link(ends, *contacts, **keys)
    del link["rate"]
    return link


@pytest.fixture(params=["none", "smart"])
def run_cgr(request):
    """Return a constructor of `SimulationRun`, for each of two congestion controllers."""
    return lambda *arguments, **keys: SimulationRun(
        *arguments, defaults={"congestion": request.param}, **keys
    )


def test_bundles_wait_for_the_earliest_arrival_route(run_cgr):
    links = [
        build_link("ab", [0, 50]),
        build_link("bd", [900, 950]),
        build_link("ac", [100, 150]),
        build_link("cd", [200, 250]),
    ]
    run = run_cgr(links, [build_traffic("ad", 20)])
    assert run.delivery_paths == ["acd"] * 20
    assert run.delivery_times[-1] < 201


def test_equal_arrival_times_select_the_route_with_fewer_hops(run_cgr):
    links = [
        build_unlimited_link("ab", delay=0.1),
        build_unlimited_link("bc", delay=0.7),
        build_unlimited_link("ac", delay=0.8),
    ]
    assert 0.1 + 0.7 < 0.8
    assert run_cgr(links, [build_traffic("ac")]).delivery_paths == ["ac"]
    links = [build_link("ab"), build_link("bc"), build_link("ac", [50, 60]), build_link("cd", [100, 200])]
    assert run_cgr(links, [build_traffic("ad")]).delivery_paths == ["acd"]


def test_a_later_contact_with_a_shorter_delay_is_selected(run_cgr):
    contacts = {"start": 0, "end": 10, "delay": 500}, {"start": 20, "end": 30, "delay": 1}
    assert run_cgr([build_link("ab", *contacts)], [build_traffic("ab")]).delivery_times == [
        pytest.approx(21, abs=0.1)
    ]


@pytest.mark.parametrize(("creation_time", "arrival_time"), [(10, 10), (19.999, 19.999), (20, 100)])
def test_a_contact_includes_its_start_and_excludes_its_end(run_cgr, creation_time, arrival_time):
    assert run_cgr(
        [build_unlimited_link("ab", [10, 20], [100, 110])], [build_traffic("ab", start=creation_time)]
    ).delivery_times == [arrival_time]


def test_backlog_beyond_the_residual_volume_takes_another_route(run_cgr):
    bottleneck = build_link("bd", [100, 110], rate="80 kbit/s")
    run = run_cgr(
        [build_link("ab"), build_link("ac", [0, 50]), bottleneck, build_link("cd", [500, 600])],
        [build_traffic("ad", 30, 10_000)],
    )
    assert Counter(run.delivery_paths) == {"abd": 9, "acd": 21}
    assert run.summary.relayed == 60


def test_backlog_beyond_the_residual_volume_waits_for_the_next_contact(run_cgr):
    run = run_cgr(
        [build_link("ab", [0, 10], [100, 110], [200, 210], rate="80 kbit/s")],
        [build_traffic("ab", 20, 10_000)],
    )
    assert Counter(time // 100 for time in run.delivery_times) == {0: 9, 1: 9, 2: 2}


def test_a_repeating_plan_has_routes_across_its_period(run_cgr):
    run = run_cgr(
        [build_link("ab", [80, 90]), build_link("bc", [10, 20])],
        [build_traffic("ac", start=1095)],
        repeat=100,
    )
    assert run.delivery_times == [pytest.approx(1210, abs=0.1)]


def test_bundles_are_rerouted_after_a_missed_contact(run_cgr):
    links = [
        build_link("ab", [0, 100], actual=[]),
        build_link("bd"),
        build_link("ac", [200, 300]),
        build_link("cd"),
    ]
    assert run_cgr(links, [build_traffic("ad", 5)]).delivery_paths == ["acd"] * 5


def test_a_relay_whose_only_contact_is_missed_returns_the_bundle(run_cgr):
    links = [build_link("ab"), build_link("bd", [100, 200], actual=[]), build_link("ad", [500, 600])]
    assert run_cgr(links, [build_traffic("ad")]).delivery_paths == ["abad"]


def test_a_silent_neighbour_is_avoided_until_it_responds(run_cgr):
    links = [
        build_link("ab", actual=[[1000, 10_000]]),
        build_link("bd"),
        build_link("ac", delay=5),
        build_link("cd"),
    ]
    run = run_cgr(links, [build_traffic("ad"), build_traffic("ad", start=2000)])
    assert run.delivery_paths == ["acd", "abd"]
    assert run.delivery_times[0] < 60


def test_a_bundle_larger_than_any_contact_volume_spans_contacts(run_cgr):
    run = run_cgr(
        [build_link("ab", [0, 10], rate="80 kbit/s")], [build_traffic("ab", size=250_000)], repeat=100
    )
    assert 200 < run.delivery_times[0] < 210
    assert run.summary.relayed == 1


def test_a_bundle_larger_than_a_relay_buffer_avoids_it_and_blocks_no_other(run_cgr):
    links = [build_link("ab"), build_link("bd"), build_link("ac", [100, 200]), build_link("cd")]
    run = run_cgr(
        links, [build_traffic("ad", size=50_001), build_traffic("ad", size=50_000)], buffers={"b": 50_000}
    )
    assert run.delivery_paths == ["abd", "acd"]


def test_a_bundle_that_would_expire_in_transit_is_not_sent_and_blocks_no_other(run_cgr):
    run = run_cgr(
        [build_link("ab"), build_link("bc", [500, 600])],
        [build_traffic("ac", lifetime=400), build_traffic("ac")],
    )
    assert (run.delivery_paths, run.summary.relayed) == (["abc"], 2)


def test_sources_share_a_bottleneck_by_bytes_and_urgent_bundles_go_first(run_cgr):
    links = [build_link("ar"), build_link("br"), build_link("rd", [100, 200], rate="80 kbit/s")]
    traffic = [
        build_traffic("ad", 100, 20_000),
        build_traffic("bd", 1000, 2000),
        build_traffic("bd", 5, start=50, priority="urgent"),
    ]
    run = run_cgr(links, traffic)
    a, b = (run.summary.sources[name].delivered_bytes for name in "ab")
    assert a == pytest.approx(b, rel=0.15)
    assert [bundle.flow.priority for bundle in run.delivered_bundles[:5]] == [2] * 5


WINDOW_LISTS = st.lists(
    st.tuples(st.integers(0, 5), st.integers(0, 30)), min_size=1, max_size=3, unique_by=lambda w: w[0]
)


@settings(max_examples=60)
@given(
    st.dictionaries(st.sampled_from(["".join(p) for p in permutations("abcd", 2)]), WINDOW_LISTS, min_size=3)
)
def test_route_search_matches_exhaustive_search(plan):
    links = [
        {
            "from": a,
            "to": b,
            "contacts": [{"start": 10 * s, "end": 10 * s + 5, "delay": d} for s, d in windows],
        }
        for (a, b), windows in plan.items()
    ]
    network = build_network(links, [])
    origin, *others = network.names

    def compute_arrival(path):
        time = 0
        for pair in zip((origin, *path), path, strict=False):
            time = min(
                (max(time, w.start) + w.delay for w in network.planned[pair].iter_windows_after(time)),
                default=math.inf,
            )
        return time

    routes = RouteSearch(network, origin).find_routes(0.0)
    paths = [path for length in (1, 2, 3) for path in permutations(others, length)]
    for end in others:
        best = min((compute_arrival(path), len(path)) for path in paths if path[-1] == end)
        assert (routes[end].arrival, len(routes[end].legs)) == best if end in routes else best[0] == math.inf


@given(
    st.lists(
        st.tuples(st.sampled_from(["add", "remove", "dequeue"]), st.lists(st.integers(0, 40), min_size=1))
    )
)
def test_bundle_queue_matches_a_list_sorted_by_expiry(steps):
    queue, model = BundleQueue(RouteKey(2, (), 0, 1), 1, 7, 0.0), []
    for step, numbers in steps:
        if step == "add":
            bundles = [Bundle(0, 1, expires, Flow(1, 2, 1, 1.0)) for expires in numbers]
            queue.add(bundles)
            model += bundles
        elif step == "remove" and model:
            removed = {model[number % len(model)] for number in numbers}
            queue.remove(list(removed))
            model = [bundle for bundle in model if bundle not in removed]
        elif removed := queue.peek(index := queue.find_index_after(numbers[0]), len(numbers)):
            queue.replace_range(index, index + len(removed), [])
            model = [bundle for bundle in model if bundle not in removed]
        queued = queue.peek(queue.find_index_after(-1), len(model) + 1)
        assert set(queued) == set(model)
        assert [bundle.expires for bundle in queued] == sorted(bundle.expires for bundle in model)
