"""TS-MemCVAE's losses and error maps."""

from collections.abc import Collection
from typing import Literal, NamedTuple

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor
from torch.nn import functional

import pdiff
from pdiff_plugins.blocks import require_halvings
from pdiff_plugins.ts_memcvae.networks import MultiMemAE, TwoStreamCVAE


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
        latent: PositiveInt = 64
        """Channels of z, which is a map at the coarsest level."""
        memory: pdiff.Choice[pdiff.Memory] = pdiff.choose("prototype")
        """The kind of each memory."""
        memory_depths: tuple[NonNegativeInt, ...] = (0, 1, 2)
        """Where the memories are: 0 is the bottleneck, and 1 the decoder's next level."""
        autoencoder_weight: NonNegativeFloat = 0.4
        """λ_m."""
        cvae_weight: NonNegativeFloat = 0.6
        """λ_t."""
        kl_weight: NonNegativeFloat = 1
        """Multiplies the KL divergence, which is averaged over the elements of z."""

    def __init__(self, options: Options, setup: pdiff.Setup) -> None:
        super().__init__(options, setup)
        halvings = len(options.widths) - 1
        require_halvings((setup.height, setup.width), halvings, self.name)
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
        self.cvae = TwoStreamCVAE(frames, flow, setup.channels, options.widths, options.latent)

    @property
    def maps(self) -> tuple[str, ...]:
        return ("error", "reconstruction", *(["memory"] if self.autoencoder.memories else []))

    def losses(self, clips: pdiff.Clips) -> dict[str, Tensor]:
        out, options = self._run(clips), self.options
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
        original = flow if flow is not None and self.options.reconstructs == "flow" else history
        rebuilt, recalls = self.autoencoder(original, pdiff.Places(clips.cameras, origin, origin))
        streams = (rebuilt, flow) if original is history else (history, rebuilt)
        return Outputs(original, rebuilt, recalls, target, *self.cvae(*streams, clips.random))


def gradient_difference(predicted: Tensor, target: Tensor) -> Tensor:
    """The L1 gap between the sizes of the steps between neighbouring pixels, down plus across."""
    down, across = (
        functional.l1_loss(predicted.diff(dim=axis).abs(), target.diff(dim=axis).abs())
        for axis in (2, 3)
    )
    return down + across
