"""Watching several sources at once, each with its own model, rules and sinks."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace

from pdiff.errors import PdiffError, suggest
from pdiff.inference.detector import Detector
from pdiff.inference.masks import Ignore
from pdiff.inference.runtime import Runtime
from pdiff.inference.stream import score_together
from pdiff.live.cameras import CameraSetup, group_sources
from pdiff.live.channel import Channel, SourceStatistics
from pdiff.live.delivery import SinkWorker, drain
from pdiff.live.outbox import Outbox
from pdiff.live.readers import RecordingReader
from pdiff.live.sinks import Notice, Sink
from pdiff.live.sources import Given, LiveSource, WatchSettings, find_sources

# Live frames gather for this long between rounds of scoring: some delay, for larger batches.
_ROUND_SECONDS = 0.15
_IDLE_SECONDS = 0.01
_SECONDS_FOR_SINKS = 10
_RECORDINGS_AT_ONCE = 4
_STARTED_IN_A_ROUND = 4  # A camera's first frames are its costliest.
_CHANGED = "The camera's settings or its model changed."


class WatchLoop:
    """Scores some cameras, which may change while it runs."""

    def __init__(self, cameras: Sequence[CameraSetup]) -> None:
        self._cameras = cameras
        self.outbox: Outbox | None = None
        """Set it before the run, for notices that outlast the process."""
        self._changes: deque[Sequence[CameraSetup]] = deque()
        self._stopping = threading.Event()
        self._retired: list[SinkWorker] = []
        # These three are replaced and never changed, so that another thread may go through them.
        self.channels: list[Channel] = []
        self.workers: dict[str, SinkWorker] = {}
        self.tallies = {name: SourceStatistics() for camera in cameras for name in camera.names}
        """Each source's counts. Another thread may read them during the run."""
        self.undelivered = 0
        """After the run, how many notices the sinks failed to take, and are not kept for them."""

    def stop(self) -> None:
        """Make `run` return. Any thread may call this, and so may a signal handler."""
        self._stopping.set()

    def change(self, cameras: Sequence[CameraSetup]) -> None:
        """Watch these from the next round on. Any thread may call this."""
        self._changes.append(cameras)

    def run(self) -> dict[str, SourceStatistics]:
        """Watch until every source has ended, or until `stop`. Open events are then ended."""
        self.channels, self.workers, self._retired = [], {}, []
        live = [c.detector for c in self._cameras if isinstance(c.sources[0], LiveSource)]
        for detector in {detector.runtime: detector for detector in live}.values():
            with suppress(PdiffError):  # The camera's own frames will tell of it.
                detector.warm_up()
        try:
            self._apply(self._cameras)
            while not self._stopping.is_set() and (active := _active(self.channels)):
                _score_round(active)
                while self._changes:
                    self._apply(self._changes.popleft())
                self._retire_workers()
        finally:
            with ExitStack() as stack:  # One source's failure must not cost the others' notices.
                stack.callback(self._close)
                for channel in reversed(self.channels):
                    stack.callback(channel.finish)
        return self.tallies

    def _apply(self, cameras: Sequence[CameraSetup]) -> None:
        """A camera keeps its connection, state and open events wherever those still suit it."""
        wanted = {camera.name: camera for camera in cameras}
        kept = {}
        for channel in self.channels:
            if channel.name in wanted and _can_go_on(channel, wanted[channel.name]):
                kept[channel.name] = channel
            else:
                channel.finish(_CHANGED)
        self._cameras = cameras
        self._set_sinks({name: s for camera in cameras for name, s in camera.sinks.items()})
        names = (name for camera in cameras for name in camera.names)
        self.tallies = {name: self.tallies.get(name) or SourceStatistics() for name in names}

        channels = []
        for camera in cameras:
            workers = [self.workers[name] for name in camera.sinks]
            if camera.name in kept:
                channel = kept[camera.name]
                if not camera.detector.can_take_over(channel.stream):
                    camera = replace(camera, detector=channel.camera.detector)
                channel.update(camera, workers)
            else:
                self.tallies[camera.name].error = None
                channel = Channel(camera, {n: self.tallies[n] for n in camera.names}, workers)
            channels.append(channel)
        self.channels = channels

    def _set_sinks(self, sinks: Mapping[str, Sink]) -> None:
        """A sink that keeps its name takes over the notices that were waiting."""
        workers = dict(self.workers)
        for name, sink in sinks.items():
            if name in workers:
                workers[name].replace(sink)
            else:
                workers[name] = SinkWorker(sink, name, self.outbox)
        self.workers = workers

    def _retire_workers(self) -> None:
        """Close the sinks that no camera has any longer, once they are done or are stuck."""
        in_use = {name for camera in self._cameras for name in camera.sinks}
        for name in self.workers.keys() - in_use:
            worker = self.workers[name]
            if worker.waiting and time.monotonic() - worker.progressed_at < self._patience():
                continue
            worker.close()
            if worker.waiting:
                self.undelivered += worker.abandon(is_for_good=True)
            else:
                self._retired.append(worker)
            self.workers = {other: w for other, w in self.workers.items() if other != name}

    def _close(self) -> None:
        self.undelivered += drain([*self.workers.values(), *self._retired], self._patience)
        # A reader that is waiting on a silent socket ends by itself, at its timeout.
        deadline = time.monotonic() + 1
        for channel in self.channels:
            if channel.reader.is_alive():
                channel.reader.join(max(deadline - time.monotonic(), 0))

    def _patience(self) -> float:
        """How long to wait for a sink that takes nothing. Whoever stops a watch wants it soon."""
        patience = max(camera.settings.sink_timeout for camera in self._cameras)
        return min(patience, _SECONDS_FOR_SINKS) if self._stopping.is_set() else patience


