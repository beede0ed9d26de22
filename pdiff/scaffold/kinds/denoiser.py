from collections.abc import Sequence

import torch

import pdiff


class Example(pdiff.Denoiser):
    """Two convolutions, which take any conditions."""

    name = "example"

    class Options(pdiff.Options):
        width: int = 32
        """Hidden channels."""

    def __init__(self, options: Options, setup: pdiff.Setup, wiring: pdiff.Wiring) -> None:
        super().__init__(options, setup, wiring)
        width = options.width
        self.intake = pdiff.Intake(wiring, embedding=width, skips=[(width, *wiring.size)])
        self.embed = torch.nn.Linear(1, width)
        self.entry = torch.nn.Conv2d(self.intake.channels, width, 5, padding=2)
        self.head = torch.nn.Conv2d(width, wiring.channels, 3, padding=1)

    def forward(
        self, noisy: torch.Tensor, level: torch.Tensor, guidance: Sequence[pdiff.Guidance]
    ) -> torch.Tensor:
        embedding = self.intake.embedding(self.embed(level[:, None].asinh()), guidance)
        (hidden,) = self.intake.skips([self.entry(self.intake.input(noisy, guidance))], guidance)
        return self.head((hidden + embedding[..., None, None]).relu())
