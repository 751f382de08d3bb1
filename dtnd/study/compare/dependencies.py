"""What a cached result depends on: dtnd's source, the user's algorithms, and the data files that they read.

Plans, traffic files and maps are excluded, because their contents are part of the resolved scenario.
"""

import ast
import hashlib
import json
import os
import platform
import site
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib import invalidate_caches, metadata
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any
from uuid import uuid4

from dtnd.agent import registry
from dtnd.outputs.manifest import hash_file
from dtnd.scenario.network import Network
from dtnd.study.output_directory import COMPARISON_FILES

SourceFiles = dict[str, bytes]
"""The contents of Python files, by path relative to a `sys.path` entry."""

_PACKAGE_DIRECTORY = Path(__file__).resolve().parents[2]
_install_lock = threading.Lock()
_installed_directories: dict[str, tempfile.TemporaryDirectory[str]] = {}


def hash_files(files: Mapping[str, bytes]) -> str:
    """Return one SHA-256 digest of the names and contents of `files`."""
    digests = sorted((name, hashlib.sha256(content).hexdigest()) for name, content in files.items())
    return hashlib.sha256(json.dumps(digests).encode()).hexdigest()


@cache
def hash_dtnd_sources() -> str:
    """Return a digest of dtnd's source and bundled weights. Its version number would not reflect edits."""
    paths = [*_PACKAGE_DIRECTORY.rglob("*.py"), *_PACKAGE_DIRECTORY.glob("link/**/*.json")]
    return hash_files({path.relative_to(_PACKAGE_DIRECTORY).as_posix(): path.read_bytes() for path in paths})


def describe_environment() -> list[str]:
    """Return the part of every cache key that identifies dtnd, Python, numpy and scipy."""
    return [hash_dtnd_sources(), platform.python_version(), *map(_get_version, ("numpy", "scipy"))]


_get_version = cache(metadata.version)


@dataclass
class UserCode:
    """The user's routers and congestion controllers, and the modules that they import."""

    sources: SourceFiles = field(default_factory=dict)
    paths: set[Path] = field(default_factory=set)
    """The files that `sources` were read from, and extension modules."""
    package_directories: set[Path] = field(default_factory=set)
    literals: set[str] = field(default_factory=set)
    """The string literals in `sources`."""
    libraries: dict[str, str] = field(default_factory=dict)
    """A digest of each installed distribution that `sources` import."""


def _find_module(name: str) -> ModuleSpec | None:
    """Return the spec of a top-level module outside dtnd and the standard library. Do not import it."""
    with suppress(ValueError):
        if name.isidentifier() and name not in ("dtnd", "__main__") and name not in sys.stdlib_module_names:
            return find_spec(name)
    return None


def _scan_source(text: bytes) -> tuple[set[str], set[str]]:
    """Return the top-level modules that the source `text` may import, and its string literals."""
    try:
        nodes = list(ast.walk(ast.parse(text)))
    except (SyntaxError, ValueError):
        return set(), set()
    literals = {n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)}
    modules = {alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names}
    modules |= {n.module for n in nodes if isinstance(n, ast.ImportFrom) and n.module and not n.level}
    if b"import_module" in text or b"__import__" in text:
        modules |= literals
    return {module.partition(".")[0] for module in modules}, literals


@cache
def _hash_library(module: str) -> str:
    """Return a digest of the distributions that provide `module`. RECORD lists each file's digest."""
    distributions = map(metadata.distribution, metadata.packages_distributions().get(module, ()))
    return hash_files(
        {
            distribution.name: (distribution.read_text("RECORD") or distribution.version).encode()
            for distribution in distributions
        }
    )


@cache
def _read_user_code(names: frozenset[str], classes: frozenset[type]) -> UserCode:
    """Read the top-level modules `names` and their transitive imports. Installed libraries are only hashed.

    `classes` is only a cache key: a file that is edited after its import is not the code that runs.
    """
    site_directories = [*site.getsitepackages(), site.getusersitepackages()]
    code, pending, visited = UserCode(), list(names), set(names)
    while pending:
        name = pending.pop()
        if not (spec := _find_module(name)):
            continue
        directories = [Path(location) for location in spec.submodule_search_locations or ()]
        roots = directories or [Path(spec.origin or "")]
        if name not in names and all(any(map(root.is_relative_to, site_directories)) for root in roots):
            code.libraries[name] = _hash_library(name)
            continue
        code.package_directories.update(directories)
        paths = {
            f"{name}/{p.relative_to(directory).as_posix()}": p
            for directory in directories
            for p in directory.rglob("*.py")
        }
        if not directories and roots[0].is_file():
            paths[roots[0].name] = roots[0]
        code.paths.update(paths.values())
        for relative_path, path in paths.items():
            if path.suffix == ".py":
                code.sources[relative_path] = path.read_bytes()
                modules, literals = _scan_source(code.sources[relative_path])
                code.literals |= literals
                pending += modules - visited
                visited |= modules
    return code


