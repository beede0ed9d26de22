"""A recipe built into modules."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from pdiff.core.clips import Clips, FrameBuffer, Run
from pdiff.core.interfaces import Condition, Denoiser, Model
from pdiff.core.registry import blaming, registry
from pdiff.core.signals import Extractor, Origin, Part, Setup, Signal, named_parts, parts_in
from pdiff.errors import ModelError, RecipeError, suggest
from pdiff.model.hardware import use_channels_last
from pdiff.recipes.schema import FootageSettings, Recipe
from pdiff.video.frames import Preprocessing
from pdiff.video.source import Video, VideoInfo, fingerprint_of

P = TypeVar("P", bound=Part)

_MULTIPLE = 16
_SHORTEST = 32
TYPICAL_FOOTAGE = VideoInfo(640, 480, 25.0, 0, colour=True)
"""Stands in where a recipe is built with no footage at hand."""


def preprocessing_for(
    settings: FootageSettings, footage: Sequence[VideoInfo] = (TYPICAL_FOOTAGE,)
) -> Preprocessing:
    """The middle video sets the shape, so that an odd one out is the one refused."""
    aspect = sorted(info.width / info.height for info in footage)[len(footage) // 2]
    width = height = settings.size
    if not settings.stretch:
        shorter = round(settings.size * min(aspect, 1 / aspect) / _MULTIPLE) * _MULTIPLE
        shorter = min(max(shorter, _SHORTEST), settings.size)
        width, height = (width, shorter) if aspect >= 1 else (shorter, height)
    seen_colour = settings.colour == "auto" and any(info.colour for info in footage)
    return Preprocessing(
        width=width,
        height=height,
        channels=3 if settings.colour == "rgb" or seen_colour else 1,
        stretch=settings.stretch,
        fps=settings.fps,
        resize=settings.resize,
        aspect=aspect,
    )


def side_fingerprints(recipe: Recipe, videos: Sequence[Video]) -> dict[Video, str]:
    """A digest of the files that a recipe's parts read for each video, where they read any.

    A file that is missing, or that doesn't fit its video, is refused.
    """
    parts = [choice for choice in recipe.choices() if issubclass(choice.component, Part)]
    found = {}
    for video in videos:
        files: list[Path] = []
        for choice in parts:
            with blaming(choice.component):
                files += choice.component.side_files(choice.options, video)
        if files:
            found[video] = fingerprint_of(list(dict.fromkeys(files)))
    return found


class Ensemble(nn.Module):
    """A recipe's scene, models and post-processor. Calling it gives the models' losses."""

    def __init__(self, recipe: Recipe, preprocessing: Preprocessing, cameras: int = 1) -> None:
        super().__init__()
        self.recipe, self.preprocessing = recipe, preprocessing
        self.setup = Setup(
            channels=preprocessing.channels,
            height=preprocessing.height,
            width=preprocessing.width,
            history=recipe.footage.history,
            cameras=cameras,
            fps=preprocessing.fps,
            settle_seconds=recipe.events.settle_seconds,
        )
        self.scene = recipe.scene.build(self.setup)
        self.models = {name: self._build(name) for name in recipe.models}
        self.members = nn.ModuleList(self.models.values())
        offered = {name: model.maps for name, model in self.models.items()}
        self.postprocessor = recipe.score.build(self.setup, offered)
        self.wanted_maps()
        self.aliases: dict[Signal, Signal] = {}
        """Signals that equal an earlier one, which is computed for both."""
        self.runs_onnx = False

    def forward(self, clips: Clips) -> dict[str, Tensor]:
        return {
            f"{name}/{term}": loss
            for name, model in self.models.items()
            for term, loss in model.losses(clips).items()
        }

    @property
    def device(self) -> torch.device:
        return self.scene.backgrounds.device

    def on_device(self, pixels: Tensor) -> Tensor:
        """Frames (F, H, W, C) as (F, C, H, W)."""
        return pixels.to(self.device, non_blocking=True).permute(0, 3, 1, 2).contiguous()

    def buffer(
        self,
        pixels: Tensor,
        elapsed: Any,
        cameras: Any,
        times: Any,
        runs: list[Run],
        origins: Sequence[Origin] = (),
    ) -> FrameBuffer:
        """Frames from `on_device`, each with its elapsed periods, its camera and its time."""
        return FrameBuffer(
            pixels=pixels,
            elapsed=torch.tensor(np.array(elapsed), dtype=torch.float32).to(self.device),
            cameras=torch.tensor(np.array(cameras), dtype=torch.long).to(self.device),
            times=np.asarray(times, float),
            backgrounds=self.scene.backgrounds,
            runs=runs,
            aliases=self.aliases,
            watched=self.scene.watched,
            origins=origins,
        )

    def parts(self, interface: type[P]) -> list[P]:
        """Every part of one interface. A part comes after those inside it."""
        return [part for part in parts_in(self) if isinstance(part, interface)]

    def named_parts(self) -> dict[str, Part]:
        """The models' parts, each under the first name that it has."""
        names: dict[Part, str] = {}
        for title, model in self.models.items():
            for name, part in named_parts(model, title).items():
                names.setdefault(part, name)
        return {name: part for part, name in names.items()}

    def wanted_maps(self) -> dict[str, set[str]]:
        """The maps that the post-processor reads, by model."""
        offered = [f"{n}.{title}" for n, model in self.models.items() for title in model.maps]
        wanted: dict[str, set[str]] = {}
        for name in self.postprocessor.wanted:
            if name not in offered:
                raise RecipeError(f"score: there is no map '{name}'. {suggest(name, offered)}")
            model, _, title = name.partition(".")
            wanted.setdefault(model, set()).add(title)
        return wanted

    def learned_stages(self) -> list[Part]:
        """The denoisers and conditions that hold a network, where nearly all the time goes."""
        stages = [*self.parts(Denoiser), *self.parts(Condition)]
        return [stage for stage in stages if any(p.requires_grad for p in stage.parameters())]

    def compile_stages(self) -> None:
        for stage in self.learned_stages():
            stage.compile()

    def share_signals(self) -> None:
        """Find the signals of equal type, options and weights. Call it once those are final."""
        distinct: list[Signal] = []
        self.aliases.clear()
        for signal in self.parts(Signal):
            if twin := next((other for other in distinct if _are_equal(signal, other)), None):
                self.aliases[signal] = twin
            else:
                distinct.append(signal)

    def use_channels_last(self) -> None:
        use_channels_last(self)

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: p for name, p in self.named_parameters() if p.requires_grad}

    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.trainable().values())

    def weights(self) -> dict[str, Tensor]:
        """The `state_dict`, with an extractor that several parts share in it only once."""
        repeats = self._repeated_weights()
        return {name: value for name, value in self.state_dict().items() if name not in repeats}

    def load_weights(self, weights: Mapping[str, Tensor], if_not: str) -> None:
        """Load the scene and the models. The post-processor is left as it is."""
        given = {n: value for n, value in weights.items() if not n.startswith("postprocessor.")}
        for name, first in self._repeated_weights().items():
            if first in given:
                given[name] = given[first]
        fill(self, given | self.postprocessor.state_dict(prefix="postprocessor."), if_not)
        self.share_signals()

    def plugins(self) -> dict[str, list[str]]:
        """The components in use, by the package or file that supplies them."""
        registered = {entry.component: entry.origin for entry in registry().entries}
        found: dict[str, set[str]] = {}
        for part in self.parts(Part):
            if origin := registered.get(type(part)):
                found.setdefault(origin, set()).add(f"{part.kind}/{part.name}")
        return {origin: sorted(names) for origin, names in sorted(found.items())}

    def _build(self, name: str) -> Model:
        try:
            return self.recipe.models[name].build(self.setup)
        except RecipeError as error:
            raise RecipeError(f"models.{name}: {error}") from error

    def _repeated_weights(self) -> dict[str, str]:
        """The later names of shared extractors' weights, each with its first name."""
        first_paths: dict[nn.Module, str] = {}
        repeats = {}
        for path, module in self.named_modules(remove_duplicate=False):
            if isinstance(module, Extractor) and first_paths.setdefault(module, path) != path:
                for name in module.state_dict():
                    repeats[f"{path}.{name}"] = f"{first_paths[module]}.{name}"
        return repeats


def fill(module: nn.Module, weights: Mapping[str, Tensor], if_not: str) -> None:
    """Load a whole state. `if_not` opens the message of one that doesn't fit."""
    try:
        module.load_state_dict(weights)
    except RuntimeError as error:
        raise ModelError(f"{if_not}: {str(error).splitlines()[1].strip()[:200]}") from error


def _are_equal(first: Signal, second: Signal) -> bool:
    if type(first) is not type(second) or first.options != second.options or first.is_frames:
        return False
    if any(weight.requires_grad for weight in first.parameters()) or first.shape != second.shape:
        return False
    pairs = zip(first.state_dict().values(), second.state_dict().values(), strict=False)
    return all(torch.equal(*pair) for pair in pairs)
