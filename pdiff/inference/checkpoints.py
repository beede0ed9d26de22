"""Calibrating a checkpoint's weights, as its run would if it ended there."""

import logging
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from pdiff.errors import ModelError
from pdiff.inference.calibration import CalibrationClip, fit_calibration
from pdiff.inference.detector import Detector
from pdiff.model.checkpoint import SavedClip
from pdiff.video.frames import Frame, Preprocessing
from pdiff.video.reader import FrameReader
from pdiff.video.source import Video

logger = logging.getLogger(__name__)


def calibrate_checkpoint(detector: Detector, path: Path, clips: Sequence[SavedClip]) -> None:
    """A model whose errors need no scales can do without its training footage."""
    for clip in {clip.name: clip for clip in clips}.values():
        if (
            clip.path
            and Path(clip.path).exists()
            and _video(clip).fingerprint() == clip.fingerprint
        ):
            continue
        fault = f"{clip.path} has moved or changed" if clip.path else "that was in memory"
        problem = (
            f"{path} is calibrated on its training footage, and {fault}. To make a model of it, "
            "train its recipe with --init CHECKPOINT --set train.steps=0."
        )
        if not detector.ensemble.postprocessor.is_calibrated:
            raise ModelError(problem)
        logger.warning(f"{problem} Until then it has no threshold.")
        return
    reader = _ClipReader(detector.preprocessing)
    normal = [
        CalibrationClip(c.name, partial(reader.read, c), c.frames, c.unseen, c.follows)
        for c in clips
    ]
    detector.metadata.calibration = fit_calibration(detector.runtime, normal)


def _video(clip: SavedClip) -> Video:
    return Video(clip.name, Path(str(clip.path)), clip.fps)


class _ClipReader:
    """Goes on from the clip before where it can, since a video can only be read from its start."""

    def __init__(self, preprocessing: Preprocessing) -> None:
        self._preprocessing = preprocessing
        self._before: SavedClip | None = None
        self._frames: Iterator[Frame] = iter(())

    def read(self, clip: SavedClip) -> Iterator[Frame]:
        before, self._before = self._before, clip
        if before is None or before.path != clip.path or before.last >= clip.first:
            self._frames = iter(FrameReader(_video(clip), self._preprocessing))
        for frame in self._frames:
            if frame.index >= clip.first and frame.pixels is not None:
                yield frame._replace(discontinuity=frame.index == clip.first and not clip.follows)
            if frame.index == clip.last:
                return
