"""Choosing a stream's working frames: those that are new, at about the working rate."""

import math
from collections import deque
from collections.abc import Callable, Iterable
from itertools import pairwise
from statistics import fmean, median
from typing import NamedTuple

import cv2
import numpy as np

Thumbnail = Callable[[], np.ndarray]
"""Makes a small grey copy of a frame, if one is needed."""

LONGEST_STEP = 4.5
"""The largest `elapsed` that is never a gap. A slow source may pass with more."""

_DUE = 0.78  # Working periods. Just under 0.8, so that at 10 fps a 12.5 fps camera keeps all.
_GAP = 2.5  # Times the source's usual step.
_SLOWEST_PERIOD = 1.1  # Seconds. Cameras run at 1 fps or more.
_STEPS_KEPT = 8
_NEGLIGIBLE = 0.15  # Working periods. At 10 fps, padding 24 fps to 30 hardly alters a speed.

_NOISE = 8  # Grey levels by which compression alters a repeated picture.
_STRONG = 20  # Grey levels by which something that moves alters it.
_LEAST_MOTION = 150  # Squared grey levels, summed over a thumbnail.
_REPEAT_SHARE = 0.1  # A repeat changes by less than this share of what new pictures do.
_TRAVEL_PER_SECOND = 25  # Thumbnail pixels that motion must newly reach. A clock's digits can't.
_LEAST_JUMP = 100  # Thumbnail pixels.
_FLUENT = 6  # So many frames of motion in a row show that there is no padding now.
_REST = 1.5  # Seconds for which frames then go unexamined, to save time.
_FIRST_FRAMES = 12  # So many are all looked at, even where skipping some would save reading them.

_FRAMES_IN_A_RATE = 21
_LONGEST_STILL = 250  # Frames to wait for motion, without which padding doesn't show.


class Tick(NamedTuple):
    """How a working frame follows the one before. The fields are those of `Frame`."""

    elapsed: float
    discontinuity: bool


class RateSampler:
    """Picks one stream's working frames. Without a working rate, it picks them all."""

    def __init__(self, fps: float | None) -> None:
        self._fps = fps
        self._repeats = RepeatFilter(_NEGLIGIBLE / fps if fps else math.inf)
        self._last: tuple[int, float] | None = None
        self._steps: deque[float] = deque(maxlen=_STEPS_KEPT)

    def wants(self, time: float, periods: int = 1) -> bool:
        """Whether the picture at this time is worth reading, if one is wanted so many working
        periods apart. It changes nothing."""
        return self._repeats.needs_every_frame or self._is_due(time + self._repeats.shift, periods)

    def take(self, index: int, time: float, thumbnail: Thumbnail | None = None) -> Tick | None:
        """Offer the next frame that has a picture. None means that it is not a working frame.

        Repeated frames are recognised only if they come with a `thumbnail`.
        """
        if thumbnail and self._fps:
            new = self._repeats.push(thumbnail, index, time)
            if new is None:
                return None
            time = new.time
            if new.after is not None and self._last:
                self._last = self._last[0], min(self._last[1], new.after)
        if not self._is_due(time):
            return None
        last = self._last
        self._last = index, time
        if last is None:
            return Tick(1.0, discontinuity=True)
        step = time - last[1]
        gap = self._is_gap(step)
        self._steps.append(step)
        if self._fps is None:
            return Tick(1.0, discontinuity=gap or index != last[0] + 1)
        if gap or step <= 0:
            return Tick(1.0, discontinuity=True)
        return Tick(step * self._fps, discontinuity=False)

    def _is_due(self, time: float, periods: int = 1) -> bool:
        if self._fps is None or self._last is None:
            return True
        return not 0 <= (time - self._last[1]) * self._fps < periods - 1 + _DUE

    def _is_gap(self, step: float) -> bool:
        """Whether a step is far longer than the source's recent ones."""
        if step <= (LONGEST_STEP / self._fps if self._fps else _GAP * _SLOWEST_PERIOD):
            return False
        if not self._steps:
            return self._fps is not None and step > _GAP * _SLOWEST_PERIOD
        # A short pause that has come before is the source's way, or a camera that has slowed down.
        recurring = 1.5 * min(max(self._steps), _SLOWEST_PERIOD)
        return step > max(_GAP * median(self._steps), recurring)


