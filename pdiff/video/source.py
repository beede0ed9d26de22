"""A video on disk, and the interface through which files and frame folders are read."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from pdiff.errors import FootageError
from pdiff.video.listing import BARE_SUFFIXES, fragments_after, frame_files
from pdiff.video.preprocess import Picture

NOMINAL_FPS = 25.0
"""Gives times to frames whose rate nobody knows."""

_BLOCK = 1 << 16  # Bytes. A fingerprint reads a large file in blocks of this size.
_BLOCKS_OF_A_VIDEO = 256
_BLOCKS_OF_A_FRAME = 4
_PICTURES_TO_PROBE = 50

Wanted = Callable[[float], bool]
"""Whether the picture at a time is needed."""


def always(time: float) -> bool:
    return True


class Slot(NamedTuple):
    """A frame's place in its source. `picture` is None if it is lost or was not wanted."""

    time: float
    picture: Picture | None = None
    lost: bool = False


class Source(ABC):
    """Footage on disk, to be read once from start to end."""

    fps: float | None
    frames: int
    """How many frames it claims to have."""
    pixel_aspect = 1.0
    """A stored pixel's width over its height."""
    averaged_to: int | None = None
    """Set it to the longest side that pictures will be averaged down to, to spare finer work."""
    first_needed = 0
    """Set it to spare decoding the frames before this one. Those may then be given as lost."""
    full_size: tuple[int, int] | None = None
    """The latest picture's own width and height, if it may have been given smaller."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.problems: list[str] = []
        self.damaged = False

    @abstractmethod
    def read(self, wanted: Wanted = always) -> Iterator[Slot]:
        """A slot for every frame, lost or not. Those at times not `wanted` may have no picture."""

    def note(self, problem: str, *, damage: bool) -> None:
        self.problems.append(f"{self.path}: {problem}")
        if damage:
            self.damaged = True


def span(first: int, last: int) -> str:
    """How messages name a run of frames."""
    return f"frame {first}" if first == last else f"frames {first} to {last}"


class VideoInfo(NamedTuple):
    """What `Video.probe` finds."""

    width: int
    height: int
    fps: float | None
    """None for a frame folder or a bare stream whose rate is unknown."""
    frames: int
    """What the file's header implies. Only reading it gives the exact count."""
    colour: bool
    """False when the pixels are grey, whatever their format."""


@dataclass(frozen=True)
class Video:
    """A video file, a folder of frames, or frames in memory."""

    name: str
    path: Path
    fps: float | None = None
    """The rate of a frame folder or a bare stream. Other files have their own timestamps."""
    known_corrupt: frozenset[str] = frozenset()
    """Frame files that a benchmark ships corrupt. Losing them is reported, but is no failure."""

    def __post_init__(self) -> None:
        # A file's name need not be UTF-8, and results must be: a Latin-1 é becomes \xe9.
        raw = self.name.encode(errors="surrogateescape")
        object.__setattr__(self, "name", raw.decode(errors="backslashreplace"))

    @staticmethod
    def from_frames(
        frames: Iterable[Any], name: str = "array", fps: float | None = None
    ) -> "Video":
        """A video of arrays or tensors: grey or RGB, channels first or last, bytes or in [0, 1]."""
        from pdiff.video.arrays import ArrayVideo

        return ArrayVideo.of(frames, name, fps)

    @property
    def is_in_memory(self) -> bool:
        return False

    def count_frames(self) -> int:
        """The exact number of frames, from reading them all."""
        return sum(1 for _ in self.open().read(lambda _: False))

    def open(self) -> Source:
        # Imported here because plugins import this module, and listing them needs no decoder.
        from pdiff.video.decode import VideoFile
        from pdiff.video.frame_folder import FrameFolder

        if self.path.is_dir():
            return FrameFolder(self.path, self.fps, self.known_corrupt)
        if not self.path.exists():
            raise FootageError(f"{self.path} does not exist.")
        return VideoFile(self.path, self.fps)

    def probe(self, *, as_shown: bool = False) -> VideoInfo:
        """Size (after rotation), rate, length and colour, from the header and the first frames.

        With `as_shown`, anamorphic video has the width that a player gives it.
        """
        from pdiff.video.preprocess import picture_size, shown_aspect, to_rgb

        source = self.open()
        pictures = (s.picture for s in source.read() if s.picture is not None)
        size = None
        for picture in islice(pictures, _PICTURES_TO_PROBE):
            if size is None:
                size = picture_size(picture)
                if as_shown:
                    size = round(size[1] * shown_aspect(picture, source.pixel_aspect)), size[1]
            sample = to_rgb(picture)[::4, ::4].astype(int)
            # Compression leaves a faint tint on grey footage.
            tinted = abs(sample - sample[..., 1:2]).max(axis=2) > 6
            colour = bool(tinted.mean() > 0.001)
            if colour or sample.std() > 8:  # A blank lead-in says nothing.
                break
        if size is None:
            raise FootageError(f"{self.path} has no frame that can be read.")
        return VideoInfo(*size, source.fps, source.frames, colour)

    def fingerprint(self) -> str:
        """A digest of the content. Of a large file it takes the size and evenly spread blocks."""
        digest = hashlib.sha256()
        if self.path.is_dir():
            digest.update(repr(self.fps and float(self.fps)).encode())
            for file in frame_files(self.path):
                digest.update(bytes(Path(file.name)) + _sample(file, _BLOCKS_OF_A_FRAME))
        else:
            if self.fps and self.path.suffix.lower() in BARE_SUFFIXES:
                digest.update(repr(float(self.fps)).encode())
            for file in [self.path, *fragments_after(self.path)]:
                digest.update(_sample(file, _BLOCKS_OF_A_VIDEO))
        return digest.hexdigest()[:32]


def fingerprint_of(files: Sequence[Path]) -> str:
    """A digest of files that go with a video, taken as the video's own is."""
    digest = hashlib.sha256()
    for file in files:
        digest.update(_sample(file, _BLOCKS_OF_A_VIDEO if len(files) == 1 else _BLOCKS_OF_A_FRAME))
    return digest.hexdigest()[:32]


def stated_frames(videos: Iterable[Video]) -> int | None:
    """What the headers say, for a progress bar. None if one can't be read."""
    try:
        return sum(video.open().frames for video in videos)
    except FootageError:
        return None


def _sample(path: Path, blocks: int) -> bytes:
    size = path.stat().st_size
    if size <= blocks * _BLOCK:
        return path.read_bytes()
    parts = [str(size).encode()]
    with path.open("rb") as file:
        for block in range(blocks):
            file.seek((size - _BLOCK) * block // (blocks - 1))
            parts.append(file.read(_BLOCK))
    return b"".join(parts)
