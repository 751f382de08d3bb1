"""The `dtnd` command. Each subcommand has its own module, which is imported on demand."""

import sys
from importlib import import_module
from typing import Any

import typer

from dtnd.errors import UserError

COMMANDS = {
    "run": "run_scenario",
    "sim": "simulate_scenario",
    "compare": "compare_variants",
    "study": "run_named_study",
    "train": "train_model",
    "bound": "print_bound",
    "plan": "app",
    "deploy": "app",
    "gather": "gather_deployment",
    "shaper": "run_shaper",
    "node": "run_node",
    "send": "send_files",
    "recv": "receive_files",
    "status": "print_status",
    "reload": "reload_node",
    "rescue": "rescue_node",
    "ping": "ping_node",
    "inspect": "inspect_bundle",
    "record": "print_record",
    "perf": "run_benchmark",
}
"""Maps each subcommand, in `--help` order, to its function or Typer group in the module of the same name."""


def load_command(name: str) -> Any:
    """Import and return the function or Typer group that implements the subcommand `name`."""
    return getattr(import_module(f"dtnd.cli.{name}"), COMMANDS[name])


def main() -> None:
    """Run the command line. A user or OS error prints one line and exits with status 2."""
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    # Without a callback, Typer treats a sole registered subcommand as the whole program.
    app.callback(help="A delay-tolerant networking daemon, simulator and testbed.")(lambda: None)
    for name in [argument for argument in sys.argv[1:2] if argument in COMMANDS] or COMMANDS:
        command = load_command(name)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    try:
        sys.exit(app(prog_name="dtnd"))
    except UserError as error:
        message = str(error)
    except MemoryError:
        message = "out of memory; use a smaller input, or raise the memory limit"
    except OSError as error:
        message = f"{f'{error.filename}: ' if error.filename else ''}{error.strerror or error}"
    print(f"dtnd: {message}", file=sys.stderr)
    sys.exit(2)
