"""Fitting a label file to videos: by name, by order, or end to end."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pdiff.errors import LabelError
from pdiff.footage.listing import natural_key
from pdiff.labels.annotations import Annotation, LengthError, Timeline
from pdiff.labels.names import VideoNames, some


@contextmanager
def blaming(path: object) -> Iterator[None]:
    """Name the file in any LabelError from the block."""
    try:
        yield
    except LabelError as error:
        raise type(error)(f"{path}: {error}") from error


@dataclass(frozen=True)
class Labels(ABC):
    """Labels as read, before they meet the videos."""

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
        names = VideoNames(videos)
        masks: dict[str, np.ndarray] = {}
        for given, annotation in self.entries:
            name = names.require(given)
            masks[name] = annotation.mask(name, videos[name]) | masks.get(name, False)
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
