"""JSON Schemas for payload types, in the form that AsyncAPI wants."""

import re
from typing import Any

from headrace.lowlevel import Log, json_schema

_DEFINITIONS = "#/$defs/"
_BY_NAME = ("properties", "patternProperties")
_DATA = ("const", "default", "enum", "examples")


class Schemas:
    """Makes schemas in draft 7, which AsyncAPI uses, and gathers the named ones."""

    def __init__(self) -> None:
        self.components: dict[str, Any] = {}

    def of(self, kind: Any) -> Any:
        """The type's schema. One that has none gets a warning, and the schema of any value."""
        try:
            schema = json_schema(kind)
        except Exception:
            Log().warning("a type has no JSON Schema, and is left open", type=repr(kind))
            return {}
        definitions, suffix = schema.pop("$defs", {}), ""
        while True:  # until no name is that of another type
            named = {
                _id(name, suffix): _draft_7(each, suffix) for name, each in definitions.items()
            }
            if all(self.components.get(name, each) == each for name, each in named.items()):
                self.components |= named
                return _draft_7(schema, suffix)
            suffix += "_"


def _draft_7(schema: Any, suffix: str) -> Any:
    if isinstance(schema, list):
        return [_draft_7(each, suffix) for each in schema]
    if not isinstance(schema, dict):
        return schema
    result = {}
    for keyword, value in schema.items():
        if keyword == "$ref" and value.startswith(_DEFINITIONS):
            value = f"#/components/schemas/{_id(value.removeprefix(_DEFINITIONS), suffix)}"
        elif keyword in _BY_NAME:
            value = {name: _draft_7(each, suffix) for name, each in value.items()}
        elif keyword not in _DATA:
            value = _draft_7(value, suffix)
        result[keyword] = value
    result.pop("discriminator", None)  # OpenAPI's. The members' own tags say the same.
    if "prefixItems" in result:
        result["additionalItems"] = result.get("items", True)
        result["items"] = result.pop("prefixItems")
    return result


def _id(name: str, suffix: str) -> str:
    return re.sub(r"[^\w.-]", "_", name, flags=re.ASCII) + suffix
