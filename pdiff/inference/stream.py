"""A stream: all that belongs to one camera's run, from its pictures to its events.

Everything that scores goes through it. Frames take two steps. `measure` runs the networks and
pools their errors, and streams can share its batches. `finish` scales and fuses those, once the
frames that they look ahead to are in, and tracks events.
"""

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple, cast

import cv2
import numpy as np
import torch
from torch import Tensor

from pdiff.core.clips import FrameBuffer, Run, StreamState
from pdiff.core.postprocessing import Errors
from pdiff.core.registry import blaming
from pdiff.core.signals import Origin, Part, Signal
from pdiff.errors import FootageError
from pdiff.inference.events import ENDED, Change, EventTracker, Evidence, Gate, Moment, ViewTracker
from pdiff.inference.idle import Activity
from pdiff.inference.masks import Ignored
from pdiff.inference.runtime import Runtime
from pdiff.model.io import Calibration
from pdiff.prefetch import prefetched
from pdiff.results import Event
from pdiff.video.frames import Frame, batches
from pdiff.video.preprocess import Picture, Preprocessor
from pdiff.video.source import NOMINAL_FPS

_BATCHES_AHEAD = 4
_BORDER = 2
"""Working pixels to leave out beyond those that a moved camera no longer shows."""


class FrameScore(NamedTuple):
    """One source frame's result."""

    frame: int
    time: float
    score: float | None = None
    """Higher is more anomalous. None for a lost frame, and while history fills."""
    raw: float | None = None
    """The score with no filtering over time."""
    terms: np.ndarray | None = None
    """Each term's part of the score, in the order of `Detector.terms`."""
    heat: np.ndarray | None = None
    """The anomaly map: a coarse map over the whole frame of how far each place is above normal."""
    video: str = ""
    size: tuple[int, int] = (0, 0)
    """The width and height that boxes refer to: those of the stream's first picture."""
    camera: int = 0
    repeated: bool = False
    """Whether it lies between working frames, and so repeats the earlier one's result."""
    changes: tuple[Change, ...] = ()
    """The events that started or ended here."""


class Step(NamedTuple):
    """A frame, with what the scene made of it."""

    frame: Frame
    """Without its pixels."""
    moment: Moment
    is_working: bool = False
    has_errors: bool = False
    camera: int = 0
    shift: tuple[float, float] = (0, 0)
    is_unknown: bool = False
    activity: Activity = Activity.BUSY
    """That of the latest working frame."""


class Measured(NamedTuple):
    """A batch of one stream's frames, after the networks."""

    steps: list[Step]
    pooled: Errors | None
    """A row for each step that has errors."""


