"""Noise schedules."""

import math
from typing import Any

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

import pdiff
from pdiff import Prediction


class Linear(pdiff.Schedule):
    """DDPM's linear β over whole timesteps, drawn in antithetic pairs (Eq. 1 and 2)."""

    shares: Tensor

    class Options(pdiff.Options):
        beta_start: float = Field(1e-4, gt=0, lt=1)
        """β at the first timestep."""
        beta_end: float = Field(0.02, gt=0, lt=1)
        """β at the last timestep."""
        timesteps: int = Field(1000, ge=2, le=100_000)
        """T."""
        prediction: Prediction = "epsilon"
        """What the denoiser predicts: the noise, v, or the clean patch."""

    def __init__(self, options: Options, setup: pdiff.Setup) -> None:
        super().__init__(options, setup)
        betas = torch.linspace(options.beta_start, options.beta_end, options.timesteps)
        self.register_buffer("shares", (1 - betas).cumprod(0), persistent=False)

    @property
    def prediction(self) -> Prediction:
        return self.options.prediction

    def draw(self, random: pdiff.Random, count: int) -> Tensor:
        half = random.integers(len(self.shares), (count + 1) // 2)
        return torch.cat([half, len(self.shares) - 1 - half], dim=1)[:, :count].float()

    def signal_share(self, level: Tensor) -> Tensor:
        return self.shares[level.long()]

    def level_at(self, sigma: float) -> float:
        return float((self.shares - 1 / (1 + sigma**2)).abs().argmin())

    def diffusers_config(self) -> dict[str, Any]:
        return {
            "num_train_timesteps": self.options.timesteps,
            "beta_start": self.options.beta_start,
            "beta_end": self.options.beta_end,
            "beta_schedule": "linear",
            "prediction_type": self.prediction,
        }


class LogNormal(pdiff.Schedule):
    """EDM's log-normal noise levels. With unit-variance data its weighting is v-prediction."""

    _LEVELS_PER_LOG_SIGMA = 4.0

    class Options(pdiff.Options):
        sigma: PositiveFloat = 0.6
        """The median ratio of noise to signal."""
        spread: PositiveFloat = 0.8
        """The standard deviation of its logarithm."""

    @property
    def prediction(self) -> Prediction:
        return "v_prediction"

    def draw(self, random: pdiff.Random, count: int) -> Tensor:
        deviation = self.options.spread * self._LEVELS_PER_LOG_SIGMA
        return self.level_at(self.options.sigma) + deviation * random.normal(count)

    def signal_share(self, level: Tensor) -> Tensor:
        return torch.sigmoid(-2 * level / self._LEVELS_PER_LOG_SIGMA)

    def level_at(self, sigma: float) -> float:
        return self._LEVELS_PER_LOG_SIGMA * math.log(sigma)


class NoNoise(pdiff.Schedule):
    """No diffusion: the denoiser gets a blank patch, and so learns to be a plain predictor."""

    name = "none"

    @property
    def prediction(self) -> Prediction:
        return "sample"

    def draw(self, random: pdiff.Random, count: int) -> Tensor:
        return torch.zeros_like(random.normal(count))

    def signal_share(self, level: Tensor) -> Tensor:
        return torch.zeros_like(level)

    def level_at(self, sigma: float) -> float:
        return 0.0

    def noisy(self, clean: Tensor, noise: Tensor, level: Tensor) -> Tensor:
        return torch.zeros_like(clean)
