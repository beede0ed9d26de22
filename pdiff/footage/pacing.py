"""Choosing working frames by their timestamps."""

from typing import NamedTuple

from pdiff.errors import FootageError

# In working periods. Just under 0.8, so that at 10 fps a 12.5 fps camera keeps every frame.
_DUE = 0.78
_GAP = 2.5
_SLOW = 2.05  # Half the working rate, with room for rounded timestamps.
_SLOW_STEPS_TO_REFUSE = 8
FRAMES_TO_VET = 20
"""By then a camera that is too slow has been refused."""


class Tick(NamedTuple):
    """How a working frame follows the one before. The fields are those of `Frame`."""

    elapsed: float
    fresh: bool


class Pacer:
    """Picks one stream's working frames. Without a working rate, it picks them all."""

    def __init__(self, fps: float | None, name: str) -> None:
        self._fps, self._name = fps, name
        self._last: tuple[int, float] | None = None
        self._steps = self._slow_steps = 0

    def due(self, time: float) -> bool:
        """Whether `take` would pick a frame at this time. It changes nothing."""
        if self._fps is None or self._last is None:
            return True
        return not 0 <= (time - self._last[1]) * self._fps < _DUE

    def take(self, index: int, time: float) -> Tick | None:
        """Offer the next frame that has a picture. None means that it is not a working frame."""
        if not self.due(time):
            return None
        last, self._last = self._last, (index, time)
        if last is None:
            return Tick(1.0, fresh=True)
        frames, seconds = index - last[0], time - last[1]
        if self._fps is None:
            return Tick(1.0, fresh=frames != 1)
        # Frames that were lost or dropped on the way say nothing about the camera's rate.
        self._refuse_if_slow(seconds / max(frames, 1), self._fps)
        elapsed = seconds * self._fps
        return Tick(elapsed, fresh=False) if 0 < elapsed <= _GAP else Tick(1.0, fresh=True)

    def _refuse_if_slow(self, period: float, fps: float) -> None:
        self._steps += 1
        if period * fps <= _SLOW:
            return
        self._slow_steps += 1
        if self._slow_steps >= max(_SLOW_STEPS_TO_REFUSE, self._steps / 2):
            raise FootageError(
                f"{self._name} runs at {1 / period:.3g} fps, under half of the {fps:g} fps that "
                "the model works at, so its motion can't be compared. Record at "
                f"{fps / 2:g} fps or more, or train with a lower working rate."
            )
