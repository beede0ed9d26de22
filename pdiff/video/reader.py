"""Reading a video, or a recording in several pieces, from start to end."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np

from pdiff.console import counted
from pdiff.errors import FootageError
from pdiff.video.coverage import Coverage, Unscored
from pdiff.video.frames import Frame, Preprocessing
from pdiff.video.preprocess import Picture, Preprocessor, Resizer, picture_size, thumbnail, to_rgb
from pdiff.video.sampling import true_rate
from pdiff.video.source import Source, Video

logger = logging.getLogger(__name__)

Show = Callable[[Frame, Picture], None]
"""Called with each working frame and the picture that it was made from."""

_VIDEOS_TO_TIME = 8
_FRAMES_TO_TIME = 600
_NEARLY = 0.95  # Footage with this share of a working rate works at that rate.


class _Position(NamedTuple):
    """Where in its recording a piece starts, and the state that it takes over."""

    preprocessor: Preprocessor
    coverage: Coverage
    frames: int = 0
    seconds: float = 0.0


class FrameReader:
    """Yields a `Frame` for every frame of a video, in order, lost ones included.

    `history` is the model's, and decides what `unscored` holds.
    """

    def __init__(
        self, video: Video, preprocessing: Preprocessing, show: Show | None = None, history: int = 0
    ) -> None:
        self.video = video
        self.preprocessing = preprocessing
        self.size = (0, 0)
        """The source's width and height. It is set before the first working frame is yielded."""
        self.problems: list[str] = []
        """Damage and gaps, each with its file and place."""
        self.damaged = False
        """Whether one of the problems should fail the run."""
        self.unscored: list[Unscored] = []
        """The spans that get no score, among those read so far."""
        self.longest_run = 0
        """The most working frames that have come with no gap between."""
        self.offset = 0.0
        """The seconds from the start of its recording, if it is a later piece of one."""
        self.first_needed = 0
        """Set it to pass quickly over the frames before this one. Those may be given as lost."""
        self._show = show
        self._history = history
        self._next_piece: FrameReader | None = None
        self._handed_over: _Position | None = None

    @classmethod
    def for_pieces(
        cls,
        pieces: Sequence[Video],
        preprocessing: Preprocessing,
        show: Show | None = None,
        history: int = 0,
    ) -> list["FrameReader"]:
        """A reader for each piece of a recording. Each numbers and times its frames from 0.

        One that starts after the one before has been read to its end carries on from it, with no
        discontinuity.
        """
        readers = [cls(piece, preprocessing, show, history) for piece in pieces]
        for reader, following in pairwise(readers):
            reader._next_piece = following
        return readers

    def __iter__(self) -> Iterator[Frame]:
        source = self._open()
        source.first_needed = self.first_needed
        preprocessor, coverage, first_index, self.offset = self._start(source)
        self.size = (0, 0)
        self.problems = source.problems
        self.unscored = coverage.spans
        count, time, step = 0, 0.0, 0.0
        for slot in source.read(lambda time: preprocessor.sampler.wants(self.offset + time)):
            self.damaged = source.damaged
            if slot.picture is None:
                frame = Frame(count, slot.time, lost=slot.lost, video=self.video.name)
            else:
                if self.size == (0, 0):
                    self.size = source.full_size or picture_size(slot.picture)
                frame = preprocessor.push(
                    slot.picture, first_index + count, self.offset + slot.time
                )
                size = source.full_size or frame.size
                frame = frame._replace(
                    index=count, time=slot.time, video=self.video.name, size=size, source=self.video
                )
                if self._show and frame.pixels is not None:
                    self._show(frame, slot.picture)
            coverage.add(frame)
            self.longest_run = max(self.longest_run, coverage.run)
            count += 1
            step = slot.time - time
            time = slot.time
            yield frame
        self.damaged = source.damaged
        if self.size == (0, 0):
            raise FootageError(f"{self.video.path} has no frame that can be read.")
        self._note_gaps(source)
        if following := self._next_piece:
            following._handed_over = _Position(
                preprocessor,
                coverage.continuing(following.video.name),
                first_index + count,
                self.offset + time + step,
            )

    def require_intact(self) -> None:
        """After reading: refuse damage, and warn of any lesser problem."""
        if self.damaged:
            raise FootageError(" ".join([*self.problems, "Repair it or leave it out."]))
        for problem in self.problems:
            logger.warning(problem)

    def _open(self) -> Source:
        source = self.video.open()
        if source.fps is None and self.preprocessing.fps is not None:
            what = "is a folder of frames" if self.video.path.is_dir() else "has no timestamps"
            raise FootageError(
                f"{self.video.path} {what}, and motion depends on the frame rate. "
                "Give it with --fps, or in Python with fps=."
            )
        if self.preprocessing.resize == "area":
            source.averaged_to = max(self.preprocessing.width, self.preprocessing.height)
        return source

    def _start(self, source: Source) -> _Position:
        name = str(self.video.path)
        position = self._handed_over or _Position(
            Preprocessor(self.preprocessing, name), Coverage(self.video.name, self._history)
        )
        self._handed_over = None
        position.preprocessor.resize = Resizer(self.preprocessing, name, source.pixel_aspect)
        return position

    def _note_gaps(self, source: Source) -> None:
        gaps = [span for span in self.unscored if span.cause == "gap"]
        if not gaps:
            return
        more = f", nor in {counted(len(gaps) - 1, 'later gap')}" if len(gaps) > 1 else ""
        first = f"from {gaps[0].start:.1f} s to {gaps[0].end:.1f} s"
        source.note(f"nothing was recorded {first}{more}.", damage=False)


def working_rate(videos: Sequence[Video], wanted: float | None) -> float | None:
    """The rate that a model of this footage works at: `wanted`, unless all of it is slower."""
    if wanted is None:
        return None
    fastest = 0.0
    for video in videos[:: -(-len(videos) // _VIDEOS_TO_TIME)]:
        source = video.open()
        if source.fps is None:
            return wanted  # Reading it will ask for its rate.
        slots = enumerate(islice(source.read(), _FRAMES_TO_TIME))
        frames = (
            (i, s.time, partial(thumbnail, s.picture)) for i, s in slots if s.picture is not None
        )
        fastest = max(fastest, true_rate(frames, _NEARLY * wanted) or 0)
        if fastest >= _NEARLY * wanted:
            return wanted
    return round(fastest, 2) or wanted


def source_pictures(video: Video) -> Iterator[tuple[int, float, np.ndarray | None]]:
    """Each frame's index, time and full-size RGB picture, which is None if the frame is lost."""
    for index, (time, picture, _) in enumerate(video.open().read()):
        yield index, time, None if picture is None else to_rgb(picture)
