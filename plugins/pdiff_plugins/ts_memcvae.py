"""TS-MemCVAE (Zhang, Fang and Zhuang, Proc. SPIE 12506), rebuilt from the paper's prose."""

from collections.abc import Callable, Collection, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

import pdiff
from pdiff_plugins.blocks import require_halvings


class PrototypeMemory(pdiff.Memory):
    """A few unit-length items. Each position reads a mix of them, which is joined to its query."""

    name = "prototype"

    class Options(pdiff.Options):
        items: int = Field(10, ge=2)
        """How many prototypes. They are learned by gradient, and stay fixed while scoring."""
        compactness: NonNegativeFloat = 0.15
        """λ_c, the weight of a query's squared distance to its nearest item."""
        separateness: NonNegativeFloat = 0.15
        """λ_d, the weight of the hinge on nearest minus second-nearest distance."""
        margin: NonNegativeFloat = 1
        """The hinge's margin."""

    def __init__(self, options: Options, setup: pdiff.Setup, channels: int) -> None:
        super().__init__(options, setup, channels)
        self.out_channels = 2 * channels
        self.items = nn.Parameter(functional.normalize(torch.randn(options.items, channels)))

    def forward(self, features: Tensor, places: pdiff.Places) -> pdiff.Recall:
        # Distances between near unit vectors vanish in half precision.
        with torch.autocast(features.device.type, enabled=False):
            queries = functional.normalize(features.float().movedim(1, -1), dim=-1)
            items = functional.normalize(self.items)
            similarity = queries @ items.T
            weights = similarity.softmax(-1)
            read = weights @ items
        self.record("weights", weights.movedim(-1, 1))
        squared = (2 - 2 * similarity.topk(2).values).clamp(min=1e-8)
        nearest, second = squared.sqrt().unbind(-1)
        hinge = (nearest - second + self.options.margin).relu()
        distance = squared[..., 0]
        loss = self.options.compactness * distance.mean() + self.options.separateness * hinge.mean()
        return pdiff.Recall(torch.cat([queries, read], -1).movedim(-1, 1), loss, distance)


def _with_norm(convolution: nn.Conv2d | nn.ConvTranspose2d) -> nn.Sequential:
    return nn.Sequential(convolution, nn.BatchNorm2d(convolution.out_channels), nn.ReLU())


def _conv(channels: int, out_channels: int) -> nn.Sequential:
    return _with_norm(nn.Conv2d(channels, out_channels, 3, padding=1, bias=False))


def _downsample(channels: int, out_channels: int) -> nn.Sequential:
    return _with_norm(nn.Conv2d(channels, out_channels, 3, stride=2, padding=1, bias=False))


def _upsample(channels: int, out_channels: int) -> nn.Sequential:
    return _with_norm(
        nn.ConvTranspose2d(channels, out_channels, 4, stride=2, padding=1, bias=False)
    )


class Encoder(nn.Module):
    """Gives each level's features, finest first."""

    def __init__(self, channels: int, widths: Sequence[int]) -> None:
        super().__init__()
        coarser = (nn.Sequential(_downsample(a, b), _conv(b, b)) for a, b in pairwise(widths))
        self.levels = nn.ModuleList([_conv(channels, widths[0]), *coarser])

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
        self.memories = nn.ModuleDict()
        self.ups = nn.ModuleList()
        self.fusions = nn.ModuleList()
        for depth, (width, finer) in enumerate(pairwise(reversed(widths))):
            if depth in depths:
                self.memories[str(depth)] = built = memory(width)
                width = built.out_channels
            self.ups.append(_upsample(width, finer))
            has_skip = depth < len(widths) - 2
            self.fusions.append(_conv(2 * finer if has_skip else finer, finer))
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
            if skips:
                hidden = torch.cat([hidden, skips.pop()], 1)
            hidden = fuse(hidden)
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
            _conv(latent + (widths[-1] if flow else 0), widths[-1]),
            *(nn.Sequential(_upsample(a, b), _conv(b, b)) for a, b in pairwise(reversed(widths))),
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
            prior = Gaussian.of(self.prior(motion))
            code = torch.cat([code, motion], 1)
        return self.decoder(code).float(), posterior.divergence_from(prior)


class Outputs(NamedTuple):
    original: Tensor
    """What the autoencoder was given."""
    rebuilt: Tensor
    recalls: list[pdiff.Recall]
    target: Tensor
    predicted: Tensor
    divergence: Tensor


