import torch

import pdiff


class Example(pdiff.Target):
    """The target frame's brightness minus the empty scene's."""

    name = "example"

    class Options(pdiff.Options):
        scale: float = 0.2
        """Divides the difference, to bring it near unit variance."""

    def prepare(self, window: pdiff.Window) -> torch.Tensor:
        scene = pdiff.to_float(window.backgrounds[window.cameras])
        return pdiff.to_grey(window.frames[:, -1] - scene) / self.options.scale
