"""Validates the marks, algorithm state and advertisement details that a daemon receives from neighbours.

Algorithms store these values and use them later, so each is validated on arrival. A third-party algorithm
adds its schemas to `MARKS` and `STATES` when its module is imported. A built-in algorithm declares them as
class attributes, which are looked up on demand. A node thus validates the marks that it relays for an
algorithm that it does not run, and imports that algorithm only if it meets one.
A value with no schema is not validated.
"""

import sys
from collections.abc import Container, Iterable
from functools import cache, lru_cache
from typing import Annotated, Any

from pydantic import AfterValidator, TypeAdapter, ValidationError

from dtnd.agent.algorithm import Algorithm
from dtnd.agent.registry import CONTROLLERS, ROUTERS, import_class
from dtnd.agent.schema_types import Unsigned
from dtnd.errors import DecodeError
from dtnd.wire.packing import pack

MAX_MARK_BYTES = 1024
"""For all marks of one bundle, as msgpack."""

_BUILT_IN_TARGETS = ROUTERS | CONTROLLERS


def _is_imported(target: str) -> bool:
    return target.partition(":")[0] in sys.modules


def _get_algorithm_class(name: str) -> Any:
    """Import and return the built-in algorithm `name`. For any other name, return `Algorithm`."""
    return import_class(_BUILT_IN_TARGETS[name]) if name in _BUILT_IN_TARGETS else Algorithm


@lru_cache(maxsize=256)
def _find_schema(attribute: str, key: str) -> Any:
    """Return the schema for `key` in the mapping `attribute` of any built-in algorithm, else `Any`.

    The algorithms that are already imported are searched first, so that a hit among them imports nothing.
    """
    for target in sorted(_BUILT_IN_TARGETS.values(), key=_is_imported, reverse=True):
        if schema := getattr(import_class(target), attribute, {}).get(key):
            return schema
    return Any


class _MarkSchemas(dict[str, Any]):
    def __missing__(self, mark: str) -> Any:
        return _find_schema("mark_schemas", mark)


class _StateSchemas(dict[str, Any]):
    def __missing__(self, algorithm: str) -> Any:
        return _get_algorithm_class(algorithm).state_schema or Any


MARKS = _MarkSchemas(unfinished=Unsigned)
"""The pydantic type of each mark, by mark name. A daemon sets "unfinished" during an upload."""
STATES = _StateSchemas()
"""The pydantic type of the body that `Algorithm.tell` sends, by algorithm name."""

_get_adapter = cache(TypeAdapter[Any])


def _validate_value(schema: Any, value: Any, description: str) -> None:
    try:
        _get_adapter(schema).validate_python(value, strict=True)
    except ValidationError as error:
        raise DecodeError(f"{description} cannot be read: {error.errors()[0]['msg']}") from None


def _validate_marks(marks: dict[str, Any]) -> dict[str, Any]:
    if marks and (size := len(pack(marks))) > MAX_MARK_BYTES:
        raise DecodeError(f"a bundle's marks have {size} bytes, and the limit is {MAX_MARK_BYTES}")
    for name, value in marks.items():
        _validate_value(MARKS[name], value, f"the mark '{name}'")
    return marks


Marks = Annotated[dict[str, Any], AfterValidator(_validate_marks)]
"""The pydantic type of `Note.marks`."""


def get_schema_name(name: str, algorithms: Iterable[Algorithm]) -> str:
    """Return the key of `STATES` for state that is addressed to `name` among a node's `algorithms`.

    A subclass of a built-in algorithm has that algorithm's schema, unless it overrides `on_state`.
    """
    if name in STATES or name in _BUILT_IN_TARGETS:
        return name
    handlers = [type(algorithm).on_state for algorithm in algorithms if algorithm.name == name]
    # The base of a subclass is already imported.
    imported = {
        base: import_class(target) for base, target in _BUILT_IN_TARGETS.items() if _is_imported(target)
    }
    bases = (base for base, cls in imported.items() if cls.state_schema and cls.on_state in handlers)
    return next(bases, name)


def validate_state(algorithm: str, body: Any) -> None:
    """Raise DecodeError if `body` does not fit `STATES[algorithm]`."""
    _validate_value(STATES[algorithm], body, f"{algorithm}'s state")


def filter_unknown_nodes(algorithm: str, body: Any, node_numbers: Container[int]) -> Any:
    """Return a validated `body` without entries for other nodes, which would grow a router's tables."""
    return _get_algorithm_class(algorithm).filter_state(body, node_numbers)


def validate_detail(detail: Any) -> None:
    """Raise DecodeError if an advertisement's `detail` starts with a known tag and violates its schema."""
    if type(detail) is tuple and detail and type(tag := detail[0]) is str:
        _validate_value(_find_schema("detail_schemas", tag), detail, f"the advertisement detail '{tag}'")
