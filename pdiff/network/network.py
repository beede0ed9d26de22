"""Everything in a recipe that has weights."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from pdiff.core.clips import Clips, Reel
from pdiff.core.condition import Condition
from pdiff.core.interfaces import Denoiser, Model
from pdiff.core.part import Part, Setup
from pdiff.core.registry import registry
from pdiff.errors import RecipeError, suggest
from pdiff.footage import Preparation
from pdiff.network.cameras import Cameras
from pdiff.recipes.schema import Recipe, Term

P = TypeVar("P", bound=Part)


class Network(nn.Module):
    """A recipe's models, sized for the prepared footage. Calling it gives their losses."""

    def __init__(self, recipe: Recipe, preparation: Preparation, cameras: int = 1) -> None:
        super().__init__()
        self.recipe, self.preparation = recipe, preparation
        self.setup = Setup(
            preparation.channels,
            preparation.height,
            preparation.width,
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

    def reel(self, pixels: Tensor, elapsed: Tensor) -> Reel:
        """Prepared frames (F, H, W, C), on this network's device."""
        device = self.cameras.backgrounds.device
        pixels = pixels.to(device, non_blocking=True).permute(0, 3, 1, 2).contiguous()
        elapsed = elapsed.to(device, torch.float32, non_blocking=True)
        return Reel(pixels, elapsed, self.cameras.match(pixels), self.cameras.backgrounds)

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
