"""A pretrained backbone's features, and the part of them that normal footage can't explain."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional

import pdiff
from pdiff import Frozen, load_weights, read_weights, require_backbone
from pdiff_plugins.background import PRESENCE
from pdiff_plugins.memories import PrototypeMemory

_FRAMES_FOR_PCA = 32
_BATCHES_TO_REMEMBER, _PATTERNS_TO_CLUSTER = 48, 8000
_LINGER_SECONDS = 10
"""How long a place is still looked at after a thing was there, since it may have left another."""
_DRIFT = 0.12
"""How much further from the memory familiar scenery lies in new footage than in training."""
_CHANGED = 0.5
"""The distance between features of unit length at which a place counts as wholly changed."""


class TimmBackbone(pdiff.Extractor):
    """A frozen timm backbone's features of the whole frame, reduced by PCA.

    It sees the frame in grey and at a standard exposure, and each frame's mean feature is removed.
    So dusk and infrared change the features little.
    """

    name = "timm"
    cached = True
    mixed_precision = True
    axes: Tensor

    class Options(pdiff.Options):
        backbone: str = Field("vit_small_patch14_dinov2.lvd142m", pattern=r"^[\w.-]+$")
        """Any name in `timm.list_models()` whose network has `forward_intermediates`."""
        stage: NonNegativeInt = 7
        """The block or stage whose output is taken. Later ones are neither run nor saved."""
        size: int = Field(252, ge=32, le=2048)
        """The longer side of the backbone's input, in pixels."""
        stride: PositiveInt = 14
        """Input pixels for each feature. The input's sides are rounded to multiples of it."""
        channels: PositiveInt = 128
        """How many principal components are kept."""
        fps: PositiveFloat = 1.6
        """How many frames a second the backbone sees."""
        weights: str | None = None
        """A safetensors or PyTorch file with timm's names. Null downloads the backbone's own."""
        pretrained: bool = True
        """False keeps the random initial weights, as a control."""

    def __init__(self, options: Options, setup: pdiff.Setup) -> None:
        super().__init__(options, setup)
        require_backbone(options.backbone)
        if options.weights and not options.pretrained:
            raise pdiff.RecipeError(f"'{self.name}' is given weights, but pretrained is false")
        cells_a_pixel = options.size / max(setup.height, setup.width) / options.stride
        rows, columns = (max(round(n * cells_a_pixel), 1) for n in (setup.height, setup.width))
        self.input_size = (rows * options.stride, columns * options.stride)
        self.fps = options.fps
        try:
            network = self._create()
            network.prune_intermediate_layers([options.stage], prune_norm=False)
            self.backbone = Frozen(network)
            with torch.no_grad():
                _, width, *grid = self._features(torch.zeros(1, 1, *self.input_size)).shape
        except (AttributeError, AssertionError, IndexError, RuntimeError) as error:
            raise pdiff.RecipeError(
                f"'{options.backbone}' can't give the stage {options.stage} at a stride of "
                f"{options.stride}: {error}"
            ) from error
        self.register_buffer("axes", torch.eye(width)[: options.channels].clone())
        self.shape = (len(self.axes), grid[0], grid[1])

    def fit(self, sample: Sequence[pdiff.Clips]) -> None:
        if self.options.pretrained:
            self._load_weights()
        chosen = _spread(sample, _FRAMES_FOR_PCA)
        stride = math.ceil(sum(map(len, chosen)) / _FRAMES_FOR_PCA)
        frames = torch.cat([clips.frames(slice(-1, None))[:, 0] for clips in chosen])[::stride]
        frames = functional.interpolate(frames, self.input_size, mode="bilinear", antialias=True)
        features = torch.cat([self._features(batch) for batch in frames.split(4)]).movedim(1, 3)
        # What comes and goes counts for more, or the background would take every axis.
        weights = (features - features.mean(0)).norm(dim=3, keepdim=True) + 0.05
        weighted = (features * weights).flatten(0, 2).double().cpu()
        directions = torch.linalg.eigh(weighted.T @ weighted).eigenvectors
        self.axes.copy_(directions.T.flip(0)[: len(self.axes)])

    def forward(self, frames: Tensor) -> Tensor:
        return functional.linear(self._features(frames).movedim(1, 3), self.axes).movedim(3, 1)

    def _features(self, frames: Tensor) -> Tensor:
        grey = pdiff.to_grey(frames)
        deviation, mean = torch.std_mean(grey, dim=(2, 3), keepdim=True)
        standard = ((grey - mean) / (deviation + 0.05)).expand(-1, 3, -1, -1)
        network: Any = self.backbone.network
        (features,) = network.forward_intermediates(
            standard, [self.options.stage], norm=True, stop_early=True, intermediates_only=True
        )
        features = functional.normalize(features.float(), dim=1)
        return features - features.mean((2, 3), keepdim=True)

    def _load_weights(self) -> None:
        network, file = self.backbone.network, self.options.weights
        weights = read_weights(self.name, file, lambda: self._create(pretrained=True).state_dict())
        if file and weights.keys() >= dict(network.named_parameters()).keys():
            # Again through timm, which fits a transformer's table of positions to the input.
            source = {"file": str(Path(file).expanduser())}
            with suppress(RuntimeError):  # If the shapes differ, `load_weights` says which.
                weights = self._create(pretrained=True, pretrained_cfg_overlay=source).state_dict()
        load_weights(network, weights, self.options.backbone)

    def _create(self, **settings: Any) -> Any:
        import timm

        name = self.options.backbone
        config = timm.get_pretrained_cfg(name) or timm.get_pretrained_cfg(name.split(".")[0])
        if config and config.fixed_input_size:
            settings["img_size"] = self.input_size
        return timm.create_model(name, num_classes=0, **settings)


