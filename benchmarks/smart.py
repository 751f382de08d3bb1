"""Measures the `smart` congestion controller for docs/measurements.md, and prints Markdown tables.

    python benchmarks/smart.py [PART ...] [--seeds 101-110] [--cache FILE]

Seeds 1 to 10, and random topologies 1 to 20, were used for tuning. All parts take about 15 CPU minutes.
"""

import argparse
import json
import shelve
import subprocess
import sys
import time
from collections.abc import Callable, MutableMapping, Sequence
from itertools import pairwise
from random import Random
from statistics import mean, quantiles, stdev
from typing import Any, NamedTuple

from scipy.stats import t as student_t

from dtnd.agent.agent import Agent
from dtnd.agent.bundle import Bundle, Flow
from dtnd.scenario.load import load
from dtnd.scenario.model import Scenario
from dtnd.scenario.network import Network
from dtnd.sim.simulator import simulate
from dtnd.study.bound import compute_bound
from dtnd.study.results import summarise_run

# Each value is (built-in scenario, overrides).
SCHEDULED_CASES = {
    "T5-100": ("earth-mars", {"traffic.0.interval": [1, 100]}),
    "T5-300": ("earth-mars", {}),
    "T5-500": ("earth-mars", {"traffic.0.interval": [1, 500]}),
    "P3k-100": ("earth-mars-periodic", {"periodic.gap": 3000}),
    "P5k-100": ("earth-mars-periodic", {}),
}
INACCURATE_PLAN_CASES = ("missed-contacts", "shortened-contacts", "lossy-links", "shifting-load")
SPARSE_CASE = "terrestrial-sparse"
SHORTENED_CASES = {
    "terrestrial, 2 h": ("terrestrial", {"duration": "2h"}),
    "terrestrial-streets, 2 h": ("terrestrial-streets", {"duration": "2h"}),
    "ants-grid, 300 s": ("ants-grid", {"duration": 300}),
}
OTHER_CONTROLLERS = ("none", "afner", "ccc", "rrcc", "sr", "smart-paper")
FEATURES = ("credit", "send_early", "spill", "triage", "purge", "notices", "fair", "reserve", "learning")
REPLICA_FEATURES = ("displace", "hand_over", "learning")
TOPOLOGIES_PER_SEED = 3


def generate_scenario(seed: int) -> dict[str, Any]:
    """Return a random scenario of sources, one or two relay layers, and sinks. Half have two-way traffic."""
    random = Random(f"shape {seed}")
    widths = [random.randint(1, 3), *(random.randint(2, 4) for _ in range(random.randint(1, 2)))]
    widths.append(random.randint(1, 2))
    layers = [[f"{'abcd'[depth]}{n}" for n in range(width)] for depth, width in enumerate(widths)]
    duration, links = 20_000, []
    for upper, lower in pairwise(layers):
        pairs = {(a, random.choice(lower)) for a in upper} | {(random.choice(upper), b) for b in lower}
        pairs |= {(a, b) for a in upper for b in lower if random.random() < 0.3}
        for pair in sorted(pairs):
            period, length = int(random.uniform(1500, 4000)), int(random.uniform(200, 800))
            starts = range(random.randrange(period), duration, period)
            links.append(
                {
                    "between": list(pair),
                    "rate": random.choice(["20 kbit/s", "100 kbit/s", "2 Mbit/s", "2 Mbit/s"]),
                    "delay": random.choice([0, 1, 1, 10, 60]),
                    "contacts": [[start, start + length] for start in starts],
                }
            )
    flows = [(layers[0], layers[-1])] + [(layers[-1], layers[0])] * (random.random() < 0.5)
    max_interval = random.choice([40, 80, 160]) * len(flows)
    lifetime = random.choice([6000, 12_000, 30_000])
    return {
        "duration": duration,
        "seed": seed,
        "nodes": {
            name: {"buffer": f"{random.choice([1, 2, 4, 8])} MB"} for names in layers for name in names
        },
        "links": links,
        "traffic": [
            {
                "from": a,
                "to": b,
                "size": ["20 kB", "100 kB"],
                "interval": [1, max_interval],
                "lifetime": lifetime,
            }
            for a, b in flows
        ],
    }


