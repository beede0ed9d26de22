"""One video's anomalous frames, and the timeline that they are fitted to."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from pdiff.errors import LabelError
from pdiff.video.source import Video

T = TypeVar("T")

_ROUNDING = 0.0011  # Seconds. Score files and containers round times to the millisecond.
_OVERRUN = 1.0  # Seconds. People round a video's last second up.


class LengthError(LabelError):
    """Labels or scores are too long or too short for a video."""


class Location(NamedTuple):
    """Where a video lies, to tell it from another camera's video of the same name."""

    path: Path
    root: Path
    """The folder or file that the user gave."""


@dataclass(frozen=True)
class Timeline:
    """What labels are fitted to: a video's length and, where known, its times and picture size."""

    frames: int
    times: np.ndarray | None = None
    size: tuple[int, int] | None = None
    location: Location | None = None


class Annotation(Protocol):
    """One video's labels, in any form."""

    def mask(self, name: str, timeline: Timeline) -> np.ndarray:
        """True for each anomalous frame. Raises LabelError if it doesn't fit the video."""


@dataclass(frozen=True)
class FrameMask:
    """A flag for every frame."""

    flags: np.ndarray

    def mask(self, name: str, timeline: Timeline) -> np.ndarray:
        if len(self.flags) != timeline.frames:
            raise LengthError(
                f"'{name}' has {timeline.frames:,} frames, but {len(self.flags):,} are labelled."
            )
        return self.flags.astype(bool)


@dataclass(frozen=True)
class Intervals:
    """Runs of frames, 0-based and inclusive. With none, the video is normal."""

    runs: Sequence[tuple[int, int]] = ()
    clamp: bool = False
    """Whether a run may overrun the video, as some benchmarks' do."""

    def mask(self, name: str, timeline: Timeline) -> np.ndarray:
        flags = np.zeros(timeline.frames, bool)
        for first, last in self.runs:
            if not 0 <= first <= last:
                raise LabelError(f"'{name}' is labelled from frame {first} to frame {last}.")
            if first >= timeline.frames or (last >= timeline.frames and not self.clamp):
                raise LengthError(
                    f"'{name}' is labelled up to frame {last}, but its last frame is "
                    f"{timeline.frames - 1}. Frames count from 0."
                )
            flags[first : last + 1] = True
        return flags


@dataclass(frozen=True)
class Periods:
    """Intervals in seconds, inclusive."""

    runs: Sequence[tuple[float, float]]

    def mask(self, name: str, timeline: Timeline) -> np.ndarray:
        times = timeline.times
        if times is None:
            raise LabelError(
                f"'{name}' is labelled in seconds, but the times of its frames are unknown. "
                "Give --fps."
            )
        frame_period = (times[-1] - times[0]) / max(len(times) - 1, 1)
        duration = times[-1] + frame_period
        flags = np.zeros(timeline.frames, bool)
        for start, end in self.runs:
            if start > duration or end > duration + _OVERRUN:
                raise LengthError(
                    f"'{name}' is labelled up to {end:g} s, but lasts {duration:.1f} s. "
                    "For frame numbers, name the columns first_frame and last_frame."
                )
            first, stop = np.searchsorted(times, (start - _ROUNDING, end + _ROUNDING))
            # A period between two frames marks the one on screen.
            first = max(min(first, stop - 1), 0)
            flags[first:stop] = True
        return flags


def runs_of(flags: np.ndarray) -> list[tuple[int, int]]:
    """The first and last index of each run of True."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False))
    return [(int(first), int(stop) - 1) for first, stop in edges.reshape(-1, 2)]


def stated_timeline(video: Video) -> Timeline:
    """What the header says. Some containers' lengths are a few frames off."""
    info = video.probe()
    if not info.frames:  # A bare stream, or a recording that was never closed.
        return counted_timeline(video)
    times = np.arange(info.frames) / info.fps if info.fps else None
    return Timeline(info.frames, times, (info.width, info.height))


def counted_timeline(video: Video) -> Timeline:
    """The exact timeline, from reading the whole video."""
    source = video.open()
    times = np.array([slot.time for slot in source.read(lambda _: False)])
    return Timeline(len(times), times if source.fps else None, video.probe()[:2])


class Timelines:
    """Videos' timelines: from their headers, and counted only if the labels disagree."""

    def __init__(self, videos: Iterable[Video], root: Path | None = None) -> None:
        self._uncounted = list(videos)
        self._root = root
        self.known: dict[str, Timeline] = {}
        for video in self._uncounted:
            self._keep(video, stated_timeline(video))

    def _keep(self, video: Video, timeline: Timeline) -> None:
        location = Location(video.path, self._root or video.path)
        self.known[video.name] = replace(timeline, location=location)

    def check(self, use: Callable[[Mapping[str, Timeline]], T]) -> T:
        """Call `use`. If it objects to a length, count the frames and let it try again."""
        try:
            return use(self.known)
        except LengthError:
            while self._uncounted:
                video = self._uncounted.pop()
                self._keep(video, counted_timeline(video))
        return use(self.known)
