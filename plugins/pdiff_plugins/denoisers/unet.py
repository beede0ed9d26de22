"""MA-PDM's noise estimation network."""

from collections.abc import Sequence

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn

import pdiff
from pdiff_plugins.blocks import (
    Block,
    DownPath,
    doubled,
    head,
    regroup,
    require_halvings,
    sinusoids,
)


class UNet(pdiff.Denoiser):
    """The paper's U-Net: one block a level going down, two going up, and concatenated skips."""

    name = "unet"

    class Options(pdiff.Options):
        widths: tuple[PositiveInt, ...] = Field((64, 128, 128, 256), min_length=1)
        """Channels at each level, finest first."""
        attention: tuple[NonNegativeInt, ...] = (2,)
        """The levels that have self-attention, counted from 0."""
        groups: PositiveInt | None = None
        """Groups in each normalisation. Null is 32, or 4 in layers narrower than 64."""

    def __init__(self, options: Options, setup: pdiff.Setup, wiring: pdiff.Wiring) -> None:
        super().__init__(options, setup, wiring)
        widths, embedding = options.widths, 4 * options.widths[0]
        require_halvings(wiring.size, len(widths) - 1, self.name)
        skips = DownPath.shapes(widths, wiring.size)
        self.intake = pdiff.Intake(wiring, embedding, skips)
        self.sinusoids = widths[0] // 2 * 2
        self.embed = nn.Sequential(
            nn.Linear(self.sinusoids, embedding), nn.SiLU(), nn.Linear(embedding, embedding)
        )
        self.down = DownPath(self.intake.channels, widths, embedding, options.attention)
        channels = widths[-1]
        self.middle = nn.ModuleList(
            Block(channels, channels, embedding, attention) for attention in (True, False)
        )
        self.up = nn.ModuleList()
        for index, skip in reversed(list(enumerate(skips))):
            level = index // 2
            attention = level in options.attention
            self.up.append(Block(channels + skip[0], widths[level], embedding, attention))
            channels = widths[level]
        self.head = head(channels, wiring.channels)
        regroup(self, options.groups)

    def forward(self, noisy: Tensor, level: Tensor, guidance: Sequence[pdiff.Guidance]) -> Tensor:
        embedding = self.intake.embedding(self.embed(sinusoids(level, self.sinusoids)), guidance)
        features = self.down(self.intake.input(noisy, guidance), embedding)
        hidden = features[-1]
        for block in self.middle:
            hidden = block(hidden, embedding)
        skips = self.intake.skips(features, guidance)
        for block, skip in zip(self.up, reversed(skips), strict=True):
            if hidden.shape[2] < skip.shape[2]:
                hidden = doubled(hidden)
            hidden = block(torch.cat([hidden, skip], dim=1), embedding)
        return self.head(hidden)
