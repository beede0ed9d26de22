"""A whole training run, from a recipe and footage to a calibrated model folder."""

import logging
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from accelerate import Accelerator

from pdiff.distributed import is_main_process, require_shared, start_accelerator, together
from pdiff.errors import ModelError, RecipeError, TrainingError
from pdiff.files import locked
from pdiff.inference.calibration import CalibrationClip, describe, fit_calibration
from pdiff.inference.detector import Detector
from pdiff.inference.runtime import Runtime
from pdiff.model import upgrade
from pdiff.model.io import METADATA, Calibration, ModelMetadata, require_vacant, save_model
from pdiff.recipes.document import Overrides
from pdiff.recipes.load import load_recipe
from pdiff.recipes.schema import Recipe
from pdiff.training.checkpoint import Checkpoints, checkpoints_in, last_good, was_saved_with
from pdiff.training.data import calibration_runs
from pdiff.training.estimate import FootageSize, estimate_time, preview
from pdiff.training.prepare import Prepared, prepare
from pdiff.training.trainer import LOG, require_trackers, training_loop
from pdiff.video.datasets import find_videos

logger = logging.getLogger(__name__)

STORE = ".frames"

Paths = str | Path | Iterable[str | Path]


def train(
    recipe: str | Path | Recipe,
    data: Paths,
    out: str | Path,
    *,
    seed: int = 0,
    overrides: Overrides = (),
    size: str | None = None,
    fps: float | None = None,
    device: str | None = None,
    resume: bool = False,
    overwrite: bool = False,
) -> Detector:
    """Learn the normal footage in `data`, save the model in the folder `out`, and return it."""
    if not isinstance(recipe, Recipe):
        recipe = _load(recipe, overrides, size, Path(out) if resume else None)
    elif overrides or size:
        raise RecipeError("Give overrides and size to load_recipe, or name the recipe here.")
    if seed < 0:
        raise TrainingError(f"The seed must be 0 or more, not {seed}.")
    out = Path(out)
    videos = find_videos(data, split="train", fps=fps)
    footage_size = FootageSize.of(videos, recipe.footage.fps)

    with _accelerator_for(recipe, device, out) as accelerator, _lock_output(out, resume, overwrite):
        # Someone who has asked for days of work should hear of it before the decoding.
        if footage_size.is_slow_to_decode and not resume and is_main_process():
            logger.info(preview(recipe, videos, footage_size, accelerator))

        # Find where to start.
        fingerprints = {video: video.fingerprint() for video in videos}
        footage = {video.name: fingerprint for video, fingerprint in fingerprints.items()}
        checkpoints = Checkpoints(out, recipe, seed, footage)
        first_step = checkpoints.last_step() if resume else 0

        # Decode the footage, and build the networks.
        prepared = prepare(recipe, fingerprints, seed, out / STORE, accelerator.device)
        _tell(prepared.summary())
        if resume:
            _tell(f"Resuming from step {first_step:,}.")

        # Train.
        if prepared.steps > 0:
            frames = len(prepared.store)
            estimate = estimate_time(prepared, accelerator, prepared.steps, frames, first_step)
            _tell(str(estimate))
            prepared.cache_signals()
            training_loop(prepared, accelerator, checkpoints, first_step, estimate.micro_batch)

        # Calibrate and save.
        with together():
            if is_main_process():
                ensemble = prepared.ensemble
                metadata = ModelMetadata(
                    preprocessing=ensemble.preprocessing,
                    cameras=ensemble.setup.cameras,
                    seed=seed,
                    plugins=ensemble.plugins(),
                    steps=prepared.steps,
                    trained_on=footage,
                    calibration=_calibrate(prepared, seed, accelerator),
                )
                save_model(out, ensemble, metadata)
                checkpoints.clear()
                logger.info(describe(metadata.calibration))
        return Detector.load(out, device=accelerator.device)


def dry_run(
    recipe: Recipe, data: Paths, *, fps: float | None = None, device: str | None = None
) -> str:
    """The resolved recipe, and what training it on this footage and hardware would take."""
    videos = find_videos(data, split="train", fps=fps)
    footage_size = FootageSize.of(videos, recipe.footage.fps)
    with _accelerator_for(recipe, device, Path()) as accelerator:
        return f"{recipe.to_yaml()}\n{preview(recipe, videos, footage_size, accelerator)}"


def _load(
    name: str | Path, overrides: Overrides, size: str | None, resuming: Path | None
) -> Recipe:
    """A run that an earlier release began goes on with the recipe as that release had it."""
    if resuming:
        with suppress(RecipeError):
            earlier = load_recipe(name, overrides, size, replacing=upgrade.RECIPES)
            if was_saved_with(resuming, earlier):
                return earlier
    return load_recipe(name, overrides, size)


def _calibrate(prepared: Prepared, seed: int, accelerator: Accelerator) -> Calibration:
    ensemble, store = prepared.ensemble, prepared.store
    runtime = Runtime(ensemble, seed, accelerator.device, plain=False)
    frames = max(ensemble.recipe.calibration.frames, 4 * (ensemble.setup.history + 1))
    clips = [
        CalibrationClip(prepared.video_of(run), partial(store.frames, run), len(run), unseen)
        for run, unseen in calibration_runs(prepared.split, store, frames)
    ]
    return fit_calibration(runtime, clips)


@contextmanager
def _accelerator_for(recipe: Recipe, device: str | None, out: Path) -> Iterator[Accelerator]:
    settings = recipe.train
    require_trackers(settings.trackers)
    trackers = list(settings.trackers) or None
    with start_accelerator(
        device, settings.precision, log_with=trackers, project_dir=out
    ) as accelerator:
        processes = accelerator.num_processes
        if settings.batch < processes:
            raise RecipeError(
                f"train.batch is {settings.batch}, too few for {processes} processes."
            )
        yield accelerator


@contextmanager
def _lock_output(out: Path, resume: bool, overwrite: bool) -> Iterator[None]:
    """Keep other runs out of the folder. Every process hears of a refusal."""
    with ExitStack() as stack:
        with together():
            if is_main_process():
                stack.enter_context(locked(out))
                _require_usable(out, resume, overwrite)
                for left_by_a_kill in [*out.glob(".*.partial"), *out.glob("*/.step-*.partial")]:
                    left_by_a_kill.unlink()
                stack.callback(_drop_store, out)
        require_shared(out)
        try:
            yield
        except OSError as error:
            raise TrainingError(f"The run in {out} stopped: {error}. {last_good(out)}") from error


def _require_usable(out: Path, resume: bool, overwrite: bool) -> None:
    unfinished = bool(checkpoints_in(out))
    if overwrite or (resume and unfinished):
        return
    if resume and (out / METADATA).exists():
        raise ModelError(f"{out} holds a finished model, so there is nothing to resume.")
    if unfinished:
        require_vacant(out, "Add --resume to go on with its run, or --overwrite to start again.")
    elif not (resume and (out / LOG).exists()):
        require_vacant(out)


def _drop_store(out: Path) -> None:
    """The decoded frames are worth their disk space only to a run that can be resumed."""
    if not checkpoints_in(out):
        shutil.rmtree(out / STORE, ignore_errors=True)


def _tell(message: str) -> None:
    if is_main_process():
        logger.info(message)
