"""A JSON schema of recipe files, for editors. It covers every component on offer.

A file may extend another, and give only its changes. So no key is required, not even `type`.
"""

from typing import Any

from pdiff.core.choice import KIND_MARKER
from pdiff.core.component import Component, Options
from pdiff.core.registry import registry
from pdiff.recipes.finding import shipped_recipes
from pdiff.recipes.schema import Recipe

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
