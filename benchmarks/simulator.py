"""Times `dtnd sim` and the ONE simulator on the same scenario, from process start to exit.

    python benchmarks/simulator.py --one PATH [--case NAME ...] [--repeats N]

The times include generating mobility. PATH is a compiled checkout of ONE.
Each case is the Smart-DTN-CC paper's Table 4 with a few changes.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple


class Case(NamedTuple):
    router: str
    node_count: int
    area_side_m: int
    update_intervals_s: tuple[float, ...]
    """ONE's update intervals. Its default is 0.1 s; dtnd has none."""


CASES = {
    "spray-50": Case("spray-and-wait", 50, 1000, (1.0, 0.1)),
    "epidemic-50": Case("epidemic", 50, 1000, (1.0,)),
    "spray-500": Case("spray-and-wait", 500, 3162, (1.0,)),
    "spray-500-dense": Case("spray-and-wait", 500, 1000, (1.0,)),
}
ONE_ROUTER_CLASSES = {"spray-and-wait": "SprayAndWaitRouter", "epidemic": "EpidemicRouter"}


class Timing(NamedTuple):
    wall_s: float
    cpu_s: float
    delivered: int
    relayed: int


def time_command(command: list[str], directory: Path) -> tuple[float, float, str]:
    """Run `command` in `directory`, and return its wall-clock seconds, CPU seconds and output."""
    initial_times, start_time = os.times(), time.monotonic()
    output = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=True).stdout
    final_times = os.times()
    return time.monotonic() - start_time, sum(final_times[2:4]) - sum(initial_times[2:4]), output


def run_dtnd(case: Case, congestion: str, seed: int, directory: Path) -> Timing:
    """Time `dtnd sim` on `case` with the controller `congestion`."""
    overrides = {
        "defaults.router": case.router,
        "defaults.congestion": congestion,
        "mobility.nodes": case.node_count,
    }
    overrides |= {
        "mobility.area": [case.area_side_m, case.area_side_m],
        "defaults.accept_dropped": str(congestion == "none").lower(),
    }
    command = [sys.executable, "-m", "dtnd", "sim", "terrestrial", "--json", "--seed", str(seed)]
    wall_s, cpu_s, output = time_command(
        command + [f"--set={key}={value}" for key, value in overrides.items()], directory
    )
    summary = json.loads(output)
    return Timing(wall_s, cpu_s, summary["delivered"], summary["relayed"])


def run_one_simulator(one_directory: Path, case: Case, step_s: float, seed: int, directory: Path) -> Timing:
    """Time the ONE simulator on `case`, with an update interval of `step_s`."""
    settings = {
        "Scenario": {
            "name": "case",
            "simulateConnections": "true",
            "updateInterval": step_s,
            "endTime": 43_200,
        },
        "radio": {"type": "SimpleBroadcastInterface", "transmitSpeed": 312_500, "transmitRange": 150},
        "Group": {
            "groupID": "n",
            "nrofHosts": case.node_count,
            "router": ONE_ROUTER_CLASSES[case.router],
            "bufferSize": "4M",
        },
        "SprayAndWaitRouter": {"nrofCopies": 10, "binaryMode": "true"},
        "Events": {"nrof": 1},
        "Events1": {"class": "MessageEventGenerator", "interval": "1,300", "size": "50k,100k", "prefix": "M"},
        "MovementModel": {"rngSeed": seed, "worldSize": f"{case.area_side_m},{case.area_side_m}"},
        "Report": {"nrofReports": 1, "reportDir": directory, "report1": "MessageStatsReport"},
        "Optimization": {"cellSizeMult": 5, "randomizeUpdateOrder": "true"},
    }
    settings["Scenario"] |= {"nrofHostGroups": 1}
    settings["Group"] |= {"movementModel": "RandomWaypoint", "speed": "0.5,1.5", "waitTime": "0,120"}
    settings["Group"] |= {"msgTtl": 500, "nrofInterfaces": 1, "interface1": "radio"}
    settings["Events1"] |= {"hosts": f"0,{case.node_count}"}
    lines = [f"{group}.{key} = {value}" for group, table in settings.items() for key, value in table.items()]
    # ONE always reads this file from its working directory, so this replaces its bundled defaults.
    (directory / "default_settings.txt").write_text("\n".join(lines))
    class_path = f"{one_directory / 'target'}:{one_directory / 'lib'}/*"
    wall_s, cpu_s, _ = time_command(
        ["java", "-Xmx4g", "-cp", class_path, "core.DTNSim", "-b", "1"], directory
    )
    report = dict(
        re.findall(r"^(\w+): (\S+)$", (directory / "case_MessageStatsReport.txt").read_text(), re.M)
    )
    return Timing(wall_s, cpu_s, int(report["delivered"]), int(report["relayed"]))


def format_speedup(one_times: list[float], dtnd_times: list[float]) -> str:
    """Return the median and range of the pairwise ratios of ONE's time to dtnd's."""
    ratios = [a / b for a, b in zip(one_times, dtnd_times, strict=True)]
    return f"{statistics.median(ratios):.1f}x ({min(ratios):.1f}-{max(ratios):.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--one", type=Path, required=True)
    parser.add_argument("--case", action="append", choices=CASES)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    for name in arguments.case or CASES:
        case, runs = CASES[name], {}
        for seed in range(1, arguments.repeats + 1):
            with tempfile.TemporaryDirectory() as directory:
                for congestion in ("none", "smart"):
                    runs.setdefault(f"dtnd, {congestion}", []).append(
                        run_dtnd(case, congestion, seed, Path(directory))
                    )
                for step_s in case.update_intervals_s:
                    timing = run_one_simulator(arguments.one.resolve(), case, step_s, seed, Path(directory))
                    runs.setdefault(f"ONE, {step_s:g} s step", []).append(timing)
        print(name)
        for label, timings in runs.items():
            wall_s, cpu_s, delivered, relayed = map(statistics.median, zip(*timings, strict=True))
            counts = f"{delivered:.0f} delivered, {relayed:.0f} relayed"
            print(f"  {label:<18}{wall_s:7.2f} s, CPU {cpu_s:7.2f} s, {counts}")
        for dtnd_label in (label for label in runs if label.startswith("dtnd")):
            for one_label in (label for label in runs if label.startswith("ONE")):
                wall_s, cpu_s = (
                    format_speedup([t[i] for t in runs[one_label]], [t[i] for t in runs[dtnd_label]])
                    for i in (0, 1)
                )
                print(f"  {dtnd_label} against {one_label}: {wall_s} wall, {cpu_s} CPU", flush=True)


if __name__ == "__main__":
    main()
