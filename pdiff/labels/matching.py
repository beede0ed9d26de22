"""Fitting a label file to videos: by name, by order, or end to end."""

import re
import unicodedata
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Self, TypeVar

import numpy as np

from pdiff.console import counted
from pdiff.errors import LabelError, suggest
from pdiff.labels.annotations import Annotation, LengthError, Location, Timeline
from pdiff.video.listing import VIDEO_SUFFIXES, absolute, natural_key

T = TypeVar("T")

_BACKSLASH = re.compile(r"\\(?!x[89a-f][0-9a-f])")
"""Windows' separator. In `caf\\xe9` it stands for a byte of a name that isn't UTF-8."""


class VideoNames:
    """Finds the video that a name means.

    It ignores case, extensions, and the leading zeros that spreadsheets drop. It ignores leading
    folders too, unless `locations` shows them to be those of other footage.
    """

    def __init__(
        self, names: Iterable[str], locations: Mapping[str, Location] | None = None
    ) -> None:
        self._locations = locations or {}
        self._parts = {name: _parts(name) for name in names}
        self._by_stem = defaultdict(list)
        for name, parts in self._parts.items():
            self._by_stem[parts[-1]].append(name)
        self._folders: dict[str, tuple[str, ...]] = {}

    @classmethod
    def of(cls, videos: Mapping[str, Timeline]) -> Self:
        return cls(videos, {name: line.location for name, line in videos.items() if line.location})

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
        location = self._locations.get(alike[0])
        if location and _lies_elsewhere(parts[:-1], location):
            raise LabelError(
                f"'{given}' is not in the same folder as {location.path}, so it may be another "
                "camera's. Remove its rows or, if it is that video, its folders."
            )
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


def _plain(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().casefold()


def _parts(name: str) -> tuple[str, ...]:
    path = PurePosixPath(_BACKSLASH.sub("/", _plain(name).lstrip("'")))
    stem = path.stem if path.suffix in VIDEO_SUFFIXES else path.name
    folders = [folder for folder in path.parent.parts if folder not in ("/", "..")]
    return (*folders, stem.lstrip("0") if stem.isdecimal() else stem)


def _lies_elsewhere(folders: Sequence[str], location: Location) -> bool:
    """Whether a label's folders lead to another branch of the video's tree.

    Folders that have nothing to do with it are where the footage lay when it was labelled.
    """
    root = absolute(location.root)
    pairs = list(zip(reversed(folders), absolute(location.path).parents, strict=False))
    for depth, (given, actual) in enumerate(pairs):
        name = _plain(actual.name)
        if given == name:
            continue
        is_inside_root = root in actual.parents
        is_numbered_alike = re.sub(r"\d+", "0", given) == re.sub(r"\d+", "0", name)
        shares_a_parent = any(above == _plain(real.name) for above, real in pairs[depth + 1 :])
        has_that_sibling = any(_plain(other.name) == given for other in actual.parent.glob("*/"))
        return is_inside_root or is_numbered_alike or shares_a_parent or has_that_sibling
    return False


def _agree(a: tuple[str, ...], b: tuple[str, ...]) -> bool:
    """Whether one path ends with the other."""
    return all(x == y for x, y in zip(reversed(a), reversed(b), strict=False))


@contextmanager
def blaming(path: object) -> Iterator[None]:
    """Name the file in any LabelError from the block."""
    try:
        yield
    except LabelError as error:
        raise type(error)(f"{path}: {error}") from error


@dataclass(frozen=True)
class Labels(ABC):
    """Labels as read from a file, before they are matched to videos."""

    path: Path

    def fit(self, videos: Mapping[str, Timeline]) -> dict[str, np.ndarray]:
        """The anomalous frames of each video that the labels mention. The rest are normal."""
        with blaming(self.path):
            return self._fit({name: videos[name] for name in sorted(videos, key=natural_key)})

    @abstractmethod
    def _fit(self, videos: dict[str, Timeline]) -> dict[str, np.ndarray]: ...


@dataclass(frozen=True)
class NamedLabels(Labels):
    """Annotations, each with the name of its video. A video may have several."""

    entries: Sequence[tuple[str, Annotation]]
    complete: bool = False
    """Whether the format lists normal videos too, which makes an unlisted video a mistake."""

    def _fit(self, videos: dict[str, Timeline]) -> dict[str, np.ndarray]:
        names = VideoNames.of(videos)
        masks: dict[str, np.ndarray] = {}
        for given, annotation in self.entries:
            name = names.require(given)
            mask = annotation.mask(name, videos[name])
            masks[name] = masks[name] | mask if name in masks else mask
        if self.complete and (missing := [name for name in videos if name not in masks]):
            raise LabelError(f"there are no labels for {some(missing)}.")
        return masks


@dataclass(frozen=True)
class OrderedLabels(Labels):
    """An annotation for each video, in the order of their names."""

    annotations: Sequence[Annotation]

    def _fit(self, videos: dict[str, Timeline]) -> dict[str, np.ndarray]:
        if len(self.annotations) != len(videos):
            raise LabelError(
                f"it labels {len(self.annotations)} videos by their order, "
                f"but there are {len(videos)}."
            )
        pairs = zip(videos, self.annotations, strict=True)
        return {name: annotation.mask(name, videos[name]) for name, annotation in pairs}


@dataclass(frozen=True)
class JoinedLabels(Labels):
    """One flag a frame for all the videos, end to end in the order of their names."""

    flags: np.ndarray

    def _fit(self, videos: dict[str, Timeline]) -> dict[str, np.ndarray]:
        ends = np.cumsum([timeline.frames for timeline in videos.values()])
        if ends[-1] != len(self.flags):
            raise LengthError(
                f"it labels {len(self.flags):,} frames, "
                f"but the {len(videos)} videos have {ends[-1]:,}."
            )
        return dict(zip(videos, np.split(self.flags, ends[:-1]), strict=True))
