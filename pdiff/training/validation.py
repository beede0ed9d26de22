"""Judging a run on labelled footage as it goes. Nothing that it finds reaches the model."""

import logging
import math
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from pdiff.errors import FootageError, PdiffError, TrainingError
from pdiff.evaluation.evaluate import Evaluator
from pdiff.evaluation.protocols import find_protocol
from pdiff.evaluation.truth import GroundTruth
from pdiff.inference.calibration import CalibrationClip, fit_calibration
from pdiff.inference.detector import Detector
from pdiff.model.ensemble import side_fingerprints
from pdiff.model.io import ModelMetadata, build_ensemble
from pdiff.recipes.schema import Recipe
from pdiff.results import SCORES, read_scores
from pdiff.scoring import require_usable, score_videos
from pdiff.training.log import VALIDATION, VALIDATION_AUC
from pdiff.video.datasets import Sources

logger = logging.getLogger(__name__)

_TIMES_A_RUN = 10


class Validation:
    """Making one checks the labels against the footage, before any time goes into training."""

    def __init__(
        self,
        recipe: Recipe,
        data: Sources,
        labels: str | Path | None,
        protocol: str,
        every: int | None,
        fps: float | None,
    ) -> None:
        find_protocol(protocol)
        self._recipe, self._protocol, self._every = recipe, protocol, every
        data = Path(data) if isinstance(data, str) else data
        self._truth = GroundTruth(Path(labels) if labels else None, data, fps=fps)
        self._truth.masks = None  # Only frames are judged, and masks are slow to read.
        self._truth.fit_footage()
        side_fingerprints(recipe, self._truth.videos)

    def require_apart(self, trained_on: Collection[str]) -> None:
        for video in self._truth.videos:
            if video.fingerprint() in trained_on:
                raise TrainingError(f"{video.path} would be both trained and validated on.")

    def start(
        self, metadata: ModelMetadata, normal: Sequence[CalibrationClip], device: torch.device
    ) -> None:
        """Build a second ensemble to score with, so that the one in training is never touched."""
        self._normal = normal
        ensemble = build_ensemble(self._recipe, metadata)
        self._detector = Detector(ensemble, metadata.model_copy(), device)
        # With one camera and no scales, calibration sets only the threshold, which AUC ignores.
        self._calibrates = metadata.cameras > 1 or not ensemble.postprocessor.is_calibrated
        for video in self._truth.videos:
            require_usable(self._detector, video)

    def is_due(self, step: int, steps: int) -> bool:
        return step == steps or step % (self._every or math.ceil(steps / _TIMES_A_RUN)) == 0

    def measure(self, step: int, weights: Mapping[str, Tensor]) -> dict[str, float]:
        """What `pdiff eval` would give if the run ended here. A failure costs the run nothing."""
        try:
            metrics = self._evaluate(weights)
        except (PdiffError, OSError) as error:
            logger.warning(f"Step {step:,} is not validated, and training goes on. {error}")
            return {}
        logger.info(f"Step {step:,}: micro AUC {metrics[VALIDATION_AUC]:.4f}.")
        return metrics

    def _evaluate(self, weights: Mapping[str, Tensor]) -> dict[str, float]:
        detector = self._detector
        detector.ensemble.load_weights(weights, "The weights don't fit the recipe")
        if self._calibrates:
            detector.metadata.calibration = fit_calibration(detector.runtime, self._normal)
        with tempfile.TemporaryDirectory(prefix="pdiff-") as scratch:
            outcome = score_videos(detector, self._truth.videos, Path(scratch))
            if not outcome.ok:
                raise FootageError(f"Validation could not score {', '.join(outcome.failed)}.")
            scores = read_scores(Path(scratch) / SCORES)
        frames = Evaluator(scores, self._truth, self._protocol, allow_gaps=True).frames
        aucs = frames.video_aucs(padded=find_protocol(self._protocol).pads_macro)
        return {VALIDATION + name: v for name, v in frames.measure(aucs).items() if v is not None}
