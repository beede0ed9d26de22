"""A recipe built into modules."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from pdiff.core.clips import Clips, FrameBuffer
from pdiff.core.interfaces import Condition, Denoiser, Model
from pdiff.core.registry import registry
from pdiff.core.signals import Part, Setup, to_grey
from pdiff.errors import RecipeError, suggest
from pdiff.recipes.schema import FootageSettings, Recipe, Term
from pdiff.video.frames import Preprocessing
from pdiff.video.source import VideoInfo


class Cameras(nn.Module):
    """Each camera's empty scene, and which of its pixels count towards the score."""

    backgrounds: Tensor
    watched: Tensor

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        count, size = setup.cameras, (setup.height, setup.width)
        self.register_buffer("backgrounds", torch.zeros(count, setup.channels, *size).byte())
        self.register_buffer("watched", torch.ones(count, *size, dtype=torch.bool))

    def match(self, pixels: Tensor) -> Tensor:
        """The camera that each frame of (F, C, H, W) looks most like."""
        if len(self.backgrounds) == 1:
            return pixels.new_zeros(len(pixels), dtype=torch.long)
        return (outlines(pixels) @ outlines(self.backgrounds).T).argmax(1)


def outlines(pixels: Tensor) -> Tensor:
    """A unit vector of each frame's coarse structure, which light and passers-by barely change."""
    small = functional.avg_pool2d(to_grey(pixels[..., ::2, ::2].float()), 4).log1p()
    detail = small - functional.avg_pool2d(small, 5, 1, 2, count_include_pad=False)
    return functional.normalize((detail * 10).tanh().flatten(1))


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


P = TypeVar("P", bound=Part)


class Ensemble(nn.Module):
    """A recipe's models, sized for the prepared footage. Calling it gives their losses."""

    def __init__(self, recipe: Recipe, preprocessing: Preprocessing, cameras: int = 1) -> None:
        super().__init__()
        self.recipe, self.preprocessing = recipe, preprocessing
        self.setup = Setup(
            preprocessing.channels,
            preprocessing.height,
            preprocessing.width,
            recipe.footage.history,
            cameras,
        )
        self.cameras = Cameras(self.setup)
        self.models = {name: self._build(name) for name in recipe.models}
        self.members = nn.ModuleList(self.models.values())
        self.terms = self._terms()

    def forward(self, clips: Clips) -> dict[str, Tensor]:
        return {
            f"{name}/{term}": loss
            for name, model in self.models.items()
            for term, loss in model.losses(clips).items()
        }

    def buffer(self, pixels: Tensor, elapsed: Tensor) -> FrameBuffer:
        """Prepared frames (F, H, W, C), on this network's device."""
        device = self.cameras.backgrounds.device
        pixels = pixels.to(device, non_blocking=True).permute(0, 3, 1, 2).contiguous()
        elapsed = elapsed.to(device, torch.float32, non_blocking=True)
        return FrameBuffer(pixels, elapsed, self.cameras.match(pixels), self.cameras.backgrounds)

    def parts(self, interface: type[P]) -> Iterator[P]:
        """Every part of one interface. A part comes after those inside it."""
        return (m for m in reversed(list(self.modules())) if isinstance(m, interface))

    def learned_stages(self) -> list[Part]:
        """The denoisers and conditions that hold a network, where nearly all the time goes."""
        stages = [*self.parts(Denoiser), *self.parts(Condition)]
        return [stage for stage in stages if any(p.requires_grad for p in stage.parameters())]

    def compile_stages(self) -> None:
        for stage in self.learned_stages():
            stage.compile()

    def fit(self, sample: Sequence[Clips]) -> None:
        with torch.no_grad():
            for part in self.parts(Part):
                part.fit(sample)

    def use_channels_last(self) -> None:
        """Store convolutions in the layout that CPUs and tensor cores are quickest in."""
        for module in self.modules():
            if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
                module.weight.data = module.weight.data.to(memory_format=torch.channels_last)

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: p for name, p in self.named_parameters() if p.requires_grad}

    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.trainable().values())

    def plugins(self) -> dict[str, list[str]]:
        """The components in use, by the package or file that supplies them."""
        found: dict[str, set[str]] = {}
        for part in self.parts(Part):
            if any(entry.component is type(part) for entry in registry().entries):
                found.setdefault(registry().origin(type(part)), set()).add(
                    f"{part.kind}/{part.name}"
                )
        return {origin: sorted(names) for origin, names in sorted(found.items())}

    def _build(self, name: str) -> Model:
        try:
            return self.recipe.models[name].build(self.setup)
        except RecipeError as error:
            raise RecipeError(f"models.{name}: {error}") from error

    def _terms(self) -> dict[str, Term]:
        """The terms that count, each with its model named."""
        given = self.recipe.score.terms or {n: Term(map=m.maps[0]) for n, m in self.models.items()}
        terms = {
            name: term.model_copy(update={"model": term.model or name})
            for name, term in given.items()
            if term.weight
        }
        for name, term in terms.items():
            if term.map not in (maps := self.models[str(term.model)].maps):
                raise RecipeError(
                    f"score.terms.{name}.map: the model '{term.model}' has no map '{term.map}'. "
                    + suggest(term.map, maps)
                )
        return terms
