"""Options in words, for listings and the reference."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from pdiff.core.choice import KIND_MARKER
from pdiff.core.component import Options

_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
_TYPES = {"boolean": "true or false", "string": "text", "object": "mapping"}


class Described(NamedTuple):
    key: str
    values: str
    default: str
    """As a recipe would write it. Empty if the option must be given."""
    description: str


def describe_options(options: type[Options]) -> list[Described]:
    """Every option. Those of a nested section have dotted keys."""
    schema = options.model_json_schema()
    return list(_described(schema, schema.get("$defs", {}), ""))


def _described(schema: dict[str, Any], shared: dict[str, Any], prefix: str) -> Iterator[Described]:
    for name, field in schema["properties"].items():
        if "properties" in (section := _resolved(field, shared)):
            yield from _described(section, shared, f"{prefix}{name}.")
            continue
        default = json.dumps(field["default"]).replace('"', "") if "default" in field else ""
        description = " ".join(field.get("description", "").split())
        default = "''" if field.get("default") == "" else default
        yield Described(prefix + name, _values(field, shared), default, description)
        if "properties" in (entry := _resolved(field.get("additionalProperties"), shared)):
            yield from _described(entry, shared, f"{prefix}{name}.NAME.")


def _resolved(schema: Any, shared: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(schema, dict):
        return {}
    return shared[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema


def _values(given: Any, shared: dict[str, Any]) -> str:
    schema = _resolved(given, shared)
    if KIND_MARKER in schema:
        return f"any {schema[KIND_MARKER]}"
    if "anyOf" in schema:
        return ", or ".join(_values(choice, shared) for choice in schema["anyOf"])
    if "enum" in schema or "const" in schema:
        return ", ".join(map(str, schema.get("enum") or [schema["const"]]))
    if schema.get("type") == "array":
        return (
            f"list of {_values(schema.get('items') or schema.get('prefixItems', [0])[0], shared)}"
        )
    if isinstance(schema.get("additionalProperties"), dict):
        return f"NAME: {_values(schema['additionalProperties'], shared)}"
    bounds = " and ".join(
        f"{sign} {schema[key]:g}" for key, sign in _BOUNDS.items() if key in schema
    )
    kind = schema.get("type", "anything")
    return f"{_TYPES.get(kind, kind)} {bounds}".strip()
