"""Calibrating a trained model again: on more normal footage, or for other settings."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pdiff.errors import FootageError, PdiffError
from pdiff.inference.calibration import CalibrationClip, fit_calibration
from pdiff.inference.detector import Detector
from pdiff.model.io import Calibration, load_model, locked_model, save_model
from pdiff.recipes.document import Overrides
from pdiff.recipes.schema import Recipe
from pdiff.video.datasets import Sources, find_videos
from pdiff.video.frames import Frame
from pdiff.video.reader import FrameReader
from pdiff.video.recordings import group_recordings
from pdiff.video.source import Video, stated_frames


def calibrate(
    model: str | Path,
    data: Sources,
    *,
    false_alarms_per_hour: float | None = None,
    afresh: bool = False,
    keep_outliers: bool = False,
    overrides: Overrides = (),
    fps: float | None = None,
    device: str | None = None,
) -> Calibration:
    """Set a model's threshold from more normal footage, and save it in its folder.

    `afresh` measures the scales again too, and forgets how the training footage scored.
    `keep_outliers` takes everything as normal. `overrides` change how the model scores, for good.
    """
    if false_alarms_per_hour is not None and not false_alarms_per_hour > 0:
        raise PdiffError(f"The false-alarm rate must be above 0, not {false_alarms_per_hour:g}.")
    if not (videos := find_videos(data, split="train", fps=fps)):
        raise FootageError("There is no footage to calibrate on.")
    model = Path(model)
    with locked_model(model):
        detector = Detector(*load_model(model, overrides, recalibrating=True), device)
        metadata = detector.metadata
        keeps_scales = detector.ensemble.postprocessor.is_calibrated and not afresh
        metadata.calibration = fit_calibration(
            detector.runtime,
            whole_videos(detector, videos),
            alarms_per_hour=false_alarms_per_hour,
            earlier=metadata.calibration if keeps_scales else None,
            keep_outliers=keep_outliers,
        )
        save_model(model, detector.ensemble, metadata, keep_recipe=not overrides)
    return metadata.calibration


def open_recalibrated(
    model: Path, changes: Recipe | Overrides, normal: Sequence[Video], device: Any = None
) -> Detector:
    """Open a model with other settings, and measure again whatever they have made stale."""
    return recalibrated(Detector(*load_model(model, changes, recalibrating=True), device), normal)


def is_stale(detector: Detector) -> bool:
    """Whether it lacks scales or a threshold."""
    return detector.threshold is None or not detector.ensemble.postprocessor.is_calibrated


def recalibrated(detector: Detector, normal: Sequence[Video]) -> Detector:
    """The same detector, with any scales and threshold that it lacked."""
    if is_stale(detector):
        videos = _spread(normal, detector.recipe.calibration.frames)
        clips = [clip._replace(unseen=False) for clip in whole_videos(detector, videos)]
        earlier = Calibration() if detector.ensemble.postprocessor.is_calibrated else None
        detector.metadata.calibration = fit_calibration(detector.runtime, clips, earlier=earlier)
    return detector


def _spread(videos: Sequence[Video], frames: int) -> list[Video]:
    """Videos of about so many frames in all. The first few alone might all be one camera's."""
    share = frames / (stated_frames(videos) or frames)
    count = min(math.ceil(share * len(videos)), len(videos))
    return [videos[place] for place in np.linspace(0, len(videos) - 1, count).round().astype(int)]


def whole_videos(detector: Detector, videos: Sequence[Video]) -> list[CalibrationClip]:
    """A recorder's pieces follow one another, as they do when they are scored."""
    seen = set(detector.metadata.trained_on.values())
    clips = []
    for pieces in group_recordings(videos):
        readers = FrameReader.for_pieces(pieces, detector.preprocessing)
        for reader in readers:
            video = reader.video
            fingerprint = video.fingerprint()
            clips.append(
                CalibrationClip(
                    video.name,
                    partial(_read_piece, detector, reader, readers),
                    video.open().frames,
                    unseen=fingerprint not in seen,
                    follows=reader is not readers[0],
                )
            )
            seen.add(fingerprint)  # A second copy is no more evidence.
    return clips


def _read_piece(
    detector: Detector, reader: FrameReader, recording: Sequence[FrameReader]
) -> Iterator[Frame]:
    yield from reader
    reader.require_intact()
    if reader is recording[-1]:
        detector.require_history(max(recording, key=lambda piece: piece.longest_run))
