"""The Scene interface: which camera a stream is from, and what its background looks like."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pdiff.core.signals import Part, Setup


@dataclass(frozen=True)
class Segment:
    """An unbroken run of training frames, which stay on disk until they are read."""

    times: np.ndarray
    """Each frame's, in seconds."""
    read: Callable[[Sequence[int]], Tensor]
    """Gives the frames with these numbers, (N, C, H, W) as bytes."""

    def __len__(self) -> int:
        return len(self.times)


class Views(NamedTuple):
    """A scene's results for F frames of one stream."""

    pixels: Tensor
    """(F, C, H, W), as bytes: the frames that the models get, aligned with their backgrounds."""
    cameras: Sequence[int]
    """Each frame's camera. For an unknown view, the nearest."""
    shifts: Sequence[tuple[float, float]] | None = None
    """How far right and down each picture has moved since training, in working pixels."""
    unknown: Sequence[bool] | None = None
    """Whether each frame shows a view that training never saw."""


class Scene(Part):
    """Tells cameras apart, and holds each one's background."""

    kind = "scene"
    backgrounds: Tensor
    """(cameras, C, H, W), as bytes."""
    watched: Tensor
    """(cameras, H, W): False where pixels never count towards the score."""

    def __init__(self, options: Any, setup: Setup) -> None:
        super().__init__(options, setup)
        size = (setup.height, setup.width)
        backgrounds = torch.zeros(setup.cameras, setup.channels, *size, dtype=torch.uint8)
        self.register_buffer("backgrounds", backgrounds)
        self.register_buffer("watched", torch.ones(setup.cameras, *size, dtype=torch.bool))

    def group(self, segments: Sequence[Segment]) -> list[int]:
        """Each training segment's camera, numbered from 0. Default: they are all one camera.

        Keep nothing here: the scene is then built again, for that many cameras.
        """
        return [0] * len(segments)

    @abstractmethod
    def estimate(self, camera: int, segments: Sequence[Segment]) -> None:
        """Fill in one camera's background, and anything else, from its training footage."""

    def locate(self, pixels: Tensor, times: Sequence[float], state: Any) -> Views:
        """Take the next frames of one stream, (F, C, H, W) as bytes. Default: camera 0."""
        return Views(pixels, [0] * len(pixels))
