"""Fits any conditions' guidance to a denoiser, so that neither does channel arithmetic."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from pdiff.core.condition import Guidance
from pdiff.core.interfaces import Wiring

Shape = tuple[int, ...]


class Intake(nn.Module):
    """Routes guidance to a denoiser's input, embedding and skips.

    Features that mirror the denoiser's skips are added one to one. Any other is added to every
    skip of the nearest size, through a 1×1 convolution where widths differ.
    """

    def __init__(self, wiring: Wiring, embedding: int, skips: Sequence[Shape]) -> None:
        """`embedding` is the denoiser's embedding width, and `skips` its skips' (K, h, w)."""
        super().__init__()
        self.channels = wiring.channels + sum(d.channels for d in wiring.declarations)
        self.projections = nn.ModuleList(
            nn.Identity() if d.embedding in (0, embedding) else nn.Linear(d.embedding, embedding)
            for d in wiring.declarations
        )
        self.adapters = nn.ModuleList()
        self._routes: list[tuple[int, int, int]] = []
        for condition, declaration in enumerate(wiring.declarations):
            for feature, skip in _pairs(declaration.skips, tuple(skips)):
                widths = declaration.skips[feature][0], skips[skip][0]
                same = widths[0] == widths[1]
                self.adapters.append(nn.Identity() if same else nn.Conv2d(*widths, 1))
                self._routes.append((condition, feature, skip))

    def input(self, noisy: Tensor, guidance: Sequence[Guidance]) -> Tensor:
        """The conditions' channels, then the noisy patch."""
        given = [_resized(g.channels, noisy) for g in guidance if g.channels is not None]
        return torch.cat([*given, noisy], dim=1)

    def embedding(self, own: Tensor, guidance: Sequence[Guidance]) -> Tensor:
        for project, given in zip(self.projections, guidance, strict=True):
            if given.embedding is not None:
                own = own + project(given.embedding)
        return own

    def skips(self, own: Sequence[Tensor], guidance: Sequence[Guidance]) -> list[Tensor]:
        skips = list(own)
        for adapt, (condition, feature, skip) in zip(self.adapters, self._routes, strict=True):
            added = adapt(guidance[condition].skips[feature])
            skips[skip] = skips[skip] + _resized(added, skips[skip])
        return skips


def _pairs(features: tuple[Shape, ...], skips: tuple[Shape, ...]) -> list[tuple[int, int]]:
    mirrored = len(skips) if features[: len(skips)] == skips else 0
    pairs = [(index, index) for index in range(mirrored)]
    for feature in range(mirrored, len(features)):
        gaps = [abs(skip[1] - features[feature][1]) for skip in skips]
        pairs += [(feature, skip) for skip, gap in enumerate(gaps) if gap == min(gaps)]
    return pairs


def _resized(values: Tensor, like: Tensor) -> Tensor:
    if values.shape[2:] == like.shape[2:]:
        return values
    mode = "area" if values.shape[2] > like.shape[2] else "nearest"
    return functional.interpolate(values, size=like.shape[2:], mode=mode)
