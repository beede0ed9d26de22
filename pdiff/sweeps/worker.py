"""Trains one model of a sweep and takes its scores, in a process that can fail alone."""

import logging
import sys
import time
from pathlib import Path

from pydantic import BaseModel

from pdiff.console import show_messages
from pdiff.core.registry import load_plugin
from pdiff.errors import PdiffError
from pdiff.files import write_json, write_text
from pdiff.inference.calibration import open_recalibrated
from pdiff.inference.detector import Detector
from pdiff.model.io import METADATA, RECIPE
from pdiff.recipes.load import load_recipe
from pdiff.scoring import score_videos
from pdiff.training.train import train
from pdiff.training.trainer import Interrupted
from pdiff.video.datasets import find_videos

logger = logging.getLogger("pdiff.sweeps.worker")

DONE = "done.json"
FAILURE = "failure.txt"
INTERRUPTED = 130


class Job(BaseModel):
    """What a worker is told. Recipes are YAML files in the folders."""

    folder: Path
    results: list[Path]
    train: Path
    test: Path
    seed: int
    fps: float | None
    device: str | None
    plugins: list[Path]


def main() -> None:
    show_messages()
    job = Job.model_validate_json(sys.stdin.read())
    try:
        work(job)
    except (Interrupted, KeyboardInterrupt) as stop:
        logger.info(str(stop))
        sys.exit(INTERRUPTED)
    except (PdiffError, OSError) as error:
        _record_failure(job.results, str(error))
    except Exception as error:
        _record_failure(job.results, f"{type(error).__name__}: {error}")
        raise


def work(job: Job) -> None:
    for plugin in job.plugins:
        load_plugin(plugin)
    model = job.folder / "model"
    if not (model / METADATA).exists():
        train(
            job.folder / RECIPE,
            job.train,
            model,
            seed=job.seed,
            fps=job.fps,
            device=job.device,
            resume=model.exists(),
        )
    for results in job.results:
        try:
            _score(job, model, results)
        except PdiffError as error:
            _record_failure([results], str(error))


def _score(job: Job, model: Path, results: Path) -> None:
    detector = open_as(results / RECIPE, model, job.train, job.fps, job.device)
    detector.runtime.limit_kernel_caches()
    videos = find_videos(job.test, split="test", fps=job.fps)
    started = time.monotonic()
    outcome = score_videos(detector, videos, results)
    if not outcome.ok:
        raise PdiffError(f"These videos could not be scored: {', '.join(outcome.failed)}.")
    rate = outcome.frames / (time.monotonic() - started)
    write_json(results / DONE, {"fps": rate, "steps": detector.metadata.steps})


def open_as(
    recipe: Path, model: Path, normal: Path, fps: float | None, device: str | None
) -> Detector:
    """The model's weights in another recipe. What no longer holds is calibrated again."""
    videos = find_videos(normal, split="train", fps=fps)
    return open_recalibrated(model, load_recipe(recipe), videos, device)


def _record_failure(folders: list[Path], reason: str) -> None:
    for folder in folders:
        write_text(folder / FAILURE, reason)


if __name__ == "__main__":
    main()
