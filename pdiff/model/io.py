"""A model folder: `recipe.yaml`, `weights.safetensors` and `model.json`. It holds no code.

`model.json` holds the hash of the weights, and the weights hold the recipe that they were made
with. So neither a damaged file nor a mixture of two models' files opens.
"""

import hashlib
import json
import logging
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from pydantic import BaseModel, ConfigDict, FiniteFloat, ValidationError
from safetensors import SafetensorError, safe_open
from torch import Tensor

from pdiff.core.interfaces import Schedule, Target
from pdiff.core.registry import REGISTERED, registry
from pdiff.core.signals import Extractor, Part, parts_in
from pdiff.errors import ModelError, PdiffError, PluginError, RecipeError
from pdiff.files import locked, replacing, sha256_of
from pdiff.model import upgrade
from pdiff.model.card import CARD, updated_card
from pdiff.model.ensemble import Ensemble, fill
from pdiff.model.hub import is_on_hub
from pdiff.recipes.document import Overrides
from pdiff.recipes.load import load_recipe, recipe_from
from pdiff.recipes.schema import Recipe
from pdiff.video.frames import Preprocessing

logger = logging.getLogger(__name__)

FORMAT = 2
RECIPE, WEIGHTS, METADATA = "recipe.yaml", "weights.safetensors", "model.json"
_KEPT_WITH_WEIGHTS = {"footage", "models", "scene", "score", "calibration"}


class _Record(BaseModel):
    """A misspelt key would leave its field at the default, so it is refused."""

    model_config = ConfigDict(extra="forbid")


class Baseline(_Record):
    """How the footage that set the scales scored."""

    seconds: float
    median: float
    peaks: list[float]
    """The highest score in each of its worst few seconds, highest first."""


class CameraCalibration(_Record):
    """One camera's own threshold, and how its normal footage scored."""

    threshold: FiniteFloat
    usual: FiniteFloat
    highest: float | None = None
    baseline: Baseline | None = None


class Outlier(_Record):
    """A span of normal footage that stood out from the rest. Times are in seconds."""

    video: str
    start: float
    end: float
    peak: float


class Calibration(_Record):
    """What normal footage says of the score."""

    threshold: FiniteFloat | None = None
    """An event starts above this score."""
    release: FiniteFloat | None = None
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

    def with_threshold(self, threshold: float, release: float) -> "Calibration":
        """The user's own threshold, which no false-alarm bound holds for.

        `release` is the recipe's `calibration.release`.
        """
        if not math.isfinite(threshold):
            raise PdiffError(f"The threshold must be a finite number, not {threshold}.")
        top = max(self.cameras, key=lambda camera: camera.threshold, default=None)
        usual = min(top.usual if top else 0, threshold)
        level = release_level(threshold, usual, release)
        changes = {"threshold": threshold, "release": level, "alarms_per_hour": None}
        return self.model_copy(update=changes)


def release_level(threshold: float, usual: float, share: float) -> float:
    """The score under which an event ends."""
    return usual + share * (threshold - usual)


class Acceptance(_Record):
    """Something that the model was told is normal: a whole video, or an event in one."""

    number: int
    video: str
    event: str | None = None
    start: float | None = None
    end: float | None = None
    patterns: int
    """How many the model's memory holds for it."""
    when: str


class ModelMetadata(_Record):
    """Everything about a model that is neither its recipe nor its weights."""

    format: int = FORMAT
    preprocessing: Preprocessing
    cameras: int = 1
    seed: int = 0
    plugins: dict[str, list[str]] = {}
    """The components that it needs, by the package or file that supplied them."""
    steps: int = 0
    trained_on: dict[str, str] = {}
    """Each training video's fingerprint, with those of any model that it was fine-tuned from."""
    started_from: str | None = None
    """The name of that model."""
    calibration: Calibration = Calibration()
    accepted: list[Acceptance] = []
    weights_sha256: str | None = None
    """Format 1 had none."""