class Stream:
    """Scores one camera's frames in order. Get one from `Detector.stream`."""

    def __init__(
        self,
        runtime: Runtime,
        calibration: Calibration,
        name: str,
        *,
        ignored: Ignored | None = None,
        fps: float | None = None,
        batch: int = 1,
        keep_events: bool = True,
        gate: Gate | None = None,
        is_generated: bool = False,
        may_idle: bool = False,
    ) -> None:
        self.runtime, self.name = runtime, name
        self.events: list[Event] = []
        """The anomalies that have ended."""
        self.faults: list[Event] = []
        """The same for the times that the camera moved, or showed an unknown view."""
        self.size = (0, 0)
        """The first picture's width and height. Boxes and ignored regions stay in those pixels."""
        ensemble = runtime.ensemble
        self._scene, self._postprocessor = ensemble.scene, ensemble.postprocessor
        self._ignored, self._fps, self._batch = ignored, fps, batch
        self._keep_events, self._is_generated = keep_events, is_generated

        self._preprocessor = Preprocessor(ensemble.preprocessing, name)
        self._pushed = 0
        self._queued: list[Frame] = []
        self._last_moment: Moment | None = None
        self._period = 0.0
        self._state = StreamState()
        self._history: FrameBuffer | None = None
        self._masks: dict[tuple[int, tuple[float, float]], Tensor | None] = {}
        self._idle = runtime.idle_gate() if may_idle else None

        self._waiting: deque[Step] = deque()
        self._scaled: Errors | None = None
        """The errors of the waiting steps, after some that are kept as their context."""
        self._context = 0
        self._is_holding = False
        self._latest = Step(Frame(0, 0), Moment("", 0, 0, 0, 0))
        self._evidence: tuple[Evidence, float] | None = None
        self._gains = calibration.gains()
        self._view_was_known = False
        self._views = ViewTracker()
        self._tracker = None
        if calibration.threshold is not None and calibration.release is not None:
            self._tracker = EventTracker(
                calibration.threshold,
                calibration.release,
                list(self._postprocessor.terms.values()),
                ensemble.setup.settle_seconds,
                by_place=self._postprocessor.is_local,
                gate=gate,
            )

    @property
    def is_idle(self) -> bool:
        """Whether the picture is still, so that frames keep the latest score."""
        return self._idle is not None and self._idle.activity is not Activity.BUSY

    def push(self, picture: Picture, time: float | None = None) -> list[FrameScore]:
        """Take a grey or RGB picture, and give the results that are now known."""
        self.add_picture(picture, time)
        return score_together([self])[0] if len(self._queued) >= self._batch else []

    def close(self) -> list[FrameScore]:
        """Give the remaining results, and end every event."""
        results = self.flush()
        self.end_events()
        return results

    def add_picture(self, picture: Picture, time: float | None = None) -> None:
        """Queue a picture for `score_together`."""
        if time is None:
            time = self._pushed / frame_rate(self.runtime, self._fps, self.name)
        self.add([self._preprocessor.push(picture, self._pushed, time)])
        self._pushed += 1

    def add(self, frames: Iterable[Frame]) -> None:
        """Queue preprocessed frames for `score_together`."""
        for frame in frames:
            if self.size == (0, 0) and frame.pixels is not None:
                size = frame.size if any(frame.size) else frame.pixels.shape[1::-1]
                if self._ignored:
                    self._ignored.mask(size)  # So that a bad region stops no other stream.
                self.size = size
            self._queued.append(frame)

    def feed(self, frames: Iterable[Frame]) -> list[FrameScore]:
        """Score preprocessed frames. More at once is quicker, and gives the same scores."""
        self.add(frames)
        return score_together([self])[0]

    def skip(self, frames: list[Frame]) -> None:
        """Take a batch into the history, and show it to the scene and the sequential signals.

        The models don't run, and the frames get no results.
        """
        with self.runtime.working():
            if buffers := self._extend(frames)[1]:
                buffer = FrameBuffer.join(buffers)
                self.runtime.advance(buffer)
                self._history = buffer.tail(buffer.runs[0], self.runtime.ensemble.setup.history)

    def run(self, frames: Iterable[Frame]) -> Generator[FrameScore, None, None]:
        """Score frames to their end, while another thread reads them. That one starts at once."""
        return self.replay(self.measure(frames))

    def measure(self, frames: Iterable[Frame]) -> Iterator[Measured]:
        """Run the models and pool their errors, without scoring. Calibration keeps these."""
        ready = prefetched(batches(frames, self.runtime.batch), _BATCHES_AHEAD)

        def measured() -> Iterator[Measured]:
            with closing(ready):
                for batch in ready:
                    self.add(batch)
                    self._queued = []
                    with self.runtime.working():
                        (own,) = _measure({self: batch})
                    yield own

        return measured()

    def replay(self, measured: Iterable[Measured]) -> Generator[FrameScore, None, None]:
        """Turn the results of `measure` into scores, to the end of the footage."""
        for batch in measured:
            with self.runtime.working():
                results = self._finish(batch)
            yield from results
        yield from self.flush()

    def flush(self) -> list[FrameScore]:
        """Give the results that were waiting for later frames, and forget the history."""
        results = score_together([self])[0]
        with self.runtime.working():
            results += self._drain()
        self._forget_history()
        return results

    def end_events(self, reason: str = ENDED) -> list[Change]:
        """End the events that are open. The stream can go on afterwards."""
        changes = self._tracker.close(reason) if self._tracker else []
        return self._note(changes + self._views.close(reason))

    def ongoing_events(self) -> list[Event]:
        """The anomalies that have yet to end, and those that may yet be announced."""
        return self._tracker.ongoing() if self._tracker else []

    def switch(self, runtime: Runtime, calibration: Calibration, ignored: Ignored | None) -> None:
        """Go on under another version of the model, with its history, state and open events."""
        ensemble = runtime.ensemble
        successors = dict(zip(self.runtime.ensemble.parts(Part), ensemble.parts(Part), strict=True))
        self._state.hand_over(successors)
        if self._history:
            features = {cast(Signal, successors[s]): f for s, f in self._history.features.items()}
            self._history = replace(self._history, features=features)
        self.runtime = runtime
        self._scene, self._postprocessor = ensemble.scene, ensemble.postprocessor
        self._ignored, self._masks, self._gains = ignored, {}, calibration.gains()
        if self._tracker and calibration.threshold is not None and calibration.release is not None:
            self._tracker.set_levels(calibration.threshold, calibration.release)

    def ignored_pixels(self, camera: int) -> np.ndarray:
        """(H, W): the working pixels that the scene or the user leaves out of a camera's scores."""
        ignored = ~self._scene.watched[camera].cpu().numpy()
        return ignored | self._ignored.mask(self.size) if self._ignored else ignored

    def _forget_history(self) -> None:
        self._history = None
        if self._idle:
            self._idle.restart()

    def _take(self, most: int) -> list[Frame]:
        """The next queued batch, of at most so many working frames."""
        batch = next(batches(self._queued, most), [])
        del self._queued[: len(batch)]
        return batch

    def _moment_of(self, frame: Frame) -> Moment:
        """A recorder's next piece counts from 0 again, and the stream carries on."""
        video, last = frame.video or self.name, self._last_moment
        if last is None:
            moment = Moment(video, frame.index, frame.time, frame.index, frame.time)
        else:
            is_same = video == last.video
            if is_same:
                self._period = frame.time - last.time
            frames = frame.index - last.frame if is_same else 1
            offset = last.stream_time - last.time
            time = frame.time + offset if is_same else last.stream_time + self._period
            moment = Moment(video, frame.index, frame.time, last.stream_frame + frames, time)
        self._last_moment = moment
        return moment

    def _step(self, frame: Frame) -> Step:
        moment, activity = self._moment_of(frame), Activity.BUSY
        if self._idle:
            if isinstance(frame.pixels, np.ndarray):
                self._idle.push(frame.pixels, moment.stream_time)
            activity = self._idle.activity
        bare = frame._replace(pixels=None, source=None)
        return Step(bare, moment, frame.pixels is not None, activity=activity)

    def _extend(self, frames: list[Frame]) -> tuple[list[Step], list[FrameBuffer]]:
        """Locate a batch in the scene, and give it as a buffer after this stream's history."""
        if frames[0].discontinuity:
            self._forget_history()
        steps = [self._step(frame) for frame in frames]
        working = [
            index
            for index, step in enumerate(steps)
            if step.is_working and step.activity is not Activity.IDLE
        ]
        if not working:
            return steps, []
        ensemble = self.runtime.ensemble
        times = [steps[index].moment.stream_time for index in working]
        pixels = ensemble.on_device(self.runtime.stack([frames[i].pixels for i in working]))
        with blaming(self._scene):
            views = self._scene.locate(pixels, times, self._state.of(self._scene))
        self._scene.require_shape(views.pixels, pixels.shape)
        elapsed = [frames[index].elapsed for index in working]
        runs = [Run(range(len(working)), self._state)]
        shifts = views.shifts or [(0, 0)] * len(working)
        origins = [
            Origin(
                steps[i].moment.video, frames[i].index, frames[i].source, shift, self._is_generated
            )
            for i, shift in zip(working, shifts, strict=True)
        ]
        buffer = ensemble.buffer(views.pixels, elapsed, views.cameras, times, runs, origins)

        earlier = [self._history] if self._history else []
        lacking = ensemble.setup.history - sum(map(len, earlier))
        for row, index in enumerate(working):
            steps[index] = steps[index]._replace(
                has_errors=row >= lacking,
                camera=views.cameras[row],
                shift=shifts[row],
                is_unknown=bool(views.unknown and views.unknown[row]),
            )
        return steps, [*earlier, buffer]

    def _watched(self, step: Step) -> Tensor | None:
        """(H, W): 1 where a frame's pixels count towards the score. None if all do."""
        key = (step.camera, step.shift)
        if key not in self._masks:
            watched = ~self.ignored_pixels(step.camera)
            if any(step.shift):
                shown = _shifted(np.ones(watched.shape, np.float32), -np.array(step.shift)) == 1
                watched &= cv2.erode(shown.astype(np.uint8), None, iterations=_BORDER) > 0  # type: ignore[call-overload]
            mask = torch.from_numpy(watched).to(self.runtime.device, torch.float32)
            self._masks = {key: None if watched.all() else mask}
        return self._masks[key]

    def _finish(self, measured: Measured) -> list[FrameScore]:
        results = self._drain() if measured.steps[0].frame.discontinuity else []
        scaled, stop = measured.pooled, 0
        if scaled is not None:
            with blaming(self._postprocessor):
                scaled = self._postprocessor.scale(scaled, self._state.of(self._postprocessor))
        for is_busy, group in groupby(measured.steps, lambda s: s.activity is Activity.BUSY):
            steps = list(group)
            start, stop = stop, stop + sum(step.has_errors for step in steps)
            own = scaled[start:stop] if scaled and stop > start else None
            results += self._look_ahead(steps, own) if is_busy else self._hold(steps, own)
        return results

    def _look_ahead(self, steps: list[Step], scaled: Errors | None) -> list[FrameScore]:
        if self._scaled and self._is_holding:
            # The checks stand in for the frames that were skipped just before these.
            period = 1 / (self.runtime.ensemble.setup.fps or NOMINAL_FPS)
            times = steps[0].moment.stream_time + period * np.arange(-len(self._scaled), 0)
            self._scaled = replace(self._scaled, times=times)
        self._is_holding = False
        self._waiting += steps
        if scaled:
            self._scaled = Errors.cat([self._scaled, scaled]) if self._scaled else scaled
        return self._release(self._postprocessor.lookahead)

    def _hold(self, steps: list[Step], checks: Errors | None) -> list[FrameScore]:
        """The results of a still picture, which have no later frames to wait for."""
        results, self._is_holding, row = self._release(0), True, 0
        for step in steps:
            if step.has_errors and checks:
                check, row = checks[row : row + 1], row + 1
                scaled = Errors.cat([self._scaled, check]) if self._scaled else check
                # The check before this one is used, so that a lone spike is filtered out.
                place = max(len(scaled) - 2, 0)
                (fused,) = self._fuse(scaled, slice(place, place + 1))
                self._latest, self._evidence = step, self._in_picture(*fused, step)
                self._context = min(len(scaled), self._postprocessor.lookahead)
                self._scaled = scaled[len(scaled) - self._context :]
            results.append(self._result(step))
        return results

    def _drain(self) -> list[FrameScore]:
        results = self._release(0)
        self._scaled, self._context, self._evidence = None, 0, None
        return results

    def _release(self, lookahead: int) -> list[FrameScore]:
        """The results of the waiting frames that have so many working frames after them."""
        ready: deque[tuple[Evidence, float]] = deque()
        if self._scaled and (stop := len(self._scaled) - lookahead) > self._context:
            ready += self._fuse(self._scaled, slice(self._context, stop))
            self._context = min(stop, self._postprocessor.lookahead)
            self._scaled = self._scaled[stop - self._context :]
        results = []
        while self._waiting and (ready or not self._waiting[0].has_errors):
            step = self._waiting.popleft()
            if step.is_working:
                self._latest = step
            if step.has_errors:
                self._evidence = self._in_picture(*ready.popleft(), step)
            results.append(self._result(step))
        return results

    def _fuse(self, scaled: Errors, rows: slice) -> list[tuple[Evidence, float]]:
        postprocessor = self._postprocessor
        with blaming(postprocessor):
            fused = postprocessor.fuse_rows(scaled, rows)
        times = scaled.times[rows]
        postprocessor.require_shape(fused.terms, (len(times), len(postprocessor.terms)))
        postprocessor.require_shape(fused.anomaly_map, (len(times), *fused.anomaly_map.shape[-2:]))
        terms = fused.terms.cpu().double().numpy()
        self.runtime.require_finite(terms, "The score", times)
        scores = terms.sum(1).tolist()
        raw = scores if fused.raw is None else fused.raw.tolist()
        maps = fused.anomaly_map.float().cpu().numpy()
        term_maps = [None] * len(scores) if fused.term_maps is None else fused.term_maps
        return list(zip(map(Evidence, scores, terms, maps, term_maps), raw, strict=True))

    def _in_picture(self, evidence: Evidence, raw: float, step: Step) -> tuple[Evidence, float]:
        """In the units of the model's one threshold, and where a moved camera now shows it."""
        score, terms, anomaly_map, term_maps = evidence
        if (gain := self._gains[step.camera] if self._gains else 1) != 1:
            score, raw = score * gain, raw * gain
            terms, anomaly_map = terms * gain, anomaly_map * gain
        if any(step.shift):
            cells_a_pixel = anomaly_map.shape[1] / self.runtime.ensemble.setup.width
            anomaly_map = _shifted(anomaly_map, np.array(step.shift) * cells_a_pixel)
        return Evidence(score, terms, anomaly_map, term_maps), raw

    def _result(self, step: Step) -> FrameScore:
        frame, now, view = step.frame, step.moment, self._latest
        evidence, raw = self._evidence if self._evidence and not frame.lost else (None, None)
        changes = []
        if view.is_working:
            setup = self.runtime.ensemble.setup
            right, down = view.shift
            shift = (right * self.size[0] / setup.width, down * self.size[1] / setup.height)
            changes = self._views.push(now, shift, view.is_unknown, self.size[0])
            self._view_was_known |= not view.is_unknown
        # Everything in a view that was never the model's is unusual. One that became unknown may
        # only be dark or blocked, so it is still watched.
        if self._tracker and self._view_was_known:
            changes += self._tracker.push(now, evidence, self.size)
        return FrameScore(
            frame=frame.index,
            time=frame.time,
            score=evidence.score if evidence else None,
            raw=raw,
            terms=evidence.terms if evidence else None,
            heat=evidence.anomaly_map if evidence else None,
            video=now.video,
            size=self.size,
            camera=view.camera,
            repeated=not step.is_working,
            changes=tuple(self._note(changes)),
        )

    def _note(self, changes: list[Change]) -> list[Change]:
        for kind, event, _ in changes:
            if kind == "end" and self._keep_events:
                (self.events if event.kind == "anomaly" else self.faults).append(event)
        return changes


