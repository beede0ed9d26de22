"""The cameras that a model was trained on."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from pdiff.core.part import Setup
from pdiff.core.signal import to_grey


class Cameras(nn.Module):
    """Each camera's empty scene, and which of its pixels count towards the score."""

    backgrounds: Tensor
    watched: Tensor

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        count, size = setup.cameras, (setup.height, setup.width)
        self.register_buffer("backgrounds", torch.zeros(count, setup.channels, *size).byte())
        self.register_buffer("watched", torch.ones(count, *size, dtype=torch.bool))

    def match(self, pixels: Tensor) -> Tensor:
        """The camera that each frame of (F, C, H, W) looks most like."""
        if len(self.backgrounds) == 1:
            return pixels.new_zeros(len(pixels), dtype=torch.long)
        return (outlines(pixels) @ outlines(self.backgrounds).T).argmax(1)


def outlines(pixels: Tensor) -> Tensor:
    """A unit vector of each frame's coarse structure, which light and passers-by barely change."""
    small = functional.avg_pool2d(to_grey(pixels[..., ::2, ::2].float()), 4).log1p()
    detail = small - functional.avg_pool2d(small, 5, 1, 2, count_include_pad=False)
    return functional.normalize((detail * 10).tanh().flatten(1))
