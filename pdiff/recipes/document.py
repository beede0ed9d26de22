"""YAML as plain values that remember where they were written, and merging changes into them."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from pdiff.errors import RecipeError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 20_000

Keys = tuple[str, ...]

# YAML 1.2's scalars. PyYAML's own follow 1.1, where 2e-4 is text and 01_0014 a number.
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_INTEGER = re.compile(r"[-+]?(0|[1-9]\d{0,30})")
_FLOAT = re.compile(r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+)")


@dataclass
class Document:
    """A value, and for each path of keys in it, the file and line that set it."""

    value: Any
    places: dict[Keys, str] = field(default_factory=dict)

    def place(self, keys: Keys) -> str:
        """Where the longest known start of a path was written."""
        starts = (keys[:length] for length in range(len(keys), -1, -1))
        return next((self.places[start] for start in starts if start in self.places), "recipe")

    def pop(self, key: str) -> "Document":
        """Remove one key's value, and return it as a document."""
        places = {keys[1:]: place for keys, place in self.places.items() if keys[:1] == (key,)}
        return Document(self.value.pop(key, None), places)


def read_document(path: Path) -> Document:
    """A YAML file that holds a mapping."""
    if path.stat().st_size > MAX_BYTES:
        raise RecipeError(f"{path} is larger than the limit of {MAX_BYTES // 1024} KiB.")
    document = parse_document(path.read_bytes(), str(path))
    if not isinstance(document.value, dict):
        raise RecipeError(f"{path} must hold a mapping of keys to values.")
    return document


def parse_document(text: bytes | str, source: str) -> Document:
    reader = _Reader(source)
    try:
        for depth in _depths(text):
            if depth > MAX_DEPTH:
                raise reader.too_deep()
        node = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = f"{source}:{line}: this is not valid YAML: {error.problem}."
        raise RecipeError(problem + _invisible_cause(text)) from error
    except yaml.YAMLError as error:
        raise RecipeError(f"{source} is not UTF-8 text. Save it as UTF-8.") from error
    return Document(node and reader.convert(node, ()), reader.places)


def _invisible_cause(text: bytes | str) -> str:
    """Text pasted from a page often holds white space that looks right and isn't."""
    decoded = text if isinstance(text, str) else text.decode(errors="replace")
    for number, line in enumerate(decoded.splitlines(), 1):
        for character, name in (("\t", "tab"), ("\xa0", "non-breaking space")):
            if character in line:
                return f" Line {number} holds a {name}: use plain spaces."
    return ""


def yaml_text(value: Any) -> str:
    """YAML that `parse_document` reads back as the same value."""
    return yaml.dump(value, Dumper=_Writer, sort_keys=False, allow_unicode=True)


class _Writer(yaml.SafeDumper):
    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        mistakable = tag.endswith(":str") and _scalar(value) != value
        return super().represent_scalar(tag, value, "'" if mistakable else style)


def _depths(text: bytes | str) -> Iterator[int]:
    depth = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        yield depth


class _Reader:
    def __init__(self, source: str) -> None:
        self.source = source
        self.places: dict[Keys, str] = {(): source}
        self._count = 0

    def too_deep(self) -> RecipeError:
        return RecipeError(f"{self.source} is nested deeper than the limit of {MAX_DEPTH} levels.")

    def convert(self, node: yaml.Node, keys: Keys) -> Any:
        # Aliases can make a short file endless.
        self._count += 1
        if self._count > MAX_VALUES:
            raise RecipeError(f"{self.source} has more than the limit of {MAX_VALUES:,} values.")
        if len(keys) > MAX_DEPTH:
            raise self.too_deep()
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, keys)
        if isinstance(node, yaml.SequenceNode):
            return [self.convert(item, (*keys, str(i))) for i, item in enumerate(node.value)]
        return node.value if getattr(node, "style", None) else _scalar(node.value)

    def _mapping(self, node: yaml.MappingNode, keys: Keys) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        mapping: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key, place = key_node.value, f"{self.source}:{key_node.start_mark.line + 1}"
            if not isinstance(key, str):
                raise RecipeError(f"{place}: a key must be a name.")
            if key in mapping:
                raise RecipeError(f"{place}: the key '{key}' is given twice.")
            self.places[(*keys, key)] = place
            if key == "<<" and isinstance(value_node, yaml.MappingNode):
                inherited = self.convert(value_node, (*keys, key))
            else:
                mapping[key] = self.convert(value_node, (*keys, key))
        return inherited | mapping


def _scalar(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else text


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
