"""A whole training run, from a recipe and footage to a calibrated model folder."""

import logging
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from accelerate import Accelerator

from pdiff.distributed import is_main_process, require_shared, start_accelerator, together
from pdiff.errors import FootageError, RecipeError, TrainingError
from pdiff.files import locked
from pdiff.inference.calibration import CalibrationClip, describe, fit_calibration
from pdiff.inference.detector import Detector
from pdiff.inference.runtime import Runtime
from pdiff.model import upgrade
from pdiff.model.checkpoint import Header, SavedClip, SavedModel
from pdiff.model.io import METADATA, ModelMetadata, read_metadata, require_vacant, save_model
from pdiff.recipes.document import Overrides
from pdiff.recipes.load import load_recipe
from pdiff.recipes.schema import Recipe
from pdiff.training.checkpoint import (
    Checkpoints,
    checkpoints_in,
    is_finished,
    last_good,
    was_saved_with,
)
from pdiff.training.data import calibration_runs
from pdiff.training.estimate import FootageSize, estimate_time, preview
from pdiff.training.log import LOG, require_trackers
from pdiff.training.prepare import Prepared, fingerprints_of, of_video, prepare
from pdiff.training.starting import InitialModel, Start, resuming
from pdiff.training.trainer import training_loop
from pdiff.training.validation import Validation
from pdiff.video.datasets import Sources, find_videos
from pdiff.video.source import Video

logger = logging.getLogger(__name__)

STORE = ".frames"


def train(
    recipe: str | Path | Recipe,
    data: Sources,
    out: str | Path,
    *,
    seed: int = 0,
    overrides: Overrides = (),
    size: str | None = None,
    fps: float | None = None,
    device: str | None = None,
    resume: bool = False,
    overwrite: bool = False,
    init: str | Path | None = None,
    validate: Sources | None = None,
    labels: str | Path | None = None,
    protocol: str = "default",
    validate_every: int | None = None,
    keep_every: int | None = None,
) -> Detector:
    """Learn the normal footage in `data`, save the model in the folder `out`, and return it.

    `data` is a path, a `Video`, one video's frames as an array or a tensor, or a list of these.
    `init` is a model to fine-tune. `validate` is footage whose AUC against `labels` is logged as
    the run goes. `keep_every` keeps a checkpoint every so many steps, in `out/kept`.
    """
    if not isinstance(recipe, Recipe):
        recipe = _load(recipe, overrides, size, Path(out) if resume else None)
    elif overrides or size:
        raise RecipeError("Give overrides and size to load_recipe, or name the recipe here.")
    if seed < 0:
        raise TrainingError(f"The seed must be 0 or more, not {seed}.")
    if any(every is not None and every < 1 for every in (validate_every, keep_every)):
        raise TrainingError("validate_every and keep_every must be 1 or more.")
    if validate is None and (labels or validate_every or protocol != "default"):
        raise TrainingError("--labels, --protocol and --validate-every go with --validate.")
    out = Path(out)
    if not (videos := find_videos(data, split="train", fps=fps)):
        raise FootageError("There is no footage to train on.")
    footage_size = FootageSize.of(videos, recipe.footage.fps)
    validation = None
    if validate is not None:
        validation = Validation(recipe, validate, labels, protocol, validate_every, fps)

    with _accelerator_for(recipe, device, out) as accelerator, _lock_output(out, resume, overwrite):
        # Someone who has asked for days of work should hear of it before the decoding.
        if footage_size.is_slow_to_decode and not resume and is_main_process():
            logger.info(preview(recipe, videos, footage_size, accelerator))

        # Find where to start.
        fingerprints = fingerprints_of(recipe, videos)
        footage = {video.name: fingerprint for video, fingerprint in fingerprints.items()}
        checkpoints = Checkpoints(out, recipe, seed, footage)
        extending = resume and not overwrite and is_finished(out)
        latest = checkpoints.latest(extending=extending) if resume else None
        first_step = latest.step if latest else 0
        initial = InitialModel(init) if init and not latest else None
        start: Start | None = initial.take if initial else None
        lineage = _lineage(initial, latest, footage)
        if latest and lineage.started_from:
            start = resuming(checkpoints.weights())
        elif latest and init:
            raise TrainingError(
                f"The run in {out} began without --init. Leave out --init to go on with it, or "
                "choose another --out to fine-tune."
            )
        if validation:
            validation.require_apart(lineage.trained_on.values())

        # Decode the footage, and build the networks.
        prepared = prepare(recipe, fingerprints, seed, out / STORE, accelerator.device, start=start)
        if extending and prepared.steps <= first_step:
            raise checkpoints.nothing_to_resume(first_step)
        _tell(prepared.summary())
        if initial:
            _tell(initial.report)
        if extending:
            _tell(f"Extending the run from step {first_step:,}. It will be calibrated again.")
            if count := len(read_metadata(out).accepted):
                logger.warning(f"What it had accepted ({count} in all) must be accepted again.")
        elif resume:
            _tell(f"Resuming from step {first_step:,}.")
        ensemble = prepared.ensemble
        metadata = ModelMetadata(
            preprocessing=ensemble.preprocessing,
            cameras=ensemble.setup.cameras,
            seed=seed,
            plugins=ensemble.plugins(),
            steps=prepared.steps,
            trained_on=lineage.trained_on,
            started_from=lineage.started_from,
        )
        normal, saved_clips = _calibration_clips(prepared, fingerprints, lineage.inherited)
        checkpoints.model = SavedModel(
            recipe=recipe.model_dump(mode="json"), metadata=metadata, calibration_clips=saved_clips
        )

        # Train.
        if prepared.steps > 0:
            with together():
                if validation and is_main_process():
                    validation.start(metadata, normal, accelerator.device)
            frames = len(prepared.store)
            estimate = estimate_time(prepared, accelerator, prepared.steps, frames, first_step)
            _tell(str(estimate))
            prepared.cache_signals()
            training_loop(
                prepared,
                accelerator,
                checkpoints,
                first_step,
                estimate.micro_batch,
                validation,
                keep_every,
            )
        elif validation:
            _tell(
                "No step is taken, so nothing is validated. Evaluate the model with `pdiff eval`."
            )

        # Calibrate and save.
        with together():
            if is_main_process():
                runtime = Runtime(ensemble, seed, accelerator.device, plain=False)
                calibration = fit_calibration(runtime, normal)
                save_model(out, ensemble, metadata.model_copy(update={"calibration": calibration}))
                checkpoints.retire(ensemble, prepared.steps)
                logger.info(describe(calibration))
        return Detector.load(out, device=accelerator.device)


