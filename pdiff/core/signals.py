"""Parts, which hold weights, and signals: the whole-frame stage of conditions and targets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from pdiff.core.component import Component
from pdiff.core.registry import registry
from pdiff.errors import PluginError

if TYPE_CHECKING:
    from pdiff.core.clips import Clips


@dataclass(frozen=True)
class Setup:
    """What a part may assume of the prepared footage."""

    channels: int
    height: int
    width: int
    history: int
    """How many frames come before a clip's target frame."""
    cameras: int = 1
    patch: int = 0
    """The side of a patch in pixels, or 0 where the model takes whole frames."""


class Part(Component, nn.Module):
    """A component whose parameters and buffers are trained and saved with the model.

    The constructor must read no file and download nothing, because it also runs when a saved model
    is opened. Such work belongs in `fit`.
    """

    def __init__(self, options: Any, setup: Setup) -> None:
        super().__init__(options)
        self.setup = setup

    def fit(self, sample: Sequence["Clips"]) -> None:
        """Load pretrained weights, or measure batches of normal clips, once before training.

        `sample` has up to a few thousand clips, spread over the footage and in its order. The
        parts inside this one have been fitted already.
        """

    def require_shape(self, given: Tensor, expected: Sequence[int]) -> None:
        """Blame this part, by name and origin, if a tensor that it gave has the wrong shape."""
        if tuple(given.shape) != tuple(expected):
            raise PluginError(
                f"A tensor from {registry().describe(self)} has shape {tuple(given.shape)}, "
                f"where {tuple(expected)} was declared."
            )


def to_float(pixels: Tensor) -> Tensor:
    """Values from 0 to 255 as floats in [-1, 1]."""
    return pixels.to(torch.float32, copy=True).div_(127.5).sub_(1)


def to_grey(images: Tensor) -> Tensor:
    """The brightness of images (..., C, H, W), as one channel of floats."""
    if images.shape[-3] == 1:
        return images if images.is_floating_point() else images.float()
    red, green, blue = images.split(1, dim=-3)
    return (0.299 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)


@dataclass
class Window:
    """N runs of `span` consecutive frames, oldest first."""

    distinct: Tensor
    """(F, C, H, W), as bytes: each frame once, in order, however many runs hold it."""
    runs: Tensor
    """(N, span): which of those each run holds."""
    elapsed: Tensor
    """(N, span): the time from the frame before to each frame, in working periods."""
    cameras: Tensor
    """(N,): which of the training footage's cameras each run looks like."""
    backgrounds: Tensor
    """(cameras, C, H, W), as bytes: each camera's empty scene."""

    def each(self, convert: Callable[[Tensor], Tensor]) -> Tensor:
        """(N, span, ...): a function of frames as bytes, run once for a frame that runs share."""
        converted, (count, span) = convert(self.distinct), self.runs.shape
        if len(converted) == count + span - 1:  # One unbroken run, which a view can slide along.
            return converted.unfold(0, span, 1).movedim(-1, 1)
        return converted.index_select(0, self.runs.flatten()).unflatten(0, (count, span))

    @cached_property
    def frames(self) -> Tensor:
        """(N, span, C, H, W), in [-1, 1]."""
        return self.each(to_float)

    @classmethod
    def blank(cls, setup: Setup, span: int) -> "Window":
        pixels = torch.zeros(span, setup.channels, setup.height, setup.width, dtype=torch.uint8)
        runs, backgrounds = torch.arange(span)[None], pixels[:1].expand(setup.cameras, -1, -1, -1)
        return cls(pixels, runs, torch.ones(1, span), torch.zeros(1, dtype=torch.long), backgrounds)


class Signal(Part):
    """A picture worked out from each run of `span` consecutive frames, with no gradients.

    It is worked out once for a run, however many clips and patches use it.
    """

    span: int = 1
    cached: bool = False
    """Whether `prepare` is so slow that training should keep its results on disk."""

    def prepare(self, window: Window) -> Tensor:
        """(N, K, h, w): the frame's size, or that divided by a whole number. Default: the frame."""
        return window.frames[:, -1]

    @property
    def is_frames(self) -> bool:
        return type(self).prepare is Signal.prepare

    @cached_property
    def shape(self) -> tuple[int, int, int]:
        """The (K, h, w) that `prepare` gives. Override it if a trial on blank frames won't do."""
        training = self.training
        with torch.no_grad():
            values = self.eval().prepare(Window.blank(self.setup, self.span))
        self.train(training)
        channels, height, width = (1, 1, 1, *values.shape)[-3:]
        self.require_shape(values, (1, channels, height, width))
        return channels, height, width

    @property
    def cell(self) -> int:
        """How many frame pixels lie along a side of one of this signal's."""
        return self.setup.width // self.shape[2]
