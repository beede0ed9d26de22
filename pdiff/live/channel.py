"""One watched source: from its queue into its stream, and from its results to the sinks."""

import logging
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from av import VideoFrame

from pdiff.errors import FootageError
from pdiff.inference.events import Change, Moment
from pdiff.inference.stream import FrameScore
from pdiff.live.cameras import CameraSetup
from pdiff.live.delivery import SinkWorker
from pdiff.live.health import Health, IntermittentFault
from pdiff.live.publisher import EventPublisher, PeakPictures
from pdiff.live.readers import Arrival, Break, FrameQueue, LiveReader, Reader, RecordingReader
from pdiff.live.sources import LiveSource
from pdiff.video.recordings import start_time
from pdiff.video.source import Video

logger = logging.getLogger(__name__)

_OVERLOADED = "More frames arrive than can be scored, so some are skipped."
_DAMAGED = "Frames are damaged, or can't be decoded."
_GAPS = "Frames are missing, and the model needs several in a row."
_LOST = "The camera is now lost."
_ENDED = "Watching ended."
_SECONDS_PAST_A_PIECE = 10
_SCORED_IN_A_STRETCH = 5
_CALM_SECONDS = 10  # Overload is over once no frame has been skipped for this long.


@dataclass
class SourceStatistics:
    """How one source has fared so far."""

    scored: int = 0
    """How many frames have a score."""
    unscored: int = 0
    """How many have none: they were damaged, or came while the model's history filled."""
    dropped: int = 0
    """How many were passed over to catch up."""
    anomalies: int = 0
    error: str | None = None
    """Why the source was given up, or how its recording is damaged."""

    @property
    def frames(self) -> int:
        """All of them."""
        return self.scored + self.unscored + self.dropped


class LoadShedder:
    """Takes a camera's frames a stretch at a time, and skips to the newest stretch when it is late.

    Every camera gets one stretch in each round, so all lose alike. Taking every other frame would
    spread the loss more finely, but a model mistakes those longer steps for unusual motion.
    """

    def __init__(self, queue: FrameQueue, history: int) -> None:
        self._queue = queue
        self._stretch = history + _SCORED_IN_A_STRETCH
        self._lateness = 0.0

    def take(self, is_overloaded: bool) -> list[Arrival | Break]:
        """Skipped frames are marked `dropped`."""
        queue = self._queue
        before, self._lateness = self._lateness, queue.lateness
        # One slow round is no overload, if the rounds after it catch up.
        is_losing = is_overloaded or self._lateness >= before > 1
        excess = queue.backlog - self._stretch if self._lateness > 1 and is_losing else 0
        skipped = [
            item._replace(dropped=True) if isinstance(item, Arrival) else item
            for item in queue.take(max(excess, 0))
        ]
        if skipped and isinstance(skipped[-1], Break):
            return skipped
        return skipped + queue.take(self._stretch)


