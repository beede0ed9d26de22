import torch

import pdiff


class Example(pdiff.ErrorMap):
    """The difference beyond a tolerance, in the worst channel."""

    name = "example"

    class Options(pdiff.Options):
        tolerance: float = 0.01
        """Smaller differences count for nothing."""

    def forward(self, estimate: torch.Tensor, observed: torch.Tensor) -> torch.Tensor:
        return ((estimate - observed).abs().amax(1) - self.options.tolerance).relu()
