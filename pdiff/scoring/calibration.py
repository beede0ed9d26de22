"""Setting the terms' scales and the threshold from normal footage, with no labels."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pdiff.background import prefetched
from pdiff.console import duration
from pdiff.errors import FootageError
from pdiff.footage import Frame
from pdiff.network.card import Calibration, Scale
from pdiff.network.network import Network
from pdiff.recipes.schema import Term
from pdiff.scoring.fusion import Fusion, transformed
from pdiff.scoring.measuring import Measurer
from pdiff.scoring.runtime import Runtime
from pdiff.scoring.scorer import batches

_CONFIDENCE = 0.95
_RELEASE = 0.6
"""An event ends this share of the way from the median normal score to the threshold."""


class Stretch(NamedTuple):
    """An unbroken run of normal footage."""

    values: Tensor
    """(frames, terms): pooled errors."""
    seconds: float
    unseen: bool
    """Whether training never saw it. Only such footage can back a promise."""


def measure_stretches(
    runtime: Runtime, frames: Iterable[Frame], unseen: bool, advance: Callable[[float], None]
) -> Iterator[Stretch]:
    measurer, values, times = Measurer(runtime), list[Tensor](), list[float]()
    for batch in prefetched(batches(frames, runtime.batch)):
        if batch[0].fresh and values:
            yield Stretch(torch.cat(values), times[-1] - times[0], unseen)
        if batch[0].fresh:
            measurer, values, times = Measurer(runtime), [], []
        working = [frame for frame in batch if frame.pixels is not None]
        if working and (measured := measurer.measure(working)):
            values.append(measured.values.cpu().double())
            times = [*(times[:1] or [working[-len(measured.values)].time]), working[-1].time]
        advance(len(batch))
    if values:
        yield Stretch(torch.cat(values), times[-1] - times[0], unseen)


def fit_calibration(
    network: Network, stretches: Sequence[Stretch], alarms_per_hour: float | None = None
) -> Calibration:
    """The threshold is the lowest that backs the wanted rate, or else above every normal score."""
    if not stretches:
        raise FootageError(
            f"Calibration needs a run of more than {network.setup.history} working frames."
        )
    values = torch.cat([stretch.values for stretch in stretches])
    terms = network.terms
    scales = {name: _scale(values[:, i], term) for i, (name, term) in enumerate(terms.items())}
    fusion = Fusion(terms, network.recipe.score, scales)
    scores = [fusion.fuse(fusion.scaled(stretch.values).numpy()).score for stretch in stretches]
    everything = np.concatenate(scores)
    middle, highest = float(np.median(everything)), float(everything.max())
    # One spread above the median at least, or a scene where nothing happens would alarm at once.
    least = max(term.weight * (term.scale == "quantile") for term in terms.values())
    threshold = middle + max(highest - middle, least) * (1 + network.recipe.calibration.margin)
    threshold = max(threshold, least)

    def release(threshold: float) -> float:
        return middle + _RELEASE * (threshold - middle)

    unseen = [score for score, s in zip(scores, stretches, strict=True) if s.unseen]
    seconds = sum(stretch.seconds for stretch in stretches if stretch.unseen)
    rate = _upper_rate(0, seconds) if seconds else None
    if alarms_per_hour is not None and rate is not None and rate <= alarms_per_hour:
        joined = np.concatenate([np.append(score, -np.inf) for score in unseen])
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


def _scale(values: Tensor, term: Term) -> Scale:
    if term.scale == "none":
        return Scale()
    # Frames in which nothing was scored would otherwise set the scale of an empty scene.
    active = transformed(values[values > 0] if values.any() else values, term).numpy()
    low, high = np.quantile(active, (0.5, 0.95) if term.scale == "quantile" else (0, 1))
    return Scale(centre=low, spread=max(high - low, term.least_spread))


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
