"""A trained model, ready to score files, arrays and frames pushed one at a time."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from pdiff.errors import FootageError, ModelError
from pdiff.inference.checkpoints import checkpoint_calibration
from pdiff.inference.events import Gate
from pdiff.inference.generated import generated_frames
from pdiff.inference.masks import Ignore, Ignored
from pdiff.inference.runtime import Runtime
from pdiff.inference.stream import FrameScore, Stream, frame_rate, score_together
from pdiff.model.card import describe_model
from pdiff.model.checkpoint import find_model, is_checkpoint, load_checkpoint
from pdiff.model.ensemble import Ensemble
from pdiff.model.hardware import pick_device
from pdiff.model.io import Calibration, ModelMetadata, load_model
from pdiff.model.onnx import use_export
from pdiff.recipes.document import Overrides
from pdiff.results import Event
from pdiff.video.arrays import as_picture, is_picture
from pdiff.video.datasets import find_videos
from pdiff.video.frames import Frame
from pdiff.video.preprocess import Picture, Preprocessor
from pdiff.video.reader import FrameReader
from pdiff.video.source import Video

if TYPE_CHECKING:
    from pdiff.drawing import Figure

logger = logging.getLogger(__name__)

_ARRAY = "The array"


@dataclass(frozen=True)
class Scores:
    """One video's results, with an entry for every frame. A frame with no score has NaN."""

    score: np.ndarray
    time: np.ndarray
    raw: np.ndarray
    """The score with no filtering over time."""
    events: list[Event] = field(default_factory=list)
    """The anomalies, in the order in which they ended."""
    problems: list[str] = field(default_factory=list)
    """Damage and gaps in the footage."""
    faults: list[Event] = field(default_factory=list)
    """Where the camera moved, or showed a view that the model doesn't know."""
    threshold: float | None = None
    """The score above which an event starts."""

    def plot(self) -> "Figure":
        """The score against time, with the threshold and the events, as a notebook shows it."""
        from pdiff.drawing import LINE, SHADE, Figure

        figure = Figure(figsize=(8, 2.4), layout="constrained")
        axes = figure.add_subplot(xlabel="Seconds", ylabel="Score")
        axes.plot(self.time, self.score, color=LINE, label="score")
        if self.threshold is not None:
            axes.axhline(self.threshold, color="grey", linestyle="--", label="threshold")
        for place, event in enumerate(self.events):
            axes.axvspan(event.start, event.end, color=SHADE, label=None if place else "event")
        figure.legend(loc="outside right upper", frameon=False)
        return figure

    def _repr_png_(self) -> bytes:
        return self.plot()._repr_png_()


