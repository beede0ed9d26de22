"""One account of time, for files and live streams alike.

Stamps are often those of a frame's arrival and not of its capture. Then they come in bursts, or
with jitter, and motion would seem to change speed. They also step back, stand still and spike.
The clock keeps a beat: the source's period. Frames that stay on it pass at once. One that leaves it
is held until later stamps show why. If they come back to the beat, no frame was missing, and the
held ones are spaced evenly. If not, the stamps were right: there is a gap, or a new rate.
"""

from collections.abc import Iterable, Iterator
from itertools import accumulate
from statistics import fmean, median_low
from typing import Generic, TypeVar

from pdiff.video.source import NOMINAL_FPS

T = TypeVar("T")

_ROUNDING = 0.0015  # Seconds. Containers round stamps to the millisecond.
_IMPOSSIBLE = 0.004  # Seconds. No camera is this quick, unless its file says so.
_CROWDED = 0.03  # Seconds. A shorter step may be a burst's, if it is also short for its source.
_JITTER = 0.45  # Periods by which a stamp may miss the beat.
_PULL = 0.1  # The share of its distance from the stamps that the beat makes up in one step.
_MEMORY = 32  # Frames over which the period is averaged.
_STEADY = 3  # Equal steps that show a rate.
_PATIENCE = 2.0  # Seconds of footage to wait for stamps to come back to the beat.
_MOST_HELD = 120


class Clock(Generic[T]):
    """Gives each frame a time in seconds. Times start at 0, and always rise.

    `fps` is the rate that the source states, if any. It is believed only if the stamps agree
    with it, or say nothing.
    """

    def __init__(self, fps: float | None = None) -> None:
        self._stated = 1 / (fps or NOMINAL_FPS)
        self._period: float | None = None
        self._stamp: float | None = None
        self._time = 0.0
        self._late = 0.0  # How far the last released frame's stamp was behind the beat.
        self._ahead = 0.0  # Time given to crowded frames, which a later wait may make up for.
        self._held: list[T] = []
        self._steps: list[float] = []  # From the stamp before, for each held frame.

    def push(self, stamp: float | None, frame: T) -> list[tuple[float, T]]:
        """Take the next frame. Returns those whose times are now known, in order."""
        previous = self._stamp
        if previous is None:
            self._stamp = stamp or 0.0
            return [(0.0, frame)]
        self._stamp = previous + (self._period or self._stated) if stamp is None else stamp
        self._held.append(frame)
        self._steps.append(self._stamp - previous)
        if self._period is None and _equal(self._steps[0], self._stated):
            self._period = self._stated
        return self._release(final=False)

    def flush(self) -> list[tuple[float, T]]:
        """The frames that are still held, when no more will come."""
        return self._release(final=True)

    def run(self, frames: Iterable[tuple[float | None, T]]) -> Iterator[tuple[float, T]]:
        """Time stamped frames to their end."""
        for stamp, frame in frames:
            yield from self.push(stamp, frame)
        yield from self.flush()

    def _release(self, final: bool) -> list[tuple[float, T]]:
        released = []
        while self._held:
            steps = self._on_the_beat() or self._off_the_beat(final)
            if not steps:
                break
            for step, frame in zip(steps, self._held, strict=False):
                self._time += step
                released.append((round(self._time, 6), frame))
            del self._held[: len(steps)], self._steps[: len(steps)]
        return released

    def _on_the_beat(self) -> list[float]:
        """Even steps for the held frames, up to the first whose stamp is on the beat."""
        period = self._period
        if period is None:
            return []
        if _equal(self._steps[0], period):
            self._ahead *= 1 - _PULL
            return self._steps[:1]
        for count, span in enumerate(accumulate(self._steps), 1):
            late = self._late + span - count * period
            if abs(late) <= _JITTER * period:
                self._late = (1 - _PULL) * late
                self._period = period + (span - count * period) / max(count, _MEMORY)
                return [period + _PULL * late / count] * count
        return []

    def _off_the_beat(self, final: bool) -> list[float]:
        """Steps for the first held frames, once it is clear that their stamps won't come back."""
        if period := self._evident_period():
            self._period = period
            return self._on_the_beat() or self._first_burst(period)
        if not final and not self._has_waited():
            return []
        if final and self._period:
            period = self._period
        else:
            period = _usual_period(self._steps, self._period) or self._period or self._stated
        self._period = period
        return self._on_the_beat() or self._spike(period) or self._first_burst(period)

    def _evident_period(self) -> float | None:
        """The period, if the latest steps leave no doubt of it."""
        steps, period = self._steps, self._period
        latest = steps[-_STEADY:]
        has_enough = len(latest) == _STEADY
        is_steady = has_enough and min(latest) >= _CROWDED and _equal(min(latest), max(latest))
        if is_steady and not (period and _equal(latest[-1], period)):
            return fmean(latest)
        if period is None or abs(sum(steps)) > _PATIENCE:
            return None  # So large a jump may be a bad stamp, which is worth the wait.
        keeps_pace = all(abs(late) <= _JITTER * period for late in _drift(latest, period))
        if _equal(steps[-1], period) or (has_enough and keeps_pace):
            return period
        return None

    def _has_waited(self) -> bool:
        steps = self._steps
        if len(steps) >= _MOST_HELD:
            return True
        mid_burst = steps[-1] < _CROWDED
        footage = sum(min(step, _PATIENCE / 2) for step in steps[1:])  # A gap holds none.
        return footage >= _PATIENCE and not mid_burst

    def _spike(self, period: float) -> list[float]:
        """Even steps for frames whose stamps leap away, and then leap back to about the beat."""
        if abs(self._steps[0]) > _PATIENCE:
            for count, late in enumerate(_drift(self._steps, period), 1):
                if abs(late) < _PATIENCE / 2 and min(self._steps[:count]) < -_PATIENCE:
                    return [period] * count
        return []

    def _first_burst(self, period: float) -> list[float]:
        """Steps for the first held frame, and for any that came in a burst with it."""
        burst = _bursts(self._steps, period)[0]
        crowded = [period] * (len(burst) - 1)
        # A burst's frames were taken during the wait before it. What is left of that is a gap.
        wait = self._late + sum(burst) - sum(crowded)
        self._late = 0.0
        if wait >= period:
            repaid = min(self._ahead, wait - period)
            self._ahead -= repaid
            return [wait - repaid, *crowded]
        if not crowded and not _is_crowded(wait, period):
            return [wait]  # The source has quickened.
        if wait > -_PATIENCE:  # Or else its clock was set back.
            self._ahead = min(self._ahead + period - wait, _PATIENCE)
        return [period, *crowded]


