"""YAML as plain values that remember where they were written, and merging changes into them."""

import io
import re
from collections import ChainMap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from pdiff.errors import RecipeError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 20_000

Keys = tuple[str, ...]

MOVED_KEYS = {
    ("footage", "cameras"): "scene",
    ("footage", "ignore_clocks"): "scene",
    ("score", "batch"): "inference",
    ("score", "threads"): "inference",
    ("score", "precision"): "inference",
    ("score", "compile"): "inference",
}
"""Keys that format 1 of the model folder has in another section. Both spellings are accepted."""
Overrides = Iterable[str] | Mapping[str, Any]
"""Texts such as "train.steps=500", or a mapping of such keys to values."""

# Only decimal notation is a number. Names such as 01_0014, 007 and 0x1f stay text.
_DECIMAL = re.compile(r"[-+]?(0|[1-9]\d{0,30}|\d*[.eE][-+.\deE]*)")
_QUOTE_IT = "Put text that starts with * or ! in quotes."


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
    """Any YAML value. `source` names the text in messages."""
    reader = _Reader(source)
    try:
        return reader.read(text)
    except MaxDepthExceededError as error:
        raise reader.too_deep() from error
    except MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        if str(error.problem).startswith("found undefined"):  # It quotes what may be a password.
            raise RecipeError(
                f"{source}:{line}: this alias or tag is not defined. {_QUOTE_IT}"
            ) from None
        problem = f"{source}:{line}: this is not valid YAML: {error.problem}."
        raise RecipeError(problem + _invisible_cause(text)) from error
    except YAMLError as error:
        raise RecipeError(f"{source} is not UTF-8 text. Save it as UTF-8.") from error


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
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = False
    yaml.width = MAX_BYTES  # A folded line would end in a space.
    yaml.representer.sort_base_mapping_type_on_output = False
    text = io.StringIO()
    yaml.dump(value, text)
    return text.getvalue()


class _Reader:
    """Turns YAML's nodes into plain values, and notes the line of each key."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._places: dict[Keys, str] = {(): source}
        self._count = 0
        self._yaml = YAML(typ="safe", pure=True)
        self._yaml.max_depth = MAX_DEPTH + 1  # It counts the innermost value as a level.

    def read(self, text: bytes | str) -> Document:
        root = self._yaml.compose(text)
        value = None if root is None else self._convert(root, ())
        return Document(value, self._places)

    def too_deep(self) -> RecipeError:
        return RecipeError(f"{self._source} is nested deeper than the limit of {MAX_DEPTH} levels.")

    def _convert(self, node: Node, keys: Keys) -> Any:
        # Aliases can make a short file endless.
        self._count += 1
        if self._count > MAX_VALUES:
            raise RecipeError(f"{self._source} has more than the limit of {MAX_VALUES:,} values.")
        if len(keys) > MAX_DEPTH:
            raise self.too_deep()
        if not str(node.tag).startswith("tag:yaml.org"):
            raise RecipeError(f"{self._place(node)}: pdiff reads no YAML tags. {_QUOTE_IT}")
        if isinstance(node, MappingNode):
            return self._mapping(node, keys)
        if isinstance(node, SequenceNode):
            for index, item in enumerate(node.value):
                self._places[(*keys, str(index))] = self._place(item)
            return [self._convert(item, (*keys, str(i))) for i, item in enumerate(node.value)]
        return self._scalar(node)

    def _mapping(self, node: MappingNode, keys: Keys) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        mapping: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key = key_node.value
            place = self._place(key_node)
            if not isinstance(key, str):
                raise RecipeError(f"{place}: a key must be a name.")
            if key in mapping:
                raise RecipeError(f"{place}: the key '{key}' is given twice.")
            self._places[(*keys, key)] = place
            value = self._convert(value_node, (*keys, key))
            parents = value if isinstance(value, list) else [value]
            if key == "<<" and all(isinstance(parent, dict) for parent in parents):
                inherited = dict(ChainMap(*parents))
            else:
                mapping[key] = value
        return inherited | mapping

    def _scalar(self, node: Node) -> Any:
        """Null, true, false or a number. All else is text, even a date."""
        kind = str(node.tag).rpartition(":")[2]
        is_number = kind in ("int", "float") and _DECIMAL.fullmatch(node.value)
        if not is_number and kind not in ("null", "bool"):
            return node.value
        try:
            return self._yaml.constructor.construct_object(node)
        except (KeyError, ValueError) as error:
            raise RecipeError(f"{self._place(node)}: '{node.value}' is no {kind}.") from error

    def _place(self, node: Node) -> str:
        return f"{self._source}:{node.start_mark.line + 1}"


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
    return with_keys_moved(overlay(document, Document(value, dict.fromkeys(new, place))))


def with_keys_moved(document: Document) -> Document:
    """Put the value of a key that has a second spelling where it belongs."""
    for (section, key), home in MOVED_KEYS.items():
        given = document.value.get(section)
        if isinstance(given, dict) and key in given:
            others = {name: value for name, value in given.items() if name != key}
            rest = Document(document.value | {section: others}, document.places)
            place = document.place((section, key))
            document = overlay(rest, Document({home: {key: given[key]}}, {(home, key): place}))
    return document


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
