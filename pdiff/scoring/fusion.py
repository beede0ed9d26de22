"""From each term's pooled error to one smooth score a frame."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from pdiff.network.card import Scale
from pdiff.recipes.schema import ScoreSettings, Term

_TRANSFORMS = {
    "none": lambda values: values,
    "sqrt": torch.sqrt,
    "log": lambda values: (values + 1e-12).log(),
}


class Fused(NamedTuple):
    score: np.ndarray
    raw: np.ndarray
    """The score with no filtering over time."""
    terms: np.ndarray
    """(frames, terms): the parts that sum to the score."""


class Fusion:
    """Scales the terms by normal footage, filters them over time, and sums them."""

    def __init__(
        self, terms: Mapping[str, Term], settings: ScoreSettings, scales: Mapping[str, Scale]
    ) -> None:
        self._terms = [(term, scales.get(name, Scale())) for name, term in terms.items()]
        self._median = settings.median
        reach = min(math.ceil(3 * settings.smoothing), settings.lookahead - settings.median)
        taps = np.exp(-0.5 * (np.arange(-reach, reach + 1) / (settings.smoothing or 1)) ** 2)
        self._taps = taps / taps.sum()
        self.reach = settings.median + reach
        """How many working frames to either side a score depends on."""

    def scaled(self, values: Tensor) -> Tensor:
        """Pooled errors (B, T, ...) as weighted terms."""
        columns = [
            (transformed(values[:, index], term) - scale.centre) * (term.weight / scale.spread)
            for index, (term, scale) in enumerate(self._terms)
        ]
        return torch.stack(columns, dim=1)

    def heat(self, maps: Tensor) -> Tensor:
        """(B, h, w): how far each place is above normal, over all terms."""
        return self.scaled(maps).relu_().sum(1)

    def fuse(self, terms: np.ndarray) -> Fused:
        """Filter one unbroken run of scaled terms, (frames, T), repeating its first and last."""
        steady = np.sort(_neighbourhoods(terms, self._median))[..., self._median]
        smooth = _neighbourhoods(steady, len(self._taps) // 2) @ self._taps
        return Fused(smooth.sum(1), terms.sum(1), smooth)


def transformed(values: Tensor, term: Term) -> Tensor:
    return _TRANSFORMS[term.transform](values)


def _neighbourhoods(values: np.ndarray, radius: int) -> np.ndarray:
    rows = np.clip(np.arange(-radius, len(values) + radius), 0, len(values) - 1)
    return sliding_window_view(values[rows], 2 * radius + 1, axis=0)
