"""How quickly footage is scored, in this process and through whole commands."""

import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import av
import cv2
import numpy as np
import psutil

from pdiff.bench.workload import Figure, Workload, best_rate
from pdiff.demo.scene import record
from pdiff.errors import PdiffError
from pdiff.inference.detector import Detector
from pdiff.scoring import score_and_report
from pdiff.video.datasets import find_videos

_FPS = "frames/s"
_CPU = "ms of CPU time"
_TIMES = "x plain MA-PDM"
_SHORT_RUN = 2000  # Frames.


class _Usage(NamedTuple):
    seconds: float
    peak_mb: float


def fast(work: Workload) -> Iterator[Figure]:
    yield Figure("plain MA-PDM", work.baseline, _FPS)
    detector = work.fast()
    rate = work.file_rate(detector)
    yield Figure("fast, from file to scores", rate, _FPS)
    yield Figure("fast, from file to scores", rate / work.baseline, _TIMES)

    ungated = [f"models.{name}.score_cropper=sliding-window" for name in detector.recipe.models]
    rate = work.file_rate(work.fast(ungated))
    yield Figure("fast, every patch scored", rate, _FPS)
    yield Figure("fast, every patch scored", rate / work.baseline, _TIMES)

    out = work.folder / "report"
    rate = best_rate(lambda: score_and_report(detector, work.videos, out).frames, 2)
    yield Figure("fast, with the report", rate, _FPS)


def accurate(work: Workload) -> Iterator[Figure]:
    yield Figure("plain MA-PDM", work.baseline, _FPS)
    rate = work.file_rate(work.accurate())
    yield Figure("accurate, from file to scores", rate, _FPS)
    yield Figure("accurate, from file to scores", rate / work.baseline, _TIMES)


def in_memory(work: Workload) -> Iterator[Figure]:
    detector = work.fast()
    pictures = _as_sent(work.pictures(2000), detector)
    frames = np.stack(list(islice(cycle(pictures), 20_000 if work.on_gpu else 2000)))
    rate = best_rate(lambda: len(detector.score(frames, work.fps).score))
    yield Figure("fast, frames in memory", rate, _FPS)


def pushed(work: Workload) -> Iterator[Figure]:
    """CPU time. The still picture lasts five minutes, and its first seconds count too."""
    detector = work.fast()
    busy = _as_sent(work.pictures(600), detector)
    still = _as_sent(work.still_pictures(100), detector) * round(3 * work.fps)

    def cost(pictures: list[np.ndarray], batch: int) -> float:
        def push_all() -> int:
            stream = detector.stream(work.fps, batch=batch)
            return sum(len(stream.push(picture)) for picture in pictures) + len(stream.close())

        return 1000 / best_rate(push_all, 2, time.process_time)

    batched = cost(busy, detector.runtime.batch)
    yield Figure("fast, a busy frame in a batch", batched, _CPU)
    for batch, how in ((1, "singly"), (4, "in fours")):
        own = cost(busy, batch)
        yield Figure(f"fast, a busy frame pushed {how}", own, _CPU)
        yield Figure(f"fast, a busy frame pushed {how}", batched / own, "x the batched rate")
    idle = cost(still, 1)
    yield Figure("fast, an idle frame pushed singly", idle, _CPU)
    yield Figure("fast, an idle frame pushed singly", idle / batched, "x a batched busy one's cost")


def _as_sent(pictures: list[np.ndarray], detector: Detector) -> list[np.ndarray]:
    """A grey camera's frames have one channel."""
    if detector.preprocessing.channels == 1:
        return [np.ascontiguousarray(picture[..., 1]) for picture in pictures]
    return pictures


def contended(work: Workload) -> Iterator[Figure]:
    """Whole commands, alone and then beside a program that keeps one core busy."""
    data = [word for path in work.normal for word in ("--data", path)]
    commands = {
        "train": ("fast", *data, "--overwrite"),
        "score": (work.fast_folder, *(video.path for video in work.videos)),
    }
    for name, given in commands.items():
        arguments = (name, *given, "--out", work.folder / name, "--device", work.device)
        alone = _run(*arguments).seconds
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
            try:
                beside = _run(*arguments).seconds
            finally:
                neighbour.kill()
        yield Figure(f"pdiff {name}, alone", alone, "s")
        yield Figure(f"pdiff {name}, beside a busy core", beside / alone, "x the time")


