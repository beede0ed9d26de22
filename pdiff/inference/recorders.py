"""What a scoring job can keep of a video besides its tables, such as its anomaly maps."""

import re
from collections.abc import Callable
from hashlib import sha256
from io import BytesIO
from pathlib import Path
from urllib.parse import quote
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np

from pdiff.inference.stream import FrameScore
from pdiff.video.frames import Frame
from pdiff.video.preprocess import Picture
from pdiff.video.source import Video

_UNSAFE_IN_A_FILE_NAME = re.compile(r'[\x00-\x1f/\\:*?"<>|%]')
_LONGEST_STEM = 251  # Bytes, which with ".npz" is what file systems allow.


class Recorder:
    """Follows one video through a job."""

    def see(self, frame: Frame, picture: Picture) -> None:
        """A working frame's source picture. It comes on the reading thread, before its result."""

    def add(self, result: FrameScore) -> None:
        """Each frame's result, in order."""

    def close(self) -> None:
        """The video is over, or has failed."""


MakeRecorder = Callable[[Video], Recorder]


def heat_path(folder: Path, video: str) -> Path:
    """Named after the video. A name that is too long is cut, and ends with its hash."""
    stem = _UNSAFE_IN_A_FILE_NAME.sub(lambda found: quote(found[0], safe=""), video)
    if len(encoded := stem.encode()) > _LONGEST_STEM:
        stem = f"{encoded[:200].decode(errors='ignore')}-{sha256(encoded).hexdigest()[:16]}"
    return folder / f"{stem}.npz"


class HeatWriter(Recorder):
    """Adds maps one at a time, under their frame's number. `numpy.load` opens the result."""

    def __init__(self, folder: Path, video: Video) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        path = heat_path(folder, video.name)
        self._file = ZipFile(path, "w", ZIP_DEFLATED, compresslevel=1)

    def add(self, result: FrameScore) -> None:
        if result.heat is not None and not result.repeated:
            buffer = BytesIO()
            np.save(buffer, result.heat)
            self._file.writestr(f"{result.frame}.npy", buffer.getvalue())

    def close(self) -> None:
        self._file.close()