def load_case(case: str, seed: int, defaults: dict[str, Any]) -> Network:
    """Load `case`, which is "random", a key of the tables above or a built-in scenario, with `defaults`."""
    if case == "random":
        return Network(Scenario.model_validate(generate_scenario(seed) | {"defaults": defaults}), case)
    name, overrides = (SCHEDULED_CASES | SHORTENED_CASES).get(case, (case, {}))
    return load(name, overrides | {"seed": seed} | {f"defaults.{key}": v for key, v in defaults.items()})


class RunResult(NamedTuple):
    share: float
    """The percentage delivered: of the bound's bytes with a contact plan, else of the offered bundles."""
    latency: float


class CaseRunner:
    """Simulates a case on every seed, and caches the results."""

    def __init__(self, seeds: Sequence[int], cache: MutableMapping[str, Any]) -> None:
        self.seeds = seeds
        self._cache = cache

    def _load_or_compute(self, key: Any, compute: Callable[[], Any]) -> Any:
        encoded_key = json.dumps(key, sort_keys=True)
        if encoded_key not in self._cache:
            self._cache[encoded_key] = compute()
        return self._cache[encoded_key]

    def _simulate_case(self, case: str, seed: int, defaults: dict[str, Any]) -> tuple[Any, ...]:
        """Simulate one run, and return the fields of its `RunResult` as a plain tuple for the cache."""
        network = load_case(case, seed, defaults)
        summary = summarise_run(network, simulate(network))
        share = summary.delivery_ratio
        if not network.scenario.opportunistic:
            bound_bytes = self._load_or_compute(["bound", case, seed], lambda: compute_bound(network).bytes)
            share = summary.delivered_bytes / bound_bytes if bound_bytes else 1.0
        return 100 * share, summary.latency_mean_s or 0.0

    def run_case(self, case: str, **defaults: Any) -> list[RunResult]:
        """Return one result per seed. `defaults` overrides the scenario's node defaults."""
        seeds = self.seeds
        if case == "random":
            seeds = range(seeds[0], seeds[0] + TOPOLOGIES_PER_SEED * len(seeds))
        return [
            RunResult(
                *self._load_or_compute(
                    [case, s, defaults], lambda s=s: self._simulate_case(case, s, defaults)
                )
            )
            for s in seeds
        ]

    def compute_shares(self, case: str, **defaults: Any) -> list[float]:
        return [run.share for run in self.run_case(case, **defaults)]


def disable_feature(feature: str) -> dict[str, Any]:
    """Return the settings that disable one feature of `smart`."""
    return {"smart": {feature: False}}


def format_estimate(values: Sequence[float], sign: str = "") -> str:
    """Return the mean of `values` with its 95% confidence interval. A `sign` of "+" always shows the sign."""
    half_width = student_t.ppf(0.975, len(values) - 1) * stdev(values) / len(values) ** 0.5
    return f"{mean(values):{sign}.1f} ± {half_width:.1f}"


def format_difference(values: Sequence[float], baseline: Sequence[float]) -> str:
    """Return the mean paired difference of `values` from `baseline`, with its confidence interval."""
    return format_estimate([a - b for a, b in zip(values, baseline, strict=True)], "+")


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(row) + " |")
    print(flush=True)


