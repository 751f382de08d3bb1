"""The manifest of an output directory: a line "SHA256  NAME" for each file version that dtnd wrote.

Lines are only appended, so commands that share a directory need no lock.
"""

import hashlib
from collections.abc import Iterable
from pathlib import Path

MANIFEST_NAME = ".dtnd-manifest"


def hash_file(path: Path) -> str:
    """Return the file's SHA-256 digest in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_manifest(directory: Path) -> dict[str, set[str]]:
    """Return the recorded digests by path relative to `directory`; empty if there is no manifest."""
    manifest: dict[str, set[str]] = {}
    if (path := directory / MANIFEST_NAME).is_file():
        for line in path.read_text("utf-8", "surrogateescape").splitlines():
            digest, _, name = line.partition("  ")
            manifest.setdefault(name, set()).add(digest)
    return manifest


def record_files(directory: Path, names: Iterable[str]) -> None:
    """Append to the manifest the current digest of each file in `names` that exists."""
    manifest = read_manifest(directory)
    digests = {name: hash_file(directory / name) for name in sorted(names) if (directory / name).is_file()}
    lines = [
        f"{digest}  {name}\n" for name, digest in digests.items() if digest not in manifest.get(name, ())
    ]
    if lines:
        with (directory / MANIFEST_NAME).open("a", encoding="utf-8", errors="surrogateescape") as file:
            file.write("".join(lines))
