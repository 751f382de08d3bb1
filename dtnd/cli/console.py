"""Prints results to standard output, and diagnostics and progress to standard error."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dtnd.study.formatting import Table


def print_json(value: dict[str, Any]) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def print_result(as_json: bool, value: dict[str, Any], *text_lines: str) -> None:
    """Print `value` as JSON if `as_json` is set, else `text_lines`."""
    if as_json:
        print_json(value)
    else:
        print("\n".join(text_lines))


def print_diagnostic(text: str) -> None:
    print(text, file=sys.stderr)


def print_warnings(warnings: Iterable[str], prefix: str = "dtnd: ") -> None:
    for warning in warnings:
        print_diagnostic(f"{prefix}warning: {warning}")


def format_table(table: "Table") -> str:
    """Return `table` as aligned lines, each ending in a newline. Cells are never truncated to fit."""
    rows = [table.header, *table.rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "".join(
        "  ".join([label.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip() + "\n"
        for label, *cells in rows
    )


@contextmanager
def show_progress(title: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yield a function that sets the completed part of `total`. The bar is drawn only on a terminal."""
    if not sys.stderr.isatty():
        yield lambda completed: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task(escape(title), total=total)
        yield lambda completed: progress.update(task, completed=completed)
