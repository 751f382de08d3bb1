"""Writes a run's result files to the `--out` directory."""

import csv
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dtnd.agent.record import RunRecord
from dtnd.errors import UserError
from dtnd.outputs import check_overwrite, open_output_directory, prepare_directory, track_files
from dtnd.scenario.network import Network
from dtnd.scenario.save import flatten_network, format_scenario
from dtnd.scenario.traffic import format_message_id
from dtnd.study.delivery_table import DeliveryTable
from dtnd.study.learners import collect_learner_states, write_learners
from dtnd.study.results import Summary

RUN_FILES = (
    "summary.json",
    "deliveries.csv",
    "application_deliveries.csv",
    "scenario.toml",
    "learners.json",
    "report.html",
)
COMPARISON_FILES = "comparison.json", "comparison.csv", "runs.csv", "report.html"


def prepare_run_directory(directory: Path, network: Network | None = None) -> None:
    """Create `directory` before a run. Raise UserError if `write_run` would fail or destroy a user's file."""
    scenario_path = directory / "scenario.toml"
    if (
        network
        and scenario_path.exists()
        and Path(network.name).exists()
        and scenario_path.samefile(network.name)
    ):
        raise UserError(
            f"--out {directory}: the results would overwrite {network.name}; name another directory"
        )
    prepare_directory(directory, RUN_FILES)


@contextmanager
def track_captures(directory: Path, network: Network) -> Iterator[None]:
    """Guard the nodes' pcap files in `directory`.

    On entry, raise UserError if a capture would overwrite a user's file. On exit, add them to the manifest.
    """
    file_names = [f"{name}.pcap" for name in network.nodes]
    check_overwrite(directory, file_names)
    with track_files(directory, file_names):
        yield


def escape_csv_formula(cell: str) -> str:
    """Prefix `cell` with an apostrophe if a spreadsheet would otherwise evaluate it as a formula."""
    return "'" + cell if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(header)
        writer.writerows(rows)


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def _iterate_delivery_rows(network: Network, deliveries: DeliveryTable) -> Iterator[tuple[Any, ...]]:
    """Yield the rows of deliveries.csv."""
    names = network.names
    for chunk in deliveries.iterate_delivered():
        source = names[chunk.source]
        times = chunk.created.round(6), chunk.delivered.round(6)
        columns = [column.tolist() for column in (chunk.message, chunk.destination, chunk.size, *times)]
        for number, destination, size, created, delivered in zip(*columns, strict=True):
            id_cell = escape_csv_formula(format_message_id(network, number))
            yield id_cell, source, names[destination], size, created, delivered


def _iterate_application_delivery_rows(
    network: Network, records: Sequence[RunRecord], until: float
) -> Iterator[tuple[Any, ...]]:
    """Yield the rows of application_deliveries.csv, one per bundle delivered by `until`."""
    for record in records:
        for row in record.application_deliveries:
            if row.delivered <= until:
                node_names = network.names.get(row.source, f"ipn:{row.source}"), network.names[record.node]
                times = round(row.created, 6), round(row.delivered, 6)
                for sequence in range(row.first_sequence, row.first_sequence + row.bundle_count):
                    yield sequence, *node_names, row.service, row.size, *times


def write_run(
    output_directory: Path, network: Network, records: Sequence[RunRecord], summary: Summary
) -> None:
    """Write every file of RUN_FILES to `output_directory`, replacing those of an earlier run."""
    from dtnd.study.report import render_report

    with open_output_directory(output_directory, RUN_FILES) as directory:
        deliveries = DeliveryTable(records, summary.until_s)
        write_json(directory / "summary.json", summary.to_plain())
        write_csv(
            directory / "deliveries.csv",
            ("id", "source", "destination", "size", "created_s", "delivered_s"),
            _iterate_delivery_rows(network, deliveries),
        )
        write_csv(
            directory / "application_deliveries.csv",
            ("sequence", "source", "destination", "service", "size", "created_s", "delivered_s"),
            _iterate_application_delivery_rows(network, records, summary.until_s),
        )
        (directory / "scenario.toml").write_text(format_scenario(flatten_network(network)), "utf-8")
        write_learners(directory / "learners.json", collect_learner_states(network, records))
        (directory / "report.html").write_text(render_report(network, records, deliveries, summary), "utf-8")
