"""Laying changes over a recipe."""

from collections.abc import Iterable, Mapping
from typing import Any

from pdiff.errors import RecipeError
from pdiff.recipes.document import MAX_DEPTH, Document, Keys, parse_document

Overrides = Iterable[str] | Mapping[str, Any]
"""Texts such as "train.steps=500", or a mapping of such keys to values."""


def merge(base: Any, change: Any) -> Any:
    """Mappings merge key by key, and anything else is replaced.

    A component keeps its options unless the change gives it another type.
    """
    if isinstance(base, str) and isinstance(change, dict):
        base = {"type": base}
    if not isinstance(base, dict):
        return change
    if not isinstance(change, dict):
        return base if "type" in base and change == base["type"] else change
    if "type" in base and change.get("type", base["type"]) != base["type"]:
        return change
    return base | {key: merge(base.get(key), value) for key, value in change.items()}


def overlay(base: Document, change: Document) -> Document:
    return Document(merge(base.value, change.value), base.places | change.places)


def assign(document: Document, keys: Keys, value: Any, place: str) -> Document:
    """Merge one value in at a path of keys. `place` is where it was written."""
    if len(keys) > MAX_DEPTH:
        raise RecipeError(f"{place[:200]}: this goes deeper than the limit of {MAX_DEPTH} levels.")
    for key in reversed(keys):
        value = {key: value}
    starts = (keys[:length] for length in range(1, len(keys) + 1))
    new = [start for start in starts if start == keys or start not in document.places]
    return overlay(document, Document(value, dict.fromkeys(new, place)))


def apply_overrides(document: Document, overrides: Overrides) -> Document:
    pairs = overrides.items() if isinstance(overrides, Mapping) else map(_parse, overrides)
    for dotted, value in pairs:
        document = assign(document, tuple(dotted.split(".")), value, f"--set {dotted}")
    return document


def _parse(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not (equals and key.strip()):
        raise RecipeError(f"--set {override}: write KEY=VALUE, such as train.steps=500.")
    return key.strip(), parse_document(text, f"--set {key}").value
