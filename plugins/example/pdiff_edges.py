import torch
from kornia.filters import sobel

import pdiff


class Edges(pdiff.Condition):
    """The strength of the edges in each history frame."""

    class Options(pdiff.Options):
        gain: float = 4
        """Multiplies the edges."""

    def prepare(self, window: pdiff.Window) -> torch.Tensor:
        return self.options.gain * sobel(pdiff.to_grey(window.frames[:, -1]))
