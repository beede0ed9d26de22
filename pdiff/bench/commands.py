"""Whole commands, each in a new process: how soon they answer, and their peak memory."""

import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import cycle, islice

import psutil

from pdiff.bench.workload import Figure, Workload
from pdiff.demo.scene import record
from pdiff.errors import PdiffError

_SHORT_RUN = 2000


def start_up(work: Workload) -> Iterator[Figure]:
    yield Figure("pdiff --help", min(_run("--help")[0] for _ in range(5)), "s")


def peak_memory(work: Workload) -> Iterator[Figure]:
    data = [word for path in work.normal for word in ("--data", path)]
    clip = record(work.folder / "few.mp4", work.pictures(8), work.fps)
    # Two of the paper's 16 clips are enough, since it is the micro-batch that takes the memory.
    brief = {"fast": ["train.steps=100"], "ma-pdm": ["train.steps=1", "train.batch=2"]}
    for recipe, changes in brief.items():
        model, out = work.folder / f"peak-{recipe}", work.folder / "peak"
        sets = [word for change in changes for word in ("--set", change)]
        normal = data if recipe == "fast" else ["--data", clip]
        scored = [video.path for video in work.videos] if recipe == "fast" else [clip]
        device = ("--device", work.device)
        peak = _run("train", recipe, *normal, "--out", model, *sets, *device)[1]
        yield Figure(f"pdiff train {recipe}", peak, "MB at most")
        peak = _run("score", model, *scored, "--out", out, *device)[1]
        yield Figure(f"pdiff score, {recipe}", peak, "MB at most")


def scaling(work: Workload) -> Iterator[Figure]:
    """One video, and one ten times as long. Start-up is what a video of a few frames takes."""
    pictures, runs = work.pictures(500), []
    for frames in (16, _SHORT_RUN, 10 * _SHORT_RUN):
        path = record(work.folder / "looped.mp4", islice(cycle(pictures), frames), work.fps)
        out = ("--out", work.folder / "scaling", "--device", work.device)
        runs.append(_run("score", work.fast_folder, path, *out))
    (idle, _), (short, short_peak), (long, long_peak) = runs
    yield Figure("pdiff score, start-up", idle, "s")
    yield Figure("ten times the footage", (long - idle) / (short - idle), "x the time")
    yield Figure("ten times the footage", long_peak / short_peak, "x the peak memory")


def _run(*arguments: object) -> tuple[float, float]:
    """The seconds that a command takes, and the most megabytes that it was seen to hold."""
    command = [sys.executable, "-m", "pdiff", *map(str, arguments)]
    started, peak = time.perf_counter(), 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, process.memory_info().rss)
            time.sleep(0.005)
    if process.returncode:
        raise PdiffError(f"`pdiff {' '.join(command[3:])}` failed.")
    return time.perf_counter() - started, peak / 1e6
