"""A few generated frames to try parts on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pdiff.core.clips import Clips, Reel
from pdiff.core.part import Setup
from pdiff.core.randomness import ScoringRandom

CLIPS = 3


@dataclass(frozen=True)
class Film:
    """Enough frames for `CLIPS` clips that overlap, as they do in scoring."""

    setup: Setup
    pixels: Tensor
    background: Tensor

    @classmethod
    def shoot(cls, setup: Setup, device: torch.device) -> "Film":
        """A textured square that crosses a textured scene, and lights up as it goes."""
        generator, size = torch.Generator().manual_seed(0), (setup.height, setup.width)
        coarse = torch.rand(2, setup.channels, 12, 12, generator=generator)
        scene, texture = functional.interpolate(coarse, size, mode="bilinear") * 150
        frames = scene.repeat(setup.history + CLIPS, 1, 1, 1)
        side = min(size) // 3
        for index, frame in enumerate(frames):
            left, light = 2 * index % (setup.width - side), 100 * index / len(frames)
            frame[:, side : 2 * side, left : left + side] = texture[:, :side, :side] + light
        frames += 4 * torch.rand(frames.shape, generator=generator)
        return cls(setup, frames.byte().to(device), scene.byte().to(device))

    def clips(self, chosen: Sequence[int] = range(CLIPS)) -> Clips:
        device, setup = self.pixels.device, self.setup
        rows = torch.arange(len(self.pixels), device=device)
        backgrounds = self.background.repeat(setup.cameras, 1, 1, 1)
        reel = Reel(self.pixels, 1 + rows % 2 / 4, rows % setup.cameras, backgrounds)
        ends = setup.history + np.array(chosen)
        return Clips(reel, ends, setup.history, ScoringRandom(0, reel.index(ends)))

    def with_another_future(self) -> "Film":
        """The first clip keeps its history. Its target frame and all later ones change."""
        past, future = self.pixels.split([self.setup.history, CLIPS])
        return replace(self, pixels=torch.cat([past, 255 - future.flip(-1)]))
