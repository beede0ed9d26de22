"""A plugin that measures one spot's speed, so that any mistake about time shows in its score."""

import numpy as np
import torch

import pdiff

SIDE = 64
_RADIUS = 22


class Speed(pdiff.Target):
    """How far the picture's centre of brightness has moved, in pixels a working period."""

    span = 2

    def prepare(self, window):
        light = (window.frames[:, :, 0] + 0.6).clamp(min=0)
        places = torch.arange(SIDE, dtype=light.dtype)
        centres = torch.stack([light.sum(2) @ places, light.sum(3) @ places], -1)
        centres = centres / light.sum((2, 3))[..., None].clamp(min=1e-6)
        speed = centres.diff(dim=1)[:, 0].norm(dim=1) / window.elapsed[:, 1]
        return speed[:, None, None, None].expand(-1, 1, SIDE, SIDE)


class Speedometer(pdiff.Model):
    """The spot's speed, everywhere."""

    def __init__(self, options, setup):
        super().__init__(options, setup)
        self.speed = Speed(Speed.Options(), setup)

    def errors(self, clips, wanted):
        return {"error": clips.latest(self.speed)[:, 0, 0]}


def picture(distance):
    """A spot that has gone so many pixels round a circle."""
    x, y = SIDE / 2 + _RADIUS * np.array([np.cos(distance / _RADIUS), np.sin(distance / _RADIUS)])
    rows, columns = np.ogrid[:SIDE, :SIDE]
    return (255 * np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / 24)).astype(np.uint8)