def benchmark_scheduled(runner: CaseRunner) -> None:
    """Print the share of the bound that each controller and router delivers on the scheduled scenarios."""

    def compute_paper_shares(case: str, router: str) -> list[float]:
        """Return the shares of `smart-paper` with the better of its two action selection methods."""
        choices = [{"smart-paper": {"selection": selection}} for selection in ("boltzmann", "wolf")]
        results = [
            runner.compute_shares(case, router=router, congestion="smart-paper", settings=s) for s in choices
        ]
        return max(results, key=mean)

    rows: dict[str, Callable[[str], list[float]]] = {
        "`smart`, CGR": runner.compute_shares,
        "`smart`, Epidemic": lambda case: runner.compute_shares(case, router="epidemic"),
        "`none`, Epidemic": lambda case: runner.compute_shares(case, router="epidemic", congestion="none"),
        "`smart-paper`, Epidemic": lambda case: compute_paper_shares(case, "epidemic"),
        "`smart-paper`, CGR": lambda case: compute_paper_shares(case, "cgr"),
    }
    shares_by_row = {name: [shares(case) for case in SCHEDULED_CASES] for name, shares in rows.items()}
    lines = [
        [name, *map(format_estimate, row), f"{mean(map(mean, row)):.1f}"]
        for name, row in shares_by_row.items()
    ]
    for name, numerator, denominator in (
        ("ratio to the paper's set-up", "`smart`, CGR", "`smart-paper`, Epidemic"),
        ("ratio, both with CGR", "`smart`, CGR", "`smart-paper`, CGR"),
        ("ratio, both with Epidemic", "`smart`, Epidemic", "`smart-paper`, Epidemic"),
    ):
        ratios = [
            mean(a) / mean(b)
            for a, b in zip(shares_by_row[numerator], shares_by_row[denominator], strict=True)
        ]
        lines.append([name, *(f"{ratio:.2f}" for ratio in ratios), ""])
    print_table(["% of the bound", *SCHEDULED_CASES, "mean"], lines)


def benchmark_opportunistic(runner: CaseRunner) -> None:
    """Print each controller's delivery ratio on the sparse mobile scenario, with and without receipts."""
    smart_runs = runner.run_case(SPARSE_CASE)
    share, latency = mean(run.share for run in smart_runs), mean(run.latency for run in smart_runs)
    rows = [["`smart`", format_estimate([run.share for run in smart_runs]), "", f"{latency:.0f}", "", ""]]
    for other in OTHER_CONTROLLERS:
        runs, receipt_shares = (
            runner.run_case(SPARSE_CASE, congestion=other),
            runner.compute_shares(SPARSE_CASE, congestion=other, receipts=True),
        )
        shares, latency = [run.share for run in runs], mean(run.latency for run in runs)
        ratios = f"{share / mean(shares):.2f}", f"{share / mean(receipt_shares):.2f}"
        rows.append(
            [
                f"`{other}`",
                format_estimate(shares),
                ratios[0],
                f"{latency:.0f}",
                format_estimate(receipt_shares),
                ratios[1],
            ]
        )
    print_table(["controller", "% of offered", "ratio", "latency, s", "with receipts", "ratio"], rows)


def benchmark_built_in_scenarios(runner: CaseRunner) -> None:
    """Print `smart` against the best other controller on each built-in scenario."""
    planned = [
        (case, router)
        for case in ("T5-300", "P5k-100", *INACCURATE_PLAN_CASES)
        for router in ("cgr", "epidemic")
    ]
    rows = []
    for case, router in planned + [(case, "") for case in (SPARSE_CASE, *SHORTENED_CASES)]:
        defaults = {"router": router} if router == "epidemic" else {}
        smart_shares = runner.compute_shares(case, **defaults)
        other_shares = {
            other: runner.compute_shares(case, congestion=other, **defaults) for other in OTHER_CONTROLLERS
        }
        best = max(other_shares, key=lambda other: mean(other_shares[other]))
        best_cell = f"{mean(other_shares[best]):.1f} (`{best}`)"
        rows.append(
            [
                case,
                router or "epidemic",
                f"{mean(smart_shares):.1f}",
                best_cell,
                format_difference(smart_shares, other_shares[best]),
            ]
        )
    print_table(["scenario", "router", "`smart`", "best other", "difference, points"], rows)


