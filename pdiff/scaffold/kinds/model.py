from collections.abc import Collection

import torch

import pdiff


class Example(pdiff.Model):
    """Predicts the target frame from the history with one convolution."""

    name = "example"

    def __init__(self, options: pdiff.Options, setup: pdiff.Setup) -> None:
        super().__init__(options, setup)
        self.predict = torch.nn.Conv2d(setup.history * setup.channels, setup.channels, 5, padding=2)

    def losses(self, clips: pdiff.Clips) -> dict[str, torch.Tensor]:
        return {"prediction": self.errors(clips, ["error"])["error"].mean()}

    def errors(self, clips: pdiff.Clips, wanted: Collection[str]) -> dict[str, torch.Tensor]:
        frames = clips.frames()
        estimate = self.predict(frames[:, :-1].flatten(1, 2))
        return {"error": (estimate - frames[:, -1]).square().mean(1)}
