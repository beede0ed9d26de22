"""Calibrating a checkpoint's weights, as its run would if it ended there."""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from pdiff.errors import ModelError
from pdiff.files import cache_folder, replacing, sha256_of
from pdiff.inference.calibration import CalibrationClip, fit_calibration
from pdiff.inference.runtime import Runtime
from pdiff.model.checkpoint import SavedClip, read_notes, read_state
from pdiff.model.io import Calibration, tensor_bytes
from pdiff.video.frames import Frame, Preprocessing
from pdiff.video.reader import FrameReader
from pdiff.video.source import Video

logger = logging.getLogger(__name__)


def checkpoint_calibration(runtime: Runtime, path: Path, clips: Sequence[SavedClip]) -> Calibration:
    """A model whose errors need no scales can do without its training footage."""
    one_a_video = {clip.name: clip for clip in clips}.values()
    if lost := next((clip for clip in one_a_video if not _is_in_place(clip)), None):
        fault = f"{lost.path} has moved or changed" if lost.path else "that was in memory"
        problem = (
            f"{path} is calibrated on its training footage, and {fault}. To make a model of it, "
            "train its recipe with --init CHECKPOINT --set train.steps=0."
        )
        if not runtime.ensemble.postprocessor.is_calibrated:
            raise ModelError(problem)
        logger.warning(f"{problem} Until then it has no threshold.")
        return Calibration()
    cached = _cache_path(runtime, path)
    postprocessor = runtime.ensemble.postprocessor
    if cached.exists():
        postprocessor.load_state_dict(read_state(cached))
        return Calibration.model_validate_json(read_notes(cached)["calibration"])
    reader = _ClipReader(runtime.ensemble.preprocessing)
    normal = [CalibrationClip.of(clip, partial(reader.read, clip)) for clip in clips]
    calibration = fit_calibration(runtime, normal)
    notes = {"calibration": calibration.model_dump_json()}
    with suppress(OSError), replacing(cached) as scratch:  # The cache may be read-only.
        scratch.write_bytes(tensor_bytes(postprocessor.state_dict(), notes))
    return calibration


def _cache_path(runtime: Runtime, checkpoint: Path) -> Path:
    """Calibrating can take longer than the scoring that it is for, so it is done once."""
    settings = [sha256_of(checkpoint), runtime.ensemble.recipe.to_yaml(), runtime.precision]
    digest = hashlib.sha256(repr(settings).encode()).hexdigest()
    return cache_folder() / f"calibration-{digest[:24]}.safetensors"


def _is_in_place(clip: SavedClip) -> bool:
    if clip.path is None or not Path(clip.path).exists():
        return False
    return _video(clip).fingerprint() == clip.fingerprint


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
