"""From the ids of events, in a report or in notices, back to the footage that raised them."""

import json
import shlex
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple, TypeVar

from pydantic import BaseModel, TypeAdapter, ValidationError

from pdiff.errors import FootageError, PdiffError, suggest
from pdiff.results import COVERAGE, EVENTS, Event, read_events
from pdiff.video.source import Video

M = TypeVar("M", bound=BaseModel)

_EVENT_BOX = b"free" + b"pdiff event "
"""Opens the MP4 box in which a clip holds its event. Players pass over it."""


class ScoredEvent(NamedTuple):
    """An event with its footage. Its times and frames count from the start of `videos[0]`."""

    event: Event
    videos: list[Video]
    """The video that it starts in, and any later pieces that it runs on into."""
    before: Video | None
    """The recorder's piece that leads up to those, if it is still as it was scored."""
    is_clip: bool = False
    """Whether the footage is a watch's smaller copy."""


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
    """The anomalies with these ids, each once, in a folder of results or of a watch's clips."""
    if not (results / EVENTS).is_file():
        return _find_clips(results, ids)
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


def attach_event(clip: Path, event: Event) -> None:
    """Write into a finished MP4 the event that it shows, in its own frames and pixels."""
    content = _EVENT_BOX + json.dumps(asdict(event)).encode()
    with clip.open("ab") as file:
        file.write((4 + len(content)).to_bytes(4) + content)


def clip_event(video: Video) -> ScoredEvent | None:
    """The event that a watch saved this clip for. None for any other video."""
    if not video.path.is_file():
        return None
    with video.path.open("rb") as file:
        while (size := int.from_bytes(file.read(4))) >= 8:
            end = file.tell() - 4 + size
            if file.read(len(_EVENT_BOX)) == _EVENT_BOX:
                try:
                    event = TypeAdapter(Event).validate_json(file.read(max(end - file.tell(), 0)))
                except ValidationError:
                    raise FootageError(f"{video.path} is cut short or damaged.") from None
                return ScoredEvent(replace(event, video=video.name), [video], None, is_clip=True)
            file.seek(end)
    return None


def _find_clips(folder: Path, ids: Iterable[str]) -> list[ScoredEvent]:
    clips = {path.stem: path for path in folder.glob("*.mp4")}
    unfinished = {path.stem for path in folder.glob("*.partial")}
    if not (clips or unfinished):
        raise PdiffError(
            f"{folder} has no {EVENTS}, and no clips. Give the folder that `pdiff score` wrote, "
            "or the one in which `pdiff watch` saves clips."
        )
    found = []
    for name in dict.fromkeys(given.strip() for given in ids):
        if name in unfinished:
            raise PdiffError(f"The clip of {name} is not whole yet. Try again once it has ended.")
        if name not in clips:
            raise PdiffError(f"{folder} has no {EVENTS}, and no clip of an event '{name}'.")
        if not (scored := clip_event(Video(name, clips[name]))):
            raise PdiffError(
                f"{clips[name]} doesn't say where its event is. "
                "To accept all that is in it, give it as a video."
            )
        found.append(scored)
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
