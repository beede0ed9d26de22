import torch

import pdiff


class Example(pdiff.Memory):
    """Replaces each feature by a blend of the learned patterns that it resembles."""

    name = "example"

    class Options(pdiff.Options):
        slots: int = 32
        """How many patterns."""

    def __init__(self, options: Options, setup: pdiff.Setup, channels: int) -> None:
        super().__init__(options, setup, channels)
        self.patterns = torch.nn.Parameter(torch.randn(options.slots, channels) / channels**0.5)

    def forward(self, features: torch.Tensor, places: pdiff.Places) -> pdiff.Recall:
        likeness = torch.einsum("nchw,sc->nshw", features, self.patterns).softmax(1)
        return pdiff.Recall(torch.einsum("nshw,sc->nchw", likeness, self.patterns))