def score_together(streams: Sequence[Stream]) -> list[list[FrameScore]]:
    """Score what each stream has queued, in shared batches. Each gets what it would get alone."""
    results: dict[Stream, list[FrameScore]] = {stream: [] for stream in streams}
    while waiting := [stream for stream in streams if stream._queued]:
        runtime = waiting[0].runtime
        room, turn = runtime.batch, {}
        for stream in waiting:
            if room and stream.runtime is runtime:
                turn[stream] = stream._take(room)
                room -= sum(frame.pixels is not None for frame in turn[stream])
        with runtime.working():
            for stream, measured in zip(turn, _measure(turn), strict=True):
                results[stream] += stream._finish(measured)
    return list(results.values())


def _measure(turn: dict[Stream, list[Frame]]) -> list[Measured]:
    """Run the networks once, on a batch from each of some streams of one model."""
    runtime = next(iter(turn)).runtime
    history = runtime.ensemble.setup.history
    extended = {stream: stream._extend(frames) for stream, frames in turn.items()}
    buffers = [buffer for _, own in extended.values() for buffer in own]
    scored = [(s, step) for s, (steps, _) in extended.items() for step in steps if step.has_errors]
    pooled = None
    if buffers:
        buffer = FrameBuffer.join(buffers)
        numbers = [step.moment.stream_frame for _, step in scored]
        pooled = runtime.pool(buffer, numbers, [s._watched(step) for s, step in scored])
        with_frames = [stream for stream, (_, own) in extended.items() if own]
        for stream, run in zip(with_frames, buffer.runs, strict=True):
            stream._history = buffer.tail(run, history)
    measured, stop = [], 0
    for steps, _ in extended.values():
        start, stop = stop, stop + sum(step.has_errors for step in steps)
        measured.append(Measured(steps, pooled[start:stop] if pooled and stop > start else None))
    return measured


def frame_rate(runtime: Runtime, fps: float | None, name: str) -> float:
    """The rate to assume for frames that come with no times."""
    if fps is None and runtime.ensemble.preprocessing.fps is not None:
        raise FootageError(f"{name} has no frame rate, and motion depends on it. Give fps=...")
    if fps is not None and not fps > 0:
        raise FootageError(f"fps must be above 0, not {fps}.")
    return fps or NOMINAL_FPS


def _shifted(image: np.ndarray, shift: np.ndarray) -> np.ndarray:
    return cv2.warpAffine(image, np.c_[np.eye(2), shift], image.shape[::-1])
