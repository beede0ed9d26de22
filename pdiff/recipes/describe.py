"""Describing options: in words for listings and the reference, and as a JSON schema for editors."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from pdiff.core.component import Component, Options
from pdiff.core.registry import KIND_MARKER, registry
from pdiff.recipes import shipped_recipes
from pdiff.recipes.document import MOVED_KEYS
from pdiff.recipes.schema import Recipe

Schema = dict[str, Any]

_DRAFT = "http://json-schema.org/draft-07/schema#"
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
_TYPES = {"boolean": "true or false", "string": "text", "object": "mapping"}


class OptionInfo(NamedTuple):
    key: str
    values: str
    default: str
    """As a recipe would write it. Empty if the option must be given."""
    description: str


def describe_options(options: type[Options]) -> list[OptionInfo]:
    """Every option. Those of a nested section have dotted keys."""
    schema = options.model_json_schema()
    return list(_options_in(schema, schema.get("$defs", {}), ""))


def _options_in(schema: Schema, definitions: Schema, prefix: str) -> Iterator[OptionInfo]:
    for name, field in schema["properties"].items():
        section = _resolved(field, definitions)
        if "properties" in section:
            yield from _options_in(section, definitions, f"{prefix}{name}.")
            continue
        description = " ".join(field.get("description", "").split())
        yield OptionInfo(prefix + name, _values(field, definitions), _default(field), description)
        entry = _resolved(field.get("additionalProperties"), definitions)
        if "properties" in entry:
            yield from _options_in(entry, definitions, f"{prefix}{name}.NAME.")


def _default(field: Schema) -> str:
    if "default" not in field:
        return ""
    if field["default"] == "":
        return "''"
    return json.dumps(field["default"]).replace('"', "")


def _resolved(schema: Any, definitions: Schema) -> Schema:
    if not isinstance(schema, dict):
        return {}
    return definitions[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema


def _values(given: Any, definitions: Schema) -> str:
    schema = _resolved(given, definitions)
    if KIND_MARKER in schema:
        return f"any {schema[KIND_MARKER]}"
    if "anyOf" in schema:
        return ", or ".join(_values(choice, definitions) for choice in schema["anyOf"])
    if "enum" in schema or "const" in schema:
        return ", ".join(map(str, schema.get("enum") or [schema["const"]]))
    if schema.get("type") == "array":
        item = schema.get("items") or schema.get("prefixItems", [None])[0]
        return f"list of {_values(item, definitions)}"
    if isinstance(schema.get("additionalProperties"), dict):
        return f"NAME: {_values(schema['additionalProperties'], definitions)}"
    bounds = " and ".join(
        f"{sign} {schema[key]:g}" for key, sign in _BOUNDS.items() if key in schema
    )
    kind = schema.get("type", "anything")
    return f"{_TYPES.get(kind, kind)} {bounds}".strip()


def recipe_schema() -> Schema:
    """A JSON schema of recipes, with the options of every component on offer."""
    definitions: dict[str, Schema] = {}
    body = _define(Recipe, "recipe", definitions)
    body["patternProperties"] = {r"\.": {"description": "Short for nested keys."}}
    for kind in registry().by_kind():
        _define_kind(kind, definitions)
    for section, kind in (("scene", "scene"), ("score", "postprocessor")):
        # With no `type`, it changes the options of whichever component it inherits.
        names = (f"{kind}.{entry.component.name}" for entry in registry().by_kind()[kind])
        fitting = [{"type": "string"}, *map(_reference, names)]
        body["properties"][section]["allOf"].append({"anyOf": fitting})
    for (section, key), home in MOVED_KEYS.items():
        owner = "recipe.FootageSettings" if section == "footage" else "postprocessor.weighted-sum"
        definitions[owner]["properties"][key] = {"description": f"The same as {home}.{key}."}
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
        "$schema": _DRAFT,
        **body,
        "title": "pdiff recipe",
        "properties": layering | body["properties"],
        "definitions": definitions,
    }


def file_schema(options: type[Options], title: str, kind: str) -> Schema:
    """A JSON schema of a file that extends no other, and that names components of one kind."""
    definitions: dict[str, Schema] = {}
    body = _define(options, "file", definitions, is_partial=False)
    _define_kind(kind, definitions, is_partial=False)
    return {"$schema": _DRAFT, **body, "title": title, "definitions": definitions}


def _define_kind(kind: str, definitions: dict[str, Schema], *, is_partial: bool = True) -> None:
    components = [entry.component for entry in registry().by_kind()[kind]]
    definitions[kind] = _any_of(components)
    for component in components:
        name = f"{kind}.{component.name}"
        schema = _define(component.Options, name, definitions, is_partial=is_partial)
        schema["properties"]["type"] = {}


def _define(
    options: type[Options], name: str, definitions: dict[str, Schema], *, is_partial: bool = True
) -> Schema:
    """Add a class's schema, and those of the classes within it, under names of their own."""
    schema = options.model_json_schema(ref_template=f"#/definitions/{name}.{{model}}")
    schema = _adapted(schema, is_partial)
    definitions |= {f"{name}.{inner}": value for inner, value in schema.pop("$defs", {}).items()}
    definitions[name] = schema
    return schema


def _adapted(schema: Any, is_partial: bool) -> Any:
    """A partial file extends another, so nothing is required, and null removes a named entry."""
    if isinstance(schema, list):
        return [_adapted(item, is_partial) for item in schema]
    if not isinstance(schema, dict):
        return schema
    schema = {key: _adapted(value, is_partial) for key, value in schema.items()}
    if is_partial and isinstance(schema.get("required"), list):
        del schema["required"]
    if is_partial and isinstance(entry := schema.get("additionalProperties"), dict):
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
