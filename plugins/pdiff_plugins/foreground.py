"""What is in the picture that the empty scene lacks."""

from collections.abc import Sequence
from typing import Literal

import torch
from pydantic import NonNegativeInt, PositiveFloat
from torch import Tensor
from torch.nn import functional

import pdiff

_BLACK = 24
"""Added before taking logarithms, so that noise in the dark stays small."""
_LIGHT_STEP = 4
_LIGHT_UNEVENNESS = 0.15
_EDGE_TOLERANCE = 0.15
_SAME_SURFACE, _GROUND_SHARE = 0.25, 0.3
_ERAS, _STRAY_RATIO = 16, 1.5
_MOVED = 0.06
_MOVING_MARGIN = 12
"""Pixels round a moving edge, since the middle of a plain roof looks still as it passes."""
_RIM = 8


class Foreground(pdiff.Target):
    """How the target frame differs from its camera's fixed background, whatever the light.

    It is measured against the most that normal footage differs nearby, so a small thing stands out
    where nothing goes, and a large one doesn't where large things pass.
    """

    tolerance: Tensor

    class Options(pdiff.Options):
        shrink: Literal[1, 2, 4, 8] = 4
        """The factor by which the target is smaller than the frame."""
        still: bool = False
        """Keep only what has not moved during the clip."""
        reach: NonNegativeInt = 16
        """The radius, in frame pixels, within which what was normal in one place is also normal."""
        stray_reach: NonNegativeInt = 48
        """An extra radius over the ground, used if people in the normal footage stray from their
        paths."""
        floor: PositiveFloat = 0.15
        """The least tolerance, as the logarithm of a ratio of brightness."""

    def __init__(self, options: Options, setup: pdiff.Setup) -> None:
        super().__init__(options, setup)
        # Each channel has one tolerance above the empty scene and one below it.
        channels, height, width = self.shape
        self.register_buffer("tolerance", torch.ones(setup.cameras, 2 * channels, height, width))

    def prepare(self, window: pdiff.Window) -> Tensor:
        return window.each(self._logarithm)[:, -1]

    def fit(self, sample: Sequence[pdiff.Clips]) -> None:
        options, most = self.options, self.tolerance.new_zeros(_ERAS, *self.tolerance.shape)
        for index, clips in enumerate(sample):
            difference = self._difference(clips)
            seen = torch.cat([difference, -difference], dim=1)
            cameras = clips.cameras.view(-1, 1, 1, 1).expand_as(seen)
            most[index * _ERAS // len(sample)].scatter_reduce_(0, cameras, seen, "amax")
        empty = self._logarithm(sample[0].backgrounds)
        nearby, second = self._spread(most, options.reach).topk(2, dim=0).values
        # Where one passer-by went and no other did, the next may well take a new line too.
        stray = (nearby - _STRAY_RATIO * second).amax((2, 3), keepdim=True)
        further = self._spread(nearby.minimum(stray), options.stray_reach)
        further *= _is_ground(empty, traffic=most.square().mean((0, 2)))
        # A camera that trembles by a pixel changes the picture wherever it has an edge.
        trembling = _EDGE_TOLERANCE * (pdiff.dilate(empty, 3) + pdiff.dilate(-empty, 3))
        tolerance = nearby.maximum(further) + trembling.repeat(1, 2, 1, 1)
        self.tolerance.copy_(pdiff.blur(tolerance) + options.floor)

    def observe(self, clips: pdiff.Clips) -> Tensor:
        difference = self._difference(clips)
        above, below = (2 / self.tolerance).index_select(0, clips.cameras).chunk(2, dim=1)
        return (difference.relu() * above).addcmul_(difference.clamp_(max=0), below)

    def _spread(self, values: Tensor, reach: int) -> Tensor:
        return pdiff.dilate(values, 2 * (reach // self.options.shrink) + 1)

    def _logarithm(self, pixels: Tensor) -> Tensor:
        """Brightness and, in colour, two tints. Each then has a tolerance of its own."""
        logs = (pdiff.shrink(pixels, self.options.shrink) + _BLACK).log_()
        if logs.shape[1] == 1:
            return logs
        red, green, blue = logs.unbind(1)
        return torch.stack([(red + green + blue) / 3, red - green, blue - (red + green) / 2], 1)

    def _difference(self, clips: pdiff.Clips) -> Tensor:
        frames = clips.latest(self, 1 + clips.history * self.options.still)
        empty = self._logarithm(clips.backgrounds).index_select(0, clips.cameras)
        difference = _without_light(frames[:, -1] - empty, empty)
        if not self.options.still:
            return difference
        change = frames[:, :, :1].amax(1) - frames[:, :, :1].amin(1)
        still = (1 - self._spread(change, _MOVING_MARGIN) / _MOVED).mul_(2).clamp_(0, 1)
        # Something at the frame's edge is mostly out of sight, and its movement with it.
        rim = _RIM // self.options.shrink
        return difference.mul_(functional.pad(still[..., rim:-rim, rim:-rim], (rim,) * 4))


def _is_ground(empty: Tensor, traffic: Tensor) -> Tensor:
    """(cameras, 1, h, w): the places that look like what much of the traffic passes over."""
    found = []
    for colours, weights in zip(empty.flatten(2).mT, traffic.flatten(1), strict=True):
        step = len(colours) // 512 + 1
        alike = torch.cdist(colours, colours[::step], p=torch.inf) < _SAME_SURFACE
        found.append(alike.float() @ weights[::step] > _GROUND_SHARE * weights[::step].sum())
    return torch.stack(found).view_as(empty[:, :1])


def _without_light(ratio: Tensor, empty: Tensor) -> Tensor:
    """Remove a change of exposure, of contrast, and any gentle slope of light across the scene."""
    overall = ratio[..., ::4, ::4].flatten(2).median(2).values[..., None, None]
    ratio = ratio - overall
    # Clamped, so that objects have little say in what the light did.
    mild = ratio.clamp(-_LIGHT_UNEVENNESS, _LIGHT_UNEVENNESS)
    tone = empty - empty.mean((2, 3), keepdim=True)
    spread = tone.square().mean((2, 3), keepdim=True) + 1e-3
    ratio -= tone * ((mild * tone).mean((2, 3), keepdim=True) / spread)
    mild = ratio.clamp(-_LIGHT_UNEVENNESS, _LIGHT_UNEVENNESS)
    slope = pdiff.blur(mild[..., 1::_LIGHT_STEP, 1::_LIGHT_STEP])
    return ratio.sub_(pdiff.enlarge(slope, *ratio.shape[2:]))
