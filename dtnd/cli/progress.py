"""A progress bar for file transfers, drawn on standard error if that is a terminal."""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress


class ByteProgressBar:
    """Starts at the first `update`, so that small transfers neither draw a bar nor import rich."""

    def __init__(self) -> None:
        self._progress: Progress | None = None
        self._label_and_total: tuple[str, int] | None = None

    def update(self, label: str, completed_bytes: int, total_bytes: int) -> None:
        """Show `completed_bytes` of `total_bytes`. A different `label` or `total_bytes` starts a new bar."""
        if self._label_and_total != (label, total_bytes):
            self.close()
            self._label_and_total = label, total_bytes
            self._progress = _start_bar(label, completed_bytes, total_bytes) if sys.stderr.isatty() else None
        if self._progress:
            self._progress.update(self._progress.task_ids[0], completed=completed_bytes)

    def close(self) -> None:
        """Erase the bar. The next `update` starts a new one."""
        if self._progress:
            self._progress.stop()
        self._progress = self._label_and_total = None


def _start_bar(label: str, completed_bytes: int, total_bytes: int) -> "Progress":
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        *(progress.BarColumn(), progress.TaskProgressColumn(), progress.DownloadColumn()),
        *(progress.TransferSpeedColumn(), progress.TimeRemainingColumn()),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    bar.add_task(label if label.isprintable() else ascii(label), total=total_bytes, completed=completed_bytes)
    bar.start()
    return bar
