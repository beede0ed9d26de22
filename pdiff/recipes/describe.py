"""Describing options: in words for listings and the reference, and as a JSON schema for editors."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from pdiff.core.component import Component, Options
from pdiff.core.registry import KIND_MARKER, registry
from pdiff.recipes import shipped_recipes
from pdiff.recipes.schema import Recipe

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


Schema = dict[str, Any]


def recipe_schema() -> Schema:
    definitions: dict[str, Schema] = {}
    body = _define(Recipe, "recipe", definitions)
    body["patternProperties"] = {r"\.": {"description": "Short for nested keys."}}
    for kind, entries in registry().by_kind().items():
        components = [entry.component for entry in entries]
        definitions[kind] = _any_of(components)
        for component in components:
            name = f"{kind}.{component.name}"
            _define(component.Options, name, definitions)["properties"]["type"] = {}
    parent = {"anyOf": [{"enum": [*shipped_recipes()]}, {"type": "string"}]}
    layering = {
        "extends": {
            "description": "The recipes or files that this one changes.",
            "anyOf": [parent, {"type": "array", "items": parent}],
        },
        "sizes": {
            "description": "Changes that --size chooses among.",
            "type": "object",
            "additionalProperties": _reference("recipe"),
        },
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        **body,
        "title": "pdiff recipe",
        "properties": layering | body["properties"],
        "definitions": definitions,
    }


def _define(options: type[Options], name: str, definitions: dict[str, Schema]) -> Schema:
    """Add a class's schema, and those of the classes within it, under names of their own."""
    schema = _adapted(options.model_json_schema(ref_template=f"#/definitions/{name}.{{model}}"))
    definitions |= {f"{name}.{inner}": value for inner, value in schema.pop("$defs", {}).items()}
    definitions[name] = schema
    return schema


def _adapted(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_adapted(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    schema = {key: _adapted(value) for key, value in schema.items()}
    if isinstance(schema.get("required"), list):
        del schema["required"]
    if isinstance(entry := schema.get("additionalProperties"), dict):
        schema["additionalProperties"] = {"anyOf": [entry, {"type": "null"}]}
    if kind := schema.pop(KIND_MARKER, None):
        schema["allOf"] = [_reference(kind)]
    return schema


def _any_of(components: list[type[Component]]) -> Schema:
    """A name, or a mapping whose `type` decides which options it may have."""
    names = {"anyOf": [{"const": c.name, "description": c.summary()} for c in components]}
    cases = [
        {
            "if": {"properties": {"type": {"const": component.name}}, "required": ["type"]},
            "then": _reference(f"{component.kind}.{component.name}"),
        }
        for component in components
    ]
    mapping = {"properties": {"type": names}, "allOf": cases}
    return {"type": ["string", "object"], "if": {"type": "object"}, "then": mapping, "else": names}


def _reference(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}