def find_user_code(network: Network) -> UserCode:
    """Return the packages of the user's algorithms in `network`, and their transitive imports."""
    targets = {
        name for node in network.nodes.values() for name in (node.router, node.congestion) if ":" in name
    }
    names = frozenset(target.partition(":")[0].partition(".")[0] for target in targets)
    return _read_user_code(names, frozenset(map(registry.import_class, targets)))


def install_sources(sources: SourceFiles) -> None:
    """Put `sources` first on this process's `sys.path`, and unload any modules with the same names."""
    key = hash_files(sources)
    with _install_lock:
        if not sources or key in _installed_directories:
            return
        for stale_directory in _installed_directories.values():
            sys.path.remove(stale_directory.name)
        _installed_directories.clear()
        directory = _installed_directories[key] = tempfile.TemporaryDirectory(prefix="dtnd-code-")
        for name, text in sources.items():
            file = Path(directory.name, name)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(text)
        top_level_modules = {Path(name).parts[0].removesuffix(".py") for name in sources}
        for module in [module for module in sys.modules if module.partition(".")[0] in top_level_modules]:
            del sys.modules[module]
        sys.path.insert(0, directory.name)
        invalidate_caches()
        registry.import_class.cache_clear()


MAX_FILES = 10_000
"""A run that depends on more files than this is never loaded from the cache."""


def _iterate_strings(value: Any) -> Iterator[str]:
    """Yield every string and path in `value`, searching containers recursively."""
    if isinstance(value, str | Path):
        yield str(value)
    elif isinstance(value, dict | list | tuple | set):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iterate_strings(item)


def _find_candidate_paths(network: Network, code: UserCode) -> set[Path]:
    """Return every path that a setting, or a string literal in `code`, could denote."""
    settings = {str(link.rate_settings.get("weights", "")) for link in network.transport_settings.values()}
    for name, node in network.nodes.items():
        for target, load_algorithm in (
            (node.router, registry.load_router),
            (node.congestion, registry.load_controller),
        ):
            if ":" in target:
                settings.update(_iterate_strings(load_algorithm(network, name)[1].model_dump()))
    base_directories = {Path(), network.directory, *(path.parent for path in code.paths)}
    strings = {os.path.expanduser(s) for s in settings | code.literals if s.strip("./") and "\0" not in s}
    siblings = {sibling for path in code.paths for sibling in path.parent.glob(f"{path.stem}.*")}
    return (
        {base / string for base in base_directories for string in strings}
        | siblings
        | code.package_directories
    )


def _iterate_files(path: Path, cache_directory: Path) -> Iterator[Path]:
    """Yield `path`, or the files below it except hidden files, bytecode and the comparison's output."""
    if os.path.isfile(path):
        yield path
    elif os.path.isdir(path):
        for parent, subdirectories, names in os.walk(path):
            subdirectories[:] = [n for n in subdirectories if not n.startswith(".") and n != "__pycache__"]
            if Path(parent).resolve() == cache_directory.parent:
                subdirectories[:] = [n for n in subdirectories if n not in (cache_directory.name, "plots")]
                names = [name for name in names if name not in COMPARISON_FILES]
            yield from (Path(parent, name) for name in names if not name.startswith("."))


@cache
def _hash_file_version(path: Path, version: tuple[int, int, int]) -> str:
    """Return the file's digest. `version` is only a cache key, so that an unchanged file is read once."""
    return hash_file(path)


def _hash_data_files(network: Network, code: UserCode, cache_directory: Path) -> dict[str, str]:
    """Return the digest of each data file by path, or a unique value if there are over MAX_FILES."""
    excluded = cache_directory.resolve()
    files = (file for path in _find_candidate_paths(network, code) for file in _iterate_files(path, excluded))
    paths = list(islice(files, MAX_FILES + 1))
    if len(paths) > MAX_FILES:
        return {"": uuid4().hex}
    digests = {}
    for path in sorted(paths):
        with suppress(OSError):  # The algorithm cannot read it either.
            if path.is_file():
                stat_result = path.stat()
                version = stat_result.st_ino, stat_result.st_size, stat_result.st_ctime_ns
                digests[os.path.relpath(path)] = _hash_file_version(path.absolute(), version)
    return digests


def hash_dependencies(network: Network, cache_directory: Path) -> list[Any]:
    """Return digests of the user's code, the libraries that it imports, and data files, for a cache key."""
    code = find_user_code(network)
    return [
        hash_files(code.sources),
        sorted(code.libraries.items()),
        _hash_data_files(network, code, cache_directory),
    ]
