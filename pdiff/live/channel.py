"""One watched source: from its queue into its stream, and from its results to the sinks."""

import logging
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from av import VideoFrame

from pdiff.errors import FootageError
from pdiff.inference.detector import Detector
from pdiff.inference.stream import FrameScore
from pdiff.live.health import EventPublisher, Health, IntermittentFault
from pdiff.live.readers import Arrival, Break, FrameQueue, Reader
from pdiff.live.sinks import Notice, SinkWorker
from pdiff.live.sources import WatchSettings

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
        tallies: Mapping[str, SourceStatistics],
        detector: Detector,
        reader: Reader,
        workers: Sequence[SinkWorker],
        settings: WatchSettings,
    ) -> None:
        self.name = next(iter(tallies))
        self.reader, self.queue = reader, reader.queue
        self.stream = detector.stream(name=self.name, keep_events=False)
        self.finished = False
        self._tallies, self._detector = tallies, detector
        self._workers, self._settings = workers, settings

        self._shedder = LoadShedder(self.queue, detector.recipe.footage.history)
        self._must_restart = False
        self._pending: deque[Arrival] = deque()  # In the stream, which has yet to give a result.
        self._break: Break | None = None
        self._offsets = {self.name: 0.0}
        self._filmed_until: dict[str, float] = {}

        self._publisher = publisher = EventPublisher(self.name, self._send)
        backgrounds = detector.ensemble.scene.backgrounds.permute(0, 2, 3, 1).cpu().numpy()
        self._health = Health(backgrounds, settings, publisher)
        patience = settings.unscored_after
        self._unscored = IntermittentFault("unscored", patience, patience, publisher)
        self._overload = IntermittentFault("overloaded", 0, _CALM_SECONDS, publisher)
        self._why_lost: str | None = None

    @property
    def is_live(self) -> bool:
        return self.queue.max_lag is not None

    @property
    def is_behind(self) -> bool:
        return self._publisher.has("overloaded") or self.queue.lateness > 0.5

    @property
    def ready(self) -> bool:
        """Whether there is anything to score. A recording waits for sinks that are behind."""
        held = not self.is_live and any(worker.busy for worker in self._workers)
        return bool(self.queue) and not held and not self.finished

    def gather(self) -> None:
        """Move some of what has arrived into the stream."""
        if self.is_live:
            items = self._shedder.take(self._publisher.has("overloaded"))
        else:
            items = self.queue.take(self._detector.runtime.batch)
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
        stop, self._break = self._break, None
        if stop and stop.final:
            self._end(stop)
        elif stop:
            self._lose(stop)
        elif self._is_stuck():
            self._report(self.stream.flush())
            self._must_restart = True

    def finish(self) -> None:
        """Give the results that were waiting, and end whatever is open."""
        self._stop_reading()
        self._publisher.end("lost", self.reader.now(), _ENDED)

    def _stop_reading(self) -> None:
        if not self.finished:
            self.finished = True
            self.queue.closed.set()
            self._interrupt(self.reader.now(), _ENDED)

    def _inspect(self, arrival: Arrival) -> None:
        """Judge the camera by a frame, whether or not that will be scored."""
        frame, publisher = arrival.frame, self._publisher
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
        if self._publisher.has("lost") and stop.reason != self._why_lost:
            logger.warning(f"{self.name} is still lost: {stop.reason}")
        self._why_lost = stop.reason
        self._publisher.start("lost", stop.time, stop.reason or "")

    def _end(self, stop: Break) -> None:
        self._stop_reading()
        try:
            if stop.reason:
                raise FootageError(stop.reason)
            self._detector.require_scored(any(t.scored for t in self._tallies.values()), self.name)
        except FootageError as error:
            self._tallies[self.name].error = reason = str(error)
            logger.error(reason if self.name in reason else f"{self.name}: {reason}")
            if self.is_live:  # Whoever has only the notices must learn that it is not watched.
                self._publisher.end("lost", stop.time, "The camera is now given up.")
                self._publisher.start("lost", stop.time, f"{reason} It is given up.")
        else:
            self._publisher.end("lost", stop.time, _ENDED)

    def _interrupt(self, time: float, reason: str) -> None:
        self._report(self.stream.flush())
        for change in self.stream.end_events(reason):
            self._publisher.event(change)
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
            self._unscored.note(arrival.time, _cause(arrival) if result.score is None else None)
            if arrival.picture is not None:
                self._show(result.video, arrival.time, arrival.picture)
            for change in result.changes:
                event = change.event
                if change.kind == "start" and event.kind == "anomaly":
                    self._tallies[event.video].anomalies += 1
                    self._filmed_until[event.video] = float("inf")
                elif event.kind == "anomaly":
                    self._filmed_until[event.video] = arrival.time + _SECONDS_PAST_A_PIECE
                self._publisher.event(change)

    def _show(self, video: str, time: float, picture: VideoFrame) -> None:
        """An event is named after the piece that it began in, so that piece's pictures run on."""
        self._filmed_until = {name: end for name, end in self._filmed_until.items() if end >= time}
        for name in {video, *self._filmed_until}:
            for worker in self._workers:
                if worker.sink.picture_side:
                    worker.see(name, round(time - self._offsets[name], 6), picture)

    def _send(self, notice: Notice) -> None:
        for worker in self._workers:
            worker.send(notice)


def _cause(arrival: Arrival) -> str:
    """Why a frame got no score."""
    if arrival.dropped:
        return _OVERLOADED
    return _DAMAGED if arrival.frame.lost else _GAPS
