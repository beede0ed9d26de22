"""TS-MemCVAE's two networks."""

from collections.abc import Callable, Collection, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

import pdiff


def unit(convolution: nn.Conv2d | nn.ConvTranspose2d) -> nn.Sequential:
    return nn.Sequential(convolution, nn.BatchNorm2d(convolution.out_channels), nn.ReLU())


def keep(channels: int, out_channels: int) -> nn.Sequential:
    return unit(nn.Conv2d(channels, out_channels, 3, padding=1, bias=False))


def down(channels: int, out_channels: int) -> nn.Sequential:
    return unit(nn.Conv2d(channels, out_channels, 3, stride=2, padding=1, bias=False))


def up(channels: int, out_channels: int) -> nn.Sequential:
    return unit(nn.ConvTranspose2d(channels, out_channels, 4, stride=2, padding=1, bias=False))


class Encoder(nn.Module):
    """Gives each level's features, finest first."""

    def __init__(self, channels: int, widths: Sequence[int]) -> None:
        super().__init__()
        coarser = (nn.Sequential(down(a, b), keep(b, b)) for a, b in pairwise(widths))
        self.levels = nn.ModuleList([keep(channels, widths[0]), *coarser])

    def forward(self, image: Tensor) -> list[Tensor]:
        features = [image]
        for level in self.levels:
            features.append(level(features[-1]))
        return features[1:]


class MultiMemAE(nn.Module):
    """An autoencoder with memories at some depths of its decoder. Depth 0 is the bottleneck."""

    def __init__(
        self,
        channels: int,
        widths: Sequence[int],
        depths: Collection[int],
        memory: Callable[[int], pdiff.Memory],
    ) -> None:
        super().__init__()
        self.encoder = Encoder(channels, widths)
        self.memories, self.ups, self.fusions = nn.ModuleDict(), nn.ModuleList(), nn.ModuleList()
        for depth, (width, finer) in enumerate(pairwise(reversed(widths))):
            if depth in depths:
                self.memories[str(depth)] = built = memory(width)
                width = built.out_channels
            self.ups.append(up(width, finer))
            self.fusions.append(keep(finer if depth == len(widths) - 2 else 2 * finer, finer))
        self.head = nn.Conv2d(widths[0], channels, 3, padding=1)

    def forward(self, image: Tensor, places: pdiff.Places) -> tuple[Tensor, list[pdiff.Recall]]:
        # The full-resolution features are left out: as a skip they would bypass every memory.
        _, *skips, hidden = self.encoder(image)
        recalls = []
        for depth, (enlarge, fuse) in enumerate(zip(self.ups, self.fusions, strict=True)):
            if str(depth) in self.memories:
                recalls.append(self.memories[str(depth)](hidden, places))
                hidden = recalls[-1].features
            hidden = enlarge(hidden)
            hidden = fuse(torch.cat([hidden, skips.pop()], 1) if skips else hidden)
        return self.head(hidden).float(), recalls


class Gaussian(NamedTuple):
    mean: Tensor
    log_variance: Tensor

    @classmethod
    def of(cls, both: Tensor) -> "Gaussian":
        return cls(*both.float().chunk(2, dim=1))

    def sample(self, random: pdiff.Random) -> Tensor:
        return self.mean + (self.log_variance / 2).exp() * random.normal(*self.mean.shape[1:])

    def divergence_from(self, prior: "Gaussian") -> Tensor:
        """KL(self ‖ prior), averaged over elements."""
        log_ratio = self.log_variance - prior.log_variance
        shift = (self.mean - prior.mean).square() / prior.log_variance.exp()
        return (log_ratio.exp() + shift - 1 - log_ratio).mean() / 2


class TwoStreamCVAE(nn.Module):
    """Predicts the next frame. The posterior sees frames and flow, and the prior flow alone."""

    def __init__(
        self, frames: int, flow: int, out_channels: int, widths: Sequence[int], latent: int
    ) -> None:
        """`frames` and `flow` count channels. With no flow, the prior is the standard normal."""
        super().__init__()
        self.encoder = Encoder(frames + flow, widths)
        self.posterior = nn.Conv2d(widths[-1], 2 * latent, 1)
        if flow:
            self.flow_encoder = Encoder(flow, widths)
            self.prior = nn.Conv2d(widths[-1], 2 * latent, 1)
        self.decoder = nn.Sequential(
            keep(latent + (widths[-1] if flow else 0), widths[-1]),
            *(nn.Sequential(up(a, b), keep(b, b)) for a, b in pairwise(reversed(widths))),
            nn.Conv2d(widths[0], out_channels, 3, padding=1),
        )

    def forward(
        self, frames: Tensor, flow: Tensor | None, random: pdiff.Random
    ) -> tuple[Tensor, Tensor]:
        """The predicted frame, and the KL divergence."""
        seen = frames if flow is None else torch.cat([frames, flow], 1)
        posterior = Gaussian.of(self.posterior(self.encoder(seen)[-1]))
        code = posterior.sample(random) if self.training else posterior.mean
        if flow is None:
            prior = Gaussian(torch.zeros_like(code), torch.zeros_like(code))
        else:
            motion = self.flow_encoder(flow)[-1]
            prior, code = Gaussian.of(self.prior(motion)), torch.cat([code, motion], 1)
        return self.decoder(code).float(), posterior.divergence_from(prior)
