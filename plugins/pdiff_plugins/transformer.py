"""A diffusion transformer, after DiT (Peebles and Xie, ICCV 2023)."""

from collections.abc import Sequence
from typing import Self

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn import functional

import pdiff
from pdiff_plugins.blocks import sinusoids, zeroed


def _modulated(tokens: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return torch.addcmul(shift, functional.layer_norm(tokens, tokens.shape[2:]), 1 + scale)


class _Block(nn.Module):
    """Attention and a perceptron, with adaLN-Zero, so that it starts as the identity."""

    def __init__(self, width: int, heads: int, expansion: int) -> None:
        super().__init__()
        self.heads = heads
        self.modulation = zeroed(nn.Linear(width, 6 * width))
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        inner = expansion * width
        self.mlp = nn.Sequential(nn.Linear(width, inner), nn.GELU("tanh"), nn.Linear(inner, width))

    def forward(self, tokens: Tensor, embedding: Tensor) -> Tensor:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(embedding).chunk(6, 2)
        qkv = self.qkv(_modulated(tokens, shift, scale)).unflatten(2, (3, self.heads, -1))
        mixed = functional.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4).unbind())
        tokens = tokens + gate * self.out(mixed.transpose(1, 2).flatten(2))
        return tokens + mlp_gate * self.mlp(_modulated(tokens, mlp_shift, mlp_scale))


class Transformer(pdiff.Denoiser):
    """A diffusion transformer. Conditions join its input, its tokens and its adaptive norms."""

    class Options(pdiff.Options):
        width: int = Field(192, ge=4, multiple_of=2)
        """The length of a token."""
        depth: PositiveInt = 6
        """Blocks."""
        heads: PositiveInt = 3
        """Attention heads, which must divide the width."""
        fold: PositiveInt = 4
        """The side of the block of the target's pixels that becomes a token."""
        expansion: PositiveInt = 4
        """How many times wider each block's MLP is."""

        @model_validator(mode="after")
        def _heads_divide_the_width(self) -> Self:
            if self.width % self.heads:
                raise ValueError(f"{self.heads} heads don't divide a width of {self.width}")
            return self

    def __init__(self, options: Options, setup: pdiff.Setup, wiring: pdiff.Wiring) -> None:
        super().__init__(options, setup, wiring)
        width, fold = options.width, options.fold
        if any(side % fold for side in wiring.size):
            raise pdiff.RecipeError(f"'{self.name}' needs sides that divide by its fold, {fold}")
        self.grid = rows, columns = (wiring.size[0] // fold, wiring.size[1] // fold)
        self.intake = pdiff.Intake(wiring, width, [(width, rows, columns)])
        self.embed = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))
        self.entry = nn.Conv2d(self.intake.channels, width, fold, fold)
        self.positions = nn.Parameter(0.02 * torch.randn(rows * columns, width))
        self.blocks = nn.ModuleList(
            _Block(width, options.heads, options.expansion) for _ in range(options.depth)
        )
        self.modulation = zeroed(nn.Linear(width, 2 * width))
        self.head = zeroed(nn.Linear(width, wiring.channels * fold**2))

    def forward(self, noisy: Tensor, level: Tensor, guidance: Sequence[pdiff.Guidance]) -> Tensor:
        own = self.embed(sinusoids(level, self.options.width))
        embedding = functional.silu(self.intake.embedding(own, guidance))[:, None]
        (features,) = self.intake.skips([self.entry(self.intake.input(noisy, guidance))], guidance)
        tokens = features.flatten(2).transpose(1, 2) + self.positions
        for block in self.blocks:
            tokens = block(tokens, embedding)
        folded = self.head(_modulated(tokens, *self.modulation(embedding).chunk(2, 2)))
        return functional.pixel_shuffle(folded.mT.unflatten(2, self.grid), self.options.fold)
