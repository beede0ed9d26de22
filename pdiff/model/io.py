"""A model folder: `recipe.yaml`, `weights.safetensors` and `model.json`. It holds no code."""

import json
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from pydantic import AliasChoices, BaseModel, Field, ValidationError
from safetensors import SafetensorError
from torch import Tensor, nn

from pdiff.core.registry import registry
from pdiff.errors import ModelError, PluginError, RecipeError
from pdiff.files import replacing, write_json
from pdiff.model.ensemble import Ensemble
from pdiff.recipes.document import Overrides
from pdiff.recipes.load import load_recipe
from pdiff.video.frames import Preprocessing

FORMAT = 1


class Scale(BaseModel):
    """A term becomes (value − centre) / spread."""

    centre: float = 0.0
    spread: float = 1.0


class Baseline(BaseModel):
    """How the footage that set the scales scored."""

    seconds: float
    middle: float
    """Its median score."""
    peaks: list[float]
    """The highest score in each of its worst few seconds, highest first."""


class Calibration(BaseModel):
    """What normal footage says of the score."""

    scales: dict[str, Scale] = {}
    baseline: Baseline | None = None
    highest: float | None = None
    """The highest score of any normal footage."""
    threshold: float | None = None
    """An event starts above this score."""
    release: float | None = None
    """And goes on until the score stays below this one."""
    unseen_seconds: float = 0.0
    """How much of the footage was new to the model."""
    alarms_per_hour: float | None = None
    """A 95% upper bound on false alarms, from that much footage."""


class ModelMetadata(BaseModel):
    """Everything about a model that is neither its recipe nor its weights."""

    format: int = FORMAT
    preprocessing: Preprocessing = Field(
        validation_alias=AliasChoices("preprocessing", "preparation")
    )
    cameras: int = 1
    seed: int = 0
    plugins: dict[str, list[str]] = {}
    """The components that it needs, by the package or file that supplied them."""
    steps: int = 0
    trained_on: dict[str, str] = {}
    """Each training video's fingerprint."""
    calibration: Calibration = Calibration()


RECIPE, WEIGHTS, METADATA = "recipe.yaml", "weights.safetensors", "model.json"


def require_vacant(folder: Path, advice: str = "Choose another --out, or add --overwrite.") -> None:
    if folder.exists() and any(not path.name.startswith(".") for path in folder.iterdir()):
        raise ModelError(f"{folder} already exists and is not empty. {advice}")


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None
) -> None:
    plain = {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    path.write_bytes(safetensors.torch.save(plain, metadata))


def save_model(folder: Path, ensemble: Ensemble, metadata: ModelMetadata) -> None:
    """All three files are written before any takes the place of an older one."""
    with (
        replacing(folder / METADATA) as metadata_file,
        replacing(folder / RECIPE) as recipe_file,
        replacing(folder / WEIGHTS) as weights_file,
    ):
        write_tensors(weights_file, ensemble.state_dict())
        recipe_file.write_text(ensemble.recipe.to_yaml(), encoding="utf-8")
        metadata_file.write_text(metadata.model_dump_json(indent=2) + "\n", encoding="utf-8")
        # The card is replaced last, so a kill among the renames leaves no mixture that opens.
        (folder / METADATA).unlink(missing_ok=True)


def save_metadata(folder: Path, metadata: ModelMetadata) -> None:
    write_json(folder / METADATA, metadata.model_dump(mode="json"))


def load_model(folder: Path, overrides: Overrides = ()) -> tuple[Ensemble, ModelMetadata]:
    metadata = read_metadata(folder)
    _require_plugins(folder, metadata)
    saved = load_recipe(folder / RECIPE)
    changed = load_recipe(folder / RECIPE, overrides) if overrides else saved
    with torch.random.fork_rng(devices=[]):
        ensemble = Ensemble(changed, metadata.preprocessing, metadata.cameras)
        if changed != saved:
            _require_same_training(
                Ensemble(saved, metadata.preprocessing, metadata.cameras), ensemble
            )
    try:
        weights = safetensors.torch.load_file(folder / WEIGHTS)
    except SafetensorError as error:
        raise ModelError(f"{folder / WEIGHTS} is damaged: {error}") from error
    fill(ensemble, weights, f"{folder / WEIGHTS} doesn't fit the recipe")
    return ensemble.eval(), metadata


def fill(module: nn.Module, weights: Mapping[str, Tensor], if_not: str) -> None:
    """Load a whole state. `if_not` opens the message of one that doesn't fit."""
    try:
        module.load_state_dict(weights)
    except RuntimeError as error:
        raise ModelError(f"{if_not}: {str(error).splitlines()[1].strip()[:200]}") from error


def _require_same_training(saved: Ensemble, changed: Ensemble) -> None:
    """Such changes would be ignored, or would run weights in a way that they never learned."""
    for section in ("footage", "train", "calibration"):
        if getattr(saved.recipe, section) != getattr(changed.recipe, section):
            raise RecipeError(f"--set can't change '{section}' in a trained model. Train again.")
    for before, now in zip(saved.learned_stages(), changed.learned_stages(), strict=False):
        if before.options != now.options:
            raise RecipeError(
                f"--set can't change the {before.kind} '{before.name}', which has learned with "
                "other options. Train again."
            )


def read_metadata(folder: Path) -> ModelMetadata:
    path = folder / METADATA
    if not folder.exists():
        raise ModelError(f"The model folder {folder} does not exist.")
    if not path.is_file():
        unfinished = (folder / "checkpoints").is_dir()
        advice = " Its training did not finish: add --resume to go on." if unfinished else ""
        raise ModelError(f"{folder} is not a model folder: it has no {METADATA}.{advice}")
    try:
        fields = json.loads(path.read_bytes())
        if fields["format"] > FORMAT:
            raise ModelError(
                f"{folder} has format {fields['format']}, and this pdiff reads up to {FORMAT}. "
                "Upgrade pdiff."
            )
        return ModelMetadata.model_validate(fields)
    except (ValueError, KeyError, TypeError, ValidationError) as error:
        raise ModelError(f"{path} is damaged: {error}") from error


def _require_plugins(folder: Path, metadata: ModelMetadata) -> None:
    offered = {f"{e.component.kind}/{e.component.name}" for e in registry().entries}
    for origin, names in metadata.plugins.items():
        if missing := ", ".join(name for name in names if name not in offered):
            remedy = f"Name it with --plugin {origin}." if origin.endswith(".py") else "Install it."
            reason = registry().failures.get(origin, remedy)
            raise PluginError(f"{folder} needs {missing} from the plugin {origin}. {reason}")
