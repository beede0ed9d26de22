"""One video's part of the report, made while it is scored so that nothing is decoded twice.

The anomaly map is packed into a strip under the picture. One video then carries both, in step, and
the page can still switch the map off. A page that is opened from disk may not read a video's
pixels, so the strip has two tiles that a canvas can blend unread: the picture is multiplied by the
first, and the second is added.
"""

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

from pdiff.inference.events import Change
from pdiff.inference.recorders import Recorder
from pdiff.inference.stream import FrameScore
from pdiff.labels.annotations import runs_of
from pdiff.report.page import TILE, video_key, write_call
from pdiff.results import Event
from pdiff.video.frames import Frame
from pdiff.video.preprocess import Picture
from pdiff.video.reader import FrameReader
from pdiff.video.writer import Recording, snapshot

_LONGEST_SIDE = 512
_SPARK_POINTS = 40
_PLATEAU_SECONDS = 0.15
_HOTTEST = 4.0
"""The end of the colour scale, in thresholds."""
_STOPS = np.array(
    # The anomaly map in thresholds, then red, green, blue and opacity.
    [
        (0.3, 255, 225, 70, 0.0),
        (0.7, 255, 205, 40, 0.35),
        (1.2, 255, 140, 20, 0.48),
        (_HOTTEST, 230, 30, 30, 0.55),
    ]
)


def _palettes() -> tuple[np.ndarray, np.ndarray]:
    """Colour maps for the two tiles: what to multiply the picture by, and what to add."""
    heats = np.linspace(0, _HOTTEST, 256)
    ramp = np.stack([np.interp(heats, _STOPS[:, 0], column) for column in _STOPS.T[1:]], axis=1)
    colour, opacity = ramp[:, None, :3], ramp[:, None, 3:]
    kept = np.repeat(255 * (1 - opacity), 3, axis=2)
    return kept.round().astype(np.uint8), (colour * opacity).round().astype(np.uint8)


_PALETTES = _palettes()


def with_heat(picture: VideoFrame, heat: np.ndarray | None, threshold: float | None) -> VideoFrame:
    """Both pictures are YUV 4:2:0. With no threshold, each map is scaled to its own peak."""
    width = picture.width
    across, down = TILE
    levels: np.ndarray = np.zeros((down, across), np.uint8)
    if heat is not None:
        hottest = _HOTTEST * threshold if threshold else (float(heat.max()) or 1)
        smooth = cv2.GaussianBlur(cv2.resize(heat, TILE), (3, 3), 0)
        levels = cv2.convertScaleAbs(smooth, alpha=255 / hottest)
    strip = np.zeros((down, width, 3), np.uint8)
    for place, palette in enumerate(_PALETTES):
        strip[:, place * across : (place + 1) * across] = cv2.applyColorMap(levels, palette)
    parts = picture.to_ndarray(), cv2.cvtColor(strip, cv2.COLOR_RGB2YUV_I420)
    planes = [plane for pair in zip(*map(_planes, parts), strict=True) for plane in pair]
    return VideoFrame.from_numpy_buffer(np.concatenate(planes).reshape(-1, width), "yuv420p")


def _planes(packed: np.ndarray) -> tuple[np.ndarray, ...]:
    """The Y, U and V planes of a YUV 4:2:0 picture, each flat."""
    flat, sixth = packed.reshape(-1), packed.size // 6
    return flat[: 4 * sixth], flat[4 * sixth : 5 * sixth], flat[5 * sixth :]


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
