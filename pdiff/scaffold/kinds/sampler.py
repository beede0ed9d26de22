import torch

import pdiff


class Example(pdiff.Sampler):
    """Adds noise to the observed target and denoises it, at falling levels."""

    name = "example"

    class Options(pdiff.Options):
        sigmas: tuple[float, ...] = (1.0, 0.5)
        """The ratio of noise to signal in each pass."""

    def sample(
        self, predict: pdiff.Predict, observed: torch.Tensor, random: pdiff.Random
    ) -> torch.Tensor:
        estimate = observed
        for level in map(self.schedule.level_at, self.options.sigmas):
            levels = observed.new_full((1,), level)
            noisy = self.schedule.noisy(estimate, random.normal(*observed.shape[1:]), levels)
            estimate = self.schedule.clean(noisy, predict(noisy, level), levels)
        return estimate
