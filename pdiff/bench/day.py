"""A simulated day under `watch`: the light comes and goes, vans park, and incidents recur.

It shows whether memory and disk stay flat, and whether the last incident is still caught.
"""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

import av
import cv2
import numpy as np
import psutil

from pdiff.bench.live import Camera, run_until
from pdiff.core.registry import Choice
from pdiff.demo.scene import HEIGHT, INCIDENTS, WIDTH, Actor, film, walkers
from pdiff.inference.detector import Detector
from pdiff.live.outbox import open_outbox
from pdiff.live.sinks import Notice, Sink
from pdiff.live.sources import WatchSettings
from pdiff.live.watcher import Watcher

FPS = 10
_CHUNK = 60  # Seconds that are filmed at a time.
_MOST_INCIDENTS, _MOST_VANS = 48, 24
_LEAST_BETWEEN_INCIDENTS, _LEAST_BETWEEN_VANS = 40, 300
_VAN_SPEED, _VAN_SIZE, _DRIVING_SECONDS = 20, (36, 18), 15
_NIGHT = np.array([0.3, 0.32, 0.42])  # Shares of noon's red, green and blue.
_SLACK = 2.0  # Seconds by which an event may start before its cause, or after that has gone.
_MB_AN_HOUR = 0.5
"""Each folder's limit, which is so low that clips soon have to make way for others."""


class Day(NamedTuple):
    frames: int
    scored: int
    memory_mb: list[float]
    """Resident memory after each tenth of the day."""
    disk_mb: list[float]
    """All that the watch has written, at the same times."""
    incidents: list[bool]
    """Whether each was caught, in order."""
    van_events: int
    false_alarms: int
    longest_event: float
    unended: int


