"""A model folder: `recipe.yaml`, `weights.safetensors` and `model.json`. It holds no code."""

import json
import logging
import math
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open
from torch import Tensor

from pdiff.core.interfaces import Schedule, Target
from pdiff.core.registry import registry
from pdiff.core.signals import Extractor, Part, parts_in
from pdiff.errors import ModelError, PdiffError, PluginError, RecipeError
from pdiff.files import replacing
from pdiff.model import upgrade
from pdiff.model.ensemble import Ensemble, fill
from pdiff.recipes.document import Overrides
from pdiff.recipes.load import load_recipe, recipe_from
from pdiff.recipes.schema import Recipe
from pdiff.video.frames import Preprocessing

logger = logging.getLogger(__name__)

FORMAT = 2
RECIPE, WEIGHTS, METADATA = "recipe.yaml", "weights.safetensors", "model.json"
_KEPT_WITH_WEIGHTS = {"footage", "models", "scene", "score", "calibration"}
RELEASE = 0.6
"""An event ends this share of the way from the usual score to the threshold."""


class Baseline(BaseModel):
    """How the footage that set the scales scored."""

    seconds: float
    median: float
    peaks: list[float]
    """The highest score in each of its worst few seconds, highest first."""


class CameraCalibration(BaseModel):
    threshold: float
    usual: float
    highest: float | None = None
    baseline: Baseline | None = None


class Outlier(BaseModel):
    """A span of normal footage that stood out from the rest. Times are in seconds."""

    video: str
    start: float
    end: float
    peak: float


class Calibration(BaseModel):
    """What normal footage says of the score."""

    threshold: float | None = None
    """An event starts above this score."""
    release: float | None = None
    """And goes on until the score stays below this one."""
    highest: float | None = None
    """The highest score of any normal footage."""
    unseen_seconds: float = 0.0
    """How much of the footage was new to the model."""
    alarms_per_hour: float | None = None
    """A 95% upper bound on a camera's false alarms, from that much footage."""
    cameras: list[CameraCalibration] = []
    left_out: list[Outlier] = []

    def gains(self) -> list[float]:
        """Factors for each camera's scores, which bring its threshold up to the highest."""
        thresholds = [camera.threshold for camera in self.cameras]
        return [max(thresholds) / own if own > 0 else 1 for own in thresholds]

    def with_threshold(self, threshold: float) -> "Calibration":
        """The user's own threshold, which no false-alarm bound holds for."""
        if not math.isfinite(threshold):
            raise PdiffError(f"The threshold must be a finite number, not {threshold}.")
        top = max(self.cameras, key=lambda camera: camera.threshold, default=None)
        usual = min(top.usual if top else 0, threshold)
        release = usual + RELEASE * (threshold - usual)
        changes = {"threshold": threshold, "release": release, "alarms_per_hour": None}
        return self.model_copy(update=changes)


class ModelMetadata(BaseModel):
    """Everything about a model that is neither its recipe nor its weights."""

    format: int = FORMAT
    preprocessing: Preprocessing
    cameras: int = 1
    seed: int = 0
    plugins: dict[str, list[str]] = {}
    """The components that it needs, by the package or file that supplied them."""
    steps: int = 0
    trained_on: dict[str, str] = {}
    """Each training video's fingerprint."""
    calibration: Calibration = Calibration()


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
        # The weights keep the recipe that they were made with, since the other copy may be edited.
        recipe = ensemble.recipe.model_dump_json(include=_KEPT_WITH_WEIGHTS)
        write_tensors(weights_file, ensemble.weights(), {"recipe": recipe})
        recipe_file.write_text(ensemble.recipe.to_yaml(), encoding="utf-8")
        metadata_file.write_text(metadata.model_dump_json(indent=2) + "\n", encoding="utf-8")
        # The metadata is replaced last, so a kill among the renames leaves no mixture that opens.
        (folder / METADATA).unlink(missing_ok=True)


