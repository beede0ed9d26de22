"""Reading a video from start to end."""

import logging
from collections.abc import Callable, Iterator

import numpy as np

from pdiff.errors import FootageError
from pdiff.video.frames import Frame, Preprocessing
from pdiff.video.preprocess import Picture, Preprocessor, picture_size, to_rgb
from pdiff.video.source import Video

logger = logging.getLogger(__name__)


class FrameReader:
    """Yields a `Frame` for every frame of a video, in order, lost ones included."""

    def __init__(
        self,
        video: Video,
        preprocessing: Preprocessing,
        show: Callable[[Frame, Picture], None] | None = None,
    ) -> None:
        """`show` is called with each working frame and the picture that it was made from."""
        self.video, self.preprocessing, self._show = video, preprocessing, show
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
        if source.fps is None and self.preprocessing.fps is not None:
            raise FootageError(
                f"{self.video.path} is a folder of frames, and motion depends on their rate. "
                "Give it with --fps."
            )
        preprocessor = Preprocessor(self.preprocessing, str(self.video.path))
        self.size, self.problems, run = (0, 0), source.problems, 0
        if self.preprocessing.resize == "area":
            source.averaged_to = max(self.preprocessing.width, self.preprocessing.height)
        for index, (time, picture, lost) in enumerate(source.read(preprocessor.sampler.due)):
            self.damaged = source.damaged
            if picture is None:
                yield Frame(index, time, lost=lost)
                continue
            if self.size == (0, 0):
                self.size = source.full_size or picture_size(picture)
            frame = preprocessor.push(picture, index, time)
            if frame.pixels is not None:
                run = 1 if frame.discontinuity else run + 1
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
            logger.warning(problem)


def source_pictures(video: Video) -> Iterator[tuple[int, float, np.ndarray | None]]:
    """Each frame's index, time and full-size RGB picture, which is None if the frame is lost."""
    for index, (time, picture, _) in enumerate(video.open().read()):
        yield index, time, None if picture is None else to_rgb(picture)
