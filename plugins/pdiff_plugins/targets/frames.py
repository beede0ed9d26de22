"""Targets made of the newest frame's pixels."""

from pydantic import PositiveFloat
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