def require_vacant(folder: Path, advice: str = "Choose another --out, or add --overwrite.") -> None:
    if folder.exists() and any(not path.name.startswith(".") for path in folder.iterdir()):
        raise ModelError(f"{folder} already exists and is not empty. {advice}")


def tensor_bytes(tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    """The content of a safetensors file."""
    plain = {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    return safetensors.torch.save(plain, metadata)


def save_model(
    folder: Path, ensemble: Ensemble, metadata: ModelMetadata, *, keep_recipe: bool = False
) -> None:
    """Every file that changes is on disk before any takes the place of an older one."""
    # The weights keep the recipe that they were made with, since the other copy may be edited.
    recipe = ensemble.recipe.model_dump_json(include=_KEPT_WITH_WEIGHTS)
    weights = tensor_bytes(ensemble.weights(), {"recipe": recipe})
    fields = metadata.model_dump() | {"weights_sha256": hashlib.sha256(weights).hexdigest()}
    # They are renamed in reverse, so nothing opens from the first rename until the last.
    contents = {
        METADATA: (json.dumps(fields, indent=2) + "\n").encode(),
        RECIPE: ensemble.recipe.to_yaml().encode(),
        WEIGHTS: weights,
    }
    if keep_recipe:
        del contents[RECIPE]
    with locked(folder), ExitStack() as renames:
        contents[CARD] = updated_card(folder / CARD, ensemble, metadata)
        for name, content in contents.items():
            path = folder / name
            if path.is_file() and path.read_bytes() == content:
                continue
            with renames.enter_context(replacing(path)).open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())


def load_model(
    folder: Path, changes: Recipe | Overrides = (), *, recalibrating: bool = False
) -> tuple[Ensemble, ModelMetadata]:
    """Open a model, with overrides or under another recipe, and drop what those make stale.

    An edit to its `recipe.yaml` counts as such a change too.
    """
    metadata = read_metadata(folder)
    require_plugins(folder, metadata)
    recipe = changes if isinstance(changes, Recipe) else load_recipe(folder / RECIPE, changes)
    weights, saved = _read_weights(folder, metadata)
    trained_with = load_recipe(folder / RECIPE) if changes else recipe
    if saved:
        trained_with = recipe_from(trained_with.model_dump(mode="json") | json.loads(saved))

    ensemble = trained = build_ensemble(trained_with, metadata)
    if not saved:
        with _blaming(folder / METADATA):
            fields = json.loads((folder / METADATA).read_bytes())
            weights = upgrade.weights(weights) | upgrade.scales(fields, trained.postprocessor)
    if_not = f"{folder / WEIGHTS} doesn't fit the recipe"
    prefix = "postprocessor."
    statistics = {
        name.removeprefix(prefix): value
        for name, value in weights.items()
        if name.startswith(prefix)
    }
    fill(trained.postprocessor, statistics, if_not)
    if recipe != trained_with:
        ensemble = build_ensemble(recipe, metadata)
        require_same_training(trained, ensemble, recalibrating)
        if not _adopt_calibration(trained, ensemble):
            if metadata.calibration.threshold is not None and not recalibrating:
                logger.warning(
                    f"The threshold of {folder} doesn't hold for these settings. The model raises "
                    "no events unless you give it one, or run `pdiff calibrate` with the settings."
                )
            metadata.calibration = Calibration()
    ensemble.load_weights(weights, if_not)
    return ensemble, metadata


def build_ensemble(recipe: Recipe, metadata: ModelMetadata) -> Ensemble:
    """With weights that are yet to be loaded. It leaves torch's random state alone."""
    with torch.random.fork_rng(devices=[]):
        return Ensemble(recipe, metadata.preprocessing, metadata.cameras).eval()


def require_same_training(trained: Ensemble, changed: Ensemble, recalibrating: bool) -> None:
    """Such changes would be ignored, or would run weights in a way that they never learned."""
    fixed = ["footage", "train", "scene"]
    if not recalibrating:
        fixed.append("calibration")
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
    if is_on_hub(folder):
        raise ModelError(
            "This needs a model folder of your own. Copy the model from the hub first, with "
            "`hf download OWNER/NAME --local-dir FOLDER`."
        )
    if not folder.exists():
        advice = " A model on the hub is named hf://OWNER/NAME." if len(folder.parts) == 2 else ""
        raise ModelError(f"The model folder {folder} does not exist.{advice}")
    if not path.is_file():
        advice = _resume_advice(folder)
        raise ModelError(f"{folder} is not a model folder: it has no {METADATA}.{advice}")
    with _blaming(path):
        fields = json.loads(path.read_bytes())
        if fields["format"] > FORMAT:
            raise ModelError(
                f"{folder} has format {fields['format']}, and this pdiff reads up to {FORMAT}. "
                "Upgrade pdiff."
            )
        metadata = ModelMetadata.model_validate(upgrade.metadata(fields))
        _require_threshold(fields["calibration"])
    return metadata


@contextmanager
def locked_model(folder: Path) -> Iterator[None]:
    """Keep other writers out of a model folder that exists."""
    read_metadata(folder)  # Taking the lock would make a folder that isn't there.
    with locked(folder):
        yield


def _require_threshold(calibration: Mapping[str, Any]) -> None:
    """A model with no threshold raises no events, so that must be said outright, with nulls."""
    if (calibration["threshold"] is None) != (calibration["release"] is None):
        raise ValueError("threshold and release must both be numbers, or both be null")


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """Report a fault in reading a JSON file's fields as damage to that file."""
    try:
        yield
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, fault["loc"]))
        reason = "unknown key" if fault["type"] == "extra_forbidden" else fault["msg"]
        raise ModelError(f"{path} is damaged: {key}: {reason}.") from error
    except KeyError as error:
        raise ModelError(f"{path} is damaged: it lacks the key {error}.") from error
    except (ValueError, TypeError, AttributeError) as error:
        raise ModelError(f"{path} is damaged: {error}.") from error


