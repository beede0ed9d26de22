"""The layers of a DDPM U-Net, which MA-PDM's three networks share.

diffusers' `ResnetBlock2D` and `Attention` give the same values, but take two seconds to import,
are no quicker, and use CUDA's own group normalisation.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from pdiff import RecipeError


def sinusoids(level: Tensor, width: int) -> Tensor:
    """Sines, then cosines, at frequencies from 1 down to 1/10,000."""
    half = width // 2
    exponents = torch.arange(half, device=level.device) / (half - 1)
    angles = level.float()[:, None] * torch.exp(-math.log(10_000) * exponents)
    return torch.cat([angles.sin(), angles.cos()], dim=1)


class GroupNorm(nn.GroupNorm):
    """CUDA's own kernel copies half-precision, channels-last features twice. This one doesn't."""

    def forward(self, features: Tensor) -> Tensor:
        if features.is_cuda and features.dtype != torch.float32:
            return self.from_moments(features)
        return super().forward(features)

    def from_moments(self, features: Tensor) -> Tensor:
        count, channels, height, width = features.shape
        means = features.mean((2, 3), dtype=torch.float32)
        squares = torch.linalg.vector_norm(features, dim=(2, 3), dtype=torch.float32).square()
        mean = means.view(count, self.num_groups, -1).mean(2, keepdim=True)
        square = squares.view(count, self.num_groups, -1).mean(2, keepdim=True)
        variance = (square / (height * width) - mean.square()).clamp(min=0)
        scale = (variance + self.eps).rsqrt() * self.weight.view(self.num_groups, -1)
        shift = self.bias.view(self.num_groups, -1) - mean * scale
        shift = shift.view(count, channels, 1, 1).to(features.dtype)
        scale = scale.view(count, channels, 1, 1).to(features.dtype)
        return torch.addcmul(shift, features, scale)


def group_norm(channels: int) -> nn.GroupNorm:
    """32 groups, or fewer in narrow layers: a group of one channel would erase its mean."""
    return GroupNorm(math.gcd(channels, 32 if channels >= 64 else 4), channels, eps=1e-6)


def regroup(network: nn.Module, groups: int | None) -> None:
    """Give every normalisation this many groups, however narrow its layer."""
    if groups is None:
        return
    for module in network.modules():
        if isinstance(module, nn.GroupNorm):
            if module.num_channels % groups:
                raise RecipeError(f"{groups} groups don't divide a width of {module.num_channels}")
            module.num_groups = groups


def head(channels: int, out_channels: int, kernel: int = 3) -> nn.Sequential:
    convolution = nn.Conv2d(channels, out_channels, kernel, padding=kernel // 2)
    return nn.Sequential(group_norm(channels), nn.SiLU(), convolution)


def zeroed(layer: nn.Linear | nn.Conv2d) -> nn.Module:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def require_halvings(size: Sequence[int], halvings: int, owner: str) -> None:
    if any(side % 2**halvings for side in size):
        raise RecipeError(f"'{owner}' needs sides that divide by {2**halvings}, not {tuple(size)}")


class Attention(nn.Module):
    """Single-head self-attention over positions, with a residual."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = group_norm(channels)
        self.q = nn.Linear(channels, channels)
        self.k = nn.Linear(channels, channels)
        self.v = nn.Linear(channels, channels)
        self.out = nn.Linear(channels, channels)

    def forward(self, features: Tensor) -> Tensor:
        tokens = to_tokens(self.norm(features))
        mixed = functional.scaled_dot_product_attention(
            self.q(tokens), self.k(tokens), self.v(tokens)
        )
        return features + from_tokens(self.out(mixed), features)


def to_tokens(features: Tensor) -> Tensor:
    """(N, C, h, w) as one head's (N, 1, h·w, C)."""
    return features.flatten(2).transpose(1, 2)[:, None]


def from_tokens(tokens: Tensor, like: Tensor) -> Tensor:
    return tokens[:, 0].transpose(1, 2).unflatten(2, like.shape[2:])


class Block(nn.Module):
    """A residual block, scaled and shifted by an embedding (Eq. 10), then perhaps attention."""

    def __init__(self, channels: int, out_channels: int, embedding: int, attention: bool) -> None:
        super().__init__()
        self.norm1 = group_norm(channels)
        self.conv1 = nn.Conv2d(channels, out_channels, 3, padding=1)
        self.modulation = nn.Linear(embedding, 2 * out_channels) if embedding else None
        self.norm2 = group_norm(out_channels)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, padding=1)
        same = channels == out_channels
        self.shortcut = nn.Identity() if same else nn.Conv2d(channels, out_channels, 1)
        self.attention = Attention(out_channels) if attention else nn.Identity()

    def forward(self, features: Tensor, embedding: Tensor | None = None) -> Tensor:
        hidden = self.norm2(self.conv1(functional.silu(self.norm1(features))))
        if self.modulation is not None and embedding is not None:
            scale, shift = self.modulation(functional.silu(embedding))[..., None, None].chunk(2, 1)
            hidden = torch.addcmul(shift, hidden, 1 + scale)
        return self.attention(self.shortcut(features) + self.conv2(functional.silu(hidden)))


class DownPath(nn.Module):
    """A stem, then a block at each level with pooling between. It gives every feature map."""

    def __init__(
        self, channels: int, widths: Sequence[int], embedding: int, attention: Sequence[int]
    ) -> None:
        super().__init__()
        self.stem = nn.Conv2d(channels, widths[0], 3, padding=1)
        self.blocks = nn.ModuleList(
            Block(widths[max(level - 1, 0)], width, embedding, level in attention)
            for level, width in enumerate(widths)
        )

    @staticmethod
    def shapes(widths: Sequence[int], size: Sequence[int]) -> list[tuple[int, ...]]:
        """The (K, h, w) of each feature map: for each level, its input and its output."""
        return [
            (widths[max(source, 0)], size[0] >> level, size[1] >> level)
            for level in range(len(widths))
            for source in (level - 1, level)
        ]

    def forward(self, image: Tensor, embedding: Tensor | None = None) -> list[Tensor]:
        features = [self.stem(image)]
        for level, block in enumerate(self.blocks):
            if level > 0:
                features.append(functional.avg_pool2d(features[-1], 2))
            features.append(block(features[-1], embedding))
        return features


def doubled(features: Tensor) -> Tensor:
    """Nearest-neighbour upsampling by two."""
    return functional.interpolate(features, scale_factor=2.0, mode="nearest")
