"""Samplers: from a denoiser to an estimate of the target."""

from typing import Any

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

import pdiff


class DDIM(pdiff.Sampler):
    """Predicts the target from pure noise in a few deterministic steps (Eq. 15)."""

    class Options(pdiff.Options):
        steps: PositiveInt = 5
        """Denoiser passes for a frame."""

    def __init__(self, options: Options, setup: pdiff.Setup, schedule: pdiff.Schedule) -> None:
        super().__init__(options, setup, schedule)
        config = schedule.diffusers_config()
        if config is None:
            raise pdiff.RecipeError(f"'{self.name}' can't use the schedule '{schedule.name}'")
        if options.steps > config["num_train_timesteps"]:
            raise pdiff.RecipeError(f"'{self.name}' has more steps than its schedule")
        self.config = config

    def scheduler(self) -> Any:
        from diffusers import DDIMScheduler

        return DDIMScheduler(**self.config, clip_sample=False)

    def sample(self, predict: pdiff.Predict, observed: Tensor, random: pdiff.Random) -> Tensor:
        scheduler = self.scheduler()
        scheduler.set_timesteps(self.options.steps)
        estimate = random.normal(*observed.shape[1:])
        # Python ints, because a tensor would make the scheduler wait for the GPU.
        for timestep in scheduler.timesteps.tolist():
            estimate = scheduler.step(predict(estimate, timestep), timestep, estimate).prev_sample
        return estimate


class Denoise(pdiff.Sampler):
    """Denoises the observed target in one pass. What is normal survives, and the rest does not."""

    class Options(pdiff.Options):
        sigma: PositiveFloat = 0.5
        """The ratio of noise to signal that the denoiser is told of."""
        noise: NonNegativeFloat = 1
        """How much of that noise is really added."""

    def sample(self, predict: pdiff.Predict, observed: Tensor, random: pdiff.Random) -> Tensor:
        level = self.schedule.level_at(self.options.sigma)
        levels = observed.new_full((1,), level)
        amount = self.options.noise
        noise = amount * random.normal(*observed.shape[1:]) if amount else observed.new_zeros(())
        noisy = self.schedule.noisy(observed, noise, levels)
        return self.schedule.clean(noisy, predict(noisy, level), levels)
