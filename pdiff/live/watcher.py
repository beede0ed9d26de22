"""Watching several sources at once."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from av import VideoFrame

from pdiff.errors import FootageError, ModelError, PdiffError, suggest
from pdiff.inference.detector import Detector
from pdiff.inference.masks import Ignore
from pdiff.inference.stream import FrameScore
from pdiff.live.health import CameraFault, EventPublisher, Health
from pdiff.live.readers import Arrival, Break, LiveReader, Reader, RecordingReader, afresh
from pdiff.live.settings import WatchSettings
from pdiff.live.sinks import Notice, Sink, SinkWorker, drain
from pdiff.live.sources import Given, LiveSource, find_sources
from pdiff.video.frames import Frame
from pdiff.video.source import Video

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_WARNINGS = 30


@dataclass
class SourceStatistics:
    """How one source has fared so far."""

    frames: int = 0
    """How many have been through the scorer."""
    dropped: int = 0
    """How many were passed over to catch up."""
    anomalies: int = 0
    error: str | None = None
    """Why the source was given up, or how its recording is damaged."""


class Channel:
    """Used by the scoring thread alone."""

    def __init__(
        self,
        name: str,
        detector: Detector,
        reader: Reader,
        workers: Sequence[SinkWorker],
        settings: WatchSettings,
    ) -> None:
        self.name, self.reader, self.queue = name, reader, reader.queue
        self.tally, self.finished = SourceStatistics(), False
        self._detector, self._workers, self._settings = detector, workers, settings
        self._stream = detector.stream(name=name, keep_events=False)
        self._publisher = EventPublisher(name, self._send)
        self._scenes = detector.ensemble.scene.backgrounds.permute(0, 2, 3, 1).cpu().numpy()
        self._health = Health(self._scenes, settings)
        self._pictures: dict[int, VideoFrame] = {}
        self._frames: list[Frame] = []
        self._anything_scored = False
        self._why_lost: str | None = None
        self._warned_at = -float("inf")

    @property
    def ready(self) -> bool:
        """Whether there is anything to score. A recording waits for the sinks that want it."""
        held = self.queue.max_lag is None and any(worker.busy for worker in self._workers)
        return bool(self.queue) and not held and not self.finished

    def step(self) -> None:
        """Score what has arrived, in one call: a call costs much the same however few frames."""
        most = self._detector.runtime.batch
        if self.queue.max_lag is not None:
            most += self._detector.recipe.footage.history  # Or a slow model might never score.
        try:
            for item in self.queue.take(most):
                if isinstance(item, Arrival):
                    self._accept(item)
                else:
                    self._interrupt(item)
            self._score()
        except FootageError as error:
            self._fail(str(error))
            self.finish()
        self._count_dropped()

    def finish(self) -> None:
        """Give the results that were waiting, and end whatever is open."""
        if not self.finished:
            self.finished = True
            self.queue.closed.set()
            self._flush()
            self._publisher.health(None, self.reader.now(), "Watching ended.")
            self._count_dropped()

    def _accept(self, arrival: Arrival) -> None:
        frame = arrival.frame
        if frame.pixels is not None:
            symptom = self._health.check(frame.pixels, frame.time)
            thawed = self._publisher.fault == "frozen" and symptom is None
            if thawed and self.queue.max_lag is not None:  # The scene moved on meanwhile.
                frame = afresh(frame)
            self._publisher.health(symptom, frame.time)
        if arrival.picture is not None:
            self._pictures[frame.index] = arrival.picture
        self._frames.append(frame)

    def _interrupt(self, stop: Break) -> None:
        self._score()
        self._flush()
        if not stop.final:
            self._health = Health(self._scenes, self._settings)
            # Its notice gave only the first reason, and a wrong password may come to light later.
            if self._publisher.fault == "lost" and stop.reason != self._why_lost:
                logger.warning(f"{self.name} is still lost: {stop.reason}")
            self._why_lost = stop.reason
            self._publisher.health(CameraFault("lost", stop.time, stop.reason or ""), stop.time)
            return
        if stop.reason:
            self._fail(stop.reason)
        else:
            self._detector.require_scored(self._anything_scored, self.name)
        self.finish()

    def _fail(self, reason: str) -> None:
        self.tally.error = reason
        logger.error(reason if self.name in reason else f"{self.name}: {reason}")

    def _score(self) -> None:
        frames, self._frames = self._frames, []
        if frames:
            self._track(self._stream.feed(frames))

    def _flush(self) -> None:
        self._track(self._stream.flush())
        for change in self._stream.end_events():
            self._publisher.anomaly(change)

    def _track(self, results: list[FrameScore]) -> None:
        for result in results:
            self.tally.frames += 1
            self._anything_scored |= result.score is not None
            if (picture := self._pictures.pop(result.frame, None)) is not None:
                for worker in self._workers:
                    if worker.sink.picture_side:
                        worker.see(self.name, result.time, picture)
            for change in result.changes:
                self.tally.anomalies += (change.event.kind, change.kind) == ("anomaly", "start")
                self._publisher.anomaly(change)

    def _send(self, notice: Notice) -> None:
        for worker in self._workers:
            worker.send(notice)

    def _count_dropped(self) -> None:
        before, self.tally.dropped = self.tally.dropped, self.queue.dropped
        due = time.monotonic() - self._warned_at > _SECONDS_BETWEEN_WARNINGS
        if self.tally.dropped > before and due:
            self._warned_at = time.monotonic()
            logger.warning(f"behind on {self.name}. Frames dropped so far: {self.tally.dropped:,}.")


# Live frames gather for this long between calls to the scorer: some delay, for fewer calls.
_ROUND_SECONDS = 0.15
_IDLE_SECONDS = 0.01
_SECONDS_FOR_SINKS = 10
_RECORDINGS_AT_ONCE = 4


class Watcher:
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
        if detector.threshold is None:
            raise ModelError("The model has no threshold yet. Set one with `pdiff calibrate`.")
        self._sources, ignore = find_sources(sources, fps), ignore or {}
        self._detectors = {
            s.name: detector.ignoring(*ignore.get(s.name, ())) for s in self._sources
        }
        for name in ignore.keys() - self._detectors.keys():
            raise PdiffError(f"No source is named '{name}'. {suggest(name, self._detectors)}")
        self._sinks = [sink if isinstance(sink, Sink) else _Function(sink) for sink in sinks]
        self._settings = settings or WatchSettings()
        self._stopping = threading.Event()
        self.tallies = {name: SourceStatistics() for name in self._detectors}
        """Each source's counts. Another thread may read them during the run."""
        self.undelivered = 0
        """After the run, how many notices the sinks failed to take."""

    def stop(self) -> None:
        """Make `run` return. Any thread may call this, and so may a signal handler."""
        self._stopping.set()

    def run(self) -> dict[str, SourceStatistics]:
        """Watch until every source has ended, or until `stop`. Open events are then ended."""
        workers = [SinkWorker(sink) for sink in self._sinks]
        channels = [
            Channel(s.name, self._detectors[s.name], self._reader(s), workers, self._settings)
            for s in self._sources
        ]
        self.tallies = {channel.name: channel.tally for channel in channels}
        try:
            while not self._stopping.is_set() and (active := _active(channels)):
                self._round(active)
        finally:
            for channel in channels:
                channel.finish()
            self.undelivered = drain(workers, self._patience)
            # One that is waiting on a silent socket ends by itself, at its timeout.
            deadline = time.monotonic() + 1
            for reader in filter(Reader.is_alive, (channel.reader for channel in channels)):
                reader.join(max(deadline - time.monotonic(), 0))
        return self.tallies

    def _patience(self) -> float:
        """How long to wait for a sink that takes nothing. Whoever stops a watch wants it soon."""
        patience = self._settings.sink_timeout
        return min(patience, _SECONDS_FOR_SINKS) if self._stopping.is_set() else patience

    def _round(self, channels: Sequence[Channel]) -> None:
        began = time.monotonic()
        for channel in channels:
            if channel.ready and not self._stopping.is_set():
                channel.step()
        recordings = [c for c in channels if c.queue.max_lag is None and not c.finished]
        if not recordings and not any(channel.queue.backed_up for channel in channels):
            time.sleep(max(began + _ROUND_SECONDS - time.monotonic(), 0))
        elif recordings and not any(channel.ready for channel in recordings):
            time.sleep(_IDLE_SECONDS)

    def _reader(self, source: LiveSource | Video) -> Reader:
        side = max((sink.picture_side for sink in self._sinks), default=0)
        preprocessing = self._detectors[source.name].preprocessing
        if isinstance(source, Video):
            return RecordingReader(source, preprocessing, side)
        return LiveReader(source, preprocessing, side, self._settings)


def _active(channels: Sequence[Channel]) -> list[Channel]:
    """Every live source and the next few recordings, with their readers started."""
    unfinished = [channel for channel in channels if not channel.finished]
    recordings = [c for c in unfinished if isinstance(c.reader, RecordingReader)]
    waiting = set(recordings[_RECORDINGS_AT_ONCE:])
    active = [channel for channel in unfinished if channel not in waiting]
    for channel in active:
        if channel.reader.ident is None:
            channel.reader.start()
    return active


class _Function(Sink):
    name = "function"

    def __init__(self, function: Callable[[Notice], object]) -> None:
        super().__init__()
        self._function = function

    def send(self, notice: Notice) -> None:
        self._function(notice)
