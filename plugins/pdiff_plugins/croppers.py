"""Croppers: where patches are taken."""

from functools import lru_cache

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional

import pdiff


def _for_each_clip(top: Tensor, left: Tensor) -> pdiff.Corners:
    """Corners from two (clips, count) tables."""
    clip = torch.arange(len(top), device=top.device).repeat_interleave(top.shape[1])
    return pdiff.Corners(clip, top.flatten(), left.flatten())


@lru_cache(maxsize=64)
def _windows(length: int, size: int, stride: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Along one axis: where windows start, and a matrix whose rows take their means."""
    with torch.inference_mode(False):  # Training may come to use them too.
        starts = torch.tensor(pdiff.starts(length, size, stride), device=device)
        offsets = torch.arange(length, device=device) - starts[:, None]
        return starts, ((offsets >= 0) & (offsets < size)) / size


class RandomCropper(pdiff.Cropper):
    """Patches from anywhere, for training (Eq. 5)."""

    name = "random"
    suits_scoring = False

    class Options(pdiff.Options):
        count: PositiveInt | None = None
        """Patches from a clip. Null takes as many as would tile it."""

    def corners(self, activity: Tensor, size: int, random: pdiff.Random) -> pdiff.Corners:
        height, width = activity.shape[1:]
        count = self.options.count or (height // size) * (width // size)
        return _for_each_clip(*(random.integers(n - size + 1, count) for n in (height, width)))


class SlidingWindow(pdiff.Cropper):
    """Every patch of a grid that covers the frame."""

    class Options(pdiff.Options):
        stride: PositiveInt | None = None
        """Pixels between patches, at most their size. Null leaves no overlap."""

    def __init__(self, options: Options, setup: pdiff.Setup) -> None:
        super().__init__(options, setup)
        if (options.stride or 0) > setup.patch:
            raise pdiff.RecipeError(f"a stride of {options.stride} leaves gaps between patches")

    def grid(self, activity: Tensor, size: int) -> list[Tensor]:
        return [starts for starts, _ in self._windows(activity, size)]

    def _windows(self, activity: Tensor, size: int) -> list[tuple[Tensor, Tensor]]:
        stride = (self.options.stride or self.setup.patch) * size // self.setup.patch
        return [_windows(n, size, max(stride, 1), activity.device) for n in activity.shape[1:]]

    def corners(self, activity: Tensor, size: int, random: pdiff.Random) -> pdiff.Corners:
        top, left = torch.cartesian_prod(*self.grid(activity, size)).T
        return _for_each_clip(top.expand(len(activity), -1), left.expand(len(activity), -1))


class Uniform(SlidingWindow):
    """The same fixed grid of patches, for training."""


class MotionGated(SlidingWindow):
    """The patches of a grid where the target is active, as where things move. The rest score 0."""

    suits_training = False

    class Options(SlidingWindow.Options):
        threshold: NonNegativeFloat = 0.04
        """The least mean activity of a patch that is scored."""

    def corners(self, activity: Tensor, size: int, random: pdiff.Random) -> pdiff.Corners:
        if size == 1:
            return pdiff.Corners(*(activity >= self.options.threshold).nonzero(as_tuple=True))
        (tops, down), (lefts, across) = self._windows(activity, size)
        with torch.autocast(activity.device.type, enabled=False):
            means = down @ activity @ across.T
        clip, row, column = (means >= self.options.threshold).nonzero(as_tuple=True)
        return pdiff.Corners(clip, tops[row], lefts[column])


class MotionWeighted(pdiff.Cropper):
    """Random patches for training, mostly from where the target is active."""

    suits_scoring = False

    class Options(pdiff.Options):
        count: PositiveInt = 4
        """Patches from a clip."""
        threshold: NonNegativeFloat = 0.04
        """The least mean activity of a patch that counts as active."""
        still_weight: PositiveFloat = 0.02
        """How often a still patch is drawn, relative to an active one."""

    def corners(self, activity: Tensor, size: int, random: pdiff.Random) -> pdiff.Corners:
        # Activity is judged on a coarse grid, and the corner then falls anywhere in its cell.
        cell = max(size // 4, 1)
        coarse = functional.avg_pool2d(activity, cell, ceil_mode=True)
        active = functional.avg_pool2d(coarse, size // cell, stride=1) >= self.options.threshold
        totals = torch.where(active, 1.0, self.options.still_weight).flatten(1).cumsum(1)
        pick, down, right = random.uniform(3, self.options.count).unbind(1)
        chosen = torch.searchsorted(totals, pick * totals[:, -1:])
        top = chosen // active.shape[2] * cell + (down * cell).long()
        left = chosen % active.shape[2] * cell + (right * cell).long()
        height, width = activity.shape[1:]
        return _for_each_clip(top.clamp(max=height - size), left.clamp(max=width - size))