class Channel:
    """Used by the scoring thread alone: `gather`, score its stream with the others', `publish`.

    `tallies` has the source's name, or those of a recording's pieces.
    """

    def __init__(
        self,
        camera: CameraSetup,
        tallies: Mapping[str, SourceStatistics],
        workers: Sequence[SinkWorker],
    ) -> None:
        self.camera, self.name = camera, camera.name
        detector, settings = camera.detector, camera.settings
        self.reader = _reader(camera)
        self.queue = self.reader.queue
        self.stream = detector.stream(name=self.name, keep_events=False, gate=self._is_due)
        self.finished = False
        self.score: float | None = None
        """The latest."""
        self.scored_at: float | None = None
        """When that was given, on the monotonic clock."""
        self._tallies, self._settings = tallies, settings

        self._shedder = LoadShedder(self.queue, detector.recipe.footage.history)
        self._must_restart = self._is_broken = False
        self._pending: deque[Arrival] = deque()  # In the stream, which has yet to give a result.
        self._break: Break | None = None
        self._offsets = {self.name: 0.0}
        self._filmed_until: dict[str, float] = {}
        self._peaks = PeakPictures()
        self._origin = time.time()  # Of a live source's seconds. Its clock may drift from ours.
        self._recorded_at: dict[str, datetime | None] = {}

        self._workers = workers
        self.publisher = publisher = EventPublisher(self.name, self._time_of_day)
        backgrounds = detector.ensemble.scene.backgrounds.permute(0, 2, 3, 1).cpu().numpy()
        self._health = Health(backgrounds, settings, publisher)
        patience = settings.unscored_after
        self._unscored = IntermittentFault("unscored", patience, patience, publisher)
        self._overload = IntermittentFault("overloaded", 0, _CALM_SECONDS, publisher)
        self._why_lost: str | None = None

    @property
    def has_started(self) -> bool:
        return self.reader.ident is not None

    @property
    def error(self) -> str | None:
        return self._tallies[self.name].error

    @property
    def is_live(self) -> bool:
        return self.queue.max_lag is not None

    @property
    def is_behind(self) -> bool:
        return self.publisher.has("overloaded") or self.queue.lateness > 0.5

    @property
    def ready(self) -> bool:
        """Whether there is anything to score. A recording waits for sinks that are behind."""
        held = not self.is_live and any(worker.busy for worker in self._workers)
        return bool(self.queue) and not held and not self.finished

    def start(self) -> None:
        sources = [source for source in self.camera.sources if isinstance(source, Video)]
        self._recorded_at = {video.name: start_time(video) for video in sources}
        self._connect(self._workers)
        self.reader.start()

    def update(self, camera: CameraSetup, workers: Sequence[SinkWorker]) -> None:
        """Go on with other rules, other sinks, or a model that can take the stream over."""
        self.camera, self._workers = camera, workers
        camera.detector.take_over(self.stream)
        if self.has_started and (self.publisher.open or not self.finished):
            self._connect(workers)

    def gather(self) -> None:
        """Move some of what has arrived into the stream."""
        if self.is_live:
            items = self._shedder.take(self.publisher.has("overloaded"))
        else:
            items = self.queue.take(self.camera.detector.runtime.batch)
        for item in items:
            if isinstance(item, Break):
                self._break = item
                return
            self._inspect(item)
            arrival = self._as_scored(item)
            try:
                self.stream.add([arrival.frame])
            except FootageError as error:
                self._break = Break(self.reader.now(), str(error), final=True)
                return
            self._pending.append(arrival)

    def publish(self, results: Sequence[FrameScore]) -> None:
        """Take the stream's results for what was gathered."""
        self._report(results)
        self.reader.is_idle = self.stream.is_idle
        stop, self._break = self._break, None
        if stop and stop.final:
            self._end(stop)
        elif stop:
            self._lose(stop)
        elif self._is_stuck():
            self._report(self.stream.flush())
            self._must_restart = True

    def fail(self, reason: str) -> None:
        """Give the source up, since its model has failed."""
        self._is_broken = True
        self._end(Break(self.reader.now(), reason, final=True))

    def finish(self, reason: str = _ENDED) -> None:
        """Give the results that were waiting, and end whatever is open."""
        try:
            self._stop_reading(reason)
            self.publisher.end("lost", self.reader.now(), reason)
        finally:
            self._connect(())

    def _connect(self, workers: Sequence[SinkWorker]) -> None:
        self.reader.picture_side = max((w.sink.picture_side for w in workers), default=0)
        self.publisher.connect(workers, list(self._tallies), self.camera.rules.least_seconds)

    def _stop_reading(self, reason: str = _ENDED) -> None:
        if not self.finished:
            self.finished = True
            self.queue.closed.set()
            self._interrupt(self.reader.now(), reason)

    def _time_of_day(self, video: str, seconds: float) -> datetime | None:
        start = self._recorded_at.get(video)
        if self.is_live:
            start = datetime.fromtimestamp(self._origin, UTC)
        if start is None:
            return None
        moment = start + timedelta(seconds=seconds)
        return moment.astimezone(self.camera.rules.timezone) if moment.tzinfo else moment

    def _is_due(self, first: Moment, last: Moment) -> bool:
        seconds = last.stream_time - first.stream_time
        return self.camera.rules.allow(seconds, self._time_of_day(last.video, last.time))

    def _inspect(self, arrival: Arrival) -> None:
        """Judge the camera by a frame, whether or not that will be scored."""
        frame, publisher = arrival.frame, self.publisher
        self._origin = arrival.received - arrival.time
        if frame.video and frame.video not in self._offsets:
            self._offsets[frame.video] = arrival.offset
            publisher.enter(frame.video, arrival.offset)
        publisher.end("lost", arrival.time)
        self._overload.note(arrival.time, _OVERLOADED if arrival.dropped else None)
        if frame.pixels is not None:
            was_frozen = publisher.has("frozen")
            self._health.check(frame.pixels, arrival.time)
            if self.is_live and was_frozen and not publisher.has("frozen"):
                self._must_restart = True  # The scene moved on meanwhile.

    def _as_scored(self, arrival: Arrival) -> Arrival:
        """A skipped frame has no score, and history starts again so that no jump is seen."""
        frame = arrival.frame
        if arrival.dropped:
            self._must_restart = True
            frame = frame._replace(pixels=None, lost=True, discontinuity=False)
        elif arrival.is_working and self._must_restart:
            self._must_restart = False
            frame = frame._replace(discontinuity=True, elapsed=1.0)
        return arrival._replace(frame=frame)

    def _is_stuck(self) -> bool:
        """Whether results are waiting to look ahead, and only damaged frames are coming."""
        for arrival in reversed(self._pending):
            if arrival.is_working:
                newest = self._pending[-1]
                waited = newest.time - arrival.time
                return newest.frame.lost and waited > self._settings.unscored_after
        return False

    def _lose(self, stop: Break) -> None:
        self._interrupt(stop.time, _LOST)
        # Its notice gave only the first reason, and a wrong password may come to light later.
        if self.publisher.has("lost") and stop.reason != self._why_lost:
            logger.warning(f"{self.name} is still lost: {stop.reason}")
        self._why_lost = stop.reason
        self.publisher.start("lost", stop.time, stop.reason or "")

    def _end(self, stop: Break) -> None:
        self._stop_reading()
        try:
            if stop.reason:
                raise FootageError(stop.reason)
            self.camera.detector.require_scored(
                any(t.scored for t in self._tallies.values()), self.name
            )
        except FootageError as error:
            self._tallies[self.name].error = reason = str(error)
            logger.error(reason if self.name in reason else f"{self.name}: {reason}")
            if self.is_live:  # Whoever has only the notices must learn that it is not watched.
                self.publisher.end("lost", stop.time, "The camera is no longer being watched.")
                self.publisher.start("lost", stop.time, f"{reason} It is no longer being watched.")
                return
        else:
            self.publisher.end("lost", stop.time, _ENDED)
        self._connect(())

    def _interrupt(self, time: float, reason: str) -> None:
        if not self._is_broken:
            self._report(self.stream.flush())
        for change in self.stream.end_events(reason):
            self._announce(change)
        self._health.close(time, reason)
        self._unscored.close(reason)
        self._overload.close(reason)

    def _report(self, results: Sequence[FrameScore]) -> None:
        for result in results:
            arrival = self._pending.popleft()
            tally = self._tallies[result.video]
            if arrival.dropped:
                tally.dropped += 1
            elif result.score is None:
                tally.unscored += 1
            else:
                tally.scored += 1
                self.score, self.scored_at = result.score, time.monotonic()
            self._unscored.note(arrival.time, _cause(arrival) if result.score is None else None)
            self._peaks.add(result, arrival.picture)
            if arrival.picture is not None:
                self._show(result.video, arrival.time, arrival.picture)
            for change in result.changes:
                event = change.event
                if change.kind == "start" and event.kind == "anomaly":
                    self._tallies[event.video].anomalies += 1
                    self._filmed_until[event.video] = float("inf")
                elif event.kind == "anomaly":
                    self._filmed_until[event.video] = arrival.time + _SECONDS_PAST_A_PIECE
                self._announce(change)
        self._peaks.keep_only(self.stream.ongoing_events())

    def _announce(self, change: Change) -> None:
        event, size = change.event, self.stream.size
        if event.kind != "anomaly":
            self.publisher.event(change)
            return
        picture = self._peaks.marked(event, size, self._time_of_day)
        self.publisher.event(change, self.camera.rules.zones_of(event, size), picture, size)

    def _show(self, video: str, time: float, picture: VideoFrame) -> None:
        """An event is named after the piece that it began in, so that piece's pictures run on."""
        self._filmed_until = {name: end for name, end in self._filmed_until.items() if end >= time}
        for name in {video, *self._filmed_until}:
            for worker in self._workers:
                worker.see(name, round(time - self._offsets[name], 6), picture)


def _reader(camera: CameraSetup) -> Reader:
    first, preprocessing = camera.sources[0], camera.detector.preprocessing
    if isinstance(first, LiveSource):
        return LiveReader(first, preprocessing, 0, camera.settings)
    return RecordingReader([s for s in camera.sources if isinstance(s, Video)], preprocessing, 0)


def _cause(arrival: Arrival) -> str:
    """Why a frame got no score."""
    if arrival.dropped:
        return _OVERLOADED
    return _DAMAGED if arrival.frame.lost else _GAPS
