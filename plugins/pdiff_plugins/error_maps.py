"""Ways to compare an estimate with what was observed."""

import torch
from pydantic import Field, PositiveFloat, field_validator
from torch import Tensor

import pdiff


class Squared(pdiff.ErrorMap):
    """The squared difference, averaged over channels."""

    def forward(self, estimate: Tensor, observed: Tensor) -> Tensor:
        return (estimate - observed).square_().mean(1)


class Distance(pdiff.ErrorMap):
    """The Euclidean distance across channels. Outliers affect it less than a squared error."""

    def forward(self, estimate: Tensor, observed: Tensor) -> Tensor:
        difference = estimate - observed
        if difference.shape[1] == 1:
            return difference[:, 0].abs_()
        return difference.square_().sum(1).sqrt_()


class SSIM(pdiff.ErrorMap):
    """Structural dissimilarity, (1 − SSIM) / 2, averaged over channels."""

    class Options(pdiff.Options):
        window: int = Field(11, ge=3)
        """The side of the Gaussian window, an odd number of pixels."""
        value_range: PositiveFloat = 1
        """The span of the values that are compared."""

        @field_validator("window")
        @classmethod
        def _odd(cls, window: int) -> int:
            if window % 2 == 0:
                raise ValueError("give an odd number")
            return window

    def forward(self, estimate: Tensor, observed: Tensor) -> Tensor:
        from kornia.metrics import ssim

        # Variances are small differences of large sums, which half precision would lose.
        with torch.autocast(observed.device.type, enabled=False):
            likeness = ssim(estimate, observed, self.options.window, self.options.value_range)
        return ((1 - likeness) / 2).clamp(0, 1).mean(1)


class Gradient(pdiff.ErrorMap):
    """The squared difference of Sobel gradients, which a change of brightness leaves at zero."""

    def forward(self, estimate: Tensor, observed: Tensor) -> Tensor:
        from kornia.filters import spatial_gradient

        with torch.autocast(observed.device.type, enabled=False):
            return spatial_gradient(estimate - observed).square().sum(2).mean(1)
