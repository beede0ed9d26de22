"""Denoisers: MA-PDM's U-Net, and small ones that train in a minute on a CPU."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

import pdiff
from pdiff_plugins.blocks import (
    Block,
    DownPath,
    doubled,
    head,
    regroup,
    require_halvings,
    sinusoids,
    zeroed,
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
        widths = options.widths
        embedding = 4 * widths[0]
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


class _Pointwise(nn.Conv2d):
    """A 1×1 convolution as a matrix product, which a CPU needs to build no kernel for."""

    def __init__(self, channels: int, out_channels: int) -> None:
        super().__init__(channels, out_channels, 1)

    def forward(self, features: Tensor) -> Tensor:
        mixed = functional.linear(features.movedim(1, 3), self.weight.flatten(1), self.bias)
        return mixed.movedim(3, 1)


class _Embedding(nn.Module):
    """The noise level and the conditions' embeddings, as one vector."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.level = nn.Linear(2, width)
        self.mix = nn.Linear(width, width)

    def forward(
        self, level: Tensor, intake: pdiff.Intake, guidance: Sequence[pdiff.Guidance]
    ) -> Tensor:
        # Schedules' levels run to a few units or to a thousand, and this suits both.
        scaled = (level[:, None] * level.new_tensor([1 / 8, 1 / 500])).tanh()
        return functional.silu(self.mix(intake.embedding(self.level(scaled), guidance)))


class _Block(nn.Module):
    """A residual block with no normalisation, which starts as the identity."""

    def __init__(self, channels: int, embedding: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channels, channels, 3, padding=1)
        self.modulation = nn.Linear(embedding, 2 * channels)
        self.conv2 = zeroed(_Pointwise(channels, channels))

    def forward(self, features: Tensor, embedding: Tensor) -> Tensor:
        scale, shift = self.modulation(embedding)[..., None, None].chunk(2, dim=1)
        hidden = shift.addcmul(self.conv1(features), 1 + scale)
        return self.conv2(functional.silu(hidden, inplace=True)).add_(features)


class CompactUNet(pdiff.Denoiser):
    """A U-Net that first folds blocks of pixels into channels, with added skips."""

    name = "compact-unet"

    class Options(pdiff.Options):
        widths: tuple[PositiveInt, ...] = Field((32, 48), min_length=1)
        """Channels at each level, finest first."""
        fold: PositiveInt = 4
        """The side of the blocks of pixels that become channels."""
        embedding: PositiveInt = 32
        """The width of the embedding."""

    def __init__(self, options: Options, setup: pdiff.Setup, wiring: pdiff.Wiring) -> None:
        super().__init__(options, setup, wiring)
        widths, fold, embedding = options.widths, options.fold, options.embedding
        if any(side % fold for side in wiring.size):
            raise pdiff.RecipeError(f"'{self.name}' needs sides that divide by its fold, {fold}")
        height, width = (side // fold for side in wiring.size)
        require_halvings((height, width), len(widths) - 1, self.name)
        skips = [(k, height >> level, width >> level) for level, k in enumerate(widths)]
        self.intake = pdiff.Intake(wiring, embedding, skips)
        self.embed = _Embedding(embedding)
        inputs = [self.intake.channels, *widths]
        self.entries = nn.ModuleList()
        for level, channels in enumerate(widths):
            stride = fold if level == 0 else 2
            self.entries.append(nn.Conv2d(inputs[level], channels, stride, stride))
        self.down = nn.ModuleList(_Block(channels, embedding) for channels in widths)
        coarse_to_fine = list(pairwise(reversed(widths)))
        self.exits = nn.ModuleList(_Pointwise(coarse, fine) for coarse, fine in coarse_to_fine)
        self.up = nn.ModuleList(_Block(fine, embedding) for _, fine in coarse_to_fine)
        self.head = zeroed(_Pointwise(widths[0], wiring.channels * fold**2))
        self.gain = zeroed(nn.Linear(embedding, 1))

    def forward(self, noisy: Tensor, level: Tensor, guidance: Sequence[pdiff.Guidance]) -> Tensor:
        embedding = self.embed(level, self.intake, guidance)
        hidden = self.intake.input(noisy, guidance)
        features = []
        for enter, block in zip(self.entries, self.down, strict=True):
            hidden = block(enter(hidden), embedding)
            features.append(hidden)
        *skips, hidden = self.intake.skips(features, guidance)
        for leave, block, skip in zip(self.exits, self.up, reversed(skips), strict=True):
            hidden = block(doubled(leave(hidden)).add_(skip), embedding)
        unfolded = functional.pixel_shuffle(self.head(hidden), self.options.fold)
        # The folded layers are too narrow to carry the noise itself through.
        return unfolded.addcmul(self.gain(embedding)[..., None, None], noisy)


class MLP(pdiff.Denoiser):
    """A residual MLP over a whole small patch, such as one flow vector."""

    class Options(pdiff.Options):
        width: PositiveInt = 64
        """Units in a layer."""
        depth: PositiveInt = 2
        """Residual layers."""
        embedding: PositiveInt = 32
        """The width of the embedding."""

    def __init__(self, options: Options, setup: pdiff.Setup, wiring: pdiff.Wiring) -> None:
        super().__init__(options, setup, wiring)
        width = options.width
        area = math.prod(wiring.size)
        self.intake = pdiff.Intake(wiring, options.embedding, [(width, 1, 1)])
        self.embed = _Embedding(options.embedding)
        self.entry = nn.Linear(self.intake.channels * area, width)
        self.modulation = nn.Linear(options.embedding, 2 * width)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(options.depth))
        self.head = zeroed(nn.Linear(width, wiring.channels * area))
        self.gain = zeroed(nn.Linear(width, 1))

    def forward(self, noisy: Tensor, level: Tensor, guidance: Sequence[pdiff.Guidance]) -> Tensor:
        scale, shift = self.modulation(self.embed(level, self.intake, guidance)).chunk(2, dim=1)
        hidden = shift.addcmul(self.entry(self.intake.input(noisy, guidance).flatten(1)), 1 + scale)
        hidden = self.intake.skips([hidden[..., None, None]], guidance)[0].flatten(1)
        for layer in self.layers:
            hidden = layer(functional.silu(hidden)).add_(hidden)
        hidden = functional.silu(hidden)
        return self.head(hidden).view_as(noisy) + self.gain(hidden)[..., None, None] * noisy
