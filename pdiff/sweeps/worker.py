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
from pdiff.recipes.load import load_recipe
from pdiff.video.datasets import find_videos

logger = logging.getLogger("pdiff.sweeps.worker")


def open_as(
    recipe: Path, model: Path, normal: Path, fps: float | None, device: str | None
) -> Detector:
    """The model's weights in another recipe. What no longer holds is calibrated again."""
    videos = find_videos(normal, split="train", fps=fps)
    return open_recalibrated(model, load_recipe(recipe), videos, device)


DONE, FAILURE = "done.json", "failure.txt"
INTERRUPTED = 130


class Order(BaseModel):
    """What a worker is told. Recipes are YAML files in the folders."""

    folder: Path
    results: list[Path]
    train: Path
    test: Path
    seed: int
    fps: float | None
    device: str | None
    plugins: list[Path]


def work(order: Order) -> None:
    from pdiff.model.io import METADATA, RECIPE
    from pdiff.training.train import train

    for plugin in order.plugins:
        load_plugin(plugin)
    if not (model := order.folder / "model").joinpath(METADATA).exists():
        train(
            order.folder / RECIPE,
            order.train,
            model,
            seed=order.seed,
            fps=order.fps,
            device=order.device,
            resume=model.exists(),
        )
    for results in order.results:
        try:
            _score(order, model, results)
        except PdiffError as error:
            _blame([results], str(error))


def _score(order: Order, model: Path, results: Path) -> None:
    from pdiff.model.io import RECIPE
    from pdiff.scoring import score_videos
    from pdiff.video.datasets import find_videos

    detector = open_as(results / RECIPE, model, order.train, order.fps, order.device)
    videos, started = find_videos(order.test, split="test", fps=order.fps), time.monotonic()
    outcome = score_videos(detector, videos, results)
    if not outcome.ok:
        raise PdiffError(f"These videos could not be scored: {', '.join(outcome.failed)}.")
    rate = outcome.frames / (time.monotonic() - started)
    write_json(results / DONE, {"fps": rate, "steps": detector.metadata.steps})


def _blame(folders: list[Path], reason: str) -> None:
    for folder in folders:
        write_text(folder / FAILURE, reason)


def main() -> None:
    from pdiff.training.trainer import Interrupted

    show_messages()
    order = Order.model_validate_json(sys.stdin.read())
    try:
        work(order)
    except (Interrupted, KeyboardInterrupt) as stop:
        logger.info(str(stop))
        sys.exit(INTERRUPTED)
    except (PdiffError, OSError) as error:
        _blame(order.results, str(error))
    except Exception as error:
        _blame(order.results, f"{type(error).__name__}: {error}")
        raise


if __name__ == "__main__":
    main()