def _equal(step: float, other: float) -> bool:
    return abs(step - other) <= min(_ROUNDING, other / 4)


def _drift(steps: list[float], period: float) -> Iterator[float]:
    return accumulate(step - period for step in steps)


def _is_crowded(step: float, period: float) -> bool:
    return step < min(_CROWDED, period / 3)


def _bursts(steps: list[float], period: float) -> list[list[float]]:
    """The steps in groups, each a wait and the crowded steps that follow it."""
    bursts = [steps[:1]]
    for step in steps[1:]:
        if _is_crowded(step, period):
            bursts[-1].append(step)
        else:
            bursts.append([step])
    return bursts


def _usual_period(steps: list[float], known: float | None) -> float | None:
    """The period that uneven steps suggest, whatever gaps lie among them. None if they can't."""
    rough = fmean(min(max(step, 0), _PATIENCE) for step in steps[1:] or steps)
    if max(steps[1:] or steps) < _IMPOSSIBLE:
        return None
    bursts = _bursts(steps, rough)
    if len(bursts) < len(steps):
        bursts = bursts[1:-1]  # The first may follow a gap, and the last may not have ended.
        if known and len(bursts) < _STEADY:
            return known
    bursts = [burst for burst in bursts if fmean(burst) > _IMPOSSIBLE]
    if not bursts:
        return known or fmean(max(step, 0) for step in steps)
    periods = [fmean(burst) for burst in bursts]
    middle = median_low(periods)
    for exact in filter(None, (known, middle)):
        if len([period for period in periods if _equal(period, exact)]) >= len(periods) / 4:
            return exact  # It recurs, so the stamps are right, and frames are missing.
    return fmean(step for burst in bursts if 0.4 < fmean(burst) / middle < 2.5 for step in burst)
