"""A whole training run, from a recipe and footage to a calibrated model folder."""

from collections.abc import Iterable
from contextlib import closing
from functools import partial
from pathlib import Path

from accelerate import Accelerator

from pdiff.console import say
from pdiff.errors import RecipeError, TrainingError
from pdiff.footage import find_videos
from pdiff.network.card import Calibration, Card
from pdiff.network.folder import save_model
from pdiff.processes import is_main_process, start_accelerator, together
from pdiff.recipes import Recipe, load_recipe
from pdiff.recipes.merging import Overrides
from pdiff.scoring.calibration import fit_calibration
from pdiff.scoring.detector import Detector
from pdiff.scoring.normal import Normal
from pdiff.scoring.promises import describe
from pdiff.scoring.runtime import Runtime
from pdiff.training.checkpoints import Checkpoints
from pdiff.training.claim import STORE, claim
from pdiff.training.forecast import Extent, forecast, preview
from pdiff.training.holdout import calibration_runs
from pdiff.training.journal import Journal, require_trackers
from pdiff.training.loop import run_steps
from pdiff.training.preparing import Prepared, prepare
from pdiff.training.trainer import Trainer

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

    with claim(out, resume=resume, overwrite=overwrite):
        if extent.is_slow_to_decode and not resume and is_main_process():
            say(preview(recipe, videos, extent, accelerator))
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
                network = prepared.network
                card = Card(
                    preparation=network.preparation,
                    cameras=network.setup.cameras,
                    seed=seed,
                    plugins=network.plugins(),
                    steps=prepared.steps,
                    trained_on=footage,
                    calibration=_calibrate(prepared, seed, accelerator),
                )
                save_model(out, network, card)
                checkpoints.clear()
                say(describe(card.calibration))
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
        say(message)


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
    expected = forecast(prepared, accelerator, steps, len(prepared.store), first_step)
    _tell(str(expected))
    prepared.cache_signals()
    trainer = Trainer(prepared.network, prepared.source, accelerator, steps, expected.micro_batch)
    if first_step:
        trainer.restore(checkpoints.load())
    elif is_main_process():
        checkpoints.clear()
    with closing(Journal(checkpoints.out, accelerator, first_step)) as journal:
        run_steps(trainer, first_step, checkpoints, journal)
    trainer.finish()


def _calibrate(prepared: Prepared, seed: int, accelerator: Accelerator) -> Calibration:
    network, store = prepared.network, prepared.store
    runtime = Runtime(network, seed, accelerator.device, plain=False)
    frames = max(network.recipe.calibration.frames, 4 * (network.setup.history + 1))
    runs = calibration_runs(prepared.split, store.rows["activity"], frames)
    footage = [Normal(partial(store.frames, run), len(run), unseen) for run, unseen in runs]
    return fit_calibration(runtime, footage)