def _read_weights(folder: Path, metadata: ModelMetadata) -> tuple[dict[str, Tensor], str | None]:
    """The tensors, and the recipe that was saved with them. Format 1 saved none."""
    path = folder / WEIGHTS
    try:
        with safe_open(path, "pt") as tensors:
            weights = {name: tensors.get_tensor(name) for name in tensors.keys()}  # noqa: SIM118
            recipe = (tensors.metadata() or {}).get("recipe")
    except SafetensorError as error:
        raise ModelError(f"{path} is damaged: {error}") from error
    if recipe is None and metadata.weights_sha256 is None:
        is_intact = upgrade.has_its_tail(weights)
    else:
        is_intact = sha256_of(path) == metadata.weights_sha256
    if not is_intact:
        advice = _resume_advice(folder) or " Copy the whole folder again, or train again."
        raise ModelError(f"{path} is damaged, or does not belong with its {METADATA}.{advice}")
    return weights, recipe


def _resume_advice(folder: Path) -> str:
    if (folder / "checkpoints").is_dir():
        return (
            " Its training did not finish: add --resume to go on, or give one of its checkpoints."
        )
    return ""


def require_plugins(folder: Path, metadata: ModelMetadata) -> None:
    offered = {f"{e.component.kind}/{e.component.name}" for e in registry().entries}
    for origin, names in metadata.plugins.items():
        if missing := ", ".join(name for name in names if name not in offered):
            remedy = f"Name it with --plugin {origin}." if origin.endswith(".py") else "Install it."
            if origin == REGISTERED:
                remedy = "Register the class again, or save it in a file and name it with --plugin."
            reason = registry().failures.get(origin, remedy)
            raise PluginError(f"{folder} needs {missing} from the plugin {origin}. {reason}")
