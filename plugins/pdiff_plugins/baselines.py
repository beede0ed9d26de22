"""Untrained baselines, which any trained model should beat."""

from collections.abc import Collection

from torch import Tensor

import pdiff


class FrameDifference(pdiff.Model):
    """Predicts that nothing changes: the squared difference from the frame before, in [0, 1]."""

    def errors(self, clips: pdiff.Clips, wanted: Collection[str]) -> dict[str, Tensor]:
        before, target = clips.frames(slice(-2, None)).unbind(1)
        return {"error": ((target - before) / 2).square().mean(1)}


class FlowSpeed(pdiff.Model):
    """The speed of the flow into the target frame, in pixels a frame."""

    class Options(pdiff.Options):
        flow: pdiff.Choice[pdiff.Condition] = pdiff.choose("dis-flow")
        """Any flow condition."""

    def __init__(self, options: Options, setup: pdiff.Setup) -> None:
        super().__init__(options, setup)
        self.flow = options.flow.build(setup)
        if (self.flow.span, self.flow.shape[0]) != (2, 2):
            raise pdiff.RecipeError(f"flow: '{self.flow.name}' is not a flow condition")

    def errors(self, clips: pdiff.Clips, wanted: Collection[str]) -> dict[str, Tensor]:
        return {"error": clips.latest(self.flow)[:, 0].square().sum(1).sqrt()}