class NewPicture(NamedTuple):
    """A frame that is no copy of the one before."""

    time: float
    """When it was taken."""
    after: float | None = None
    """When the picture before it was taken, if copies of that one have passed for new."""


class RepeatFilter:
    """Tells a source's new pictures from the copies that pad it to a higher frame rate.

    One frame can't tell a copy from a still scene, so a source counts as padded only once motion
    has stopped and started in turn. From then on an unchanged frame is a copy, unless a new picture
    is due: a still scene goes on giving frames, at the true rate.

    Padding is passed over unless it shortens the time between frames by more than `tolerance`.
    """

    def __init__(self, tolerance: float) -> None:
        self.period: float | None = None
        """The seconds between new pictures, while the source is padded."""
        self.shift = 0.0
        """From the latest new picture's time in the source to when it was taken."""
        self.moves = 0
        """How many frames have shown motion."""
        self._tolerance = tolerance
        self._frames = 0
        self._previous: tuple[np.ndarray, int, float] | None = None
        self._moved_at = 0.0
        self._passed_at = 0.0
        self._resting_until = -math.inf
        self._moves_in_a_row = 0
        self._may_jump = False  # Whether the latest motion was a single jump, and then stopped.
        # These describe the latest frames that showed motion.
        self._changes: deque[np.ndarray] = deque(maxlen=3)
        self._amounts: deque[float] = deque(maxlen=2)
        self._intervals: deque[float] = deque(maxlen=_STEPS_KEPT)
        self._stops: deque[int] = deque(maxlen=2)

    @property
    def needs_every_frame(self) -> bool:
        """Whether frames between working frames matter too."""
        return self.period is not None or 0 < self._frames < _FIRST_FRAMES

    def push(self, thumbnail: Thumbnail, index: int, time: float) -> NewPicture | None:
        """Take the next frame. None means that it is a copy of the one before."""
        self._frames += 1
        if 0 < self._resting_until - time <= _REST:
            return NewPicture(time + self.shift)
        small = thumbnail()
        previous = self._previous
        self._previous = small, index, time
        if previous is None or time <= previous[2]:
            self._moved_at = self._passed_at = time
            return NewPicture(time + self.shift)
        step = (time - previous[2]) / max(index - previous[1], 1)
        stood = time - self._moved_at
        moved = self._note_change(cv2.absdiff(small, previous[0]), time)
        if self.period is not None or self._is_stuttering():
            self.period = self._padded_period(step)
        if self.period is not None:
            return self._among_copies(self.period, time, step, stood if moved else None)
        self._passed_at = time
        if self._moves_in_a_row >= _FLUENT:
            self._resting_until = time + _REST
            self._moves_in_a_row = 0
            self._previous = None
        if moved and self._is_jump(stood, step):
            return NewPicture(time + self.shift, after=time + self.shift - stood)
        return NewPicture(time + self.shift)

    def _among_copies(
        self, period: float, time: float, step: float, stood: float | None
    ) -> NewPicture | None:
        """`stood` is how long the picture stood before this frame, if this one moves it."""
        waited = time - self._passed_at
        if stood is None and waited < period - step / 10:
            return None
        if abs(waited - period) < step:
            # Padding has put each picture in the nearest slot: 10 fps in 15 comes unevenly.
            self.shift = min(max(self.shift + period - waited, -step / 2), step / 2)
        self._passed_at = time
        if stood is not None and waited < stood < period + 1.5 * step:  # It came a slot late.
            return NewPicture(time + self.shift, after=time + self.shift - stood)
        return NewPicture(time + self.shift)

    def _note_change(self, change: np.ndarray, time: float) -> bool:
        """Whether this change from the previous frame is motion."""
        interval = time - self._moved_at
        if interval > _SLOWEST_PERIOD:
            self._amounts.clear()
        amount = amount_of_motion(change)
        if amount <= _REPEAT_SHARE * min(self._amounts, default=0):
            if self._moves_in_a_row:
                self._note_stop()
            return False
        self.moves += 1
        self._moves_in_a_row += 1
        self._moved_at = time
        self._changes.append(change)
        self._amounts.append(amount)
        if interval <= _SLOWEST_PERIOD and self.moves > 1:
            self._intervals.append(interval)
        return True

    def _note_stop(self) -> None:
        seconds = self._intervals[-1] if self._intervals else 0
        has_travelled = self._new_ground(seconds) > _TRAVEL_PER_SECOND * seconds
        if has_travelled:
            self._stops.append(self.moves)
        self._may_jump = has_travelled and self._moves_in_a_row == 1
        self._moves_in_a_row = 0

    def _is_jump(self, stood: float, step: float) -> bool:
        """Whether the latest motion is a second large jump, soon after the first."""
        may_jump = self._may_jump
        self._may_jump = False
        if not may_jump or not 1.5 * step < stood <= _SLOWEST_PERIOD:
            return False
        return self._new_ground(stood) > _LEAST_JUMP

    def _new_ground(self, seconds: float) -> int:
        """How many pixels the latest motion newly reached. A clock or a lamp reaches few."""
        *earlier, latest = self._changes
        reached = latest > _STRONG
        if earlier:
            before = np.max(earlier, axis=0)
            if seconds > _SLOWEST_PERIOD / 2:  # A clock's digits don't quite cover each other.
                before = cv2.dilate(before, np.ones((3, 3), np.uint8))
            reached &= before < latest // 2
        return int(np.count_nonzero(reached))

    def _is_stuttering(self) -> bool:
        return len(self._stops) == 2 and self.moves - self._stops[0] < _STEPS_KEPT

    def _padded_period(self, step: float) -> float | None:
        """The usual time between new pictures, if it is longer than that between frames."""
        if not self._intervals:
            return None
        middle = sorted(self._intervals)[len(self._intervals) // 2]
        period = fmean(i for i in self._intervals if abs(i - middle) < 1.5 * step)
        least = self._tolerance if self.period is None else step / 20
        return period if period - step > least else None


def amount_of_motion(change: np.ndarray) -> float:
    """The energy of the absolute `change` between two thumbnails, or 0 if it may be noise."""
    amount = cv2.norm(cv2.subtract(change, _NOISE), cv2.NORM_L2SQR)  # type: ignore[call-overload]
    return amount if amount > _LEAST_MOTION else 0.0


def true_rate(frames: Iterable[tuple[int, float, Thumbnail]], enough: float) -> float | None:
    """The highest rate at which new pictures come for a while, from (index, time, thumbnail).

    It stops reading once it is sure of a rate that is `enough`.
    """
    repeats = RepeatFilter(_NEGLIGIBLE / enough)
    times: deque[float] = deque(maxlen=_FRAMES_IN_A_RATE)
    fastest = 0.0
    was_padded = False
    for index, time, thumbnail in frames:
        new = repeats.push(thumbnail, index, time)
        if repeats.period is not None and not was_padded:
            was_padded = True  # So the frames until now were not all new.
            times.clear()
            fastest = 0.0
        if new is not None:
            times.append(new.time)
        if len(times) == _FRAMES_IN_A_RATE:
            fastest = max(fastest, _rate(times))
        if fastest >= enough and (repeats.moves >= _FLUENT or index > _LONGEST_STILL):
            break
    return fastest or (_rate(times) if len(times) > 1 else None)


def _rate(times: Iterable[float]) -> float:
    """Frames a second, leaving out gaps."""
    steps = [later - earlier for earlier, later in pairwise(times)]
    longest = _GAP * median(steps)
    return 1 / fmean(step for step in steps if step <= longest)
