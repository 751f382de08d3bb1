"""In-memory file trees: reading, rendering, writing and archiving them."""

import io
import json
import tarfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

from dtnd.outputs import check_overwrite, track_files

FileTree = dict[str, bytes]
"""File contents by relative path."""

GENERATED_HEADER = "# Written by `dtnd deploy`"


def read_tree(directory: Path, prefix: str = "") -> FileTree:
    """Return every file below `directory` except `__pycache__`, with paths under the directory `prefix`."""
    return {
        str(prefix / path.relative_to(directory)): path.read_bytes()
        for path in sorted(directory.rglob("*"))
        if path.is_file() and "__pycache__" not in path.parts
    }


def render_template(name: str, **values: Any) -> bytes:
    """Render the Jinja template `name` of `templates/`, in which the filter `quote` encodes a YAML value."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["quote"] = lambda value: json.dumps(value, ensure_ascii=False)
    return environment.get_template(name).render(header=GENERATED_HEADER, **values).encode()


def write_tree(tree: FileTree, directory: Path, state_files: Collection[str] = ()) -> None:
    """Write `tree` into `directory`. Raise UserError first if that would overwrite a file of the user's.

    `state_files` are those that a running deployment modifies. They are replaced unconditionally.
    """
    check_overwrite(directory, [name for name in tree if name not in state_files], tree)
    with track_files(directory, tree):
        for name, content in tree.items():
            path = directory / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
            # Containers read these as other users, whatever the umask.
            path.chmod(0o644)
    for subdirectory in {parent for name in tree for parent in Path(name).parents[:-1]}:
        (directory / subdirectory).chmod(0o755)


def build_archive(tree: FileTree) -> bytes:
    """Return a reproducible tar archive of `tree`, without timestamps or owners."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as tar:
        for name, content in tree.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()
