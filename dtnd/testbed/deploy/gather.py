"""`dtnd gather`: fetches a deployment's run records and shaper reports through Compose or Ansible."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from dtnd.agent.record import Outage, RunRecord
from dtnd.agent.workload import get_checkpoint_interval, get_recording_end
from dtnd.errors import UserError
from dtnd.scenario.load import load
from dtnd.scenario.network import Network
from dtnd.testbed.deploy.roles import get_host_name
from dtnd.testbed.deploy.scenario_file import read_warnings
from dtnd.testbed.observations import Outcome
from dtnd.testbed.timing import build_outcome

NodeResults = dict[str, dict[str, Any]]
"""The output of `harvest.collect_results`, by node name."""

_REPORTING_DELAY_S = 5.0
"""Real seconds by which a running process's last write may precede `until`, beyond its write interval."""


def _run_command(directory: Path, command: list[str], stdout: Any) -> bytes:
    """Run `command` in `directory` and return any captured output. Raise UserError if it fails."""
    if not shutil.which(command[0]):
        raise UserError(f"'{command[0]}' is not installed; gather on the machine that runs the deployment")
    result = subprocess.run(command, cwd=directory, stdin=subprocess.DEVNULL, stdout=stdout)
    if result.returncode:
        raise UserError(f"{directory}: {command[0]} could not fetch every record; see its output above")
    return result.stdout


def _fetch_from_compose(directory: Path, options: list[str], scratch: Path) -> tuple[Network, NodeResults]:
    command = ["docker", "compose", "--progress", "quiet", *options, "run", "--rm", "--no-deps", "-T"]
    output = json.loads(_run_command(directory, [*command, "setup", "harvest"], subprocess.PIPE))
    (scratch / "scenario.toml").write_text(output["scenario"], encoding="utf-8")
    return load(scratch / "scenario.toml"), output["nodes"]


def _fetch_from_hosts(directory: Path, options: list[str], scratch: Path) -> tuple[Network, NodeResults]:
    variables = json.dumps({"dtnd_records": str(scratch)})
    _run_command(
        directory, ["ansible-playbook", "gather.yml", "--extra-vars", variables, *options], sys.stderr
    )
    start = (directory / "start").read_text().strip()
    network, results = load(directory / "files" / "scenario.toml", {"start": start}), {}
    for name in network.nodes:
        path = scratch / f"{get_host_name(network, name)}.json"
        if not path.exists():
            raise UserError(f"{directory}: '{name}' returned no record; gather needs every host")
        results[name] = json.loads(path.read_bytes())
    return network, results


def _find_last_time(network: Network, results: NodeResults) -> float:
    """Return the scenario time that every running node's record covers, or else the last node's stop time."""
    assert network.scenario.start
    time_zero = network.scenario.start.timestamp()
    started = [result for result in results.values() if result.get("record")]
    running = [result["alive"] for result in started if result.get("running")]
    last = min(running) if running else max((result["alive"] for result in started), default=time_zero)
    return max(0.0, last - time_zero) * network.scenario.speed


def _decode_record(network: Network, name: str, result: dict[str, Any], until: float) -> RunRecord:
    """Return node `name`'s run record, plus any outage that lasts to `until` and so is not recorded yet."""
    if result["record"] is None:
        return RunRecord(network.nodes[name].id, outages=[Outage("down", 0.0, until)])
    record = RunRecord.from_plain(result["record"])
    tolerance = get_checkpoint_interval(network) + _REPORTING_DELAY_S * network.scenario.speed
    if record.alive_until is not None and until - record.alive_until > tolerance:
        record.outages.append(Outage("stall" if result["running"] else "down", record.alive_until, until))
    return record


def _decode_report(network: Network, name: str, report: dict[str, Any], until: float) -> dict[str, Any]:
    """Return the `report` of node `name`'s shaper, plus any downtime that lasts to `until`."""
    alive_until = report["state"]["alive_until"] if "state" in report else until
    if until - alive_until > _REPORTING_DELAY_S * network.scenario.speed:
        report["deviations"].append([name, "shaper-down", alive_until, until])
    return report


def assess_results(network: Network, results: NodeResults) -> Outcome:
    """Return the outcome up to the scenario's end, or up to the last time that `results` cover."""
    last_time = _find_last_time(network, results)
    if not last_time:
        time_zero = f"{network.scenario.start:%Y-%m-%dT%H:%M:%SZ}"
        raise UserError(f"{network.name}: no node has run past time zero, {time_zero}; wait")
    until = min(last_time, get_recording_end(network))
    records, reports = [], []
    for name, result in results.items():
        if "record" in result:
            records.append(_decode_record(network, name, result, until))
        if "shaper" in result:
            reports.append(_decode_report(network, name, result["shaper"], until))
    if last_time > until and any(record.alive_until is None for record in records):
        network.warnings.append(
            f"some nodes recorded no counts at {until:g} s, so their transfers and drops are counted to "
            f"{last_time:.0f} s; deploy this version of dtnd"
        )
    if network.scenario.faults:
        network.warnings.append(
            "the scenario's [[faults]] were not applied; 'dtnd run --on docker' applies them"
        )
    return build_outcome(network, records, reports, until)


def gather_results(directory: Path, options: list[str]) -> tuple[Network, Outcome]:
    """Return the network and outcome of the deployment in `directory`. `options` go to Compose or Ansible."""
    if (directory / "gather.yml").exists():
        fetch_results, scenario_path = _fetch_from_hosts, directory / "files" / "scenario.toml"
    elif (directory / "compose.yaml").exists():
        fetch_results, scenario_path = _fetch_from_compose, directory / "compose" / "scenario.toml"
    else:
        raise UserError(f"{directory}: contains no deployment; name the directory that 'dtnd deploy' wrote")
    with tempfile.TemporaryDirectory() as scratch:
        network, results = fetch_results(directory, options, Path(scratch))
    network.name = directory.resolve().name
    network.warnings += read_warnings(scenario_path)
    return network, assess_results(network, results)
