"""The benchmark's parts, and running them."""

import platform
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import torch

from pdiff.bench import day, live, speed, training
from pdiff.bench.workload import Figure, Models, Workload
from pdiff.demo.scene import record
from pdiff.errors import PdiffError, suggest


def _watching(work: Workload) -> Iterator[Figure]:
    detector, busy = work.fast(), work.videos[0].path
    still = record(work.folder / "still.mp4", work.still_pictures(100), work.fps)
    for name, videos in (
        ("watch, 8 busy cameras", [busy] * 8),
        ("watch, 32 busy cameras", [busy] * 32),
        ("watch, 10 busy and 90 idle cameras", [busy] * 10 + [still] * 90),
    ):
        load = live.watch_cameras(detector, videos, seconds=30)
        yield Figure(name, load.dropped, f"frames dropped of {load.sent:,}")
        yield Figure(name, load.cores, "cores in use")
        if load.delays:
            yield Figure(name, max(load.delays), "s at most from an event's start to its notice")


def _soak(work: Workload) -> Iterator[Figure]:
    growth = live.memory_growth(work.fast(), work.videos[0].path)
    yield Figure(f"watch, {growth.frames:,} frames", growth.warm_mb, "MB after a tenth")
    yield Figure(f"watch, {growth.frames:,} frames", growth.final_mb, "MB at the end")


def _day(work: Workload) -> Iterator[Figure]:
    found = day.watch_a_day(work.fast(), work.hours, work.folder / "day")
    name = f"watch, a day of {work.hours:g} h"
    yield Figure(name, found.scored, f"frames scored of {found.frames:,}")
    for what, sizes in (("memory", found.memory_mb), ("disk", found.disk_mb)):
        for when, size in (("after a tenth", sizes[0]), ("halfway", sizes[4]), ("last", sizes[-1])):
            yield Figure(f"{name}, {what}", size, f"MB {when}")
    yield Figure(name, sum(found.incidents), f"incidents caught of {len(found.incidents)}")
    yield Figure(name, sum(found.incidents[-1:]), "caught of the last 1")
    yield Figure(name, found.van_events, "events of vans that come or go")
    yield Figure(name, found.false_alarms, "other events")
    yield Figure(name, found.longest_event, "s, the longest event")
    yield Figure(name, found.unended, "events with no end")


PARTS: dict[str, Callable[[Workload], Iterator[Figure]]] = {
    "fast": speed.fast,
    "accurate": speed.accurate,
    "in-memory": speed.in_memory,
    "pushed": speed.pushed,
    "contended": speed.contended,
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
    "day": _day,
}
USUAL = ("fast", "in-memory", "ma-pdm", "start-up")


def run_parts(
    names: Sequence[str],
    data: Sequence[Path],
    models: Models,
    device: str | None,
    hours: float = 24,
) -> Iterator[Figure]:
    if "all" in names:
        names = [name for name in PARTS if name != "day"]
    names = names or USUAL
    if unknown := [name for name in names if name not in PARTS]:
        raise PdiffError(f"There is no part '{unknown[0]}'. {suggest(unknown[0], PARTS)}")
    if "day" in names and data:
        raise PdiffError("The part 'day' films the generated scene, so it takes no --data.")
    with tempfile.TemporaryDirectory(prefix="pdiff-bench-") as scratch:
        work = Workload(Path(scratch), data, models, device, hours)
        yield Figure(_hardware(work.device), torch.get_num_threads(), "threads")
        for name in names:
            yield from PARTS[name](work)


def _hardware(device: torch.device) -> str:
    processor = f"{platform.machine()} with {torch.backends.cpu.get_cpu_capability()}"
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else processor
    return f"{name}, torch {torch.__version__}"
