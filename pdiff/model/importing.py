"""Turning other projects' checkpoints into model folders."""

import pickle
from abc import abstractmethod
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pdiff.core.component import Component
from pdiff.core.interfaces import Model
from pdiff.core.registry import registry
from pdiff.errors import ModelError, RecipeError
from pdiff.model.ensemble import Ensemble, fill, preprocessing_for
from pdiff.model.io import ModelMetadata, require_vacant, save_model
from pdiff.recipes.schema import Recipe


class Importer(Component):
    """Reads one project's checkpoints, as `torch.load` gives them."""

    kind = "importer"

    @abstractmethod
    def recognises(self, checkpoint: Mapping[str, Any]) -> bool:
        """Whether the checkpoint is this project's."""

    @abstractmethod
    def recipe(self, checkpoint: Mapping[str, Any]) -> Recipe:
        """A recipe of one model, with the checkpoint's sizes."""

    @abstractmethod
    def weights(self, checkpoint: Mapping[str, Any]) -> dict[str, Tensor]:
        """That model's whole `state_dict`."""

    def steps(self, checkpoint: Mapping[str, Any]) -> int:
        """How long it was trained."""
        return 0


def import_checkpoint(checkpoint: str | Path, out: str | Path, *, overwrite: bool = False) -> None:
    """Write a checkpoint as the model folder `out`. It has no threshold until it is calibrated."""
    path, out = Path(checkpoint), Path(out)
    if not overwrite:
        require_vacant(out)
    contents = _read(path)
    importers = [importer() for importer in registry().all(Importer)]
    importer = next((i for i in importers if i.recognises(contents)), None)
    if importer is None:
        known = ", ".join(i.name for i in importers)
        raise ModelError(f"{path} is not a checkpoint that pdiff knows. It imports: {known}.")
    try:
        recipe = importer.recipe(contents)
        ensemble = Ensemble(recipe, preprocessing_for(recipe.footage))
        (model,) = ensemble.models.values()
        _fill(model, importer.weights(contents))
    except (ModelError, RecipeError) as error:
        raise ModelError(f"{path} can't be imported: {error}") from error
    steps = importer.steps(contents)
    metadata = ModelMetadata(
        preprocessing=ensemble.preprocessing, plugins=ensemble.plugins(), steps=steps
    )
    save_model(out, ensemble, metadata)


def _read(path: Path) -> Mapping[str, Any]:
    if not path.is_file():
        raise ModelError(f"The checkpoint {path} does not exist, or is not a file.")
    try:
        with torch.serialization.safe_globals([Namespace]):
            contents = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ModelError(
            f"{path} is not a checkpoint of tensors and plain settings. pdiff won't unpickle "
            "anything else, since that could run code."
        ) from error
    except Exception as error:  # A damaged file can fail in any part of torch's reader.
        raise ModelError(f"{path} is damaged, or is not a PyTorch checkpoint.") from error
    return contents if isinstance(contents, Mapping) else {}


def _fill(model: Model, weights: Mapping[str, Tensor]) -> None:
    for name, tensor in weights.items():
        if not tensor.isfinite().all():
            raise ModelError(f"the weight '{name}' is not finite.")
    fill(model, weights, "its weights don't fit its settings")
