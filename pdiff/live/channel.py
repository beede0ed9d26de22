"""One source's way from its inbox, through the scorer, to the sinks."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from av import VideoFrame

from pdiff.console import say
from pdiff.errors import FootageError
from pdiff.footage import Frame
from pdiff.live.announcer import Announcer
from pdiff.live.health import Health, Symptom
from pdiff.live.inbox import Arrival, Break, afresh
from pdiff.live.outlet import Outlet
from pdiff.live.readers import Reader
from pdiff.live.settings import WatchSettings
from pdiff.live.sink import Notice
from pdiff.scoring.detector import Detector
from pdiff.scoring.scorer import FrameScore

_SECONDS_BETWEEN_WARNINGS = 30


@dataclass
class Tally:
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
        outlets: Sequence[Outlet],
        settings: WatchSettings,
    ) -> None:
        self.name, self.reader, self.inbox = name, reader, reader.inbox
        self.tally, self.finished = Tally(), False
        self._detector, self._outlets, self._settings = detector, outlets, settings
        self._size = (0, 0)
        self._scorer, self._tracker = detector.scorer(lambda: self._size), detector.tracker(name)
        self._announcer = Announcer(name, self._send)
        self._scenes = detector.network.cameras.backgrounds.permute(0, 2, 3, 1).cpu().numpy()
        self._health = Health(self._scenes, settings)
        self._pictures: dict[int, VideoFrame] = {}
        self._frames: list[Frame] = []
        self._anything_scored = False
        self._why_lost: str | None = None
        self._warned_at = -float("inf")

    @property
    def ready(self) -> bool:
        """Whether there is anything to score. A recording waits for the sinks that want it."""
        held = self.inbox.max_lag is None and any(outlet.busy for outlet in self._outlets)
        return bool(self.inbox) and not held and not self.finished

    def step(self) -> None:
        """Score what has arrived, in one call: a call costs much the same however few frames."""
        most = self._detector.runtime.batch
        if self.inbox.max_lag is not None:
            most += self._detector.recipe.footage.history  # Or a slow model might never score.
        try:
            for item in self.inbox.take(most):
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
            self.inbox.closed.set()
            self._flush()
            self._announcer.health(None, self.reader.now(), "Watching ended.")
            self._count_dropped()

    def _accept(self, arrival: Arrival) -> None:
        frame = arrival.frame
        if frame.pixels is not None:
            if arrival.size != self._size:
                self._score()
                self._size = arrival.size
            symptom = self._health.check(frame.pixels, frame.time)
            thawed = self._announcer.fault == "frozen" and symptom is None
            if thawed and self.inbox.max_lag is not None:  # The scene moved on meanwhile.
                frame = afresh(frame)
            self._announcer.health(symptom, frame.time)
        if arrival.picture is not None:
            self._pictures[frame.index] = arrival.picture
        self._frames.append(frame)

    def _interrupt(self, stop: Break) -> None:
        self._score()
        self._flush()
        if not stop.final:
            self._health = Health(self._scenes, self._settings)
            # Its notice gave only the first reason, and a wrong password may come to light later.
            if self._announcer.fault == "lost" and stop.reason != self._why_lost:
                say(f"Warning: {self.name} is still lost: {stop.reason}")
            self._why_lost = stop.reason
            self._announcer.health(Symptom("lost", stop.time, stop.reason or ""), stop.time)
            return
        if stop.reason:
            self._fail(stop.reason)
        else:
            self._detector.require_scored(self._anything_scored, self.name)
        self.finish()

    def _fail(self, reason: str) -> None:
        self.tally.error = reason
        say(f"Error: {reason}" if self.name in reason else f"Error: {self.name}: {reason}")

    def _score(self) -> None:
        frames, self._frames = self._frames, []
        if frames:
            self._track(self._scorer.feed(frames))

    def _flush(self) -> None:
        self._track(self._scorer.flush())
        for change in self._tracker.close():
            self._announcer.anomaly(change)

    def _track(self, results: list[FrameScore]) -> None:
        for result in results:
            self.tally.frames += 1
            self._anything_scored |= result.score is not None
            if (picture := self._pictures.pop(result.frame, None)) is not None:
                for outlet in self._outlets:
                    if outlet.sink.picture_side:
                        outlet.see(self.name, result.time, picture)
            for change in self._tracker.push(result, self._size):
                self.tally.anomalies += change.kind == "start"
                self._announcer.anomaly(change)

    def _send(self, notice: Notice) -> None:
        for outlet in self._outlets:
            outlet.send(notice)

    def _count_dropped(self) -> None:
        before, self.tally.dropped = self.tally.dropped, self.inbox.dropped
        due = time.monotonic() - self._warned_at > _SECONDS_BETWEEN_WARNINGS
        if self.tally.dropped > before and due:
            self._warned_at = time.monotonic()
            say(f"Warning: behind on {self.name}. Frames dropped so far: {self.tally.dropped:,}.")
