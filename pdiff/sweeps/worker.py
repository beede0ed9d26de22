"""Trains one model of a sweep and takes its scores, in a process that can fail alone."""

import logging
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from pdiff.calibrating import is_stale, recalibrated
from pdiff.console import show_messages
from pdiff.core.registry import load_plugin
from pdiff.errors import PdiffError
from pdiff.files import write_json, write_text
from pdiff.inference.detector import Detector
from pdiff.model.io import METADATA, RECIPE, load_model
from pdiff.recipes.load import load_recipe
from pdiff.scoring import score_videos
from pdiff.sweeps.sharing import can_share, sharing_a_pass
from pdiff.training.train import train
from pdiff.training.trainer import Interrupted
from pdiff.video.datasets import find_videos
from pdiff.video.source import Video

logger = logging.getLogger("pdiff.sweeps.worker")

DONE = "done.json"
FAILURE = "failure.txt"
INTERRUPTED = 130

Views = dict[Path, Detector]
"""Ways to score one model, by the folders of their results."""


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
    waiting: Views = {}
    for results in job.results:
        try:
            ensemble, metadata = load_model(
                model, load_recipe(results / RECIPE), recalibrating=True
            )
            waiting[results] = Detector(ensemble, metadata, job.device)
        except PdiffError as error:
            _record_failure([results], str(error))
    normal = find_videos(job.train, split="train", fps=job.fps)
    videos = find_videos(job.test, split="test", fps=job.fps)

    def calibrate(results: Path, detector: Detector, _: float | None) -> None:
        recalibrated(detector, normal)

    stale = {results: detector for results, detector in waiting.items() if is_stale(detector)}
    for results in _in_shared_passes(stale, calibrate):
        del waiting[results]
    _in_shared_passes(waiting, partial(_score, videos))


def _in_shared_passes(views: Views, run: Callable[[Path, Detector, Any], Any]) -> list[Path]:
    """Run each view, and give those that failed. `run` is told what it gave for a pass's first."""
    waiting, failed = dict(views), []
    while waiting:
        first = next(iter(waiting.values()))
        group = {results: own for results, own in waiting.items() if can_share(first, own)}
        with sharing_a_pass(list(group.values())):
            of_first = None
            for results, detector in group.items():
                del waiting[results]
                try:
                    of_first = run(results, detector, of_first)
                except PdiffError as error:
                    _record_failure([results], str(error))
                    failed.append(results)
                    if detector is first:
                        break  # It left the others nothing, so they get a pass of their own.
    return failed


def _score(videos: list[Video], results: Path, detector: Detector, rate: float | None) -> float:
    """A view that ran no networks reports the frame rate of the one that did."""
    detector.runtime.tune_process()
    started = time.monotonic()
    outcome = score_videos(detector, videos, results)
    if not outcome.ok:
        raise PdiffError(f"These videos could not be scored: {', '.join(outcome.failed)}.")
    rate = rate or outcome.frames / (time.monotonic() - started)
    write_json(results / DONE, {"fps": rate, "steps": detector.metadata.steps})
    return rate


def _record_failure(folders: list[Path], reason: str) -> None:
    for folder in folders:
        write_text(folder / FAILURE, reason)


if __name__ == "__main__":
    main()
