"""Evaluation from Python."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pdiff.errors import LabelError
from pdiff.evaluation.judge import Judge
from pdiff.evaluation.truth import GroundTruth
from pdiff.results import VideoScores, read_scores
from pdiff.results.folder import METRICS, REGIONS, SCORES, is_ours, require_replaceable

Scores = str | Path | Mapping[str, ArrayLike]


def evaluate(
    scores: Scores,
    labels: str | Path | None = None,
    *,
    data: str | Path | None = None,
    protocol: str = "default",
    out: str | Path | None = None,
    masks: str | Path | None = None,
    tracks: str | Path | None = None,
    fps: float | None = None,
    allow_gaps: bool = False,
) -> dict[str, Any]:
    """Judge scores against labels, and return what `metrics.json` holds.

    `scores` is a CSV, or maps each video's name to a score a frame (NaN for none). Regions and
    events beside a `scores.csv` are judged too. `data` is the footage: lengths are checked against
    it, and a benchmark supplies its own labels and masks. Without `out`, nothing is written.
    """
    truth = GroundTruth(
        _path(labels), _path(data), masks=_path(masks), tracks=_path(tracks), fps=fps
    )
    return evaluate_against(scores, truth, protocol, out=_path(out), allow_gaps=allow_gaps)


def evaluate_against(
    scores: Scores, truth: GroundTruth, protocol: str, *, out: Path | None, allow_gaps: bool
) -> dict[str, Any]:
    if out is not None:
        require_replaceable(out, [METRICS])
        _require_same_run(scores, out)
    # A CSV of another name may share a folder with regions and events that are not its own.
    own_folder = not isinstance(scores, Mapping) and Path(scores).name == SCORES
    beside = Path(str(scores)).parent if own_folder else None
    if truth.asked_for and not (beside and (beside / REGIONS).exists()):
        raise LabelError("Masks and tracks need a regions.csv beside a file named scores.csv.")
    judge = Judge(_load(scores), truth, protocol, allow_gaps=allow_gaps)
    metrics = judge.metrics(beside)
    if out is not None:
        judge.write(metrics, out)
    return metrics


def micro_auc(
    scores: Scores,
    labels: str | Path | None = None,
    *,
    data: str | Path | None = None,
    protocol: str = "default",
    fps: float | None = None,
    allow_gaps: bool = False,
) -> float:
    """The headline figure alone, after the same checks as `evaluate`."""
    truth = GroundTruth(_path(labels), _path(data), fps=fps)
    return Judge(_load(scores), truth, protocol, allow_gaps=allow_gaps).frames.micro_auc()


def _require_same_run(scores: Scores, out: Path) -> None:
    """Metrics beside a run's scores and report would pass for that run's."""
    own = out / SCORES
    if is_ours(own) and (isinstance(scores, Mapping) or Path(scores).resolve() != own.resolve()):
        raise LabelError(f"{out} holds the results of other scores. Choose another --out.")


def _path(given: str | Path | None) -> Path | None:
    return None if given is None else Path(given)


def _load(scores: Scores) -> dict[str, VideoScores]:
    if not isinstance(scores, Mapping):
        return read_scores(Path(scores))
    arrays = {name: np.asarray(values, float) for name, values in scores.items()}
    if not arrays or any(array.ndim != 1 for array in arrays.values()):
        raise LabelError("Scores must map each video's name to one score a frame.")
    return {name: VideoScores(array) for name, array in arrays.items()}
