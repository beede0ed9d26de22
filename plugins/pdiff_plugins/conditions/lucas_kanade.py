"""Coarse optical flow in plain torch, which runs in batches on any device."""

import torch
from pydantic import PositiveFloat
from torch import Tensor
from torch.nn import functional

import pdiff
from pdiff_plugins.conditions.flow import Flow
from pdiff_plugins.filters import blur, halve, shrink

CELL = 8


class LucasKanadeFlow(Flow):
    """Pyramidal Lucas-Kanade flow: one vector for each 8-pixel cell, at a fraction of DIS's cost."""

    name = "lk-flow"

    class Options(Flow.Options):
        damping: PositiveFloat = 2e-4
        """The squared gradient under which a cell counts as featureless, and its flow fades."""

    def flow(self, before: Tensor, after: Tensor) -> Tensor:
        levels = [halve(pdiff.to_grey(torch.stack([before, after], dim=1))[:, :, 0])]
        levels += [halve(levels[-1])]
        levels += [halve(levels[-1])]
        flow = None
        for pair in reversed(levels):
            flow = self._refine(pair, flow, before.shape[-1] // pair.shape[-1])
        assert flow is not None
        return flow

    def _refine(self, pair: Tensor, flow: Tensor | None, pixel: int) -> Tensor:
        """One Gauss-Newton step at a level whose pixels are `pixel` frame pixels wide."""
        before, after = pair.split(1, dim=1)
        if flow is not None:
            before = _carried(before, flow / pixel)
        padded = functional.pad(before + after, (1, 1, 1, 1), mode="replicate")
        dx = (padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2]).mul_(0.25)
        dy = (padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]).mul_(0.25)
        dt = before - after
        products = torch.cat([dx * dx, dx * dy, dy * dy, dx * dt, dy * dt], dim=1)
        xx, xy, yy, xt, yt = blur(shrink(products, CELL // pixel)).unbind(1)
        xx, yy = xx + self.options.damping, yy + self.options.damping
        step = torch.stack([yy * xt - xy * yt, xx * yt - xy * xt], dim=1)
        step = step.div_((xx * yy - xy * xy)[:, None]).clamp_(-2, 2).mul_(pixel)
        return step if flow is None else flow + step


def _carried(image: Tensor, flow: Tensor) -> Tensor:
    """The image moved along a coarser flow, which is in the image's pixels."""
    height, width = image.shape[2:]
    shift = flow * flow.new_tensor([-2 / width, -2 / height])[:, None, None]
    grid = functional.interpolate(shift, (height, width), mode="bilinear")
    grid[:, 0] += torch.linspace(1 / width - 1, 1 - 1 / width, width, device=grid.device)
    grid[:, 1] += torch.linspace(1 / height - 1, 1 - 1 / height, height, device=grid.device)[
        :, None
    ]
    return functional.grid_sample(
        image, grid.permute(0, 2, 3, 1), padding_mode="border", align_corners=False
    )
