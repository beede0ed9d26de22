"""What else a scoring job can keep of a video, besides its tables."""

from collections.abc import Callable

from pdiff.footage import Frame, FrameReader, Picture
from pdiff.scoring.events import Change
from pdiff.scoring.scorer import FrameScore


class Recorder:
    """Follows one video through a job."""

    def see(self, frame: Frame, picture: Picture) -> None:
        """A working frame's source picture. It comes on the reading thread, before its result."""

    def add(self, result: FrameScore) -> None:
        """Each frame's result, in order."""

    def note(self, change: Change) -> None:
        """An event's start or end. A start comes before the result that raised it."""

    def close(self, problems: list[str]) -> None:
        """The video is over, or has failed."""


MakeRecorder = Callable[[FrameReader], Recorder]