@dataclass
class _Watch:
    """What one stream remembers of each place."""

    time: float = 0.0
    usual: Tensor | None = None
    """Its features while no thing is there."""
    visited: Tensor | None = None
    """1 while a thing is there, which then falls to 0."""


class FeatureResidual(pdiff.Target):
    """A backbone's features, minus the nearest match in a memory of normal patterns.

    It is zero except where a thing is or lately was, so the scenery raises nothing in any light.
    In a light that makes even the scenery unfamiliar, things are so too, and it shrinks to match.
    """

    familiar: Tensor
    """The longest that a frame's median residual may be, in a light that is known."""

    class Options(pdiff.Options):
        features: pdiff.Choice[pdiff.Extractor] = pdiff.choose("timm")
        """Gives features of about unit length."""
        memory: pdiff.Choice[pdiff.Memory] = pdiff.choose("prototypes")
        """`prototypes`, or `none` to diffuse the features themselves."""
        background: pdiff.Choice[pdiff.Extractor] = pdiff.choose("running-background")
        """Finds the foreground."""

    def __init__(self, options: Options, setup: pdiff.Setup) -> None:
        super().__init__(options, setup)
        self.features = options.features.build(setup)
        self.background = options.background.build(setup)
        self.shape, self.fps = self.features.shape, self.features.fps
        self.input_size = self.features.input_size
        self.memory = options.memory.build(setup, self.shape[0])
        self.register_buffer("familiar", torch.ones(()))
        if any(weight.requires_grad for weight in self.memory.parameters()):
            raise pdiff.RecipeError(f"'{self.name}' can't train the memory '{self.memory.name}'")

    def fit(self, sample: Sequence[pdiff.Clips]) -> None:
        if not isinstance(self.memory, PrototypeMemory):
            return
        batches = _spread(sample, _BATCHES_TO_REMEMBER)
        count = _PATTERNS_TO_CLUSTER // len(batches)
        patterns = []
        for clips in batches:
            features = clips.latest(self.features)[:, 0].movedim(1, 3).flatten(0, 2)
            # Mostly things, since there is far more background and it varies far less.
            covered = self._covered(clips.latest(self.background)[:, 0]).flatten()
            totals = (covered + 0.2 * covered.mean() + 1e-4).cumsum(0)
            marks = (torch.arange(count, device=totals.device) + 0.5) / count * totals[-1]
            patterns.append(features[torch.searchsorted(totals, marks)])
        self.memory.remember(torch.cat(patterns))
        residuals = (self._residual(c.latest(self.features)[:, 0], c.cameras) for c in batches)
        self.familiar.copy_(torch.cat([*map(_median_length, residuals)]).quantile(0.95) + _DRIFT)

    def initial_state(self) -> _Watch:
        return _Watch()

    def prepare(self, window: pdiff.Window) -> Tensor:
        features = window.read(self.features)
        covered = self._covered(window.read(self.background))
        steps = zip(features, covered, window.times, strict=True)
        interest = torch.stack([_interest(*step, window.state) for step in steps])
        if isinstance(self.memory, PrototypeMemory):
            features = self._residual(features, window.cameras)
            interest *= (self.familiar / _median_length(features)).clamp(max=1).view(-1, 1, 1, 1)
        # A usual residual is about half a unit long, and so each channel's variance is about 1.
        return features * interest * (2 * math.sqrt(self.shape[0]))

    def _residual(self, features: Tensor, cameras: Tensor) -> Tensor:
        origin = torch.zeros_like(cameras)
        return features - self.memory(features, pdiff.Places(cameras, origin, origin)).features

    def _covered(self, things: Tensor) -> Tensor:
        """(N, 1, h, w) on the features' grid: 1 where things cover a quarter of a cell."""
        return (4 * functional.adaptive_avg_pool2d(things[:, PRESENCE], self.shape[1:])).clamp(
            max=1
        )


def _interest(features: Tensor, covered: Tensor, time: float, watch: _Watch) -> Tensor:
    """(1, h, w), from 0 to 1: where a thing is, or where one was and the look has changed."""
    if watch.usual is None or watch.visited is None:
        watch.usual, watch.visited, watch.time = features, covered, time
    passed = min(abs(time - watch.time) / _LINGER_SECONDS, 1)
    changed = ((features - watch.usual).norm(dim=0, keepdim=True) / _CHANGED).clamp(max=1)
    watch.time = time
    watch.visited = covered.maximum(watch.visited - passed)
    watch.usual = watch.usual.lerp(features, passed * (1 - covered))
    return covered.maximum((2 * watch.visited).clamp(max=1) * changed)


def _median_length(vectors: Tensor) -> Tensor:
    """(N,), over the places of each of (N, K, h, w)."""
    return vectors.norm(dim=1).flatten(1).median(1).values


def _spread(sample: Sequence[pdiff.Clips], most: int) -> Sequence[pdiff.Clips]:
    return sample[:: math.ceil(len(sample) / most)]
