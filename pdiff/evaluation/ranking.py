"""Threshold sweeps that can be weighted by video, which is all that a bootstrap needs."""

from collections.abc import Callable, Sequence

import numpy as np

_RESAMPLES, _FEWEST_RESAMPLES = 1000, 200
_SCORES_TO_RESAMPLE = 100_000_000  # A few seconds' work.


class Sweep:
    """Counts hits and false alarms as the threshold falls. It sorts once, however often it counts.

    `hits` and `alarms` hold an array of scores for each video.
    """

    def __init__(self, hits: Sequence[np.ndarray], alarms: Sequence[np.ndarray]) -> None:
        levels = np.unique(-np.concatenate([*hits, *alarms]))
        # Between two hits a curve is flat, so the steps at and just before a hit describe it all.
        with_hit = np.isin(levels, -np.concatenate(hits))
        kept = with_hit | np.append(with_hit[1:], True)[: len(levels)]
        self._sides = [self._ranked(side, levels[kept]) for side in (hits, alarms)]

    @staticmethod
    def _ranked(scores: Sequence[np.ndarray], levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each score's video, from the highest score down, and how many reach each level."""
        joined = -np.concatenate(scores)
        order = np.argsort(joined)
        videos = np.repeat(np.arange(len(scores)), [len(part) for part in scores])
        return videos[order], np.append(0, np.searchsorted(joined[order], levels, side="right"))

    def counts(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Hits and false alarms at each threshold, from none to all."""
        hits, alarms = (np.append(0, weights[v].cumsum())[reach] for v, reach in self._sides)
        return hits, alarms


def area_to_one(x: np.ndarray, y: np.ndarray) -> float:
    """The area under a rising curve from x = 0 to 1. A curve that ends early stays level."""
    inside = np.searchsorted(x, 1, side="right")
    edge = np.interp(1, x[inside - 1 : inside + 1], y[inside - 1 : inside + 1])
    return float(np.trapezoid(np.append(y[:inside], edge), np.append(x[:inside], 1)))


def bootstrap(
    measure: Callable[[np.ndarray], dict[str, float | None]], videos: int, scores: int
) -> dict[str, list[float]]:
    """95% percentile intervals, from drawing whole videos with replacement.

    `measure` takes how often each video was drawn, and gives None for what is then undefined.
    """
    if videos < 2:
        return {}
    count = int(np.clip(_SCORES_TO_RESAMPLE // scores, _FEWEST_RESAMPLES, _RESAMPLES))
    draws = np.random.default_rng(0).multinomial(videos, np.full(videos, 1 / videos), size=count)
    results = [measure(weights) for weights in draws]
    values = {name: [r[name] for r in results if r[name] is not None] for name in results[0]}
    return {
        name: np.percentile(np.array(defined), (2.5, 97.5)).tolist()
        for name, defined in values.items()
        if defined
    }
