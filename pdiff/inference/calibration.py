"""Setting the threshold from normal footage, with no labels."""

import math
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pdiff.console import duration, progress
from pdiff.errors import PdiffError
from pdiff.inference.detector import Detector
from pdiff.inference.fusion import Fusion, transformed
from pdiff.inference.runtime import Runtime
from pdiff.inference.stream import Scorer
from pdiff.model.io import Baseline, Calibration, Scale, save_metadata
from pdiff.recipes.schema import ScoreSettings, Term
from pdiff.video.datasets import find_videos
from pdiff.video.frames import Frame
from pdiff.video.reader import FrameReader
from pdiff.video.source import Video


class Normal(NamedTuple):
    """Normal footage that can be read more than once."""

    read: Callable[[], Iterable[Frame]]
    frames: int
    """About how many it has, for the progress bar."""
    unseen: bool
    """Whether training never saw it. Only such footage can back a promise."""


def normal_videos(detector: Detector, videos: Iterable[Video]) -> list[Normal]:
    seen, footage = set(detector.metadata.trained_on.values()), []
    for video in videos:
        fingerprint = video.fingerprint()
        read = _WholeVideo(detector, video).read
        footage.append(Normal(read, video.open().frames, unseen=fingerprint not in seen))
        seen.add(fingerprint)  # A second copy is no more evidence.
    return footage


class _WholeVideo:
    """A video that is vetted the first time that it is read."""

    def __init__(self, detector: Detector, video: Video) -> None:
        self._detector, self._video, self._vetted = detector, video, False

    def read(self) -> Iterator[Frame]:
        reader = FrameReader(self._video, self._detector.preprocessing)
        yield from reader
        if not self._vetted:
            reader.require_intact()
            self._detector.require_history(reader)
            self._vetted = True


_CONFIDENCE = 0.95


def upper_rate(events: int, seconds: float) -> float:
    """The highest hourly rate of a Poisson process that this count leaves plausible."""
    from scipy.special import gammaincinv

    return float(gammaincinv(events + 1, _CONFIDENCE)) * 3600 / seconds


def describe(calibration: Calibration, wanted: float | None = None) -> str:
    """What the threshold is, and what its footage can and can't promise."""
    if calibration.threshold is None:
        return "There is no threshold yet. Set one with `pdiff calibrate`."
    opening = f"Threshold {calibration.threshold:.4g}."
    if calibration.highest is not None:
        opening += f" The highest score in the normal footage was {calibration.highest:.4g}."
    if (rate := calibration.alarms_per_hour) is None:
        return (
            f"{opening} It rests on footage that training saw, so it promises no false-alarm "
            "rate. Run `pdiff calibrate` on other normal footage for one."
        )
    shown = f"{math.ceil(rate):,}" if rate >= 10 else f"{rate:.2g}"
    promise = (
        f"{opening} {duration(calibration.unseen_seconds)} of normal footage that training never "
        f"saw supports at most {shown} false alarms an hour, at 95% confidence."
    )
    goal = wanted or 1
    if rate <= goal:
        return promise
    needed = duration(upper_rate(0, 3600) * 3600 / goal)
    unmet = " That is more than you asked for." if wanted else ""
    return f"{promise}{unmet} To promise {goal:g} an hour, run `pdiff calibrate` on {needed} of it."


_QUANTILES = {"quantile": (0.5, 0.95), "range": (0, 1), "peak": (0, 0.99)}
_LEAST_RATIO = 1.3


def fit_scales(runtime: Runtime, footage: Sequence[Normal]) -> dict[str, Scale]:
    terms = runtime.ensemble.terms
    if all(term.scale == "none" for term in terms.values()):
        return {}
    # With no scale, window or filter, a term's part of the score is its own peak.
    unfused = Fusion(dict.fromkeys(terms, Term()), ScoreSettings(), {})
    peaks, latest = array("d"), None
    with progress("Measuring scales", sum(normal.frames for normal in footage)) as advance:
        for normal in footage:
            for result in Scorer(runtime, unfused).run(normal.read()):
                if result.terms is not None and result.terms is not latest:
                    peaks.extend(latest := result.terms)
                advance(1)
    columns = torch.from_numpy(np.array(peaks)).view(-1, len(terms)).T
    return {name: _scale(values, terms[name]) for name, values in zip(terms, columns, strict=True)}


def _scale(values: Tensor, term: Term) -> Scale:
    if term.scale == "none":
        return Scale()
    # Frames in which nothing was scored would otherwise set the scale of an empty scene.
    active = transformed(values[values > 0] if values.any() else values, term).numpy()
    low, high = np.quantile(active, _QUANTILES[term.scale])
    if term.scale == "peak":
        low = 0
    elif term.scale == "quantile":
        # In a very regular scene, a slight change of noise or codec would pass for an anomaly.
        high = max(high, low * _LEAST_RATIO)
    return Scale(centre=low, spread=max(high - low, term.least_spread))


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
    ensemble = runtime.ensemble
    scales = earlier.scales if earlier else fit_scales(runtime, footage)
    fusion = Fusion(ensemble.terms, ensemble.recipe.score, scales)
    with progress("Calibrating", sum(normal.frames for normal in footage)) as advance:
        series = [_score(Scorer(runtime, fusion), normal, advance) for normal in footage]
    own = _summarise(series)
    baseline = (earlier.baseline if earlier else None) or own
    middle, highest = baseline.middle, max(baseline.peaks[0], own.peaks[0])
    # At least as high as a scaled term's 1, or a scene where nothing happens would alarm at once.
    least = max(term.weight * (term.scale == "quantile") for term in ensemble.terms.values())
    if least:
        middle, least = max(middle, 0), float(fusion.softened(torch.tensor([[least]]).double()))
    threshold = middle + max(highest - middle, least) * (1 + ensemble.recipe.calibration.margin)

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


def calibrate(
    model: str | Path,
    data: str | Path | Iterable[str | Path],
    *,
    false_alarms_per_hour: float | None = None,
    afresh: bool = False,
    fps: float | None = None,
    device: str | None = None,
) -> Calibration:
    """Set a model's threshold from more normal footage, and save it in its folder.

    `afresh` measures the terms' scales again too, and forgets how the training footage scored.
    """
    if false_alarms_per_hour is not None and not false_alarms_per_hour > 0:
        raise PdiffError(f"The false-alarm rate must be above 0, not {false_alarms_per_hour:g}.")
    videos = find_videos(data, split="train", fps=fps)
    detector = Detector.load(model, device=device)
    footage = normal_videos(detector, videos)
    metadata, runtime = detector.metadata, detector.runtime
    earlier = None if afresh or detector.unscaled_terms else metadata.calibration
    metadata.calibration = fit_calibration(runtime, footage, false_alarms_per_hour, earlier)
    save_metadata(Path(model), metadata)
    return metadata.calibration
