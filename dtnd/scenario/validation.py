"""Converts a pydantic validation failure into one error message that names the key and the remedy."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from dtnd.errors import UserError, format_suggestion
from dtnd.scenario.model import NAME_RULE

M = TypeVar("M", bound=BaseModel)
ErrorFactory = Callable[[str, str], UserError]
"""Builds the error for a dotted key and a cause, as `Network.build_config_error` does."""
_CAUSE_BY_ERROR_TYPE = {
    "missing": "missing; add it",
    "string_pattern_mismatch": NAME_RULE,
    "timezone_aware": "needs a time zone; write it like 2027-01-02T12:00:00Z",
}


def _find_nested_model(annotation: Any) -> type[BaseModel] | None:
    """Return the first model class in a type annotation, such as `Link` in `list[Link]`, or None."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_find_nested_model, get_args(annotation))), None)


def _list_valid_keys(model: type[BaseModel], location: tuple[int | str, ...]) -> list[str]:
    """Return the keys of the table at the pydantic error path `location` under `model`."""
    for part in location:
        fields = {field.alias or name: field for name, field in model.model_fields.items()}
        if part in fields:
            model = _find_nested_model(fields[str(part)].annotation) or model
    return [field.alias or name for name, field in model.model_fields.items()]


def validate_table(model: type[M], data: Mapping[str, Any], prefix: str) -> M:
    """Return `data` as an instance of `model`, or raise UserError about one invalid key.

    `prefix` starts the message: the file name, followed by the table's key unless it is the top-level table.
    """
    try:
        return model.model_validate(data)
    except ValidationError as failure:
        # A misspelt key is reported as both unknown and missing. The unknown key is the cause.
        error = min(failure.errors(), key=lambda e: e["type"] != "extra_forbidden")
    location = error["loc"]
    if error["type"] == "extra_forbidden":
        valid_keys = _list_valid_keys(model, location[:-1])
        cause = "unknown key; " + (
            format_suggestion(str(location[-1]), valid_keys) if valid_keys else "this table takes none"
        )
    elif error["type"] in _CAUSE_BY_ERROR_TYPE:
        cause = _CAUSE_BY_ERROR_TYPE[error["type"]]
    elif error["type"] == "value_error":
        cause = error["msg"].removeprefix("Value error, ")
    elif error["type"] == "list_type" and isinstance(error["input"], dict) and len(location) == 1:
        cause = f"should be a list of tables; write [[{location[-1]}]] with two brackets"
    elif error["type"] == "model_type" and isinstance(error["input"], list) and len(location) == 1:
        cause = f"should be one table; write [{location[-1]}] with single brackets"
    elif error["type"] == "model_type":
        cause = f"should be a table of keys, not {error['input']!r:.60}"
    else:
        cause = f"{error['msg'].removeprefix('Input ')}, not {error['input']!r:.60}"
    key = ".".join(str(part) for part in location if part not in ("[key]", "[list]", "[text]"))
    raise UserError(f"{prefix}{key}: {cause}" if key else f"{prefix}{cause}")
