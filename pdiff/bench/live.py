"""How `watch` keeps up, how soon it speaks, and whether it grows. Cameras are on loopback."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil

from pdiff.bench.camera import Camera, Tape
from pdiff.errors import FootageError
from pdiff.live.settings import WatchSettings
from pdiff.live.sink import Notice
from pdiff.live.watcher import Watcher
from pdiff.scoring.detector import Detector

_WARM_UP_SHARE = 0.1


class Load(NamedTuple):
    sent: int
    """Frames that the cameras sent. The last few of each were still on their way at the end."""
    scored: int
    dropped: int
    cores: float
    """CPU time over wall time, with the cameras' own small share."""


class Growth(NamedTuple):
    frames: int
    warm_mb: float
    """Resident memory after the first tenth of the frames."""
    final_mb: float


def frames_dropped(
    detector: Detector, video: str | Path, cameras: int = 8, seconds: float = 60
) -> Load:
    """Watch cameras that each loop the video in real time."""
    tape = Tape(video)
    with _cameras(cameras, lambda: Camera(tape.play, tape.fps)) as served:
        watcher = Watcher(detector, [camera.url for camera in served], [])
        began, cpu = time.monotonic(), time.process_time()
        _run_until(watcher, lambda: time.monotonic() - began > seconds)
        cores = (time.process_time() - cpu) / (time.monotonic() - began)
        tallies = watcher.tallies.values()
        return Load(
            sum(len(camera.sent) for camera in served),
            sum(tally.frames for tally in tallies),
            sum(tally.dropped for tally in tallies),
            cores,
        )


def announcement_delays(detector: Detector, video: str | Path, cameras: int = 1) -> list[float]:
    """For each event, the seconds from its first frame leaving the camera to its notice.

    Each camera plays the video once, in real time.
    """
    tape, delays, ended = Tape(video), [], set()
    with _cameras(cameras, lambda: Camera(lambda: tape.play(len(tape)), tape.fps)) as served:
        by_name = {str(place): camera for place, camera in enumerate(served)}

        def hear(notice: Notice) -> None:
            if notice.kind == "lost":
                ended.add(notice.video)
            if notice.state == "end" or notice.first_frame is None or notice.video in ended:
                return
            delays.append(time.monotonic() - by_name[notice.video].sent[notice.first_frame])

        watcher = Watcher(detector, {name: c.url for name, c in by_name.items()}, [hear])
        _run_until(watcher, lambda: len(ended) == cameras)
    if not delays:
        raise FootageError(f"{video} raises no event, so there is no delay to measure.")
    return delays


def memory_growth(detector: Detector, video: str | Path, frames: int = 100_000) -> Growth:
    """Watch one camera that loops the video as quickly as it can be scored."""
    process, resident = psutil.Process(), {}
    with Camera(Tape(video).play, fps=None) as camera:
        patient = WatchSettings(max_lag=1e6)
        watcher = Watcher(detector, {"camera": camera.url}, [lambda _: None], settings=patient)

        def done() -> bool:
            seen = watcher.tallies["camera"].frames
            resident["final"] = process.memory_info().rss / 1e6
            if seen >= _WARM_UP_SHARE * frames:
                resident.setdefault("warm", resident["final"])
            return seen >= frames

        _run_until(watcher, done)
    return Growth(watcher.tallies["camera"].frames, resident["warm"], resident["final"])


@contextmanager
def _cameras(count: int, make: Callable[[], Camera]) -> Iterator[Sequence[Camera]]:
    with ExitStack() as stack:
        yield [stack.enter_context(make()) for _ in range(count)]


def _run_until(watcher: Watcher, done: Callable[[], bool]) -> None:
    """Scoring stays on the calling thread, as it is in `pdiff watch`."""
    over = False

    def supervise() -> None:
        try:
            while not over and not done():
                time.sleep(0.05)
        finally:
            watcher.stop()

    with ThreadPoolExecutor(1) as pool:
        supervisor = pool.submit(supervise)
        try:
            tallies = watcher.run()
        finally:
            over = True
        supervisor.result()
    for tally in tallies.values():
        if tally.error:
            raise FootageError(tally.error)
