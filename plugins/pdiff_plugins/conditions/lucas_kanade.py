"""Coarse optical flow in plain torch, which runs in batches on any device."""

from typing import Literal

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor
from torch.nn import functional

import pdiff
from pdiff import blur, shrink
from pdiff_plugins.conditions.flow import Flow

CELL = 8


class LucasKanadeFlow(Flow):
    """Robust pyramidal Lucas-Kanade flow, a vector for each 8-pixel cell. Far cheaper than DIS."""

    name = "lk-flow"
    cached = True

    class Options(Flow.Options):
        levels: tuple[Literal[1, 2, 4, 8], ...] = Field((4, 2, 2), min_length=1)
        """How much the frames are shrunk for each refinement."""
        edge: PositiveFloat = 0.04
        """Gradients steeper than this count alike, so that dark coats don't outvote pale ones."""
        outlier: PositiveFloat = 0.03
        """Pixels that miss the flow by this much, such as swinging legs, lose their say."""
        damping: PositiveFloat = 1e-4
        """The squared gradient under which a cell counts as featureless, and its flow fades."""

    def look(self, pixels: Tensor) -> Tensor:
        return pdiff.to_float(pdiff.to_grey(shrink(pixels, min(self.options.levels))))

    def flow(self, before: Tensor, after: Tensor) -> Tensor:
        pyramid = {min(self.options.levels): torch.cat([before, after], dim=1)}
        while (coarsest := max(pyramid)) < max(self.options.levels):
            pyramid[2 * coarsest] = shrink(pyramid[coarsest], 2)
        first, *others = self.options.levels
        flow = self._solve(pyramid[first], None, first)
        for pixel in others:
            flow = self._solve(pyramid[pixel], flow / pixel, pixel)
        return flow

    def _solve(self, pair: Tensor, guess: Tensor | None, pixel: int) -> Tensor:
        """One Gauss-Newton step, at a level whose pixels are `pixel` frame pixels wide."""
        options, (before, after) = self.options, pair.split(1, dim=1)
        if guess is not None:
            before = _carried(before, guess)
        padded = functional.pad(before + after, (1, 1, 1, 1), mode="replicate")
        dx = (padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2]).mul_(0.25)
        dy = (padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]).mul_(0.25)
        dt = before - after
        doubt = (dx * dx).addcmul_(dy, dy).div_(options.edge**2).add_(1)
        if guess is not None:
            doubt.addcmul_(dt, dt, value=options.outlier**-2)
        wx, wy = dx / doubt, dy / doubt
        products = ((wx, dx), (wx, dy), (wy, dy), (wx, dt), (wy, dt))
        xx, xy, yy, xt, yt = (shrink(a * b, CELL // pixel) for a, b in products)
        if guess is not None:
            # Solving for the whole flow, not a correction, keeps neighbours from drifting apart.
            u, v = guess.split(1, dim=1)
            xt, yt = xt + xx * u + xy * v, yt + xy * u + yy * v
        xx, xy, yy, xt, yt = blur(torch.cat([xx, xy, yy, xt, yt], dim=1)).split(1, dim=1)
        xx, yy = xx + options.damping, yy + options.damping
        flow = torch.cat([yy * xt - xy * yt, xx * yt - xy * xt], dim=1)
        return flow.mul_(pixel / (xx * yy - xy * xy))


def _carried(image: Tensor, flow: Tensor) -> Tensor:
    """The image moved along a coarser flow, which is in the image's pixels."""
    height, width = image.shape[2:]
    shift = flow * flow.new_tensor([-2 / width, -2 / height])[:, None, None]
    grid = pdiff.enlarge(shift, height, width)
    across, down = (
        torch.linspace(1 / n - 1, 1 - 1 / n, n, device=grid.device) for n in (width, height)
    )
    grid += torch.stack(torch.meshgrid(across, down, indexing="xy"))
    return functional.grid_sample(
        image, grid.permute(0, 2, 3, 1), padding_mode="border", align_corners=False
    )