def benchmark_learning(runner: CaseRunner) -> None:
    """Print the delivery and latency of `smart` with learning enabled and disabled."""
    rows = []
    for case in (*INACCURATE_PLAN_CASES, *SCHEDULED_CASES, "random", SPARSE_CASE):
        enabled_runs, disabled_runs = (
            runner.run_case(case),
            runner.run_case(case, settings=disable_feature("learning")),
        )
        shares = [[run.share for run in runs] for runs in (enabled_runs, disabled_runs)]
        latency = " / ".join(
            f"{mean(run.latency for run in runs):.0f}" for runs in (enabled_runs, disabled_runs)
        )
        gain = f"{100 * (mean(shares[0]) / mean(shares[1]) - 1):+.0f}%"
        rows.append(
            [
                case,
                f"{mean(shares[0]):.1f}",
                f"{mean(shares[1]):.1f}",
                format_difference(*shares),
                gain,
                latency,
            ]
        )
    print_table(["scenario", "on", "off", "difference, points", "delivered", "latency on / off, s"], rows)


def benchmark_ablation(runner: CaseRunner) -> None:
    """Print the delivery, and in parentheses the latency, of `smart` with each feature disabled."""

    def format_cell(case: str, **defaults: Any) -> str:
        runs = runner.run_case(case, **defaults)
        return f"{mean(run.share for run in runs):.1f} ({mean(run.latency for run in runs):.0f})"

    for cases, features in (
        ((*SCHEDULED_CASES, "shifting-load", "random"), FEATURES),
        ((SPARSE_CASE,), REPLICA_FEATURES),
    ):
        rows = [["nothing", *(format_cell(case) for case in cases)]]
        rows += [
            [f"`{name}`", *(format_cell(case, settings=disable_feature(name)) for case in cases)]
            for name in features
        ]
        rows.append(["receipts", *(format_cell(case, receipts=False) for case in cases)])
        rows.append(["everything (`none`)", *(format_cell(case, congestion="none") for case in cases)])
        print_table(["disabled", *cases], rows)


def benchmark_random_topologies(runner: CaseRunner) -> None:
    """Print the distribution of the share of the bound over random topologies."""
    rows = []
    for name, defaults in (
        ("`smart`, CGR", {}),
        ("`none`, CGR", {"congestion": "none"}),
        ("`none`, Epidemic", {"congestion": "none", "router": "epidemic"}),
    ):
        shares = runner.compute_shares("random", **defaults)
        statistics = min(shares), quantiles(shares, n=10)[0], *quantiles(shares), mean(shares)
        win_count = sum(
            share > smart_share + 1
            for share, smart_share in zip(shares, runner.compute_shares("random"), strict=True)
        )
        rows.append([name, *(f"{value:.1f}" for value in statistics), f"{win_count} of {len(shares)}"])
    print_table(
        ["% of the bound", "minimum", "10%", "25%", "median", "75%", "mean", "beats `smart` by a point"], rows
    )


