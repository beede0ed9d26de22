"""Samplers: from a denoiser to an estimate of the target."""

import inspect
from typing import Any

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

import pdiff

_ALL_NOISE = 1000.0
"""A ratio of noise to signal that leaves nothing of the target."""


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


class Diffusers(DDIM):
    """Predicts the target from pure noise with any of diffusers' schedulers for a β schedule."""

    class Options(DDIM.Options):
        scheduler: str = "DPMSolverMultistepScheduler"
        """The name of a class in diffusers."""
        settings: dict[str, bool | int | float | str] = {}
        """More arguments for it, such as `solver_order`."""

    def __init__(self, options: Options, setup: pdiff.Setup, schedule: pdiff.Schedule) -> None:
        super().__init__(options, setup, schedule)
        blank = torch.zeros(1, 1, 2, 2)
        try:
            self._run(lambda noisy, _: noisy, blank)
        except pdiff.RecipeError:
            raise
        except Exception as error:
            raise pdiff.RecipeError(f"{options.scheduler} can't run as set: {error}") from error

    def scheduler(self) -> Any:
        from diffusers import schedulers

        name, settings = self.options.scheduler, self.options.settings
        offered = [known for known in dir(schedulers) if known.endswith("Scheduler")]
        if name not in offered:
            raise pdiff.RecipeError(f"unknown scheduler '{name}'. {pdiff.suggest(name, offered)}")
        scheduler = getattr(schedulers, name)
        arguments = set(inspect.signature(scheduler).parameters)
        if not arguments >= set(self.config):
            raise pdiff.RecipeError(f"{name} can't follow the schedule '{self.schedule.name}'")
        free = arguments - set(self.config)
        for key in set(settings) - free:
            raise pdiff.RecipeError(f"{name} has no setting '{key}'. {pdiff.suggest(key, free)}")
        unclipped = {"clip_sample": False} if "clip_sample" in arguments else {}
        return scheduler(**self.config, **unclipped | settings)

    def sample(self, predict: pdiff.Predict, observed: Tensor, random: pdiff.Random) -> Tensor:
        # Some schedulers add noise of their own. A generator for each frame keeps batches alike.
        noise, seeds = random.normal(*observed.shape[1:]), random.integers(2**24).tolist()
        return self._run(predict, noise, [torch.Generator().manual_seed(seed) for seed in seeds])

    def _run(self, predict: pdiff.Predict, noise: Tensor, generators: Any = None) -> Tensor:
        scheduler = self.scheduler()
        scheduler.set_timesteps(self.options.steps)
        is_random = "generator" in inspect.signature(scheduler.step).parameters
        extras = {"generator": generators or torch.Generator()} if is_random else {}
        estimate = noise * scheduler.init_noise_sigma
        for timestep in scheduler.timesteps:
            output = predict(scheduler.scale_model_input(estimate, timestep), float(timestep))
            estimate = scheduler.step(output, timestep, estimate, **extras).prev_sample
        return estimate


class Direct(pdiff.Sampler):
    """Predicts the target in one pass from its conditions alone. It suits the schedule `none`."""

    def __init__(self, options: Any, setup: pdiff.Setup, schedule: pdiff.Schedule) -> None:
        super().__init__(options, setup, schedule)
        if schedule.prediction == "epsilon":
            raise pdiff.RecipeError(f"'{self.name}' can't use a schedule that predicts noise")

    def sample(self, predict: pdiff.Predict, observed: Tensor, random: pdiff.Random) -> Tensor:
        blank, level = torch.zeros_like(observed), self.schedule.level_at(_ALL_NOISE)
        return self.schedule.clean(blank, predict(blank, level), blank.new_full((1,), level))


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