def dry_run(
    recipe: Recipe, data: Sources, *, fps: float | None = None, device: str | None = None
) -> str:
    """The resolved recipe, and what training it on this footage and hardware would take."""
    videos = find_videos(data, split="train", fps=fps)
    footage_size = FootageSize.of(videos, recipe.footage.fps)
    with _accelerator_for(recipe, device, Path()) as accelerator:
        return f"{recipe.to_yaml()}\n{preview(recipe, videos, footage_size, accelerator)}"


def _load(name: str | Path, overrides: Overrides, size: str | None, resumed: Path | None) -> Recipe:
    """A run that an earlier release began goes on with the recipe as that release had it."""
    if resumed:
        with suppress(RecipeError):
            earlier = load_recipe(name, overrides, size, replacing=upgrade.RECIPES)
            if was_saved_with(resumed, earlier):
                return earlier
    return load_recipe(name, overrides, size)


class _Lineage(NamedTuple):
    """What a model was fine-tuned from, and all the footage that its weights have seen."""

    started_from: str | None
    trained_on: dict[str, str]
    inherited: set[str]
    """The fingerprints of the videos that an earlier model saw."""


def _lineage(
    initial: InitialModel | None, latest: Header | None, footage: Mapping[str, str]
) -> _Lineage:
    name, earlier = None, {}
    if initial:
        name = initial.name
        earlier = {f"{name}: {video}": f for video, f in initial.metadata.trained_on.items()}
    elif latest and latest.model:
        name, seen = latest.model.metadata.started_from, latest.model.metadata.trained_on
        earlier = {video: f for video, f in seen.items() if video not in footage}
    own = {video: of_video(fingerprint) for video, fingerprint in footage.items()}
    return _Lineage(name, earlier | own, set(earlier.values()))


def _calibration_clips(
    prepared: Prepared, fingerprints: Mapping[Video, str], inherited: set[str]
) -> tuple[list[CalibrationClip], list[SavedClip]]:
    """The normal footage to calibrate on: to be read from the store, and as a checkpoint has it."""
    ensemble, store = prepared.ensemble, prepared.store
    settings, shortest = ensemble.recipe.calibration, 4 * (ensemble.setup.history + 1)
    frames = max(settings.frames, shortest)
    runs = calibration_runs(prepared.split, store, frames, shortest if settings.spread else None)
    clips, saved, stop = [], [], None
    # In order, so that what arrived in one run and stays is still there in the next.
    for run, is_held_back in sorted(runs, key=lambda pair: pair[0].start):
        follows = run.start == stop and not store.rows["discontinuity"][run.start]
        stop = run.stop
        video = prepared.video_of(run)
        fingerprint = of_video(fingerprints[video])
        first, last = store.rows["index"][[run[0], run[-1]]].tolist()
        saved.append(
            SavedClip(
                name=video.name,
                path=None if video.is_in_memory else str(video.path.absolute()),
                fps=video.fps,
                fingerprint=fingerprint,
                first=first,
                last=last,
                frames=len(run),
                unseen=is_held_back and fingerprint not in inherited,
                follows=follows,
            )
        )
        clips.append(CalibrationClip.of(saved[-1], partial(store.frames, run)))
    return clips, saved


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
    if overwrite or (resume and (unfinished or (out / METADATA).exists())):
        return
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
