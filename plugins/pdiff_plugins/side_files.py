"""Finding a video's side data, and reading one frame's array of it."""

import math
import os
import re
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatch
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from zipfile import BadZipFile, ZipFile

import numpy as np
from numpy.lib import format as npy
from PIL import Image

import pdiff

STEM = "{stem}"
_FRAME_SUFFIXES = {".npy", ".png", ".tif", ".tiff", ".bmp", ".flo"}
_FLO_MAGIC = b"PIEH"


class SideFile:
    """The arrays of one video, by the frame's number."""

    def __init__(self, path: Path, key: str | None) -> None:
        self.path, self.key = path, key
        self.files = [path]
        self._read: Callable[[int], np.ndarray]
        with _reading(path):
            if path.is_dir():
                self.files = _numbered_files(path)
                self.count, self._read = len(self.files), lambda i: _read_frame(self.files[i])
            elif path.suffix == ".npz":
                self.count, self._read = _archive_of(self).count, lambda i: _archive_of(self)[i]
            else:
                # Mapped anew for each frame, so that thousands of videos hold no files open.
                self.count = len(np.load(path, mmap_mode="r"))
                self._read = lambda i: np.load(path, mmap_mode="r")[i]

    def __getitem__(self, frame: int) -> np.ndarray:
        if frame >= self.count:
            raise pdiff.FootageError(f"{self.path} has no array for frame {frame:,}.")
        with _reading(self.files[frame] if self.path.is_dir() else self.path):
            return np.array(self._read(frame), np.float32)

    def require_length(self, video: pdiff.Video, *, is_between_frames: bool) -> None:
        """A header may be a few frames off, so they are counted before any file is blamed."""

        def fits(frames: int) -> bool:
            return self.count == frames or (is_between_frames and self.count == frames - 1)

        if not fits(video.open().frames) and not fits(frames := video.count_frames()):
            raise pdiff.FootageError(
                f"{self.path} has {self.count:,} arrays, but {video.path} has {frames:,} frames. "
                "Give one for every frame of the video, at its own rate."
            )


def side_path(video: pdiff.Video, pattern: str) -> Path:
    """Where a video's side data is. It is an error if it isn't there."""
    if video.is_in_memory:
        raise pdiff.FootageError(f"{video.path} is in memory, so it has no '{pattern}' beside it.")
    own = Path(os.path.normpath(video.path.absolute()))
    named = Path(pattern.replace(STEM, own.name if own.is_dir() else own.stem)).expanduser()
    path = Path(os.path.normpath(own.parent / named))
    if path.exists():
        return path
    advice = ""
    if own.is_dir() and fnmatch(str(own), f"*/{pattern.replace(STEM, '*')}"):
        advice = (
            " That is itself side data, taken for frames. Keep it outside the footage's folder."
        )
    raise pdiff.FootageError(f"{path} is missing. It is the side data of {video.path}.{advice}")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, TypeError, EOFError, BadZipFile, SyntaxError, zlib.error) as error:
        raise pdiff.FootageError(f"{path} can't be read as arrays of numbers: {error}") from error


class _Archive:
    """An array in a .npz file, unpacked a row at a time. Going back starts from the first again."""

    def __init__(self, path: Path, key: str | None) -> None:
        with ZipFile(path) as archive:
            members = {name.removesuffix(".npy"): name for name in archive.namelist()}
            if key is None and len(members) == 1:
                (key,) = members
            if key is None or key not in members:
                advice = pdiff.suggest(key or "", members)
                raise pdiff.FootageError(
                    f"{path}: name one of its arrays in the option 'key'. {advice}"
                )
            self._file = file = archive.open(members[key])
        is_first_version = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        (self.count, *self._shape), is_fortran, self._dtype = read_header(file)
        self._start = file.tell()
        self._lock = threading.Lock()
        self._whole = None
        if is_fortran:  # Each row is spread over the whole file.
            file.seek(0)
            self._whole = npy.read_array(file)

    def __getitem__(self, row: int) -> np.ndarray:
        if self._whole is not None:
            return self._whole[row]
        size = math.prod(self._shape) * self._dtype.itemsize
        with self._lock:
            self._file.seek(self._start + row * size)
            return np.frombuffer(self._file.read(size), self._dtype).reshape(self._shape)


@lru_cache(maxsize=16)
def _archive_of(file: SideFile) -> _Archive:
    """Only the latest few are open, and each keeps its place."""
    return _Archive(file.path, file.key)


def _numbered_files(folder: Path) -> list[Path]:
    """In order of the last number in each name. The numbers must go up by one."""
    numbered: list[tuple[int, Path]] = []
    for path in folder.iterdir():
        numbers = re.findall(r"\d+", path.stem)
        if numbers and path.suffix.lower() in _FRAME_SUFFIXES and not path.name.startswith("."):
            numbered.append((int(numbers[-1]), path))
    numbered.sort()
    _require_unbroken(numbered)
    return [path for _, path in numbered]


def _require_unbroken(numbered: Sequence[tuple[int, Path]]) -> None:
    for (before, first), (after, second) in pairwise(numbered):
        if after != before + 1:
            raise pdiff.FootageError(
                f"{first.parent}: {first.name} is followed by {second.name}. Give one file for "
                "each frame, with numbers that go up by one."
            )


def _read_frame(path: Path) -> np.ndarray:
    if path.suffix.lower() == ".npy":
        return np.load(path)
    if path.suffix.lower() == ".flo":
        content = path.read_bytes()
        if not content.startswith(_FLO_MAGIC):
            raise ValueError("it is not a Middlebury flow file")
        width, height = np.frombuffer(content, "<i4", 2, offset=4)
        return np.frombuffer(content, "<f4", offset=12).reshape(height, width, 2)
    with Image.open(path) as image:
        # A palette's indices are the class numbers, so they are kept as they are.
        pixels = np.asarray(image)
        return pixels[..., :-1] if image.mode in ("LA", "RGBA") else pixels
