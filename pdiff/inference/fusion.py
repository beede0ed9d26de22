"""From each term's pooled error to one smooth score a frame."""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pdiff.model.io import Scale
from pdiff.recipes.schema import ScoreSettings, Term

_TRANSFORMS = {
    "none": lambda values: values,
    "sqrt": torch.sqrt,
    "log": lambda values: (values + 1e-12).log(),
}


class Fused(NamedTuple):
    """The fields of `FrameScore`, each with a row for every frame."""

    score: list[float]
    raw: list[float]
    terms: np.ndarray
    heat: np.ndarray


class Fusion:
    """Scales the terms by normal footage, steadies them over time, and sums them.

    Terms with a window are summed place by place, and the worst place counts. Faint signs that
    agree on where they are then outweigh a stronger one that stands alone.
    """

    def __init__(
        self, terms: Mapping[str, Term], settings: ScoreSettings, scales: Mapping[str, Scale]
    ) -> None:
        self._terms = [(term, scales.get(name, Scale())) for name, term in terms.items()]
        self._local = [index for index, term in enumerate(terms.values()) if term.window]
        self._despike, self._knee = settings.despike, settings.knee
        left = settings.lookahead - settings.despike
        self._map_blur = settings.map_smoothing, min(math.ceil(1.3 * settings.map_smoothing), left)
        left -= self._map_blur[1]
        self._score_blur = settings.smoothing, min(math.ceil(3 * settings.smoothing), left)
        self.reach = settings.despike + self._map_blur[1] + self._score_blur[1]
        """How many working frames to either side a score depends on."""

    def scaled(self, maps: Tensor) -> Tensor:
        """Pooled errors (B, T, h, w) as weighted terms."""
        columns = []
        for values, (term, scale) in zip(maps.unbind(1), self._terms, strict=True):
            values = (transformed(values, term) - scale.centre).div_(scale.spread)
            values = values if term.onset is None else values.sub_(term.onset).relu_()
            columns.append(values.mul_(term.weight))
        return torch.stack(columns, dim=1)

    def fuse(self, scaled: Tensor, rows: slice) -> Fused:
        """Some rows of an unbroken run, whose first and last frames stand in for those beyond."""
        steady = _median_of_three(scaled) if self._despike else scaled
        steady = _blurred(self.softened(steady), *self._map_blur)
        terms = _blurred(self._shares(steady), *self._score_blur)[rows].cpu().numpy()
        raw = self._shares(self.softened(scaled[rows])).sum(1)
        heat = steady[rows].sum(1).relu_().cpu().numpy()
        return Fused(terms.sum(1).tolist(), raw.tolist(), terms, heat)

    def softened(self, terms: Tensor) -> Tensor:
        """Terms (B, T, ...), shrunk alike wherever their sum is above the knee."""
        if self._knee is None:
            return terms
        excess = terms.sum(1, keepdim=True).div_(self._knee).clamp_(min=1)
        return terms * excess.log().add_(1).div_(excess)

    def _shares(self, maps: Tensor) -> Tensor:
        """(B, T): each term's part in each frame's score."""
        maps = maps.flatten(2)
        shares = maps.amax(2)
        if self._local:
            local = maps if len(self._local) == maps.shape[1] else maps[:, self._local]
            worst = local.sum(1).max(1).indices
            shares[:, self._local] = local[torch.arange(len(maps)), :, worst]
        return shares.double()


def transformed(values: Tensor, term: Term) -> Tensor:
    return _TRANSFORMS[term.transform](values)


def _median_of_three(values: Tensor) -> Tensor:
    padded = torch.cat([values[:1], values, values[-1:]])
    before, after = padded[:-2], padded[2:]
    return values.minimum(before.maximum(after)).maximum(before.minimum(after))


def _blurred(values: Tensor, sigma: float, reach: int) -> Tensor:
    if not reach:
        return values
    weights = _gaussian_rows(len(values), sigma, reach, values.device, values.dtype)
    return (weights @ values.flatten(1)).view_as(values)


@lru_cache(maxsize=64)
def _gaussian_rows(
    count: int, sigma: float, reach: int, device: torch.device, dtype: torch.dtype
) -> Tensor:
    offsets = torch.arange(-reach, reach + 1)
    taps = (-0.5 * (offsets.double() / sigma) ** 2).softmax(0).expand(count, -1)
    sources = (torch.arange(count)[:, None] + offsets).clamp(0, count - 1)
    return torch.zeros(count, count).double().scatter_add_(1, sources, taps).to(device, dtype)
