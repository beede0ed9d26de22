"""Targets: what is diffused."""

from collections.abc import Sequence

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

import pdiff


class NextFrame(pdiff.Target):
    """The target frame itself. Errors are measured on pixels clamped to [0, 1] (Eq. 16)."""

    def comparable(self, values: Tensor) -> Tensor:
        return (values.clamp(-1, 1) + 1) / 2


class FrameResidual(pdiff.Target):
    """The target frame's brightness minus the frame before's, so a still scene costs nothing."""

    span = 2

    class Options(pdiff.Options):
        scale: PositiveFloat = 0.1
        """Divides the difference."""

    def prepare(self, window: pdiff.Window) -> Tensor:
        before, after = window.each(pdiff.to_grey).unbind(1)
        # Given longer, a moving edge changes more pixels, so the energy is what grows with time.
        elapsed = window.elapsed[:, 1, None, None, None].sqrt()
        return (after - before).div_(127.5 * self.options.scale * elapsed)


_BATCHES_TO_MEASURE = 16


class FlowField(pdiff.Target):
    """Optical flow into the target frame, averaged over a few frames, relative to normal speed."""

    name = "flow"
    typical_speed: Tensor

    class Options(pdiff.Options):
        source: pdiff.Choice[pdiff.Condition] = pdiff.choose("lk-flow")
        """The flow condition whose whole-frame stage is used."""
        frames: PositiveInt = 3
        """How many of the newest flows are averaged."""
        still: PositiveFloat = 0.2
        """The speed, in pixels a frame, that has an activity of 1."""
        despike: bool = False
        """Limit each flow to twice the median speed nearby, so that a flash counts little."""

    def __init__(self, options: Options, setup: pdiff.Setup) -> None:
        super().__init__(options, setup)
        self.source = options.source.build(setup)
        self.shape = self.source.shape
        self.register_buffer("typical_speed", torch.ones(()))

    def fit(self, sample: Sequence[pdiff.Clips]) -> None:
        chosen = sample[:: -(-len(sample) // _BATCHES_TO_MEASURE)]
        speeds = torch.cat([_length(self._mean(clips)) for clips in chosen])
        if len(moving := speeds[speeds > self.options.still]):
            self.typical_speed.copy_(moving.square().mean().sqrt())

    def observe(self, clips: pdiff.Clips) -> Tensor:
        return self._mean(clips) / self.typical_speed

    def activity(self, observed: Tensor) -> Tensor:
        return _length(observed) * (self.typical_speed / self.options.still)

    def _mean(self, clips: pdiff.Clips) -> Tensor:
        flows = clips.latest(self.source, self.options.frames)
        if self.options.despike:
            speeds = flows.square().sum(2, keepdim=True).sqrt_()
            # Nearby, since a runner is in no one cell for long.
            limits = 2 * _median(pdiff.dilate(speeds, 5))
            flows = flows * (limits / (speeds + 1e-6)).clamp_(max=1)
        return flows.mean(1)


def _median(values: Tensor) -> Tensor:
    """Over the second axis. Three values, which is usual, need no sorting."""
    if values.shape[1] != 3:
        return values.median(1, keepdim=True).values
    first, second, third = values.split(1, dim=1)
    return second.minimum(first.maximum(third)).maximum(first.minimum(third))


def _length(vectors: Tensor) -> Tensor:
    return vectors.square().sum(1).sqrt()
