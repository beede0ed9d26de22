import math
from typing import Literal

import torch

import pdiff


class Example(pdiff.Schedule):
    """A level is an angle between signal and noise, drawn evenly."""

    name = "example"

    @property
    def prediction(self) -> Literal["v_prediction"]:
        return "v_prediction"

    def draw(self, random: pdiff.Random, count: int) -> torch.Tensor:
        return random.uniform(count) * 1.5

    def signal_share(self, level: torch.Tensor) -> torch.Tensor:
        return level.cos().square()

    def level_at(self, sigma: float) -> float:
        return math.atan(sigma)