class Script:
    """What happens in a day that lasts so many seconds, from noon to noon."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._walkers = walkers(seconds, seed=7)
        gap = max(seconds / _MOST_INCIDENTS, _LEAST_BETWEEN_INCIDENTS)
        starts = np.arange(seconds - 15, 5, -gap)[::-1].tolist()
        kinds = itertools.cycle(INCIDENTS.values())
        self.incidents = [_later(k, t - k.start) for t, k in zip(starts, kinds, strict=False)]
        gap = max(seconds / _MOST_VANS, _LEAST_BETWEEN_VANS)
        self.vans = []
        for number, start in enumerate(np.arange(0.1 * gap, seconds - 0.7 * gap, gap).tolist()):
            drive, leaves = 6 + 2 * (number % 3), start + 0.55 * gap
            colour = (40 + 70 * (number % 3), 60, 190 - 50 * (number % 4))
            van = Actor(start, -_VAN_SIZE[0] / 2, 50, _VAN_SPEED, _VAN_SIZE, colour, False)
            going = replace(van, start=leaves, x=van.x + drive * _VAN_SPEED)
            self.vans += [
                replace(van, stops=start + drive, leaves=leaves),
                replace(going, leaves=leaves + _DRIVING_SECONDS),
            ]

    def pictures(self) -> Iterator[np.ndarray]:
        random = np.random.default_rng(0)
        grain = random.normal(0, 1.5, (2 * HEIGHT, 2 * WIDTH, 3)).round().astype(np.int16)
        for start in np.arange(0, self.seconds, _CHUNK).tolist():
            stop = min(start + _CHUNK, self.seconds)
            near = [actor for actor in self._walkers if start - 30 < actor.start < stop]
            near += [a for a in self.incidents + self.vans if a.start < stop and a.leaves > start]
            cast = [_later(actor, -start) for actor in near]
            for index, picture in enumerate(film(cast, stop - start, FPS, noise=0)):
                lit = cv2.transform(picture, np.diag(self._light(start + index / FPS)))
                top, left = random.integers((HEIGHT, WIDTH))
                yield cv2.add(lit, grain[top : top + HEIGHT, left : left + WIDTH], dtype=cv2.CV_8U)

    def _light(self, time: float) -> np.ndarray:
        """Dusk, night and dawn, and by day a cloud every few minutes."""
        sun = np.clip(0.5 + 1.5 * np.cos(2 * np.pi * time / self.seconds), 0, 1)
        cloud = 0.2 * np.clip(3 * np.sin(time / 47) * np.sin(time / 131) - 1, 0, 1)
        return _NIGHT + (1 - _NIGHT) * sun * (1 - cloud)


def watch_a_day(detector: Detector, hours: float, folder: Path) -> Day:
    """Through a camera on loopback, as quickly as it can be scored, with clips and snapshots."""
    script, process = Script(round(3600 * hours)), psutil.Process()
    frames, limit = int(script.seconds * FPS), _MB_AN_HOUR * hours
    sinks = [
        Choice.of(Sink, {"type": kind, "folder": folder / kind, "limit_mb": limit}).build()
        for kind in ("clip", "snapshot")
    ]
    spans: dict[str, tuple[float, float | None]] = {}
    memory: list[float] = []
    disk: list[float] = []
    is_over = False

    def hear(notice: Notice) -> None:
        nonlocal is_over
        is_over |= notice.kind == "lost"
        if notice.kind == "anomaly" and notice.first_frame is not None:
            last = None if notice.last_frame is None else notice.last_frame / FPS
            spans[notice.id] = notice.first_frame / FPS, last

    def is_done() -> bool:
        has_ended = is_over
        while len(memory) < (10 if has_ended else 10 * watcher.tallies["day"].frames // frames):
            memory.append(process.memory_info().rss / 1e6)
            disk.append(_megabytes(folder))
        return has_ended

    chunks = _encoded(script.pictures())
    patient = WatchSettings(max_lag=1e6, lost_after=600)
    with Camera(lambda: chunks, None) as camera, open_outbox(folder / "state", ()) as outbox:
        watcher = Watcher(detector, {"day": camera.url}, [hear, *sinks], settings=patient)
        watcher.outbox = outbox
        run_until(watcher, is_done)

    starts = [start for start, _ in spans.values()]
    others = [start for start in starts if not any(_during(a, start) for a in script.incidents)]
    van_events = sum(any(_while_driving(van, start) for van in script.vans) for start in others)
    tally = watcher.tallies["day"]
    return Day(
        frames=tally.frames,
        scored=tally.scored,
        memory_mb=memory,
        disk_mb=disk,
        incidents=[any(_during(actor, start) for start in starts) for actor in script.incidents],
        van_events=van_events,
        false_alarms=len(others) - van_events,
        longest_event=max((end - start for start, end in spans.values() if end), default=0),
        unended=sum(end is None for _, end in spans.values()),
    )


def _later(actor: Actor, seconds: float) -> Actor:
    times = {name: getattr(actor, name) + seconds for name in ("start", "stops", "leaves")}
    return replace(actor, **times)


def _during(actor: Actor, time: float) -> bool:
    return actor.start - _SLACK <= time <= actor.leaves


def _while_driving(van: Actor, time: float) -> bool:
    return van.start - _SLACK <= time <= van.start + _DRIVING_SECONDS + _SLACK


def _encoded(pictures: Iterator[np.ndarray]) -> Iterator[bytes]:
    """As MPEG-TS."""
    buffer = BytesIO()
    with av.open(buffer, "w", format="mpegts") as container:
        options = {"preset": "ultrafast", "tune": "zerolatency", "crf": "18", "threads": "1"}
        stream = container.add_stream("libx264", FPS, options)
        stream.cctx.width, stream.cctx.height = WIDTH, HEIGHT
        for picture in pictures:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
            yield buffer.getvalue()
            buffer.seek(0)
            buffer.truncate()
    yield buffer.getvalue()


def _megabytes(folder: Path) -> float:
    total = 0
    for path in folder.glob("*/*"):
        with suppress(FileNotFoundError):  # A sink has just renamed or deleted it.
            total += path.stat().st_size
    return total / 1e6
