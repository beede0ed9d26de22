"""`events.json`: a list of incidents."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from pdiff.errors import LabelError
from pdiff.files import write_json


@dataclass(frozen=True)
class Event:
    """A stretch of a video that raised an alarm. Times are in seconds, and frames inclusive."""

    video: str
    start: float
    end: float
    first_frame: int
    last_frame: int
    peak: float
    """The highest score."""
    peak_frame: int | None = None
    box: tuple[int, int, int, int] | None = None
    """Where it was at its peak: (x_min, y_min, x_max, y_max) in source pixels."""
    model: str | None = None
    """Which of the recipe's models raised it."""


def write_events(path: Path, events: Iterable[Event]) -> None:
    write_json(path, [asdict(event) for event in events])


def read_events(path: Path) -> list[Event]:
    try:
        return TypeAdapter(list[Event]).validate_json(path.read_bytes())
    except ValidationError as error:
        first = error.errors()[0]
        place = "".join(f"[{part!r}]" for part in first["loc"])
        raise LabelError(f"{path}{place} is not a list of events: {first['msg']}.") from error
