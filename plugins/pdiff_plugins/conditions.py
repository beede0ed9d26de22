"""Conditions: what a denoiser is told of the history, and of a patch's place."""

from collections.abc import Sequence
from typing import Literal

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

import pdiff
from pdiff_plugins.blocks import Block, DownPath, doubled, head, regroup, require_halvings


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


class Position(pdiff.Condition):
    """A learned vector for each place in each camera's view, interpolated from a coarse grid."""

    steps = slice(0, 0)

    class Options(pdiff.Options):
        spacing: PositiveInt = 32
        """Frame pixels between the grid's points."""
        columns: bool = True
        """Tell columns apart. Rows alone are enough for perspective."""
        width: PositiveInt = 32
        """The length of a vector."""

    def __init__(self, options: Options, setup: pdiff.Setup) -> None:
        super().__init__(options, setup)
        self.rows = setup.height // options.spacing + 2
        self.columns = setup.width // options.spacing + 2
        # Zeros, so that a place where nothing was ever seen is judged like the average place.
        points = setup.cameras * self.rows * self.columns
        self.vectors = nn.Parameter(torch.zeros(points, options.width))

    def forward(self, patches: pdiff.Patches) -> pdiff.Guidance:
        camera, top, left = patches.places
        middle = self.setup.patch / 2
        y = (top + middle) / self.options.spacing
        x = (left + middle) / self.options.spacing
        if not self.options.columns:
            x = torch.zeros_like(x)
        first = (camera * self.rows + y.long()) * self.columns + x.long()
        top_left, top_right, bottom_left, bottom_right = (
            self.vectors.index_select(0, first + offset)
            for offset in (0, 1, self.columns, self.columns + 1)
        )
        right = (x - x.floor())[:, None]
        down = (y - y.floor())[:, None]
        upper = top_left.lerp(top_right, right)
        lower = bottom_left.lerp(bottom_right, right)
        return pdiff.Guidance(embedding=upper.lerp(lower, down))


class Decoder(nn.Module):
    """Rebuilds a patch from the memory's output, with no skips. It gives each level's features."""

    def __init__(self, channels: int, widths: Sequence[int], attention: Sequence[int]) -> None:
        super().__init__()
        inputs = [*widths[1:], channels]
        self.blocks = nn.ModuleList(
            Block(inputs[level], widths[level], 0, level in attention)
            for level in reversed(range(len(widths)))
        )

    def forward(self, recalled: Tensor) -> list[Tensor]:
        features: list[Tensor] = []
        for block in self.blocks:
            features.append(block(doubled(features[-1]) if features else recalled))
        return features


class AppearanceEncoder(pdiff.Condition):
    """Encodes the first frame into skips and, through a memory, a semantic vector (Eq. 7 to 9)."""

    steps = slice(0, 1)
    has_error_map = True

    class Options(pdiff.Options):
        widths: tuple[PositiveInt, ...] = Field((64, 128, 128, 256), min_length=1)
        """Channels at each level, finest first."""
        attention: tuple[NonNegativeInt, ...] = (2,)
        """The decoder's levels that have self-attention, counted from 0."""
        groups: PositiveInt | None = None
        """Groups in each normalisation. Null is 32, or 4 in layers narrower than 64."""
        memory: pdiff.Choice[pdiff.Memory] = pdiff.choose("patch")
        """Filters the encoder's output."""
        skips: Literal["encoder", "decoder", "both", "none"] = "encoder"
        """Whose feature maps are added to the denoiser's skips."""
        reconstruction_weight: NonNegativeFloat = 0.1
        """λ₁ of Eq. 11."""

    def __init__(self, options: Options, setup: pdiff.Setup) -> None:
        super().__init__(options, setup)
        widths = options.widths
        size = (setup.patch or setup.height, setup.patch or setup.width)
        require_halvings(size, len(widths) - 1, self.name)
        self.encoder = DownPath(setup.channels, widths, 0, ())
        self.memory = options.memory.build(setup, widths[-1])
        self.semantic = head(self.memory.out_channels, 4 * widths[0], kernel=1)
        self.decoder = Decoder(self.memory.out_channels, widths, options.attention)
        self.head = head(widths[0], setup.channels)
        regroup(self, options.groups)

    def forward(self, patches: pdiff.Patches) -> pdiff.Guidance:
        frame = patches.values[:, 0]
        encoded = self.encoder(frame)
        recall = self.memory(encoded[-1], patches.places)
        skips = encoded if self.options.skips in ("encoder", "both") else []
        loss = residual = None
        decoder_skips = self.options.skips in ("decoder", "both")
        # The decoder is a twentieth of the work, so it runs only when something reads it.
        if decoder_skips or self.training or patches.scored:
            decoded = self.decoder(recall.features)
            if decoder_skips:
                skips = skips + decoded
            rebuilt = self.head(decoded[-1]).float()
            loss = self.options.reconstruction_weight * functional.mse_loss(rebuilt, frame)
            if recall.loss is not None:
                loss = loss + recall.loss
            residual = (rebuilt.clamp(-1, 1) - frame) / 2
        semantic = self.semantic(recall.features).mean((2, 3))
        return pdiff.Guidance(skips=tuple(skips), embedding=semantic, loss=loss, residual=residual)


class Features(pdiff.Condition):
    """An extractor's features of the history, as input channels."""

    class Options(pdiff.Options):
        source: pdiff.Choice[pdiff.Extractor]
        """The extractor, which is shared with every other part that chooses the same."""
        last: PositiveInt = 1
        """How many of the newest frames."""

    def __init__(self, options: Options, setup: pdiff.Setup) -> None:
        super().__init__(options, setup)
        self.source = options.source.build(setup)
        self.span, self.steps = self.source.span, slice(-options.last, None)

    def prepare(self, window: pdiff.Window) -> Tensor:
        return window.read(self.source)
