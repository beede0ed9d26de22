"""What optical-flow conditions share."""

from abc import abstractmethod

from pydantic import PositiveFloat
from torch import Tensor

import pdiff


class Flow(pdiff.Condition):
    """The flow between consecutive history frames, as input channels.

    `prepare` gives (x, y) in frame pixels for each working period, whatever time really passed.
    """

    span = 2

    class Options(pdiff.Options):
        scale: PositiveFloat = 4
        """Divides the flow, in pixels a frame, before the denoiser sees it."""

    def look(self, pixels: Tensor) -> Tensor:
        """What `flow` is given of frames that are bytes. Default: the frames, in [-1, 1]."""
        return pdiff.to_float(pixels)

    @abstractmethod
    def flow(self, before: Tensor, after: Tensor) -> Tensor:
        """(N, 2, h, w) in frame pixels, between two batches of what `look` gave."""

    def prepare(self, window: pdiff.Window) -> Tensor:
        return self.flow(*window.each(self.look).unbind(1)) / window.elapsed[:, 1, None, None, None]

    def forward(self, patches: pdiff.Patches) -> pdiff.Guidance:
        return pdiff.Guidance(channels=patches.values.flatten(1, 2) / self.options.scale)
