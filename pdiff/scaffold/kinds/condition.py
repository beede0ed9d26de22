import torch

import pdiff


class Example(pdiff.Condition):
    """Learned features of how the newest history frame differs from the empty scene."""

    name = "example"
    steps = slice(-1, None)

    class Options(pdiff.Options):
        width: int = 4
        """How many channels the denoiser gets."""

    def __init__(self, options: Options, setup: pdiff.Setup) -> None:
        super().__init__(options, setup)
        self.features = torch.nn.Conv2d(setup.channels, options.width, 3, padding=1)

    def prepare(self, window: pdiff.Window) -> torch.Tensor:
        """Once for each whole frame, with no gradients."""
        return window.frames[:, -1] - pdiff.to_float(window.backgrounds[window.cameras])

    def forward(self, patches: pdiff.Patches) -> pdiff.Guidance:
        """For patches of what `prepare` gave. This is the part that learns."""
        return pdiff.Guidance(channels=self.features(patches.values[:, -1]))
