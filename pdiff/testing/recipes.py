"""Holding every component of a recipe to its contract, as the recipe uses it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from pdiff.core.interfaces import Denoiser, Sampler
from pdiff.core.postprocessing import PostProcessor
from pdiff.core.registry import Choice
from pdiff.core.signals import Part, Setup
from pdiff.model.ensemble import TYPICAL_FOOTAGE, Ensemble, preprocessing_for
from pdiff.recipes.schema import Recipe
from pdiff.testing.checks import check_choice
from pdiff.testing.harness import ContractError

_SMALL_SIDE = 64


def check_recipe(recipe: Recipe) -> None:
    """Raise `ContractError` if `check` would for any of a recipe's components.

    Each is tried with its options and its patch, in colour and in grey if the recipe may get both.
    """
    footage = [TYPICAL_FOOTAGE, TYPICAL_FOOTAGE._replace(colour=False)]
    for preprocessing in dict.fromkeys(preprocessing_for(recipe.footage, [f]) for f in footage):
        ensemble = Ensemble(recipe, preprocessing)
        parts = ensemble.parts(Part)
        side = max(_SMALL_SIDE, *(part.setup.patch for part in parts))
        for part in _distinct(parts, recipe):
            choice, setup = Choice(type(part), part.options), part.setup
            context = _context(part, ensemble)
            # Whole frames would take minutes. They have the last word on a part that fails.
            small = replace(setup, height=min(setup.height, side), width=min(setup.width, side))
            try:
                check_choice(choice, [small], context=context)
            except ContractError:
                if small == setup:
                    raise
                check_choice(choice, [setup], context=context)


def _distinct(parts: list[Part], recipe: Recipe) -> Iterator[Part]:
    """Those that the recipe chose, innermost first, so that a fault is blamed on its own part."""
    chosen = {choice.component for choice in recipe.choices()}
    seen: list[tuple[type, Any, Setup]] = []
    for part in parts:
        if type(part) in chosen and (use := (type(part), part.options, part.setup)) not in seen:
            seen.append(use)
            yield part


def _context(part: Part, ensemble: Ensemble) -> Any:
    """What a part was built with, where its options may depend on that."""
    if isinstance(part, Denoiser):
        return part.wiring
    if isinstance(part, Sampler):
        return Choice(type(part.schedule), part.schedule.options)
    if isinstance(part, PostProcessor):
        return {name: model.maps for name, model in ensemble.models.items()}
    return None
