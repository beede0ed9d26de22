"""Matching the names in a file to videos, however they were typed."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath
from typing import TypeVar

from pdiff.console import counted
from pdiff.errors import LabelError, suggest
from pdiff.footage.listing import VIDEO_SUFFIXES

T = TypeVar("T")


class VideoNames:
    """Ignores case, extensions, leading folders, and the leading zeros that spreadsheets drop."""

    def __init__(self, names: Iterable[str]) -> None:
        self._parts = {name: _parts(name) for name in names}
        self._by_stem = defaultdict(list)
        for name, parts in self._parts.items():
            self._by_stem[parts[-1]].append(name)
        self._folders: dict[str, tuple[str, ...]] = {}

    def find(self, given: str) -> str | None:
        """The video meant, or None. A name that fits several is an error."""
        if given in self._parts:
            return given
        parts = _parts(given)
        alike = [n for n in self._by_stem.get(parts[-1], ()) if _agree(parts, self._parts[n])]
        if len(alike) > 1:
            raise LabelError(f"'{given}' could be {' or '.join(map(repr, alike[:3]))}. Say which.")
        if not alike:
            return None
        # cam1/clip and cam2/clip can't both be our one clip.
        if len(parts) > 1 and not _agree(parts, other := self._folders.setdefault(alike[0], parts)):
            raise LabelError(f"both '{given}' and '{'/'.join(other)}' could be '{alike[0]}'.")
        return alike[0]

    def require(self, given: str) -> str:
        if (name := self.find(given)) is not None:
            return name
        advice = suggest(given, self._parts)
        raise LabelError(
            f"{given!r} is not among the {counted(len(self._parts), 'video')} being evaluated. "
            + (advice if len(advice) < 300 else f"They are named like '{next(iter(self._parts))}'.")
            + " If it is another video, add it or remove its rows."
        )

    def rekey(self, by_name: Mapping[str, T]) -> dict[str, T]:
        """The same values under their videos' own names."""
        found: dict[str, T] = {}
        for given, value in by_name.items():
            if (name := self.require(given)) in found:
                raise LabelError(f"'{name}' appears under two names, of which one is '{given}'.")
            found[name] = value
        return found


def some(names: list[str]) -> str:
    """A few of the names, for a message."""
    more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
    return ", ".join(f"'{name}'" for name in names[:3]) + more


def _parts(name: str) -> tuple[str, ...]:
    path = PurePosixPath(unicodedata.normalize("NFC", name).strip().casefold().replace("\\", "/"))
    stem = path.stem if path.suffix in VIDEO_SUFFIXES else path.name
    return (*path.parent.parts, stem.lstrip("0") if stem.isdecimal() else stem)


def _agree(a: tuple[str, ...], b: tuple[str, ...]) -> bool:
    """Whether one path ends with the other."""
    return all(x == y for x, y in zip(reversed(a), reversed(b), strict=False))
