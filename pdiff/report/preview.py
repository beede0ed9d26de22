"""One video's part of the report, made while it is scored so that nothing is decoded twice."""

import json
import math
from array import array
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from av import VideoFrame

from pdiff.footage import Frame, FrameReader, Picture
from pdiff.footage.recording import Recording, snapshot
from pdiff.labels.annotations import runs_of
from pdiff.report.layout import video_key, write_call
from pdiff.report.overlay import with_heat
from pdiff.results import Event
from pdiff.scoring.events import Change
from pdiff.scoring.recorder import Recorder
from pdiff.scoring.scorer import FrameScore

_LONGEST_SIDE = 512
_SPARK_POINTS = 40
_PLATEAU_SECONDS = 0.15


class Preview(Recorder):
    """Writes a small video with its heat, the events' thumbnails, a timeline and a summary."""

    def __init__(
        self,
        folder: Path,
        threshold: float | None,
        labels: Mapping[str, np.ndarray] | None,
        reader: FrameReader,
    ) -> None:
        self._reader, self._threshold = reader, threshold
        self._stem = folder / video_key(reader.video.name)
        self._flags = labels.get(reader.video.name) if labels else None
        self._recording = Recording(self._stem.with_suffix(".mp4"))
        self._waiting: dict[int, VideoFrame] = {}
        self._size: tuple[int, int] | None = None
        self._times, self._scores = array("d"), array("d")
        self._peak: tuple[float, VideoFrame] | None = None
        self._events: list[Event] = []

    def see(self, frame: Frame, picture: Picture) -> None:
        self._waiting[frame.index] = small = snapshot(picture, _LONGEST_SIDE, self._size)
        self._size = small.width, small.height

    def add(self, result: FrameScore) -> None:
        score = result.score
        self._times.append(result.time)
        self._scores.append(math.nan if score is None else score)
        if (picture := self._waiting.pop(result.frame, None)) is None:
            return
        self._recording.add(with_heat(picture, result.heat, self._threshold), result.time)
        if score is not None and (self._peak is None or score > self._peak[0]):
            self._peak = score, picture

    def note(self, change: Change) -> None:
        if change.kind == "start":
            self._peak = None
            return
        if self._peak:
            pixels = cv2.cvtColor(self._peak[1].to_ndarray(), cv2.COLOR_YUV2BGR_I420)
            _, jpeg = cv2.imencode(".jpg", pixels, (cv2.IMWRITE_JPEG_QUALITY, 75))
            Path(f"{self._stem}-{change.event.first_frame}.jpg").write_bytes(jpeg.tobytes())
        self._events.append(change.event)

    def close(self, problems: list[str]) -> None:
        self._recording.close()
        times, scores = np.array(self._times), np.array(self._scores)
        timeline = {"key": self._stem.name, **_steps(times, scores)}
        write_call(self._stem.with_suffix(".js"), "showTimeline", timeline)
        summary = self._summary(times, scores) | {"problems": problems}
        self._stem.with_suffix(".json").write_text(json.dumps(summary), encoding="utf-8")

    def _summary(self, times: np.ndarray, scores: np.ndarray) -> dict[str, Any]:
        period = float(np.median(np.diff(times))) if len(times) > 1 else 0.0
        runs = [] if self._flags is None else runs_of(self._flags[: len(times)])
        parts = np.array_split(scores, min(_SPARK_POINTS, len(scores))) if len(scores) else []
        return {
            "name": self._reader.video.name,
            "key": self._stem.name,
            "size": self._reader.size,
            "frames": len(times),
            "seconds": round(times[-1] + period, 3) if len(times) else 0,
            "spark": _rounded(np.array([np.fmax.reduce(part) for part in parts])),
            "labels": [(times[first], round(times[last] + period, 3)) for first, last in runs],
            "events": [self._describe(event) for event in self._events],
        }

    def _describe(self, event: Event) -> dict[str, Any]:
        frames = slice(event.first_frame, event.last_frame + 1)
        return asdict(event) | {
            "peak_time": self._times[event.peak_frame or event.first_frame],
            "labelled": None if self._flags is None else bool(self._flags[frames].any()),
        }


def _steps(times: np.ndarray, scores: np.ndarray) -> dict[str, Any]:
    """Without the frames between working frames, which repeat a score. A plateau keeps its end."""
    firsts = np.flatnonzero(np.diff(scores, prepend=np.nan) != 0)
    lasts = np.append(firsts, len(scores))[1:] - 1
    kept = np.union1d(firsts, lasts[times[lasts] - times[firsts] > _PLATEAU_SECONDS])
    return {"times": times[kept].round(3).tolist(), "scores": _rounded(scores[kept])}


def _rounded(values: np.ndarray) -> list[float | None]:
    return [None if math.isnan(value) else float(f"{value:.4g}") for value in values.tolist()]