def full_hd(work: Workload) -> Iterator[Figure]:
    """The same footage, stretched to 1080p. At 30 fps, one frame in three is a working frame."""
    detector = work.fast()
    pictures = work.pictures(2000)
    own = work.file_rate(detector)
    detector.preprocessing = detector.preprocessing.model_copy(update={"stretch": True})
    for fps in (10, 30):
        large = (cv2.resize(picture, (1920, 1080)) for picture in pictures)
        path = record(work.folder / "1080p.mp4", large, fps, crf="23")
        name = f"1080p at {fps} fps"
        decoding = best_rate(partial(_decode, path))
        rate = work.file_rate(detector, find_videos(path, split="test"))
        yield Figure(f"{name}, decoding alone", decoding, _FPS)
        yield Figure(f"{name}, fast", rate, _FPS)
        share = 100 * rate / min(decoding, own)
        yield Figure(f"{name}, fast", share, "% of the lesser of decoding and its usual rate")


def _decode(path: Path) -> int:
    with av.open(str(path)) as container:
        container.streams.video[0].cctx.thread_type = "AUTO"
        return sum(1 for _ in container.decode(video=0))


def paper(work: Workload, compiled: bool = False) -> Iterator[Figure]:
    yield Figure("plain MA-PDM", work.baseline, _FPS)
    detector = work.paper([f"inference.compile={compiled}"])
    rate = work.paper_rate(detector, 314 if work.on_gpu else 1)
    name = f"ma-pdm in {detector.runtime.precision}"
    if compiled:
        name += ", compiled"
    yield Figure(name, rate, _FPS)
    yield Figure(name, rate / work.baseline, _TIMES)


def agreement(work: Workload) -> Iterator[Figure]:
    """bf16 is measured on any hardware, though it is slow where it isn't native."""
    from scipy.stats import spearmanr

    plain = _scores(work, "fp32", plain=True)
    for precision in ("fp32", "bf16"):
        correlation = spearmanr(plain, _scores(work, precision)).statistic
        yield Figure(f"reduced ma-pdm in {precision}", correlation, "rank correlation with plain")


def _scores(work: Workload, precision: str, *, plain: bool = False) -> np.ndarray:
    changes = {"inference.precision": precision}
    detector = Detector.load(
        work.reduced_folder, device=work.device, overrides=changes, plain=plain
    )
    every = np.concatenate([detector.score(video).score for video in work.videos])
    return every[np.isfinite(every)]


def start_up(work: Workload) -> Iterator[Figure]:
    yield Figure("pdiff --help", min(_run("--help").seconds for _ in range(5)), "s")


def peak_memory(work: Workload) -> Iterator[Figure]:
    data = [word for path in work.normal for word in ("--data", path)]
    clip = record(work.folder / "few.mp4", work.pictures(8), work.fps)
    # Two of the paper's 16 clips are enough, since it is the micro-batch that takes the memory.
    brief = {"fast": ["train.steps=100"], "ma-pdm": ["train.steps=1", "train.batch=2"]}
    for recipe, changes in brief.items():
        model = work.folder / f"peak-{recipe}"
        out = work.folder / "peak"
        sets = [word for change in changes for word in ("--set", change)]
        normal = data if recipe == "fast" else ["--data", clip]
        scored = [video.path for video in work.videos] if recipe == "fast" else [clip]
        device = ("--device", work.device)
        peak = _run("train", recipe, *normal, "--out", model, *sets, *device).peak_mb
        yield Figure(f"pdiff train {recipe}", peak, "MB at most")
        peak = _run("score", model, *scored, "--out", out, *device).peak_mb
        yield Figure(f"pdiff score, {recipe}", peak, "MB at most")


def scaling(work: Workload) -> Iterator[Figure]:
    """One video, and one ten times as long. Start-up is what a video of a few frames takes."""
    pictures = work.pictures(500)
    runs = []
    for frames in (16, _SHORT_RUN, 10 * _SHORT_RUN):
        path = record(work.folder / "looped.mp4", islice(cycle(pictures), frames), work.fps)
        out = ("--out", work.folder / "scaling", "--device", work.device)
        runs.append(_run("score", work.fast_folder, path, *out))
    idle, short, long = runs
    yield Figure("pdiff score, start-up", idle.seconds, "s")
    ratio = (long.seconds - idle.seconds) / (short.seconds - idle.seconds)
    yield Figure("ten times the footage", ratio, "x the time")
    yield Figure("ten times the footage", long.peak_mb / short.peak_mb, "x the peak memory")


def _run(*arguments: object) -> _Usage:
    """Run a command, and watch its memory."""
    command = [sys.executable, "-m", "pdiff", *map(str, arguments)]
    started = time.perf_counter()
    peak = 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, process.memory_info().rss)
            time.sleep(0.005)
    if process.returncode:
        raise PdiffError(f"`pdiff {' '.join(command[3:])}` failed.")
    return _Usage(time.perf_counter() - started, peak / 1e6)