class TSMemCVAE(pdiff.Model):
    """Rebuilds the history through memories, then predicts the next frame from that and flow."""

    name = "ts-memcvae"

    class Options(pdiff.Options):
        flow: pdiff.Choice[pdiff.Condition] | None = pdiff.choose("dis-flow")
        """The second stream: a condition that gives channels. Null leaves frames alone."""
        reconstructs: Literal["frames", "flow"] = "frames"
        """Which stream goes through the autoencoder."""
        widths: tuple[PositiveInt, ...] = Field((32, 64, 128, 256), min_length=2)
        """Channels at each level, finest first."""
        cvae_widths: tuple[PositiveInt, ...] | None = Field(None, min_length=2)
        """The predictor's own levels. It has no skips, so fewer are sharper. Null is `widths`."""
        latent: PositiveInt = 64
        """Channels of z, which is a map at the predictor's coarsest level."""
        memory: pdiff.Choice[pdiff.Memory] = pdiff.choose("prototype")
        """The kind of each memory."""
        memory_depths: tuple[NonNegativeInt, ...] = (0, 1, 2)
        """Where the memories are: 0 is the bottleneck, and 1 the decoder's next level."""
        autoencoder_weight: NonNegativeFloat = 0.4
        """λ_m."""
        cvae_weight: NonNegativeFloat = 0.6
        """λ_t."""
        kl_weight: NonNegativeFloat = 1
        """Multiplies the KL divergence, which is averaged over the elements of z.

        It stands for the variance of a pixel's error. Near 1, z carries nothing of the frames.
        """

    def __init__(self, options: Options, setup: pdiff.Setup) -> None:
        super().__init__(options, setup)
        halvings = len(options.widths) - 1
        cvae_widths = options.cvae_widths or options.widths
        deepest = max(halvings, len(cvae_widths) - 1)
        require_halvings((setup.height, setup.width), deepest, self.name)
        if max(options.memory_depths, default=0) >= halvings:
            raise pdiff.RecipeError(f"memory_depths must be under {halvings} with these widths")
        self.flow = options.flow.build(setup) if options.flow else None
        frames = setup.history * setup.channels
        flow = self.flow.declaration.channels if self.flow else 0
        if not flow and (self.flow or options.reconstructs == "flow"):
            raise pdiff.RecipeError("flow: give a condition that has channels, such as dis-flow")
        self.autoencoder = MultiMemAE(
            flow if options.reconstructs == "flow" else frames,
            options.widths,
            options.memory_depths,
            lambda channels: options.memory.build(setup, channels),
        )
        self.cvae = TwoStreamCVAE(frames, flow, setup.channels, cvae_widths, options.latent)

    @property
    def maps(self) -> tuple[str, ...]:
        if self.autoencoder.memories:
            return ("error", "reconstruction", "memory")
        return ("error", "reconstruction")

    def losses(self, clips: pdiff.Clips) -> dict[str, Tensor]:
        out = self._run(clips)
        options = self.options
        autoencoder = {"reconstruction": functional.mse_loss(out.rebuilt, out.original)}
        if memory := [recall.loss for recall in out.recalls if recall.loss is not None]:
            autoencoder["memory"] = torch.stack(memory).sum()
        cvae = {
            "kl": options.kl_weight * out.divergence,
            "prediction": functional.mse_loss(out.predicted, out.target),
            "gradient": gradient_difference(out.predicted, out.target),
        }
        return {
            **{name: options.autoencoder_weight * loss for name, loss in autoencoder.items()},
            **{name: options.cvae_weight * loss for name, loss in cvae.items()},
        }

    def errors(self, clips: pdiff.Clips, wanted: Collection[str]) -> dict[str, Tensor]:
        out = self._run(clips)
        self.record("target", out.target[0])
        self.record("estimate", out.predicted[0])
        self.record("reconstruction", out.rebuilt[0])
        maps = {
            "error": (out.predicted - out.target).square().mean(1),
            "reconstruction": (out.rebuilt - out.original).square().mean(1),
            "memory": torch.zeros_like(out.target[:, 0]),
        }
        for recall in out.recalls:
            if recall.distance is not None:
                distance = functional.interpolate(recall.distance[:, None], out.target.shape[2:])
                maps["memory"] += distance[:, 0]
        return {name: maps[name] for name in self.maps}

    def _run(self, clips: pdiff.Clips) -> Outputs:
        frames = clips.frames()
        history, target = frames[:, :-1].flatten(1, 2), frames[:, -1]
        flow = self.flow.guide(clips, None).channels if self.flow else None
        if flow is not None and flow.shape[2:] != target.shape[2:]:
            flow = functional.interpolate(flow, target.shape[2:], mode="bilinear")
        origin = torch.zeros_like(clips.cameras)
        places = pdiff.Places(clips.cameras, origin, origin)
        if flow is not None and self.options.reconstructs == "flow":
            original = flow
            rebuilt, recalls = self.autoencoder(flow, places)
            predicted, divergence = self.cvae(history, rebuilt, clips.random)
        else:
            original = history
            rebuilt, recalls = self.autoencoder(history, places)
            predicted, divergence = self.cvae(rebuilt, flow, clips.random)
        return Outputs(original, rebuilt, recalls, target, predicted, divergence)


def gradient_difference(predicted: Tensor, target: Tensor) -> Tensor:
    """The L1 gap between the sizes of the steps between neighbouring pixels, down plus across."""
    down, across = (
        functional.l1_loss(predicted.diff(dim=axis).abs(), target.diff(dim=axis).abs())
        for axis in (2, 3)
    )
    return down + across