def _measure_relay_time(congestion: str, stored_count: int) -> float:
    """Return the CPU seconds per bundle to relay 200,000 bundles from a source that stores `stored_count`."""
    size, batch_size = 100, 2000
    scenario = {
        "defaults": {"congestion": congestion, "buffer": size * (stored_count + 4 * batch_size)},
        "nodes": {"a": {}, "b": {}, "c": {}},
        "links": [{"between": ["a", "b"]}, {"between": ["b", "c"]}],
    }
    network = Network(Scenario.model_validate(scenario), "chain")
    agents = {network.nodes[name].id: Agent(network, name, Random(0)) for name in "abc"}
    for (sender, receiver), timeline in network.planned.timelines.items():
        agents[sender].set_contact(receiver, timeline.windows[0], 0.0)
    flow, now, delivered_count = Flow(1, 3, 1, 1e6), 0.0, 0
    agents[3].inbox.receiver_counts[1] = 1
    agents[1].admission.create_bundles(flow, [size] * stored_count, now, now)
    start = time.process_time()
    while delivered_count < 200_000:
        now += 0.01
        # The application offers more than fits. `none` would drop to admit it, so it gets only what fits.
        count = agents[1].buffer.free_bytes // size + (congestion == "smart")
        agents[1].admission.create_bundles(flow, [size] * count, now, now)
        for number in (1, 2):
            if transfer := agents[number].build_transfer(number + 1, now):
                pairs = zip(transfer.bundles, transfer.notes, strict=True)
                copies = [Bundle(b.id, b.size, b.expires, b.flow, note) for b, note in pairs]
                assert not agents[number + 1].admission.receive_bundles(number, copies, now)
                agents[number].transfers.acknowledge_transfer(transfer, None, now)
        arrived = agents[3].inbox.pop_bundles(1, 1e18, 1e18)
        agents[3].retention.remove_delivered(arrived, now)
        delivered_count += len(arrived)
        for agent in agents.values():
            agent.handle_timers(now)
            agent.control.advertise_capacity(now)
            while agent.control.outbox:
                receiver, message = agent.control.outbox.pop(0)
                agents[receiver].control.receive_messages(agent.number, [message], now)
    return (time.process_time() - start) / delivered_count


def benchmark_cpu_cost(runner: CaseRunner) -> None:
    """Print the CPU time per relayed bundle under `smart` and `none`."""
    rows = []
    for stored_count in (10_000, 1_000_000):
        smart_s, none_s = (_measure_relay_time(congestion, stored_count) for congestion in ("smart", "none"))
        rows.append(
            [f"{stored_count:,}", f"{smart_s * 1e6:.1f}", f"{none_s * 1e6:.1f}", f"{smart_s / none_s:.2f}"]
        )
    print_table(["bundles in the full source", "`smart`, µs", "`none`, µs", "ratio"], rows)


def benchmark_daemons(runner: CaseRunner) -> None:
    """Print the bytes delivered on real daemons and in the simulator."""
    rows, seed = [], runner.seeds[0]
    for case in ("T5-100", "P5k-100"):
        name, overrides = SCHEDULED_CASES[case]
        options = [name, "--seed", str(seed), "--json"]
        options += [f"--set={key}={json.dumps(value)}" for key, value in overrides.items()]
        daemon_summary, simulated_summary = (
            json.loads(subprocess.check_output([sys.executable, "-m", "dtnd", command, *options]))
            for command in ("run", "sim")
        )
        sizes = daemon_summary["delivered_bytes"], simulated_summary["delivered_bytes"]
        rows.append([case, f"{sizes[0]:,}", f"{sizes[1]:,}", f"{100 * (sizes[0] / sizes[1] - 1):+.1f}%"])
    print_table(["delivered bytes", "daemons", "simulator", "difference"], rows)


PARTS = {
    "scheduled": benchmark_scheduled,
    "opportunistic": benchmark_opportunistic,
    "built_ins": benchmark_built_in_scenarios,
    "learning": benchmark_learning,
    "ablation": benchmark_ablation,
    "shapes": benchmark_random_topologies,
    "cost": benchmark_cpu_cost,
    "daemons": benchmark_daemons,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--seeds", default="101-110", metavar="FIRST-LAST")
    parser.add_argument("--cache", help="file that caches runs; delete it when the code changes")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - PARTS.keys():
        parser.error(f"unknown part '{unknown.pop()}'; choose from {', '.join(PARTS)}")
    first, last = map(int, arguments.seeds.split("-"))
    with shelve.open(arguments.cache) if arguments.cache else shelve.Shelf({}) as cache:
        runner = CaseRunner(range(first, last + 1), cache)
        for name in arguments.parts or PARTS:
            print(f"## {name}\n")
            PARTS[name](runner)


if __name__ == "__main__":
    main()
