"""What video files and frame folders have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from pdiff.footage.resizing import Picture

NOMINAL_FPS = 25.0
"""Gives times to frames whose rate nobody knows."""


Wanted = Callable[[float], bool]
"""Whether the picture at a time is needed."""


def always(time: float) -> bool:
    return True


class Slot(NamedTuple):
    """A frame's place in its source. `picture` is None if it is lost or was not wanted."""

    time: float
    picture: Picture | None = None
    lost: bool = False


class Source(ABC):
    """Footage on disk, to be read once from start to end."""

    fps: float | None
    frames: int
    """How many frames it claims to have."""
    averaged_to: int | None = None
    """Set it to the longest side that pictures will be averaged down to, to spare finer work."""
    full_size: tuple[int, int] | None = None
    """The latest picture's own width and height, if it may have been given smaller."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.problems: list[str] = []
        self.damaged = False

    @abstractmethod
    def read(self, wanted: Wanted = always) -> Iterator[Slot]:
        """A slot for every frame, lost or not. Those at times not `wanted` may have no picture."""

    def note(self, problem: str, *, damage: bool) -> None:
        self.problems.append(f"{self.path}: {problem}")
        self.damaged |= damage


def span(first: int, last: int) -> str:
    """How messages name a run of frames."""
    return f"frame {first}" if first == last else f"frames {first} to {last}"
