"""The scenario file's JSON Schema, for editors and the manual's key reference."""

import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from dtnd.scenario.model import Scenario


class _TomlSchemaGenerator(GenerateJsonSchema):
    """Omits null, which TOML lacks, and placeholder defaults such as an infinite rate or an id of 0."""

    def nullable_schema(self, schema: Any) -> dict[str, Any]:
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema: Any) -> dict[str, Any]:
        json_schema = super().default_schema(schema)
        if (
            json_schema.get("default") in (None, float("inf"), 0, "")
            and json_schema.get("default") is not False
        ):
            json_schema.pop("default", None)
        return json_schema

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def format_schema() -> str:
    """Return the JSON Schema as JSON text."""
    json_schema = Scenario.model_json_schema(schema_generator=_TomlSchemaGenerator)
    return (
        json.dumps({"$schema": _TomlSchemaGenerator.schema_dialect} | json_schema, indent=1, allow_nan=False)
        + "\n"
    )
