"""The benchmark's parts, and running them."""

import platform
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import torch

from pdiff.bench import live, speed, training
from pdiff.bench.workload import Figure, Models, Workload
from pdiff.errors import PdiffError, suggest


def _watching(work: Workload) -> Iterator[Figure]:
    detector, video = work.fast(), work.videos[0].path
    load = live.frames_dropped(detector, video, cameras=8, seconds=30)
    yield Figure("watch, eight cameras", load.dropped, f"frames dropped of {load.sent:,}")
    yield Figure("watch, eight cameras", load.cores, "cores in use")
    delay = max(live.announcement_delays(detector, video))
    yield Figure("watch, from an event's first frame to its notice", delay, "s")


def _soak(work: Workload) -> Iterator[Figure]:
    growth = live.memory_growth(work.fast(), work.videos[0].path)
    yield Figure(f"watch, {growth.frames:,} frames", growth.warm_mb, "MB after a tenth")
    yield Figure(f"watch, {growth.frames:,} frames", growth.final_mb, "MB at the end")


PARTS: dict[str, Callable[[Workload], Iterator[Figure]]] = {
    "fast": speed.fast,
    "in-memory": speed.in_memory,
    "ma-pdm": speed.paper,
    "start-up": speed.start_up,
    "1080p": speed.full_hd,
    "agreement": speed.agreement,
    "training": training.paper,
    "waiting": training.waiting,
    "compiled": partial(speed.paper, compiled=True),
    "compiled-training": partial(training.paper, compiled=True),
    "memory": speed.peak_memory,
    "scaling": speed.scaling,
    "watch": _watching,
    "soak": _soak,
}
USUAL = ("fast", "in-memory", "ma-pdm", "start-up")


def run_parts(
    names: Sequence[str], data: Sequence[Path], models: Models, device: str | None
) -> Iterator[Figure]:
    if "all" in names:
        names = list(PARTS)
    names = names or USUAL
    if unknown := [name for name in names if name not in PARTS]:
        raise PdiffError(f"There is no part '{unknown[0]}'. {suggest(unknown[0], PARTS)}")
    with tempfile.TemporaryDirectory(prefix="pdiff-bench-") as scratch:
        work = Workload(Path(scratch), data, models, device)
        yield Figure(_hardware(work.device), torch.get_num_threads(), "threads")
        for name in names:
            yield from PARTS[name](work)


def _hardware(device: torch.device) -> str:
    processor = f"{platform.machine()} with {torch.backends.cpu.get_cpu_capability()}"
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else processor
    return f"{name}, torch {torch.__version__}"
