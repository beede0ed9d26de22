"""Fitting labels to footage without decoding it, unless that is the only way to be sure."""

from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

import numpy as np

from pdiff.footage import Video
from pdiff.labels.annotations import LengthError, Timeline

T = TypeVar("T")


def stated_timeline(video: Video) -> Timeline:
    """What the header says. Some containers' lengths are a few frames off."""
    info = video.probe()
    if not info.frames:  # A bare stream, or a recording that was never closed.
        return counted_timeline(video)
    times = np.arange(info.frames) / info.fps if info.fps else None
    return Timeline(info.frames, times, (info.width, info.height))


def counted_timeline(video: Video) -> Timeline:
    source = video.open()
    times = np.array([slot.time for slot in source.read(lambda _: False)])
    return Timeline(len(times), times if source.fps else None, video.probe()[:2])


class Timelines:
    """The timelines of some videos."""

    def __init__(self, videos: Iterable[Video]) -> None:
        self._uncounted = list(videos)
        self.known = {video.name: stated_timeline(video) for video in self._uncounted}

    def check(self, use: Callable[[Mapping[str, Timeline]], T]) -> T:
        """Call `use`. If it objects to a length, count the frames and let it try again."""
        try:
            return use(self.known)
        except LengthError:
            while self._uncounted:
                video = self._uncounted.pop()
                self.known[video.name] = counted_timeline(video)
        return use(self.known)
