"""Reading a video from start to end."""

from collections.abc import Callable, Iterator

import numpy as np

from pdiff.console import say
from pdiff.errors import FootageError
from pdiff.footage.preparation import Frame, Preparation
from pdiff.footage.preparer import Preparer
from pdiff.footage.resizing import Picture, picture_size, to_rgb
from pdiff.footage.video import Video


class FrameReader:
    """Yields a `Frame` for every frame of a video, in order, lost ones included."""

    def __init__(
        self,
        video: Video,
        preparation: Preparation,
        show: Callable[[Frame, Picture], None] | None = None,
    ) -> None:
        """`show` is called with each working frame and the picture that it was made from."""
        self.video, self.preparation, self._show = video, preparation, show
        self.size = (0, 0)
        """The source's width and height. It is set before the first working frame is yielded."""
        self.problems: list[str] = []
        """Damage and gaps, each with its file and place."""
        self.damaged = False
        """Whether one of the problems should fail the run."""
        self.longest_run = 0
        """The most working frames that have come with no gap between."""

    def __iter__(self) -> Iterator[Frame]:
        source = self.video.open()
        if source.fps is None and self.preparation.fps is not None:
            raise FootageError(
                f"{self.video.path} is a folder of frames, and motion depends on their rate. "
                "Give it with --fps."
            )
        preparer = Preparer(self.preparation, str(self.video.path))
        self.size, self.problems, run = (0, 0), source.problems, 0
        if self.preparation.resize == "area":
            source.averaged_to = max(self.preparation.width, self.preparation.height)
        for index, (time, picture, lost) in enumerate(source.read(preparer.pacer.due)):
            self.damaged = source.damaged
            if picture is None:
                yield Frame(index, time, lost=lost)
                continue
            if self.size == (0, 0):
                self.size = source.full_size or picture_size(picture)
            frame = preparer.push(picture, index, time)
            if frame.pixels is not None:
                run = 1 if frame.fresh else run + 1
                self.longest_run = max(self.longest_run, run)
                if self._show:
                    self._show(frame, picture)
            yield frame
        self.damaged = source.damaged
        if self.size == (0, 0):
            raise FootageError(f"{self.video.path} has no frame that can be read.")

    def require_intact(self) -> None:
        """After reading: refuse damage, and warn of any lesser problem."""
        if self.damaged:
            raise FootageError(" ".join([*self.problems, "Repair it or leave it out."]))
        for problem in self.problems:
            say(f"Warning: {problem}")


def source_pictures(video: Video) -> Iterator[tuple[int, float, np.ndarray | None]]:
    """Each frame's index, time and full-size RGB picture, which is None if the frame is lost."""
    for index, (time, picture, _) in enumerate(video.open().read()):
        yield index, time, None if picture is None else to_rgb(picture)
