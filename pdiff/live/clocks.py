"""When a live frame was taken. Motion is judged by the time between frames, so it must be true."""

from collections import deque
from statistics import median

_PERIODS_KEPT = 50
_LONGEST_STEP = 10.0
_PULL = 0.05
_SLIP = 0.5
_BURST = 0.002


class StampedClock:
    """Follows a stream's timestamps, which are steady however unevenly frames arrive."""

    def __init__(self) -> None:
        self._stamp: float | None = None
        self._time = 0.0
        self._steps: deque[float] = deque(maxlen=_PERIODS_KEPT)

    def tick(self, arrival: float, stamp: float | None) -> tuple[float, bool]:
        """The frame's time, and whether frames are missing before it."""
        usual = median(self._steps) if self._steps else 0.1
        if self._stamp is None:
            self._stamp, self._time = stamp or 0.0, arrival
            return arrival, True
        step = usual if stamp is None or stamp == self._stamp else stamp - self._stamp
        self._stamp = self._stamp + step if stamp is None else stamp
        if not 0 < step <= _LONGEST_STEP:  # The camera's clock was set, or its file looped.
            self._time = max(arrival, self._time + usual)
            return self._time, True
        self._steps.append(step)
        self._time += step
        return self._time, step > 2.5 * usual


class ArrivalClock:
    """For MJPEG and other streams with no timestamps: arrival times, with their jitter removed."""

    def __init__(self) -> None:
        self._arrivals: deque[float] = deque(maxlen=_PERIODS_KEPT)
        self._period = 0.0
        self._time = 0.0

    def tick(self, arrival: float, stamp: float | None) -> tuple[float, bool]:
        """As `StampedClock.tick`. Until the rate is known, every frame counts as after a gap."""
        arrivals = self._arrivals
        expected = self._time + self._period
        if abs(arrival - expected) > max(_SLIP, self._period) and self._period:
            arrivals.clear()
            self._period = 0.0
        if not self._period and arrivals and arrival - arrivals[-1] < _BURST:
            arrivals.clear()  # Frames that were buffered on the way say nothing of the rate.
        arrivals.append(arrival)
        known = bool(self._period)
        if len(arrivals) > 3:
            self._period = (arrival - arrivals[0]) / (len(arrivals) - 1)
        steady = expected + _PULL * (arrival - expected) if known else arrival
        self._time = max(steady, self._time + 1e-3)
        return self._time, not known
