"""From the ids of events, as the report marks them, back to the footage that raised them."""

import json
import shlex
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, TypeVar

from pydantic import BaseModel, ValidationError

from pdiff.errors import FootageError, PdiffError, suggest
from pdiff.results import COVERAGE, EVENTS, Event, read_events
from pdiff.video.source import Video

M = TypeVar("M", bound=BaseModel)


class ScoredEvent(NamedTuple):
    """An event with its footage. Its times and frames count from the start of `videos[0]`."""

    event: Event
    videos: list[Video]
    """The video that it starts in, and any later pieces that it runs on into."""
    before: Video | None
    """The recorder's piece that leads up to those, if it is still as it was scored."""


class _Marked(BaseModel):
    events: list[str]


class _Scored(BaseModel):
    video: str
    path: Path
    fps: float | None
    fingerprint: str | None
    follows: str | None

    def as_scored(self) -> Video:
        video = Video(self.video, self.path, self.fps)
        if not self.path.exists():
            raise FootageError(f"{self.path} is gone. Put it back, or score it where it is now.")
        if video.fingerprint() != self.fingerprint:
            raise FootageError(f"{self.path} has changed since it was scored. Score it again.")
        return video


class _Coverage(BaseModel):
    videos: list[_Scored]


def accept_command(model: Path | None, results: Path) -> str:
    """What the report tells its reader to run, with the paths as they were given to `score`."""
    paths = [model or Path("MODEL"), results]
    folder, out = (str(path.absolute() if str(path)[0] == "-" else path) for path in paths)
    words = ["pdiff", "accept", folder, "--results", out, "--marked", "normal.json"]
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


def read_marked(path: Path) -> list[str]:
    """The ids in a file that the report saved."""
    return _read(path, _Marked, 'It should be the report\'s {"events": ["ID", ...]}.').events


def find_events(results: Path, ids: Iterable[str]) -> list[ScoredEvent]:
    """The anomalies with these ids in a folder that `score` or `eval` wrote, each once."""
    if not (results / EVENTS).is_file():
        raise PdiffError(f"{results} has no {EVENTS}. Give the folder that `pdiff score` wrote.")
    events = {event.id: event for event in read_events(results / EVENTS) if event.id}
    coverage = _read(results / COVERAGE, _Coverage, "Score the footage again.")
    scored = {video.video: video for video in coverage.videos}
    found = []
    for name in dict.fromkeys(given.strip().lower() for given in ids):
        if name not in events:
            raise PdiffError(f"{results / EVENTS} has no event '{name}'. {suggest(name, events)}")
        event = events[name]
        if event.kind != "anomaly":
            raise PdiffError(
                f"The event {name} is the camera fault '{event.kind}', and not an anomaly."
            )
        if any(video not in scored for video, _, _ in event.parts):
            raise PdiffError(f"{results} mixes the files of two runs. Score the footage again.")
        videos = [scored[video].as_scored() for video, _, _ in event.parts]
        follows = scored[event.video].follows
        try:
            before = scored[follows].as_scored() if follows else None
        except FootageError:
            before = None
        found.append(ScoredEvent(event, videos, before))
    return found


def _read(path: Path, model: type[M], advice: str) -> M:
    try:
        return model.model_validate(json.loads(path.read_bytes()))
    except OSError as error:
        raise PdiffError(f"{path} can't be read: {error.strerror}. {advice}") from None
    except ValidationError as error:
        first = error.errors()[0]
        place = "".join(f"[{part!r}]" for part in first["loc"])
        raise PdiffError(f"{path}{place}: {first['msg']}. {advice}") from None
    except ValueError as error:
        raise PdiffError(f"{path} is not JSON: {error}. {advice}") from None
