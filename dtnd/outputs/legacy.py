"""Recognises the output of dtnd 0.1.0, which wrote no manifest.

A file counts as such output if its directory has one command's signature, the file still has the exact
formatting that dtnd gave it, and it is no newer than the last file that the command wrote.
"""

import json
import tomllib
from collections.abc import Container
from pathlib import Path
from typing import NamedTuple

import tomli_w

_COPY_TOLERANCE_S = 0.05
"""Copying a directory assigns new modification times in arbitrary order, within about this interval."""
_MAX_RENDER_TIME_S = 120.0
"""The maximum time that a command took to write its last file. A larger gap means that it was edited."""


class _Layout(NamedTuple):
    """The files that one command wrote, and how to recognise them."""

    signature_file: str
    signature: bytes
    """Occurs near the start of `signature_file`."""
    last_file: str
    patterns: tuple[str, ...]
    """Glob patterns of the other files."""


_DEPLOY_SIGNATURE = b"# Written by `dtnd deploy`"
_LAYOUTS = (
    _Layout(  # dtnd sim, dtnd run
        "summary.json",
        b'\n  "until_s": ',
        "report.html",
        ("summary.json", "deliveries.csv", "scenario.toml", "learners.json", "*.pcap"),
    ),
    _Layout(  # dtnd compare
        "comparison.json",
        b'\n  "seeds": [',
        "report.html",
        ("comparison.json", "comparison.csv", "runs.csv", "plots/[0-9]*-*.*"),
    ),
    _Layout(  # dtnd train
        "summary.json",
        b'{\n  "accuracy": {',
        "summary.json",
        ("ensemble.json", "ensemble-paper.json", "[1-9]-*.svg", "[1-9]-*.pdf"),
    ),
    _Layout("summary.json", b'\n  "pooled": [', "summary.json", ("runs.csv",)),  # The rate control study
    _Layout(  # dtnd deploy compose
        "compose.yaml",
        _DEPLOY_SIGNATURE,
        "dtnd/wire/tcpcl.py",
        ("compose.yaml", ".dockerignore", "compose/**/*", "dtnd/**/*"),
    ),
    _Layout(  # dtnd deploy hosts
        "inventory.yml",
        _DEPLOY_SIGNATURE,
        "prometheus/targets.json",
        (
            "inventory.yml",
            "install.yml",
            "gather.yml",
            "ansible.cfg",
            ".gitignore",
            "files/*",
            "prometheus/*",
            "grafana/*/*",
        ),
    ),
)


def _read_head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(8192)


def _has_generated_format(directory: Path, name: str) -> bool:
    """Return whether the file `name` in `directory` is formatted exactly as dtnd 0.1.0 wrote it."""
    path = directory / name
    try:
        if name == "scenario.toml":
            if path.stat().st_mtime < (directory / "summary.json").stat().st_mtime - _COPY_TOLERANCE_S:
                return False  # A run writes summary.json first, so this file was moved here.
            text = path.read_text("utf-8")
            data = tomllib.loads(text)
            return data.keys() >= {"speed", "seed", "opportunistic", "links"} and tomli_w.dumps(data) == text
        if name in ("summary.json", "comparison.json"):
            text = path.read_text("utf-8")
            return json.dumps(json.loads(text), indent=2) + "\n" == text
        if name == "report.html":
            text = path.read_text("utf-8")
            return " · dtnd</title>" in text and text.endswith("</html>")
    except (ValueError, RecursionError):
        return False
    prefixes = {
        "deliveries.csv": b"id,source,destination,size,created_s,delivered_s\r\n",
        "learners.json": b'{"format": 1, "nodes": {',
    }
    if path.suffix == ".pcap":  # Accept only a capture named after a node in summary.json.
        return f'\n    "{path.stem}": {{'.encode() in (directory / "summary.json").read_bytes()
    return _read_head(path).startswith(prefixes.get(name, b""))


def find_legacy_files(directory: Path, manifest: Container[str]) -> set[str]:
    """Return the relative paths of unmodified 0.1.0 output in `directory` that `manifest` does not list."""
    names: set[str] = set()
    for layout in _LAYOUTS:
        signature_path, last_path = directory / layout.signature_file, directory / layout.last_file
        if (
            layout.signature_file in manifest
            or layout.last_file in manifest
            or not (signature_path.is_file() and last_path.is_file())
            or layout.signature not in _read_head(signature_path)
        ):
            continue
        last_mtime = last_path.stat().st_mtime
        paths = [path for pattern in layout.patterns for path in directory.glob(pattern) if path.is_file()]
        mtimes = {
            path: mtime for path in paths if (mtime := path.stat().st_mtime) <= last_mtime + _COPY_TOLERANCE_S
        }
        if mtimes and last_mtime - max(mtimes.values()) <= _MAX_RENDER_TIME_S:
            names.update(path.relative_to(directory).as_posix() for path in (last_path, *mtimes))
    return {name for name in names if name not in manifest and _has_generated_format(directory, name)}
