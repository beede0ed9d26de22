from collections.abc import Mapping, Sequence
from typing import Any

import torch

import pdiff


class Example(pdiff.PostProcessor):
    """Divides each model's error by its usual peak, and takes whichever model is highest."""

    name = "example"
    usual: torch.Tensor

    def __init__(
        self, options: Any, setup: pdiff.Setup, offered: Mapping[str, Sequence[str]]
    ) -> None:
        super().__init__(options, setup, offered)
        self.register_buffer("usual", torch.ones(len(self.wanted)))

    def pool(self, errors: pdiff.Errors, watched: torch.Tensor | None) -> pdiff.Errors:
        grid = (self.setup.height // 8, self.setup.width // 8)
        maps = [pdiff.to_grid(errors.maps[name], grid, watched) for name in self.wanted]
        return errors.with_values({"models": torch.stack(maps, dim=1)})

    def calibrate(self, normal: Sequence[pdiff.Errors]) -> None:
        peaks = torch.cat([errors.maps["models"].amax((2, 3)) for errors in normal])
        self.usual.copy_(peaks.quantile(0.95, dim=0).clamp(min=0.01))

    def fuse(self, scaled: pdiff.Errors) -> pdiff.Fused:
        maps = scaled.maps["models"] / self.usual[:, None, None]
        peaks = maps.amax((2, 3))
        highest = torch.nn.functional.one_hot(peaks.argmax(1), len(self.wanted))
        return pdiff.Fused(terms=peaks * highest, anomaly_map=maps.amax(1))