class Detector:
    """Open one with `Detector.load(folder)`."""

    def __init__(
        self,
        ensemble: Ensemble,
        metadata: ModelMetadata,
        device: str | torch.device | None = None,
        *,
        plain: bool = False,
    ) -> None:
        self.ensemble, self.metadata = ensemble, metadata
        self.recipe, self.preprocessing = ensemble.recipe, metadata.preprocessing
        self.runtime = Runtime(ensemble, metadata.seed, pick_device(device), plain)
        self.ignored = Ignored((), self.preprocessing)

    @classmethod
    def load(
        cls,
        folder: str | Path,
        *,
        device: str | torch.device | None = None,
        overrides: Overrides = (),
        threshold: float | None = None,
        plain: bool = False,
    ) -> "Detector":
        """Open a model folder, a checkpoint, or `hf://OWNER/NAME` from the Hugging Face hub.

        `overrides` change the saved recipe. `plain` turns every speed-up off.
        """
        path = find_model(folder)
        if is_checkpoint(path):
            ensemble, saved = load_checkpoint(path, overrides)
            detector = cls(ensemble, saved.metadata, device, plain=plain)
            clips = saved.calibration_clips
            detector.metadata.calibration = checkpoint_calibration(detector.runtime, path, clips)
        else:
            ensemble, metadata = load_model(path, overrides)
            if not plain:
                use_export(ensemble, path)
            detector = cls(ensemble, metadata, device, plain=plain)
        return detector if threshold is None else detector.with_threshold(threshold)

    def _repr_markdown_(self) -> str:
        return describe_model(self.ensemble, self.metadata)

    def ignoring(self, *regions: Ignore) -> "Detector":
        """A copy that also ignores these rectangles (in source pixels) and masks."""
        other = copy(self)
        other.ignored = Ignored((*self.ignored.regions, *regions), self.preprocessing)
        return other

    def with_threshold(self, threshold: float) -> "Detector":
        """A copy with another threshold."""
        other = copy(self)
        release = self.recipe.calibration.release
        calibration = self.metadata.calibration.with_threshold(threshold, release)
        other.metadata = self.metadata.model_copy(update={"calibration": calibration})
        return other

    @property
    def threshold(self) -> float | None:
        """The score above which an event starts."""
        return self.metadata.calibration.threshold

    @property
    def terms(self) -> list[str]:
        return list(self.ensemble.postprocessor.terms)

    def stream(
        self,
        fps: float | None = None,
        name: str = "stream",
        batch: int = 1,
        *,
        keep_events: bool = True,
        gate: Gate | None = None,
        may_idle: bool = True,
    ) -> Stream:
        """Start scoring one camera. A larger `batch` is quicker, but delays the results."""
        self.require_scales()
        return Stream(
            self.runtime,
            self.metadata.calibration,
            name,
            ignored=self.ignored if self.ignored.regions else None,
            fps=fps,
            batch=batch,
            keep_events=keep_events,
            gate=gate,
            may_idle=may_idle,
        )

    def warm_up(self) -> None:
        """Score a few made-up frames, so that a camera doesn't wait for code to load or compile."""
        stream = Stream(self.runtime, Calibration(), "sample", is_generated=True)
        stream.feed(generated_frames(self.ensemble, speed=4, clips=2))
        stream.close()

    def can_take_over(self, stream: Stream) -> bool:
        """Whether a stream's state suits this model, as it does after `accept` or `calibrate`."""
        own, other = self.ensemble, stream.runtime.ensemble
        return (
            (own.recipe, own.preprocessing) == (other.recipe, other.preprocessing)
            and own.device == other.device
            and torch.equal(own.scene.backgrounds, other.scene.backgrounds)
        )

    def take_over(self, stream: Stream) -> None:
        """Score a stream from its next frame on, if `can_take_over` allows it."""
        ignored = self.ignored if self.ignored.regions else None
        stream.switch(self.runtime, self.metadata.calibration, ignored)

    def push(
        self, pictures: Mapping[Stream, Picture], time: float | None = None
    ) -> dict[Stream, list[FrameScore]]:
        """Push a picture to each of several streams, and score them in one batch."""
        for stream, picture in pictures.items():
            stream.add_picture(picture, time)
        return dict(zip(pictures, score_together(list(pictures)), strict=True))

    def score(
        self,
        source: str | Path | Video | np.ndarray | torch.Tensor | Sequence[np.ndarray],
        fps: float | None = None,
    ) -> Scores:
        """Score a video file, a folder of frames, or frames in memory: arrays or tensors."""
        if isinstance(source, str | Path | Video):
            videos = find_videos(source, split="test", fps=fps)
            if len(videos) > 1:
                raise FootageError(
                    f"{source} holds {len(videos)} videos. Score each of pdiff.find_videos(...)."
                )
            source = videos[0]
        if not isinstance(source, Video):
            frames = self._preprocessed(source, frame_rate(self.runtime, fps, _ARRAY))
            return self._collect("array", _ARRAY, frames)
        reader = FrameReader(source, self.preprocessing)
        scores = self._collect(source.name, str(source.path), reader)
        scores.problems.extend(reader.problems)
        return scores

    def require_scales(self) -> None:
        if not self.ensemble.postprocessor.is_calibrated:
            raise ModelError(
                "The model is not calibrated for these settings. Run `pdiff calibrate` "
                "on normal footage, with any --set that you score with."
            )

    def require_history(self, reader: FrameReader) -> None:
        """Refuse a video if what has been read of it is too short to score."""
        self.require_scored(reader.longest_run > self.recipe.footage.history, reader.video.path)

    def require_scored(self, anything_scored: bool, name: object) -> None:
        if not anything_scored:
            raise FootageError(
                f"{name} is too short: the model needs more than {self.recipe.footage.history} "
                "working frames in a row."
            )

    def _preprocessed(self, pictures: Iterable[Any], fps: float) -> Iterator[Frame]:
        preprocessor = Preprocessor(self.preprocessing, _ARRAY)
        for index, picture in enumerate(pictures):
            if is_picture(picture):
                picture = as_picture(picture, "array")
            yield preprocessor.push(picture, index, index / fps)

    def _collect(self, name: str, place: str, frames: Iterable[Frame]) -> Scores:
        stream = self.stream(name=name)
        rows = [(result.score, result.time, result.raw) for result in stream.run(frames)]
        stream.close()
        score, time, raw = np.array(rows, dtype=float).reshape(-1, 3).T
        self.require_scored(not np.isnan(score).all(), place)
        for fault in stream.faults:
            if fault.kind == "unknown-view":
                logger.warning(f"{place}, from {fault.start:.1f} s: {fault.description}")
        return Scores(
            score, time, raw, stream.events, faults=stream.faults, threshold=self.threshold
        )
