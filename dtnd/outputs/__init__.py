"""Lets commands overwrite their own earlier output, and no other file."""

import os
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from dtnd.errors import UserError
from dtnd.outputs.legacy import find_legacy_files
from dtnd.outputs.manifest import hash_file, read_manifest, record_files


def _find_conflict(directory: Path, names: Collection[str], contents: Mapping[str, bytes]) -> str | None:
    """Return why the first protected file among `names` may not be overwritten, or None if all may be."""
    manifest = read_manifest(directory)
    legacy_names = find_legacy_files(directory, manifest)
    for name in names:
        path = directory / name
        if not os.path.lexists(path) or name in legacy_names:
            continue
        if path.is_file() and (
            hash_file(path) in manifest.get(name, ())
            or (name in contents and path.read_bytes() == contents[name])
        ):
            continue
        reason = "was modified after dtnd wrote it" if name in manifest else "is not unmodified dtnd output"
        return f"would overwrite {name}, which {reason}"
    return None


def check_overwrite(directory: Path, names: Collection[str], contents: Mapping[str, bytes] = {}) -> None:
    """Raise UserError unless each of `names`, relative to `directory`, is absent or unmodified output.

    A file is also accepted if it already has the new content that `contents` gives for its name.
    """
    if conflict := _find_conflict(directory, names, contents):
        raise UserError(f"--out {directory}: {conflict}; move that file away, or name another directory")


def prepare_directory(directory: Path, names: Collection[str]) -> None:
    """Create `directory`, or raise UserError if `names` could not be written there after a run."""
    try:
        for parent in sorted({directory, *((directory / name).parent for name in names)}):
            parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=parent).close()
    except OSError as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise UserError(f"--out {parent}: cannot write there ({cause}); name another directory") from None
    check_overwrite(directory, names)


@contextmanager
def track_files(directory: Path, names: Collection[str]) -> Iterator[None]:
    """Add `names`, which must have passed `check_overwrite`, to the manifest when the block exits."""
    record_files(directory, find_legacy_files(directory, read_manifest(directory)))
    try:
        yield
    finally:
        record_files(directory, names)


@contextmanager
def open_output_directory(directory: Path, names: Collection[str]) -> Iterator[Path]:
    """Yield the directory in which to write a finished run's files `names`.

    If a conflicting file has appeared since `prepare_directory`, that is a new subdirectory, and UserError
    is raised afterwards: neither the file nor the results are lost.
    """
    conflict = _find_conflict(directory, names, {})
    target = Path(tempfile.mkdtemp(prefix="results-", dir=directory)) if conflict else directory
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
    with track_files(target, names):
        yield target
    if conflict:
        raise UserError(f"--out {directory}: {conflict}; the results are in {target} instead")


@contextmanager
def open_output_file(path: Path, content: bytes | None = None) -> Iterator[None]:
    """Check that the block may write `path`, and then record it. `content` is what it will write."""
    if path.is_char_device() or path.is_fifo() or str(path).startswith(("/dev/fd/", "/dev/std")):
        yield
        return
    target = path.resolve()
    contents = {} if content is None else {target.name: content}
    is_empty = target.is_file() and not target.stat().st_size
    if not is_empty and (conflict := _find_conflict(target.parent, [target.name], contents)):
        raise UserError(f"{path}: {conflict}; move that file away, or name another")
    with track_files(target.parent, [target.name]):
        yield