def load_model(
    folder: Path, changes: Recipe | Overrides = (), *, recalibrating: bool = False
) -> tuple[Ensemble, ModelMetadata]:
    """Open a model, with overrides or under another recipe, and drop what those make stale.

    An edit to its `recipe.yaml` counts as such a change too.
    """
    metadata = read_metadata(folder)
    _require_plugins(folder, metadata)
    recipe = changes if isinstance(changes, Recipe) else load_recipe(folder / RECIPE, changes)
    try:
        with safe_open(folder / WEIGHTS, "pt") as file:
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            saved = (file.metadata() or {}).get("recipe")
    except SafetensorError as error:
        raise ModelError(f"{folder / WEIGHTS} is damaged: {error}") from error
    trained_with = load_recipe(folder / RECIPE) if changes else recipe
    if saved:
        trained_with = recipe_from(trained_with.model_dump(mode="json") | json.loads(saved))

    def build(recipe: Recipe) -> Ensemble:
        with torch.random.fork_rng(devices=[]):
            return Ensemble(recipe, metadata.preprocessing, metadata.cameras).eval()

    ensemble = trained = build(trained_with)
    if not saved:
        fields = json.loads((folder / METADATA).read_bytes())
        weights = upgrade.weights(weights) | upgrade.scales(fields, trained.postprocessor)
    if_not = f"{folder / WEIGHTS} doesn't fit the recipe"
    prefix = "postprocessor."
    statistics = {n.removeprefix(prefix): v for n, v in weights.items() if n.startswith(prefix)}
    fill(trained.postprocessor, statistics, if_not)
    if recipe != trained_with:
        ensemble = build(recipe)
        _require_same_training(trained, ensemble, recalibrating)
        if not _adopt_calibration(trained, ensemble):
            metadata.calibration = Calibration()
    ensemble.load_weights(weights, if_not)
    return ensemble, metadata


def _require_same_training(trained: Ensemble, changed: Ensemble, recalibrating: bool) -> None:
    """Such changes would be ignored, or would run weights in a way that they never learned."""
    fixed = (
        ["footage", "train", "scene"]
        if recalibrating
        else ["footage", "train", "scene", "calibration"]
    )
    for section in fixed:
        if getattr(trained.recipe, section) != getattr(changed.recipe, section):
            raise RecipeError(f"'{section}' can't be changed in a trained model. Train again.")
    for before, now in zip(_learned_with(trained), _learned_with(changed), strict=False):
        if type(before) is not type(now) or before.options != now.options:
            raise RecipeError(
                f"The {before.kind} '{before.name}' can't be changed, since the model has learned "
                "with it as it was. Train again."
            )


def _learned_with(ensemble: Ensemble) -> list[Part]:
    """The parts that learned, and those that decide what they learned."""
    parts = ensemble.learned_stages()
    for model in ensemble.models.values():
        if any(weight.requires_grad for weight in model.parameters()):
            parts += [p for p in parts_in(model) if isinstance(p, Target | Schedule | Extractor)]
    return parts


def _adopt_calibration(trained: Ensemble, changed: Ensemble) -> bool:
    """Carry over the post-processor's statistics that still hold. Say if the threshold does."""
    before, now = trained.recipe, changed.recipe
    models = {name for name, model in now.models.items() if model != before.models.get(name)}
    threshold_holds = changed.postprocessor.adopt(trained.postprocessor, models)
    return threshold_holds and before.calibration == now.calibration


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
        return ModelMetadata.model_validate(upgrade.metadata(fields))
    except (ValueError, KeyError, TypeError, ValidationError) as error:
        raise ModelError(f"{path} is damaged: {error}") from error


def _require_plugins(folder: Path, metadata: ModelMetadata) -> None:
    offered = {f"{e.component.kind}/{e.component.name}" for e in registry().entries}
    for origin, names in metadata.plugins.items():
        if missing := ", ".join(name for name in names if name not in offered):
            remedy = f"Name it with --plugin {origin}." if origin.endswith(".py") else "Install it."
            reason = registry().failures.get(origin, remedy)
            raise PluginError(f"{folder} needs {missing} from the plugin {origin}. {reason}")
