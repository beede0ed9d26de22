"""From a recipe's name or file to a validated Recipe."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from pdiff.errors import RecipeError, suggest
from pdiff.recipes import recipe_path
from pdiff.recipes.document import (
    Document,
    Overrides,
    apply_overrides,
    assign,
    overlay,
    read_document,
    with_keys_moved,
)
from pdiff.recipes.schema import Recipe

MAX_FILES = 32
M = TypeVar("M", bound=BaseModel)


def load_recipe(
    name: str | Path,
    overrides: Overrides = (),
    size: str | None = None,
    *,
    replacing: Mapping[str, str] | None = None,
) -> Recipe:
    """Follow `extends:`, apply one of the `sizes:` and then the overrides, and validate.

    `replacing` has shipped recipes to read in place of others, wherever they are named.
    """
    resolver = _Resolver(size, replacing or {})
    document = resolver.resolve(recipe_path(name))
    if size is not None and size not in resolver.sizes:
        raise RecipeError(f"{name} has no size '{size}'. {suggest(size, resolver.sizes)}")
    return validate(Recipe, apply_overrides(document, overrides))


def recipe_from(settings: dict[str, Any], overrides: Overrides = ()) -> Recipe:
    """A whole recipe as plain values, such as a checkpoint keeps."""
    return validate(Recipe, apply_overrides(with_keys_moved(Document(settings)), overrides))


def validate(schema: type[M], document: Document, *, has_secrets: bool = False) -> M:
    """Check a document, and report each fault with its file, line, key and, if safe, value."""
    try:
        return schema.model_validate(document.value)
    except ValidationError as error:
        faults = dict.fromkeys(_describe(fault, document, has_secrets) for fault in error.errors())
        raise RecipeError("\n".join(faults)) from None


def _describe(fault: Mapping[str, Any], document: Document, has_secrets: bool) -> str:
    keys = tuple(str(key) for key in fault["loc"])
    message = fault["msg"].removeprefix("Value error, ")
    is_quoted = not has_secrets and fault["type"] != "unknown_component"
    if fault["type"] == "unknown_key":
        keys = (*keys, fault["ctx"]["key"])
    elif is_quoted and isinstance(fault["input"], str | int | float):
        message += f", not {fault['input']!r}"
    if keys:
        message = f"{'.'.join(keys)}: {message}"
    return f"{document.place(keys)}: {message}"


class _Resolver:
    """Each file's size applies before the files that extend it, so their changes always win."""

    def __init__(self, size: str | None, replacing: Mapping[str, str]) -> None:
        self.size = size
        self._replacements = {recipe_path(old): recipe_path(new) for old, new in replacing.items()}
        self.sizes = {"full"}
        self._opened = 0

    def resolve(self, path: Path, descendants: tuple[Path, ...] = ()) -> Document:
        path = self._replacements.get(path, path)
        if path.resolve() in descendants:
            raise RecipeError(f"{path} extends itself.")
        self._opened += 1
        if self._opened > MAX_FILES:
            raise RecipeError(f"{path}: a recipe may extend at most {MAX_FILES} files.")
        own = read_document(path)
        extends = own.pop("extends")
        sizes = own.pop("sizes")
        document = Document({})
        for parent in _parents(extends, path.parent):
            document = overlay(document, self.resolve(parent, (*descendants, path.resolve())))
        document.places[()] = str(path)  # For faults that lie in no one key.
        document = _changed(document, own)
        if sizes.value is None:
            return document
        if not (isinstance(sizes.value, dict) and all(map(_is_mapping, sizes.value.values()))):
            raise RecipeError(f"{sizes.place(())}: sizes: give a mapping of changes for each name.")
        self.sizes |= set(sizes.value)
        if self.size is None or self.size not in sizes.value:
            return document
        return _changed(document, sizes.pop(self.size))


def _changed(document: Document, changes: Document) -> Document:
    """Lay a file's keys over a recipe, one by one. A dotted key is short for nested ones."""
    for dotted, value in changes.value.items():
        keys = tuple(dotted.split("."))
        place = changes.place((dotted,))
        if keys[0] not in Recipe.model_fields:
            advice = suggest(keys[0], [*Recipe.model_fields, "extends", "sizes"])
            raise RecipeError(f"{place}: {dotted}: unknown key '{keys[0]}'. {advice}")
        if value is None and len(keys) == 1:
            continue  # A section whose lines are all commented out changes nothing.
        document = assign(document, keys, value, place)
        for inner, inner_place in changes.places.items():
            if inner[:1] == (dotted,):
                document.places[(*keys, *inner[1:])] = inner_place
    return document


def _is_mapping(value: Any) -> bool:
    return isinstance(value, dict)


def _parents(extends: Document, folder: Path) -> list[Path]:
    names = extends.value if isinstance(extends.value, list) else [extends.value]
    try:
        return [recipe_path(str(name), folder) for name in names if name is not None]
    except RecipeError as error:
        raise RecipeError(f"{extends.place(())}: extends: {error}") from error
