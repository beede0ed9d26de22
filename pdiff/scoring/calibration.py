"""Setting the threshold from normal footage, with no labels."""

from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from pdiff.console import progress
from pdiff.network.card import Baseline, Calibration
from pdiff.scoring.fusion import Fusion
from pdiff.scoring.normal import Normal
from pdiff.scoring.promises import upper_rate
from pdiff.scoring.runtime import Runtime
from pdiff.scoring.scales import fit_scales
from pdiff.scoring.scorer import Scorer

_RELEASE = 0.6
"""An event ends this share of the way from the median normal score to the threshold."""
_FRAMES_A_PEAK, _PEAKS_KEPT = 50, 100


class _Series(NamedTuple):
    scores: np.ndarray
    """Each frame's, or −∞ where it has none."""
    seconds: float
    """How much was scored."""
    unseen: bool


def fit_calibration(
    runtime: Runtime,
    footage: Sequence[Normal],
    alarms_per_hour: float | None = None,
    earlier: Calibration | None = None,
) -> Calibration:
    """The threshold is the lowest that backs the wanted rate, or else above every normal score.

    An `earlier` calibration keeps its scales, and the footage that set them still counts as normal.
    """
    network = runtime.network
    scales = earlier.scales if earlier else fit_scales(runtime, footage)
    fusion = Fusion(network.terms, network.recipe.score, scales)
    with progress("Calibrating", sum(normal.frames for normal in footage)) as advance:
        series = [_score(Scorer(runtime, fusion), normal, advance) for normal in footage]
    own = _summarise(series)
    baseline = (earlier.baseline if earlier else None) or own
    middle, highest = baseline.middle, max(baseline.peaks[0], own.peaks[0])
    # At least as high as a scaled term's 1, or a scene where nothing happens would alarm at once.
    least = max(term.weight * (term.scale == "quantile") for term in network.terms.values())
    if least:
        middle, least = max(middle, 0), float(fusion.softened(torch.tensor([[least]]).double()))
    threshold = middle + max(highest - middle, least) * (1 + network.recipe.calibration.margin)

    def release(threshold: float) -> float:
        return middle + _RELEASE * (threshold - middle)

    unseen = [scored for scored in series if scored.unseen]
    seconds = sum(scored.seconds for scored in unseen)
    rate = upper_rate(0, seconds) if seconds else None
    if alarms_per_hour is not None and rate is not None and rate <= alarms_per_hour:
        joined = np.concatenate([np.append(scored.scores, -np.inf) for scored in unseen])
        lowest = max(_lowest_allowed(baseline, alarms_per_hour), middle)
        for candidate in _candidates(joined, lowest, including_it=lowest > middle):
            bound = upper_rate(_count_events(joined, candidate, release(candidate)), seconds)
            if bound > alarms_per_hour:
                break
            threshold, rate = candidate, bound
    return Calibration(
        scales=scales,
        baseline=baseline,
        highest=highest,
        threshold=threshold,
        release=release(threshold),
        unseen_seconds=round(seconds, 3),
        alarms_per_hour=rate,
    )


def _score(scorer: Scorer, normal: Normal, advance: Callable[[float], None]) -> _Series:
    rows = array("d")
    for result in scorer.run(normal.read()):
        rows.extend((-np.inf if result.score is None else result.score, result.time))
        advance(1)
    scores, times = np.array(rows).reshape(-1, 2).T
    scored = np.isfinite(scores)
    return _Series(scores, float(np.diff(times)[scored[1:] & scored[:-1]].sum()), normal.unseen)


def _summarise(series: Sequence[_Series]) -> Baseline:
    scores = np.concatenate([scored.scores[np.isfinite(scored.scores)] for scored in series])
    peaks = np.maximum.reduceat(scores, np.arange(0, len(scores), _FRAMES_A_PEAK))
    return Baseline(
        seconds=round(sum(scored.seconds for scored in series), 3),
        middle=float(np.median(scores)),
        peaks=np.sort(peaks)[::-1][:_PEAKS_KEPT].tolist(),
    )


def _lowest_allowed(baseline: Baseline, alarms_per_hour: float) -> float:
    """Below this, the footage that set the scales would raise alarms more often than that."""
    allowed = int(min(alarms_per_hour * baseline.seconds / 3600, len(baseline.peaks) - 1))
    return baseline.peaks[allowed]


def _candidates(scores: np.ndarray, lowest: float, *, including_it: bool) -> list[float]:
    """The heights of the local maxima above `lowest`, highest first."""
    padded = np.pad(scores, 1, constant_values=-np.inf)
    tops = scores[(scores >= padded[:-2]) & (scores >= padded[2:]) & (scores > lowest)]
    return np.unique(tops)[::-1].tolist() + [lowest] * including_it


def _count_events(scores: np.ndarray, threshold: float, release: float) -> int:
    """No fewer than the tracker raises, since it also bridges short lulls."""
    return len(np.unique(np.cumsum(scores <= release)[scores > threshold]))
