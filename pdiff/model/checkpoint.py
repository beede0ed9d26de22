"""A checkpoint's file: one safetensors file, which is either whole or absent, and can be scored.

Its tensors are named GROUP/NAME. The group `network` has the weights, `average` their EMA, and the
others the optimiser's state.
"""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open
from torch import Tensor

from pdiff.errors import ModelError
from pdiff.files import replacing
from pdiff.model import hub
from pdiff.model.ensemble import Ensemble
from pdiff.model.io import (
    METADATA,
    RECIPE,
    WEIGHTS,
    ModelMetadata,
    build_ensemble,
    load_model,
    read_metadata,
    require_plugins,
    require_same_training,
    tensor_bytes,
)
from pdiff.recipes.document import Overrides
from pdiff.recipes.load import recipe_from

FORMAT = 2
IN_MODEL = "in_model"
"""The note in which a finished run's last state lists the tensors that it left to the model."""


class SavedClip(BaseModel):
    """Where some of the footage that the run will calibrate on lies."""

    name: str
    path: str | None
    """None for frames in memory."""
    fps: float | None
    fingerprint: str
    first: int
    last: int
    frames: int
    """How many working frames lie from the first to the last."""
    unseen: bool
    follows: bool


class SavedModel(BaseModel):
    """What it takes, besides weights, to score with a checkpoint."""

    recipe: dict[str, Any]
    metadata: ModelMetadata
    calibration_clips: list[SavedClip] = []


class Header(NamedTuple):
    step: int
    run: dict[str, Any]
    """The settings and the footage that the run is known by."""
    model: SavedModel | None
    """The first release wrote none."""


def write_checkpoint(path: Path, header: Header, state: Mapping[str, Tensor], **notes: str) -> None:
    assert header.model
    metadata = {
        "format": str(FORMAT),
        "step": str(header.step),
        "run": json.dumps(header.run),
        "model": json.dumps(header.model.model_dump()),
        "crc32": checksum(state),
    }
    with replacing(path) as scratch:
        scratch.write_bytes(tensor_bytes(state, metadata | notes))


def read_notes(path: Path) -> dict[str, str]:
    try:
        with safe_open(path, "pt") as file:
            return file.metadata() or {}
    except SafetensorError as error:
        raise _damaged(path, error) from error


def read_header(path: Path) -> Header:
    notes = read_notes(path)
    if "run" not in notes:
        raise ModelError(f"{path} is not one of pdiff's checkpoints. For a model, give its folder.")
    try:
        if (version := int(notes["format"])) > FORMAT:
            raise ModelError(f"{path} has format {version}. Upgrade pdiff to open it.")
        model = SavedModel(**json.loads(notes["model"])) if "model" in notes else None
        return Header(int(notes["step"]), json.loads(notes["run"]), model)
    except (KeyError, ValueError) as error:
        raise _damaged(path, error) from error


def is_resumable(path: Path) -> bool:
    """False for one that holds only averaged weights."""
    with safe_open(path, "pt") as file:
        return any(not name.startswith("network/") for name in file.keys())  # noqa: SIM118


def read_state(path: Path) -> dict[str, Tensor]:
    """A copy. Windows can't delete a file that a tensor keeps mapped."""
    saved = read_notes(path).get("crc32")  # The first release wrote none.
    with safe_open(path, "pt") as file:
        state = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    if saved is not None and saved != checksum(state):
        raise _damaged(path, "its checksum is wrong")
    return state


def group(state: Mapping[str, Tensor], name: str) -> dict[str, Tensor]:
    prefix = f"{name}/"
    return {key.removeprefix(prefix): v for key, v in state.items() if key.startswith(prefix)}


def checksum(state: Mapping[str, Tensor]) -> str:
    total = 0
    for name in sorted(state):
        content = state[name].detach().cpu().contiguous().view(-1).view(torch.uint8)
        total = zlib.crc32(content.numpy().data, total)
    return str(total)


def _damaged(path: Path, reason: object) -> ModelError:
    advice = (
        " Delete it to resume from the one before." if path.parent.name == "checkpoints" else ""
    )
    return ModelError(f"{path} is damaged ({reason}).{advice}")


def is_checkpoint(model: Path) -> bool:
    return model.suffix == ".safetensors" and not model.is_dir()


def find_model(model: str | Path) -> Path:
    """A model folder or a checkpoint on disk. One on the hub is downloaded first."""
    path = hub.download(model, (METADATA, RECIPE, WEIGHTS)) if hub.is_on_hub(model) else Path(model)
    if not is_checkpoint(path):
        read_metadata(path)
    elif not path.exists():
        raise ModelError(f"The checkpoint {path} does not exist. A run keeps only its newest few.")
    return path


def load_checkpoint(path: Path, overrides: Overrides = ()) -> tuple[Ensemble, SavedModel]:
    """Its averaged weights, which are not calibrated."""
    step, _, saved = read_header(path)
    if IN_MODEL in read_notes(path):
        raise ModelError(f"{path} holds only what extending its run needs. Give {path.parent}.")
    if saved is None:
        raise ModelError(
            f"{path} is from a release whose checkpoints can only be resumed. Resume its run, "
            "and take a later one."
        )
    saved.metadata.steps = step
    require_plugins(path, saved.metadata)
    state = read_state(path)
    ensemble = trained = build_ensemble(recipe_from(saved.recipe), saved.metadata)
    if overrides:
        ensemble = build_ensemble(recipe_from(saved.recipe, overrides), saved.metadata)
        require_same_training(trained, ensemble, recalibrating=False)
    weights = group(state, "network") | group(state, "average")
    ensemble.load_weights(weights, f"{path} doesn't fit its recipe")
    return ensemble, saved


def load_any(model: str | Path) -> tuple[Ensemble, ModelMetadata]:
    """The weights of a folder, a checkpoint or a model on the hub."""
    path = find_model(model)
    if not is_checkpoint(path):
        return load_model(path)
    ensemble, saved = load_checkpoint(path)
    return ensemble, saved.metadata
