"""Times the contact plan readers and the mobility models, and prints the models' contact statistics.

    python benchmarks/plans.py [readers] [mobility] [statistics] [--contacts N]

Times are CPU seconds of a fresh process, including start-up. Each reader's time is also given relative to
a baseline loop that only splits as many lines and parses their numbers; that ratio is machine-independent.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from random import Random
from statistics import fmean

from dtnd.scenario.load import load

NODE_COUNT = 100
LOAD_SCRIPT = (
    "import json, sys; from dtnd.scenario.load import load; n = load(sys.argv[1], json.loads(sys.argv[2])); "
    "print(sum(len(t.windows) for t in n.actual.timelines.values()))"
)
BASELINE_SCRIPT = "import sys; print(len([[float(w) for w in l.split()[2:]] for l in open(sys.argv[1])]))"


def generate_contacts(contact_count: int) -> Iterator[tuple[int, int, int, int]]:
    """Yield `contact_count` seeded random contacts as (sender, receiver, start, end)."""
    random = Random(1)
    for index in range(contact_count):
        a, b = random.sample(range(1, NODE_COUNT + 1), 2)
        yield a, b, 10 * index + 1, 10 * index + random.randint(2, 9)


def generate_plan_lines(plan_format: str, contact_count: int) -> Iterator[str]:
    """Yield the lines of a plan file in `plan_format` with `contact_count` one-way contacts."""
    if plan_format == "ion":
        pairs = ((a, b) for a in range(1, NODE_COUNT) for b in range(a + 1, NODE_COUNT + 1))
        yield from (f"a range +0 +{10 * contact_count} {a} {b} 1" for a, b in pairs)
        yield from (
            f"a contact +{start} +{end} {a} {b} 125000"
            for a, b, start, end in generate_contacts(contact_count)
        )
    elif plan_format == "ccp":
        yield from (
            f"a contact {start} {end} {a} {b} 1mbit 0 1000 0"
            for a, b, start, end in generate_contacts(contact_count)
        )
    elif plan_format == "csv":
        yield "source,destination,contact_start(s),contact_end(s),data_rate(bps),delay(s),link_type"
        yield from (
            f"n{a},n{b},{start}.25,{end}.5,1000000,1.{end % 1000},rf"
            for a, b, start, end in generate_contacts(contact_count)
        )
    elif plan_format == "hdtn":
        entries = (
            f'{{"source":{a},"dest":{b},"startTime":{start},"endTime":{end},"rateBitsPerSec":1000000,"owlt":1}}'
            for a, b, start, end in generate_contacts(contact_count)
        )
        yield f'{{"contacts":[{next(entries)}'
        yield from (f",{entry}" for entry in entries)
        yield "]}"
    elif plan_format == "one":
        yield from (
            f"{start} CONN {a} {b} up\n{end} CONN {a} {b} down"
            for a, b, start, end in generate_contacts(contact_count // 2)
        )
    else:
        yield from (
            f"{a}\t{b}\t{start}\t{end}\t1\t0" for a, b, start, end in generate_contacts(contact_count)
        )


def measure_process(*arguments: str | Path) -> tuple[float, float, str]:
    """Run Python with `arguments`, and return its CPU seconds, peak resident megabytes and output."""
    child = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True)
    assert child.stdout
    output = child.stdout.read()
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, arguments
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, output


def benchmark_readers(contact_count: int) -> None:
    """Print the time to load and to check a plan of `contact_count` contacts in each format."""
    with tempfile.TemporaryDirectory() as directory:
        plan, scenario, baseline_s = Path(directory, "plan.txt"), Path(directory, "scenario.toml"), 0.0
        scenario.write_text('[plan]\nfile = "plan.txt"\n')
        for plan_format in ("ion", "ccp", "csv", "hdtn", "one", "haggle"):
            with plan.open("w") as file:
                file.writelines(f"{line}\n" for line in generate_plan_lines(plan_format, contact_count))
            if not baseline_s:
                baseline_s = measure_process("-c", BASELINE_SCRIPT, plan)[0]
            load_s, megabytes, _ = measure_process("-c", LOAD_SCRIPT, scenario, "{}")
            check_s, _, output = measure_process("-m", "dtnd", "plan", "check", "--json", plan)
            assert json.loads(output)["contacts"] == contact_count
            print(
                f"{plan_format:7} load {load_s:4.1f} s ({load_s / baseline_s:.1f} x baseline), "
                f"{megabytes:4.0f} MB; check {check_s:4.1f} s",
                flush=True,
            )


def benchmark_mobility() -> None:
    """Print the contact count, CPU time and memory of loading each mobility scenario."""
    cases: list[tuple[str, dict[str, object]]] = [
        ("earth-mars", {}),
        ("terrestrial", {}),
        ("terrestrial", {"mobility.model": "random-walk"}),
        ("terrestrial-streets", {}),
        ("ants-grid", {}),
        ("terrestrial", {"mobility.nodes": 500, "mobility.area": [10_000, 10_000]}),
        ("terrestrial", {"mobility.nodes": 500, "mobility.area": [3162, 3162]}),
        ("terrestrial", {"mobility.nodes": 500}),
    ]
    for name, overrides in cases:
        seconds, megabytes, output = measure_process("-c", LOAD_SCRIPT, name, json.dumps(overrides))
        print(
            f"{name} {overrides}: {int(output) // 2} contacts, {seconds:.2f} s, {megabytes:.0f} MB",
            flush=True,
        )


def print_contact_statistics(seed_count: int = 20) -> None:
    """Print each mobility model's mean contact rate, contact duration and inter-contact time."""
    for model in ("random-waypoint", "random-walk"):
        for pause in (120, 0):
            runs = []
            for seed in range(1, seed_count + 1):
                overrides = {"seed": seed, "mobility.model": model, "mobility.pause": [0, pause]}
                timelines = load("terrestrial", overrides).actual.timelines
                pairs = [timeline.windows for (a, b), timeline in timelines.items() if a < b]
                durations = (w.end - w.start for windows in pairs for w in windows if w.end < math.inf)
                gaps = (b.start - a.end for windows in pairs for a, b in pairwise(windows))
                runs.append((sum(map(len, pairs)) / 12, fmean(durations), fmean(gaps)))
            rate, duration, gap = map(fmean, zip(*runs, strict=True))
            print(
                f"{model}, pauses up to {pause} s: {rate:.0f} contacts/h, "
                f"duration {duration:.1f} s, inter-contact time {gap:.0f} s"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["readers", "mobility", "statistics"])
    parser.add_argument("--contacts", type=int, default=1_000_000)
    options = parser.parse_args()
    parts = {
        "readers": lambda: benchmark_readers(options.contacts),
        "mobility": benchmark_mobility,
        "statistics": print_contact_statistics,
    }
    for part in options.parts:
        parts[part]()
