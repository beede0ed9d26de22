"""Ways to compare an estimate with what was observed."""

from torch import Tensor

import pdiff


class Squared(pdiff.ErrorMap):
    """The squared difference, averaged over channels."""

    def forward(self, estimate: Tensor, observed: Tensor) -> Tensor:
        return (estimate - observed).square_().mean(1)


class Excess(pdiff.ErrorMap):
    """The square of how much longer the observed vector is than the estimate."""

    def forward(self, estimate: Tensor, observed: Tensor) -> Tensor:
        lengths = [values.square().sum(1).sqrt_() for values in (observed, estimate)]
        return (lengths[0] - lengths[1]).relu_().square_()
