"""`dtnd plan`: checks, draws and converts contact plans."""

import io
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dtnd.cli import console, options
from dtnd.errors import UserError
from dtnd.outputs import open_output_file

if TYPE_CHECKING:
    from dtnd.scenario.convert import LoadedPlan

app = typer.Typer(no_args_is_help=True, help="Check, draw and convert contact plans.")

File = Annotated[str, typer.Argument(help="Contact plan, trace, scenario, built-in name or CCSDS directory.")]
Format = Annotated[
    str | None,
    typer.Option(help="Input format: ion, hdtn, ccp, csv, one, haggle or toml. Default: detected."),
]
Rate = Annotated[str | None, typer.Option(help='Rate of contacts that specify none, as in "2 Mbit/s".')]
Delay = Annotated[str | None, typer.Option(help="One-way delay of contacts that specify none.")]
Epoch = Annotated[str | None, typer.Option(help="Time zero for absolute dates, as in 2027-01-02T12:00:00Z.")]
MinDuration = Annotated[str | None, typer.Option(help="Extend a trace's shorter contacts to this duration.")]
Only = Annotated[str | None, typer.Option(metavar="A,B,C", help="Keep only the contacts among these nodes.")]
Actual = Annotated[
    bool, typer.Option("--actual", help="Use a scenario's actual contacts, not the planned ones.")
]


@app.callback()
def _use_utf8_output() -> None:
    # A converted plan is read back as UTF-8, and some locales cannot encode the timeline's block characters.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")


def _load_plan(context: typer.Context) -> "LoadedPlan":
    """Load the plan that the arguments shared by `check`, `show` and `convert` select."""
    from dtnd.scenario.convert import open_plan

    arguments = options.omit_unset(context.params)
    reader_options: dict[str, Any] = {
        key: arguments[key]
        for key in ("format", "rate", "delay", "epoch", "min_duration")
        if key in arguments
    }
    if "only" in arguments:
        reader_options["only"] = [name.strip() for name in arguments["only"].split(",")]
    overrides = options.parse_assignments(arguments.get("assignments"), seed=arguments.get("seed"))
    return open_plan(arguments["file"], reader_options, overrides, arguments["actual"])


@app.command("check")
def check_plan(
    context: typer.Context,
    file: File,
    format: Format = None,
    rate: Rate = None,
    delay: Delay = None,
    epoch: Epoch = None,
    min_duration: MinDuration = None,
    only: Only = None,
    actual: Actual = False,
    assignments: options.Assignments = None,
    seed: options.Seed = None,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with status 1 on any warning.")] = False,
    as_json: options.Json = False,
) -> None:
    """Summarise a contact plan and list its warnings."""
    from dtnd.scenario.check import build_plan_report
    from dtnd.scenario.gc_pause import pause_gc
    from dtnd.scenario.units import format_bytes, format_seconds

    with pause_gc():
        plan_report = build_plan_report(_load_plan(context).file)
    volume = plan_report["volume_bytes"]
    fields = {
        "format": plan_report["format"],
        "nodes": plan_report["nodes"],
        "contacts": f"{plan_report['contacts']} unidirectional, "
        f"until {format_seconds(plan_report['last_end_s'])}",
        "always up": plan_report["permanent_links"] and f"{plan_report['permanent_links']} unidirectional",
        "volume": "unlimited" if volume is None else f"{format_bytes(volume)} ({volume} bytes)",
        "repeats": plan_report["repeat_s"] and f"every {format_seconds(plan_report['repeat_s'])}",
        "messages": plan_report["messages"],
    }
    console.print_result(
        as_json,
        plan_report,
        *(f"{key:10}{value}" for key, value in fields.items() if value),
        "\n".join(f"warning: {warning}" for warning in plan_report["warnings"]) or "no warnings",
    )
    if strict and plan_report["warnings"]:
        raise typer.Exit(1)


