"""Setting the terms' scales and the threshold from normal footage, with no labels."""

import math
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pdiff.console import duration, progress
from pdiff.footage import Frame
from pdiff.network.card import Calibration, Scale
from pdiff.recipes.schema import ScoreSettings, Term
from pdiff.scoring.fusion import Fusion, transformed
from pdiff.scoring.runtime import Runtime
from pdiff.scoring.scorer import Scorer

_CONFIDENCE = 0.95
_QUANTILES = {"quantile": (0.5, 0.95), "range": (0, 1), "peak": (0, 0.99)}
_LEAST_RATIO = 1.3
_RELEASE = 0.6
"""An event ends this share of the way from the median normal score to the threshold."""


class Normal(NamedTuple):
    """Normal footage that can be read more than once."""

    read: Callable[[], Iterable[Frame]]
    frames: int
    """About how many it has, for the progress bar."""
    unseen: bool
    """Whether training never saw it. Only such footage can back a promise."""


def fit_calibration(
    runtime: Runtime, footage: Sequence[Normal], alarms_per_hour: float | None = None
) -> Calibration:
    """The threshold is the lowest that backs the wanted rate, or else above every normal score."""
    terms, recipe = runtime.network.terms, runtime.network.recipe
    needs_scales = any(term.scale != "none" for term in terms.values())
    total = sum(normal.frames for normal in footage) * (1 + needs_scales)
    with progress("Calibrating", total) as advance:
        scales = _fit_scales(runtime, footage, advance) if needs_scales else {}
        fusion = Fusion(terms, recipe.score, scales)
        series = [_score(Scorer(runtime, fusion), normal, advance) for normal in footage]
    everything = np.concatenate([scores[np.isfinite(scores)] for scores, _ in series])
    middle, highest = float(np.median(everything)), float(everything.max())
    # At least as high as a scaled term's 1, or a scene where nothing happens would alarm at once.
    least = max(term.weight * (term.scale == "quantile") for term in terms.values())
    if least:
        middle, least = max(middle, 0), float(fusion.softened(torch.tensor([[least]]).double()))
    threshold = middle + max(highest - middle, least) * (1 + recipe.calibration.margin)

    def release(threshold: float) -> float:
        return middle + _RELEASE * (threshold - middle)

    unseen = [scored for scored, normal in zip(series, footage, strict=True) if normal.unseen]
    seconds = sum(seconds for _, seconds in unseen)
    rate = _upper_rate(0, seconds) if seconds else None
    if alarms_per_hour is not None and rate is not None and rate <= alarms_per_hour:
        joined = np.concatenate([np.append(scores, -np.inf) for scores, _ in unseen])
        for candidate in _peaks(joined, middle):
            bound = _upper_rate(_count_events(joined, candidate, release(candidate)), seconds)
            if bound > alarms_per_hour:
                break
            threshold, rate = candidate, bound
    return Calibration(
        scales=scales,
        threshold=threshold,
        release=release(threshold),
        unseen_seconds=round(seconds, 3),
        alarms_per_hour=rate,
    )


def describe(calibration: Calibration, wanted: float | None = None) -> str:
    """What the threshold is, and what its footage can and can't promise."""
    if calibration.threshold is None:
        return "There is no threshold yet. Set one with `pdiff calibrate`."
    opening = f"Threshold {calibration.threshold:.4g}."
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
    needed = duration(_upper_rate(0, 3600) * 3600 / goal)
    return f"{promise} To promise {goal:g} an hour, run `pdiff calibrate` on {needed} of it."


def _fit_scales(
    runtime: Runtime, footage: Sequence[Normal], advance: Callable[[float], None]
) -> dict[str, Scale]:
    terms = runtime.network.terms
    # With no scale, window or filter, a term's part of the score is its own peak.
    unfused = Fusion(dict.fromkeys(terms, Term()), ScoreSettings(), {})
    peaks, latest = array("d"), None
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


def _score(
    scorer: Scorer, normal: Normal, advance: Callable[[float], None]
) -> tuple[np.ndarray, float]:
    """Each frame's score, or −∞ where it has none, and the seconds that were scored."""
    rows = array("d")
    for result in scorer.run(normal.read()):
        rows.extend((-np.inf if result.score is None else result.score, result.time))
        advance(1)
    scores, times = np.array(rows).reshape(-1, 2).T
    scored = np.isfinite(scores)
    return scores, float(np.diff(times)[scored[1:] & scored[:-1]].sum())


def _upper_rate(events: int, seconds: float) -> float:
    """The highest hourly rate of a Poisson process that this count leaves plausible."""
    from scipy.special import gammaincinv

    return float(gammaincinv(events + 1, _CONFIDENCE)) * 3600 / seconds


def _peaks(scores: np.ndarray, above: float) -> list[float]:
    """The heights of local maxima, highest first."""
    padded = np.pad(scores, 1, constant_values=-np.inf)
    tops = scores[(scores >= padded[:-2]) & (scores >= padded[2:]) & (scores > above)]
    return np.unique(tops)[::-1].tolist()


def _count_events(scores: np.ndarray, threshold: float, release: float) -> int:
    """No fewer than the tracker raises, since it also bridges short lulls."""
    return len(np.unique(np.cumsum(scores <= release)[scores > threshold]))