class Watcher(WatchLoop):
    """Scores streams, webcams and recordings, and tells the sinks of each event's start and end.

    A mapping of `sources` names them. A sink may be a plain function of a `Notice`. `ignore` adds
    regions for single sources, by name, and `fps` is the rate of frame folders.
    """

    def __init__(
        self,
        detector: Detector,
        sources: Given | Iterable[Given] | Mapping[str, Given],
        sinks: Iterable[Sink | Callable[[Notice], object]],
        *,
        ignore: Mapping[str, Sequence[Ignore]] | None = None,
        fps: float | None = None,
        settings: WatchSettings | None = None,
    ) -> None:
        found = find_sources(sources, fps)
        self._ignore = ignore or {}
        names = [source.name for source in found]
        for name in self._ignore:
            if name not in names:
                raise PdiffError(f"No source is named '{name}'. {suggest(name, names)}")
        self._groups = group_sources(found)
        self._sinks: dict[str, Sink] = {}
        for place, given in enumerate(sinks, 1):
            sink = given if isinstance(given, Sink) else FunctionSink(given)
            self._sinks[f"{sink.name} {place}" if sink.name in self._sinks else sink.name] = sink
        self._settings = settings or WatchSettings()
        super().__init__(self._cameras_for(detector))
        self.tallies = {name: self.tallies[name] for name in names}

    def use(self, detector: Detector) -> None:
        """Score with this model from the next round on. Any thread may call this."""
        self.change(self._cameras_for(detector))

    def _cameras_for(self, detector: Detector) -> list[CameraSetup]:
        cameras = []
        for group in self._groups:
            regions = [region for source in group for region in self._ignore.get(source.name, ())]
            own = detector.ignoring(*regions)
            cameras.append(CameraSetup(group, own, self._sinks, self._settings))
        return cameras


def _can_go_on(channel: Channel, camera: CameraSetup) -> bool:
    if camera.sources != channel.camera.sources:
        return False
    if channel.has_started and not channel.is_live:
        return True  # A recording that began again would raise its alarms again.
    return (
        not channel.error
        and camera.settings == channel.camera.settings
        and camera.detector.can_take_over(channel.stream)
    )


def _score_round(channels: Sequence[Channel]) -> None:
    """Score what has arrived from every source, in shared batches, and wait for more."""
    began = time.monotonic()
    has_one_model = len({channel.stream.runtime for channel in channels}) == 1
    if any(channel.is_behind for channel in channels):
        channels = [channel for channel in channels if channel.is_live]  # Recordings can wait.
    ready = [channel for channel in channels if channel.ready]
    for channel in ready:
        channel.gather()
    is_backed_up = any(channel.queue.backlog for channel in ready)
    by_model: dict[Runtime, list[Channel]] = defaultdict(list)
    for channel in ready:
        by_model[channel.stream.runtime].append(channel)
    for group in by_model.values():
        try:
            results = score_together([channel.stream for channel in group])
        except PdiffError as error:
            if has_one_model:
                raise
            for channel in group:
                channel.fail(str(error))
        else:
            for channel, own in zip(group, results, strict=True):
                channel.publish(own)

    if is_backed_up:
        return
    if all(channel.is_live for channel in channels):
        time.sleep(max(began + _ROUND_SECONDS - time.monotonic(), 0))
    elif not any(channel.ready and not channel.is_live for channel in channels):
        time.sleep(_IDLE_SECONDS)


def _active(channels: Sequence[Channel]) -> list[Channel]:
    """Every live source and the next few recordings, whose readers it starts."""
    unfinished = [channel for channel in channels if not channel.finished]
    recordings = [c for c in unfinished if isinstance(c.reader, RecordingReader)]
    waiting = set(recordings[_RECORDINGS_AT_ONCE:])
    active = [channel for channel in unfinished if channel not in waiting]
    for channel in [c for c in active if not c.has_started][:_STARTED_IN_A_ROUND]:
        channel.start()
    return active


class FunctionSink(Sink):
    name = "function"

    def __init__(self, function: Callable[[Notice], object]) -> None:
        super().__init__()
        self._function = function

    def send(self, notice: Notice) -> None:
        self._function(notice)
