"""A whole training run, from a recipe and footage to a calibrated model folder."""

import logging
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

from accelerate import Accelerator
from filelock import FileLock, Timeout

from pdiff.distributed import is_main_process, require_shared, start_accelerator, together
from pdiff.errors import ModelError, RecipeError, TrainingError
from pdiff.inference.calibration import Normal, describe, fit_calibration
from pdiff.inference.detector import Detector
from pdiff.inference.runtime import Runtime
from pdiff.model.io import METADATA, Calibration, ModelMetadata, require_vacant, save_model
from pdiff.recipes.document import Overrides
from pdiff.recipes.load import load_recipe
from pdiff.recipes.schema import Recipe
from pdiff.training.checkpoint import Checkpoints, checkpoints_in, last_good
from pdiff.training.data import calibration_runs
from pdiff.training.estimate import Extent, estimate_time, preview
from pdiff.training.prepare import Prepared, prepare
from pdiff.training.trainer import LOG, Trainer, TrainingLog, require_trackers, run_steps
from pdiff.video.datasets import find_videos

logger = logging.getLogger(__name__)

STORE = ".frames"


@contextmanager
def lock_output(out: Path, *, resume: bool, overwrite: bool) -> Iterator[None]:
    """Keep other runs out of the folder. Every process hears of a refusal."""
    with ExitStack() as stack:
        with together():
            if is_main_process():
                _lock(out, stack)
                _require_usable(out, resume, overwrite)
                for left_by_a_kill in [*out.glob(".*.partial"), *out.glob("*/.step-*.partial")]:
                    left_by_a_kill.unlink()
                stack.callback(_drop_store, out)
        require_shared(out)
        try:
            yield
        except OSError as error:
            raise TrainingError(f"The run in {out} stopped: {error}. {last_good(out)}") from error


def _lock(out: Path, stack: ExitStack) -> None:
    if out.is_file():
        raise ModelError(f"{out} is a file. A model is a folder, so choose another --out.")
    out.mkdir(parents=True, exist_ok=True)
    try:
        # The system lets go of it when its holder dies, so a killed run blocks nothing.
        stack.enter_context(FileLock(out / ".lock", timeout=0))
    except Timeout:
        raise TrainingError(f"Another run is training in {out}.") from None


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
        recipe = load_recipe(recipe, overrides, size)
    elif overrides or size:
        raise RecipeError("Give overrides and size to load_recipe, or name the recipe here.")
    if seed < 0:
        raise TrainingError(f"The seed must be 0 or more, not {seed}.")
    out, videos = Path(out), find_videos(data, split="train", fps=fps)
    extent = Extent.of(videos, recipe.footage.fps)
    accelerator = _start(recipe, device, out)

    with lock_output(out, resume=resume, overwrite=overwrite):
        if extent.is_slow_to_decode and not resume and is_main_process():
            logger.info(preview(recipe, videos, extent, accelerator))
        fingerprints = {video: video.fingerprint() for video in videos}
        footage = {video.name: fingerprint for video, fingerprint in fingerprints.items()}
        checkpoints = Checkpoints(out, recipe, seed, footage)
        first_step = checkpoints.last_step() if resume else 0
        prepared = prepare(recipe, fingerprints, seed, out / STORE, accelerator.device)
        _tell(prepared.summary())
        if resume:
            _tell(f"Resuming from step {first_step:,}.")
        if prepared.steps:
            _learn(prepared, accelerator, checkpoints, first_step)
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
    extent = Extent.of(videos, recipe.footage.fps)
    return f"{recipe.to_yaml()}\n{preview(recipe, videos, extent, _start(recipe, device, Path()))}"


def _tell(message: str) -> None:
    if is_main_process():
        logger.info(message)


def _start(recipe: Recipe, device: str | None, out: Path) -> Accelerator:
    settings = recipe.train
    require_trackers(settings.trackers)
    trackers = list(settings.trackers) or None
    accelerator = start_accelerator(device, settings.precision, log_with=trackers, project_dir=out)
    if settings.batch < accelerator.num_processes:
        raise RecipeError(
            f"train.batch is {settings.batch}, too few for {accelerator.num_processes} processes."
        )
    return accelerator


def _learn(
    prepared: Prepared, accelerator: Accelerator, checkpoints: Checkpoints, first_step: int
) -> None:
    steps = prepared.steps
    expected = estimate_time(prepared, accelerator, steps, len(prepared.store), first_step)
    _tell(str(expected))
    prepared.cache_signals()
    trainer = Trainer(prepared.ensemble, prepared.source, accelerator, steps, expected.micro_batch)
    if first_step:
        trainer.restore(checkpoints.load())
    elif is_main_process():
        checkpoints.clear()
    with closing(TrainingLog(checkpoints.out, accelerator, first_step)) as log:
        run_steps(trainer, first_step, checkpoints, log)
    trainer.finish()


def _calibrate(prepared: Prepared, seed: int, accelerator: Accelerator) -> Calibration:
    ensemble, store = prepared.ensemble, prepared.store
    runtime = Runtime(ensemble, seed, accelerator.device, plain=False)
    frames = max(ensemble.recipe.calibration.frames, 4 * (ensemble.setup.history + 1))
    runs = calibration_runs(prepared.split, store.rows["activity"], frames)
    footage = [Normal(partial(store.frames, run), len(run), unseen) for run, unseen in runs]
    return fit_calibration(runtime, footage)