@app.command("show")
def show_plan(
    context: typer.Context,
    file: File,
    out: Annotated[Path | None, typer.Option(help="Write a .png, .svg or .pdf image.")] = None,
    node: Annotated[list[str] | None, typer.Option(help="Draw only this node's links. Repeatable.")] = None,
    from_time: Annotated[str | None, typer.Option("--from", help="Start of the time range.")] = None,
    until: Annotated[str | None, typer.Option(help="End of the time range.")] = None,
    rows: Annotated[int, typer.Option(min=1, help="Maximum number of links.")] = 100,
    format: Format = None,
    rate: Rate = None,
    delay: Delay = None,
    epoch: Epoch = None,
    min_duration: MinDuration = None,
    only: Only = None,
    actual: Actual = False,
    assignments: options.Assignments = None,
    seed: options.Seed = None,
) -> None:
    """Draw a timeline of each link's contacts."""
    from dtnd.scenario import timeline_plot

    plan, network = _load_plan(context)
    start, end = options.parse_duration("--from", from_time) or 0.0, options.parse_duration("--until", until)
    if end is None:
        end = (network and network.scenario.duration) or plan.repeat or plan.last_time or start + 60
    if end - start < 1e-9:
        raise UserError(f"the time range ends at {end:g} s, not after its start; change --from or --until")
    link_rows = timeline_plot.build_rows(plan, node or [])
    console.print_warnings(plan.warnings, prefix="")
    if len(link_rows) > rows:
        console.print_diagnostic(
            f"warning: only {rows} of {len(link_rows)} links are drawn; select with --node, or raise --rows"
        )
    if out:
        with open_output_file(out):
            timeline_plot.save_image(link_rows[:rows], start, end, Path(file).name, out)
    else:
        print(
            timeline_plot.render_text(
                link_rows[:rows], start, end, shutil.get_terminal_size((110, 24)).columns
            )
        )


@app.command("convert")
def write_converted_plan(
    context: typer.Context,
    file: File,
    output: Annotated[Path | None, typer.Argument(help="Output file. Default: standard output.")] = None,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="Same as OUTPUT.")] = None,
    to: Annotated[
        str | None, typer.Option(help="Output format: toml, ion, hdtn or csv. Default: by file suffix.")
    ] = None,
    until: Annotated[str | None, typer.Option(help="End time for permanent links.")] = None,
    format: Format = None,
    rate: Rate = None,
    delay: Delay = None,
    epoch: Epoch = None,
    min_duration: MinDuration = None,
    only: Only = None,
    actual: Actual = False,
    assignments: options.Assignments = None,
    seed: options.Seed = None,
    as_json: options.Json = False,
) -> None:
    """Convert a contact plan, and list what the output format cannot represent."""
    from dtnd.scenario import convert as conversion

    path = output or out
    target_format = (
        to.lower() if to else conversion.FORMAT_BY_SUFFIX.get(path.suffix.lower()) if path else "toml"
    )
    if target_format is None:
        raise UserError(f"{path}: the suffix identifies no format; add --to toml, ion, hdtn or csv")
    if path and path.exists() and Path(file).exists() and path.samefile(file):
        raise UserError(f"{path}: this is the input file; choose another output file")
    loaded_plan = _load_plan(context)
    text, losses = conversion.convert_plan(
        loaded_plan, target_format, options.parse_duration("--until", until)
    )
    if path:
        with open_output_file(path, text.encode()):
            path.write_bytes(text.encode())
    if as_json:
        result = {"file": str(path)} if path else {"text": text}
        console.print_json(
            result | {"format": target_format, "cannot_hold": losses, "warnings": loaded_plan.file.warnings}
        )
        return
    console.print_warnings(
        [*loaded_plan.file.warnings, *(f"{target_format} cannot hold {loss}" for loss in losses)], prefix=""
    )
    if not path:
        sys.stdout.write(text)


@app.command("schema")
def print_schema() -> None:
    """Print the JSON Schema of scenario files."""
    from dtnd.scenario.schema import format_schema

    sys.stdout.write(format_schema())
