"""A whole training run, from a recipe and footage to a calibrated model folder."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from accelerate import Accelerator
from accelerate.utils import broadcast_object_list
from filelock import FileLock, Timeout

from pdiff.console import duration, progress, say
from pdiff.errors import ModelError, PdiffError, RecipeError, TrainingError
from pdiff.footage import Video, find_videos
from pdiff.network.card import Calibration, Card
from pdiff.network.folder import CARD, require_vacant, save_model
from pdiff.processes import start_accelerator
from pdiff.recipes import Recipe, load_recipe
from pdiff.recipes.merging import Overrides
from pdiff.scoring.calibration import describe, fit_calibration, measure_stretches
from pdiff.scoring.detector import Detector
from pdiff.scoring.runtime import Runtime
from pdiff.training.checkpoints import Checkpoints
from pdiff.training.holdout import calibration_runs
from pdiff.training.journal import Journal, require_trackers
from pdiff.training.loop import run_steps
from pdiff.training.preparing import Prepared, prepare
from pdiff.training.trainer import Trainer
from pdiff.training.trial import run_trial

_LONG_RUN = 12 * 3600
_STORE = ".frames"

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
    out, videos = Path(out), _fingerprinted(data, fps)
    footage = {video.name: fingerprint for video, fingerprint in videos.items()}
    checkpoints = Checkpoints(out, recipe, seed, footage)
    accelerator = _start(recipe, device, out)
    tell = say if accelerator.is_main_process else lambda _: None

    with _claim(out, accelerator, checkpoints, resume, overwrite):
        first_step = checkpoints.last_step() if resume else 0
        prepared = prepare(recipe, videos, seed, out / _STORE, accelerator.device)
        tell(prepared.summary())
        if prepared.steps:
            prepared.cache_signals()
            micro_batch, seconds = _estimate(prepared, accelerator, first_step)
            tell(_forecast(seconds, accelerator))
            trainer = Trainer(
                prepared.network, prepared.source, accelerator, prepared.steps, micro_batch
            )
            if first_step:
                trainer.restore(checkpoints.load())
                tell(f"Resuming from step {first_step:,}.")
            elif accelerator.is_main_process:
                checkpoints.clear()
            journal = Journal(out, accelerator, first_step)
            try:
                run_steps(trainer, first_step, checkpoints, journal)
            finally:
                journal.close()
            trainer.finish()
        if accelerator.is_main_process:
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
        accelerator.wait_for_everyone()
    return Detector.load(out, device=accelerator.device)


def dry_run(
    recipe: Recipe, data: Paths, *, fps: float | None = None, device: str | None = None
) -> str:
    """The resolved recipe, and what training it on this footage and hardware would take."""
    videos = _fingerprinted(data, fps)
    with tempfile.TemporaryDirectory(prefix="pdiff-") as scratch:
        accelerator = _start(recipe, device, Path(scratch))
        prepared = prepare(recipe, videos, 0, Path(scratch), accelerator.device)
        seconds = _estimate(prepared, accelerator, 0)[1] if prepared.steps else 0
    return "\n".join([recipe.to_yaml(), prepared.summary(), _forecast(seconds, accelerator)])


def _fingerprinted(data: Paths, fps: float | None) -> dict[Video, str]:
    return {video: video.fingerprint() for video in find_videos(data, split="train", fps=fps)}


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


@contextmanager
def _claim(
    out: Path, accelerator: Accelerator, checkpoints: Checkpoints, resume: bool, overwrite: bool
) -> Iterator[None]:
    """Keep other runs out of the folder, and tidy it after. Every process hears of a refusal."""
    with ExitStack() as stack:
        refusal: list[PdiffError | None] = [None]
        if accelerator.is_main_process:
            try:
                out.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(out / ".lock", timeout=0))
                _require_usable(out, bool(checkpoints.paths()), resume, overwrite)
                stack.callback(_drop_store, out, checkpoints)
            except Timeout:
                refusal = [TrainingError(f"Another run is training in {out}.")]
            except PdiffError as error:
                refusal = [error]
        if refused := broadcast_object_list(refusal)[0]:
            raise refused
        yield


def _require_usable(out: Path, has_checkpoint: bool, resume: bool, overwrite: bool) -> None:
    if overwrite or (resume and has_checkpoint):
        return
    if resume and (out / CARD).exists():
        raise ModelError(f"{out} holds a finished model, so there is nothing to resume.")
    if has_checkpoint:
        require_vacant(out, "Add --resume to go on with its run, or --overwrite to start again.")
    elif not (resume and (out / "log.jsonl").exists()):
        require_vacant(out)


def _drop_store(out: Path, checkpoints: Checkpoints) -> None:
    """The decoded frames are worth their disk space only to a run that can be resumed."""
    if not checkpoints.paths():
        shutil.rmtree(out / _STORE, ignore_errors=True)


def _precision(accelerator: Accelerator) -> str:
    return "fp32" if accelerator.mixed_precision == "no" else accelerator.mixed_precision


def _estimate(prepared: Prepared, accelerator: Accelerator, first_step: int) -> tuple[int, float]:
    """The clips in a micro-batch, and the seconds that the remaining steps will take."""
    share = -(-prepared.network.recipe.train.batch // accelerator.num_processes)
    trial = run_trial(prepared.network, prepared.source, _precision(accelerator), share)
    return trial.micro_batch, trial.seconds_per_clip * share * (prepared.steps - first_step)


def _forecast(seconds: float, accelerator: Accelerator) -> str:
    count = accelerator.num_processes
    hardware = accelerator.device.type + (f" x {count}" if count > 1 else "")
    forecast = (
        f"Training will take about {duration(seconds)} ({hardware}, {_precision(accelerator)})."
    )
    if seconds < _LONG_RUN:
        return forecast
    return f"Warning: {forecast} For less, try --size reduced, --set train.steps=N, or 'fast'."


def _calibrate(prepared: Prepared, seed: int, accelerator: Accelerator) -> Calibration:
    network, store = prepared.network, prepared.store
    runtime = Runtime(network, seed, accelerator.device, plain=False)
    frames = max(network.recipe.calibration.frames, 4 * (network.setup.history + 1))
    runs = calibration_runs(prepared.split, store.rows["activity"], frames)
    with progress("Calibrating", sum(len(run) for run, _ in runs)) as advance:
        stretches = [
            stretch
            for run, unseen in runs
            for stretch in measure_stretches(runtime, store.frames(run), unseen, advance)
        ]
    return fit_calibration(network, stretches)
