"""Samplers: from a denoiser to an estimate of the target."""

import inspect
from typing import Any

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

import pdiff

_ALL_NOISE = 1000.0
"""A ratio of noise to signal that leaves nothing of the target."""
_TOLERANCE = 0.1
"""The mean error that a scheduler may leave with a perfect denoiser, on a scale of -1 to 1."""


class DDIM(pdiff.Sampler):
    """Predicts the target from pure noise in a few deterministic steps (Eq. 15)."""

    class Options(pdiff.Options):
        steps: PositiveInt = 5
        """Denoiser passes for a frame. A schedule that predicts noise needs two or more."""

    def __init__(self, options: Options, setup: pdiff.Setup, schedule: pdiff.Schedule) -> None:
        super().__init__(options, setup, schedule)
        config = schedule.diffusers_config()
        if config is None:
            raise pdiff.RecipeError(f"'{self.name}' can't use the schedule '{schedule.name}'")
        if options.steps > config["num_train_timesteps"]:
            raise pdiff.RecipeError(f"'{self.name}' has more steps than its schedule")
        if options.steps == 1 and schedule.prediction == "epsilon":
            # The target is then a tiny difference of two noises, and the network's error swamps it.
            raise pdiff.RecipeError(
                f"'{self.name}' can't find the target in one step of a schedule that predicts "
                "noise. Take 2 or more steps, or train with prediction: v_prediction."
            )
        self.config = config
        # The usual spacing puts a lone step at timestep 0, where the input is taken to be clean.
        self.spacing = {"timestep_spacing": "trailing"} if options.steps == 1 else {}

    def scheduler(self) -> Any:
        from diffusers import DDIMScheduler

        return DDIMScheduler(**self.config, **self.spacing, clip_sample=False)

    def sample(self, predict: pdiff.Predict, observed: Tensor, random: pdiff.Random) -> Tensor:
        scheduler = self.scheduler()
        scheduler.set_timesteps(self.options.steps)
        estimate = random.normal(*observed.shape[1:])
        # Python ints, because a tensor would make the scheduler wait for the GPU.
        for timestep in scheduler.timesteps.tolist():
            estimate = scheduler.step(predict(estimate, timestep), timestep, estimate).prev_sample
        return estimate


class Diffusers(DDIM):
    """Predicts the target from pure noise with any diffusers scheduler. It needs a β schedule."""

    class Options(DDIM.Options):
        scheduler: str = "DPMSolverMultistepScheduler"
        """The name of a class in diffusers."""
        settings: dict[str, bool | int | float | str] = {}
        """More arguments for it, such as `solver_order`."""

    def __init__(self, options: Options, setup: pdiff.Setup, schedule: pdiff.Schedule) -> None:
        super().__init__(options, setup, schedule)
        try:
            self._require_denoising()
        except pdiff.RecipeError:
            raise
        except Exception as error:
            raise pdiff.RecipeError(f"{options.scheduler} can't run as set: {error}") from error

    def scheduler(self) -> Any:
        from diffusers import schedulers

        name = self.options.scheduler
        offered = [known for known in dir(schedulers) if known.endswith("Scheduler")]
        if name not in offered:
            raise pdiff.RecipeError(f"unknown scheduler '{name}'. {pdiff.suggest(name, offered)}")
        scheduler = getattr(schedulers, name)
        arguments = set(inspect.signature(scheduler).parameters)
        if not arguments >= set(self.config):
            raise pdiff.RecipeError(f"{name} can't follow the schedule '{self.schedule.name}'")
        free = arguments - set(self.config)
        if unknown := sorted(set(self.options.settings) - free):
            advice = pdiff.suggest(unknown[0], free)
            raise pdiff.RecipeError(f"{name} has no setting '{unknown[0]}'. {advice}")
        defaults = {"clip_sample": False, **self.spacing}
        settings = {key: value for key, value in defaults.items() if key in arguments}
        return scheduler(**self.config, **(settings | self.options.settings))

    def sample(self, predict: pdiff.Predict, observed: Tensor, random: pdiff.Random) -> Tensor:
        noise = random.normal(*observed.shape[1:])
        # Some schedulers add noise of their own. A generator for each frame keeps batches alike.
        seeds = random.integers(2**24).tolist()
        return self._run(predict, noise, [torch.Generator().manual_seed(seed) for seed in seeds])

    def _require_denoising(self) -> None:
        """Try it with a perfect denoiser. Some run backwards, or follow another noise schedule."""
        picture = torch.linspace(-1, 1, 64).view(1, 1, 8, 8)
        levels = []

        def perfect(noisy: Tensor, level: float) -> Tensor:
            levels.append(level)
            timestep = torch.tensor([level])
            share = self.schedule.signal_share(timestep)
            noise = (noisy - share.sqrt() * picture) / (1 - share).sqrt()
            return self.schedule.goal(picture, noise, timestep)

        generator = torch.Generator().manual_seed(0)
        estimate = self._run(perfect, torch.randn(picture.shape, generator=generator), [generator])
        starts_from_noise = levels[0] >= self.config["num_train_timesteps"] // 2 - 1
        if not (starts_from_noise and (estimate - picture).abs().mean() < _TOLERANCE):
            raise pdiff.RecipeError(
                f"{self.options.scheduler} does not lead from noise to a picture with these "
                "steps and settings."
            )

    def _run(
        self, predict: pdiff.Predict, noise: Tensor, generators: list[torch.Generator]
    ) -> Tensor:
        scheduler = self.scheduler()
        scheduler.set_timesteps(self.options.steps)
        is_random = "generator" in inspect.signature(scheduler.step).parameters
        extras = {"generator": generators} if is_random else {}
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
        blank = torch.zeros_like(observed)
        level = self.schedule.level_at(_ALL_NOISE)
        return self.schedule.clean(blank, predict(blank, level), blank.new_full((1,), level))


class Denoise(pdiff.Sampler):
    """Denoises the observed target in one pass, which changes it little if it is normal."""

    class Options(pdiff.Options):
        sigma: PositiveFloat = 0.5
        """The noise level that the denoiser is told, as the ratio of noise to signal."""
        noise: NonNegativeFloat = 1
        """The fraction of that noise that is really added. With 0, the denoiser gets the clean
        target."""

    def sample(self, predict: pdiff.Predict, observed: Tensor, random: pdiff.Random) -> Tensor:
        level = self.schedule.level_at(self.options.sigma)
        levels = observed.new_full((1,), level)
        amount = self.options.noise
        noise = amount * random.normal(*observed.shape[1:]) if amount else observed.new_zeros(())
        noisy = self.schedule.noisy(observed, noise, levels)
        return self.schedule.clean(noisy, predict(noisy, level), levels)
