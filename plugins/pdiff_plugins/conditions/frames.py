"""Conditions that hand the denoiser the history's pixels."""

from pydantic import PositiveFloat, PositiveInt

import pdiff


class RawFrames(pdiff.Condition):
    """The history's frames, as input channels."""

    class Options(pdiff.Options):
        last: PositiveInt | None = None
        """How many of the newest frames. Null takes them all."""
        grey: bool = False
        """Keep brightness alone."""

    def __init__(self, options: Options, setup: pdiff.Setup) -> None:
        super().__init__(options, setup)
        self.steps = slice(-(options.last or setup.history), None)

    def forward(self, patches: pdiff.Patches) -> pdiff.Guidance:
        frames = pdiff.to_grey(patches.values) if self.options.grey else patches.values
        return pdiff.Guidance(channels=frames.flatten(1, 2))


class TemporalDifference(pdiff.Condition):
    """Each history frame minus the one before, as input channels (Eq. 3)."""

    class Options(pdiff.Options):
        last: PositiveInt | None = None
        """How many of the newest differences. Null takes them all."""
        grey: bool = False
        """Keep brightness alone."""
        scale: PositiveFloat = 1
        """Divides the differences."""

    def __init__(self, options: Options, setup: pdiff.Setup) -> None:
        super().__init__(options, setup)
        if setup.history < 2:
            raise pdiff.RecipeError(f"'{self.name}' needs footage.history of 2 or more")
        self.steps = slice(-1 - (options.last or setup.history), None)

    def forward(self, patches: pdiff.Patches) -> pdiff.Guidance:
        frames = pdiff.to_grey(patches.values) if self.options.grey else patches.values
        divisor = self.options.scale * patches.elapsed[:, 1:, None, None, None].sqrt()
        return pdiff.Guidance(channels=frames.diff(dim=1).div_(divisor).flatten(1, 2))
