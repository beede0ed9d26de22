"""Normal footage, as calibration takes it."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from pdiff.footage import Frame, FrameReader, Video
from pdiff.scoring.detector import Detector


class Normal(NamedTuple):
    """Normal footage that can be read more than once."""

    read: Callable[[], Iterable[Frame]]
    frames: int
    """About how many it has, for the progress bar."""
    unseen: bool
    """Whether training never saw it. Only such footage can back a promise."""


def normal_videos(detector: Detector, videos: Iterable[Video]) -> list[Normal]:
    seen, footage = set(detector.card.trained_on.values()), []
    for video in videos:
        fingerprint = video.fingerprint()
        read = _WholeVideo(detector, video).read
        footage.append(Normal(read, video.open().frames, unseen=fingerprint not in seen))
        seen.add(fingerprint)  # A second copy is no more evidence.
    return footage


class _WholeVideo:
    """A video that is vetted the first time that it is read."""

    def __init__(self, detector: Detector, video: Video) -> None:
        self._detector, self._video, self._vetted = detector, video, False

    def read(self) -> Iterator[Frame]:
        reader = FrameReader(self._video, self._detector.preparation)
        yield from reader
        if not self._vetted:
            reader.require_intact()
            self._detector.require_history(reader)
            self._vetted = True
