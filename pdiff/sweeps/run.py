"""Running the cells of a sweep that are not done yet."""

import logging
import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from pdiff.files import write_text
from pdiff.model.io import RECIPE
from pdiff.sweeps import worker
from pdiff.sweeps.plan import Cell
from pdiff.sweeps.worker import DONE, FAILURE, INTERRUPTED, Job

logger = logging.getLogger(__name__)


def is_done(cell: Cell) -> bool:
    return (cell.results / DONE).exists()


def run_cells(
    cells: Sequence[Cell], *, jobs: int, device: str | None, plugins: Sequence[Path]
) -> None:
    """Give each model that lacks some scores to a worker, `jobs` at a time."""
    waiting: dict[Path, list[Cell]] = {}
    for cell in cells:
        if not is_done(cell):
            waiting.setdefault(cell.folder, []).append(cell)
    models = len({cell.folder for cell in cells})
    logger.info(f"{models - len(waiting)} of {models} models are already trained and scored.")
    pool = ThreadPoolExecutor(jobs)
    try:
        list(pool.map(lambda group: _run_model(group, jobs, device, plugins), waiting.values()))
    finally:
        pool.shutdown(cancel_futures=True)


def _run_model(cells: list[Cell], jobs: int, device: str | None, plugins: Sequence[Path]) -> None:
    first = cells[0]
    benchmark = first.benchmark
    title = f"{benchmark.name}, {first.row}, seed {first.seed}"
    logger.info(f"Starting {title}.")
    write_text(first.folder / RECIPE, first.trained.to_yaml())
    for cell in cells:
        write_text(cell.results / RECIPE, cell.scored.to_yaml())
        (cell.results / FAILURE).unlink(missing_ok=True)
    job = Job(
        folder=first.folder,
        results=list(dict.fromkeys(cell.results for cell in cells)),
        train=benchmark.train,
        test=benchmark.test,
        seed=first.seed,
        fps=benchmark.fps,
        device=device,
        plugins=list(plugins),
    )
    status = _launch(job, jobs)
    if status == INTERRUPTED:
        return
    unfinished = [cell.results / FAILURE for cell in cells if not is_done(cell)]
    for failure in unfinished:
        if not failure.exists():
            write_text(failure, f"Its process ended with status {status}.")
    if unfinished:
        logger.info(f"Failed {title}: {unfinished[0].read_text(encoding='utf-8')}")
    else:
        logger.info(f"Finished {title}.")


def _launch(job: Job, jobs: int) -> int:
    """Several workers share the cores, and write to logs so that their progress doesn't mix."""
    environment = dict(os.environ)
    with ExitStack() as stack:
        log = None
        if jobs > 1:
            environment.setdefault("OMP_NUM_THREADS", str(max((os.cpu_count() or 1) // jobs, 1)))
            log = stack.enter_context((job.folder / "log.txt").open("a"))
        command = [sys.executable, "-P", "-m", worker.__name__]
        message = job.model_dump_json().encode()
        return subprocess.run(command, input=message, stderr=log, env=environment).returncode
