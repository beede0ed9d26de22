"""The report's page, which gathers the videos' previews, their events and what was not scored."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from jinja2 import Environment, PackageLoader

from pdiff.files import write_text
from pdiff.labels.annotations import runs_of
from pdiff.labels.incidents import caught_by
from pdiff.manifest import drafting
from pdiff.report.excerpts import Excerpts
from pdiff.report.preview import TILE, take_scores, video_key
from pdiff.report.summary import Outcome, VideoSummary
from pdiff.results import PAGE, Event
from pdiff.video.coverage import EXPLANATIONS
from pdiff.video.listing import NOT_FOOTAGE, PREVIEWS

FILES = PREVIEWS
METRICS_SCRIPT = f"{FILES}/metrics.js"

_SPARK_POINTS = 40
_PLATEAU_SECONDS = 0.15
_HATCHING_WIDTH = 1000

Fields = dict[str, Any]
"""What the page's scripts get of a video or an event."""
Flags = Mapping[str, np.ndarray] | Callable[[dict[str, np.ndarray]], Mapping[str, np.ndarray]]
"""Whether each frame of each video is anomalous, or a function that tells from their times."""


def make_files_folder(out: Path) -> Path:
    (out / FILES).mkdir(parents=True, exist_ok=True)
    (out / FILES / NOT_FOOTAGE).touch()
    return out / FILES


def write_page(
    out: Path,
    outcome: Outcome,
    *,
    labels: Flags | None,
    model: str,
    threshold: float | None,
    accept: str,
) -> None:
    """The videos must have been through a `Preview`. `accept` is the command for marked events."""
    folder = out / FILES
    videos = _open_videos(folder, outcome.videos, labels)
    following = {video.summary.follows: video.place for video in videos.values()}
    events = _list_events(outcome.events_and_faults(), videos, is_labelled=labels is not None)
    _save_excerpts(events, list(videos.values()))
    report = {
        "videos": [
            video.fields() | {"next": following.get(name)} for name, video in videos.items()
        ],
        "events": events,
        "passed_over": [f"{file.path}: {file.reason}" for file in outcome.passed_over],
        "is_labelled": labels is not None,
        "threshold": threshold,
        "accept": accept,
        "files": FILES,
        "tile": TILE,
    }
    for video in videos.values():
        _write_call(video.file(".js"), "showTimeline", video.timeline())
        if video.summary.ignored_share and video.summary.ignored is not None:
            video.file("-ignored.png").write_bytes(_hatched(video.summary.ignored))
    templates = Environment(loader=PackageLoader("pdiff.report", "assets"), autoescape=True)
    made = datetime.now().strftime("%d %B %Y, %H:%M").lstrip("0")
    page = templates.get_template("page.html")
    _write_call(out / METRICS_SCRIPT, "showMetrics", None)
    write_text(
        out / PAGE, page.render(model=model, made=made, metrics=METRICS_SCRIPT, report=report)
    )


def show_metrics(out: Path, metrics: Mapping[str, Any]) -> Path:
    """Add an evaluation's headline figures to the report in a folder, and give its page."""
    with drafting(out, [METRICS_SCRIPT]) as draft:
        (draft / FILES).mkdir()
        _write_call(draft / METRICS_SCRIPT, "showMetrics", metrics)
    return out / PAGE


@dataclass(frozen=True)
class _Video:
    """A video's summary, with the time and score of each frame."""

    folder: Path
    place: int
    summary: VideoSummary
    times: np.ndarray
    scores: np.ndarray
    incidents: list[tuple[int, int]]
    began: datetime | None

    def file(self, ending: str) -> Path:
        return self.folder / f"{video_key(self.summary.video.name)}{ending}"

    def span(self, first: int, last: int) -> Fields:
        """From the start of one frame to the end of another."""
        period = self.times[last] - self.times[last - 1] if last else 0
        end = min(self.times[last] + period, *self.times[last + 1 : last + 2], self.summary.seconds)
        return {"start": round(self.times[first], 3), "end": round(end, 3)}

    def shares(self, box: tuple[int, ...]) -> tuple[float, ...]:
        return tuple(np.divide(box, self.summary.size * 2).round(4).tolist())

    def caption(self, time: float) -> str:
        if self.began:
            return f"{self.began + timedelta(seconds=time):%Y-%m-%d %H:%M:%S %Z}".strip()
        minutes, seconds = divmod(round(time, 1), 60)
        return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:04.1f}"

    def fields(self) -> Fields:
        summary = self.summary
        parts = np.array_split(self.scores, min(_SPARK_POINTS, len(self.scores)) or 1)
        ignored = {"share": summary.ignored_share, "picture": self.file("-ignored.png").name}
        return {
            "name": summary.video.name,
            "key": video_key(summary.video.name),
            "has_preview": self.file(".mp4").exists(),
            "size": summary.size,
            "frames": summary.frames,
            "scored": summary.scored_frames,
            "seconds": round(summary.seconds, 3),
            "began": self.began and self.began.replace(tzinfo=None).isoformat(),
            "zone": self.began and self.began.tzname(),
            "spark": [_rounded(np.fmax.reduce(part)) for part in parts if len(part)],
            "labels": [self.span(*incident) for incident in self.incidents],
            "unscored": [
                {
                    "start": span.start,
                    "end": span.end,
                    "why": EXPLANATIONS[span.cause],
                    "routine": span.cause == "warm-up" and span.start == 0,
                }
                for span in summary.unscored
            ],
            "ignored": ignored if summary.ignored_share else None,
            "problems": summary.problems,
        }

    def timeline(self) -> Fields:
        """Without the frames that repeat a score. A long plateau keeps its end."""
        times, scores = self.times, self.scores
        firsts = np.flatnonzero(np.diff(scores, prepend=np.nan) != 0)
        lasts = np.append(firsts, len(scores))[1:] - 1
        kept = np.union1d(firsts, lasts[times[lasts] - times[firsts] > _PLATEAU_SECONDS])
        return {
            "key": video_key(self.summary.video.name),
            "times": times[kept].round(3).tolist(),
            "scores": [_rounded(score) for score in scores[kept].tolist()],
        }


def _open_videos(
    folder: Path, summaries: list[VideoSummary], labels: Flags | None
) -> dict[str, _Video]:
    columns = {s.video.name: take_scores(folder, s.video.name) for s in summaries}
    if callable(labels):
        labels = labels({name: times for name, (times, _) in columns.items()})
    videos = {}
    for place, summary in enumerate(summaries):
        name = summary.video.name
        times, scores = columns[name]
        incidents = runs_of(labels[name][: len(times)]) if labels and name in labels else []
        videos[name] = _Video(folder, place, summary, times, scores, incidents, summary.began)
    return videos


def _list_events(events: list[Event], videos: dict[str, _Video], is_labelled: bool) -> list[Fields]:
    """Anomalies, faults of the camera and missed incidents, in the order that they start."""
    incidents = {name: video.incidents for name, video in videos.items()}
    times = {name: video.times for name, video in videos.items()}
    listed = []
    caught: set[tuple[str, int]] = set()
    for event in events:
        fields = _event_fields(event, videos)
        if is_labelled and event.kind == "anomaly":
            own = caught_by(event, incidents, times)
            caught |= own.keys()
            fields["labelled"] = bool(own)
        listed.append(fields)
    for name, video in videos.items():
        missed = [run for run in video.incidents if (name, run[0]) not in caught]
        listed += [_missed_fields(video, *run) for run in missed]
    listed.sort(key=lambda fields: (fields["parts"][0]["video"], fields["parts"][0]["start"]))
    return listed


def _event_fields(event: Event, videos: dict[str, _Video]) -> Fields:
    peak_frame = event.first_frame if event.peak_frame is None else event.peak_frame
    fields: Fields = {
        "id": event.id,
        "kind": event.kind,
        "title": (event.description or "Something unusual").rstrip("."),
        "reason": event.reason,
        "start": event.start,
        "end": event.end,
        "parts": [],
    }
    for video, first, last, offset in _pieces(event, videos):
        track = [
            (video.times[max(frame - offset, first)], *video.shares(tuple(box)))
            for frame, *box in event.track
            if frame - offset <= last
        ]
        # Of the points in earlier pieces, only the latest still holds.
        track = list({point[0]: point for point in track}.values())
        fields["parts"].append({"video": video.place, **video.span(first, last), "track": track})
        if first <= peak_frame - offset <= last or "shown" not in fields:
            frame = int(np.clip(peak_frame - offset, first, last))
            box = event.box and video.shares(event.box)
            fields["shown"] = {"video": video.place, "time": video.times[frame], "box": box}
            # The frame's own score is rounded as on the timeline, so that the two read the same.
            is_frames_own = math.isclose(video.scores[frame], event.peak, abs_tol=1e-6)
            fields["peak"] = _rounded(video.scores[frame] if is_frames_own else event.peak)
    return fields


def _pieces(event: Event, videos: dict[str, _Video]) -> Iterator[tuple[_Video, int, int, int]]:
    """Each part's video and frames, and how many frames the event's earlier videos have."""
    offset = 0
    for name, first, last in event.parts:
        yield videos[name], first, last, offset
        offset += len(videos[name].times)


def _missed_fields(video: _Video, first: int, last: int) -> Fields:
    return {
        "id": f"missed-{first}",
        "kind": "missed",
        "title": "A labelled anomaly raised no event",
        "start": video.times[first],
        "end": video.times[last],
        "parts": [{"video": video.place, **video.span(first, last), "track": []}],
        "shown": {"video": video.place, "time": video.times[(first + last) // 2], "box": None},
    }


def _save_excerpts(events: list[Fields], videos: list[_Video]) -> None:
    """Give each event a picture and a clip, from the video that shows it best."""
    by_video = defaultdict(list)
    for event in events:
        by_video[event["shown"]["video"]].append(event)
    for place, own in by_video.items():
        video = videos[place]
        if not video.file(".mp4").exists():
            continue
        with Excerpts(video.file(".mp4")) as excerpts:
            for number, event in enumerate(own, 1):
                time, box = event["shown"]["time"], event["shown"]["box"]
                part = next(part for part in event["parts"] if part["video"] == place)
                picture, clip = video.file(f"-{number}.jpg"), video.file(f"-{number}.mp4")
                excerpts.save_picture(picture, time, box, video.caption(time))
                excerpts.save_clip(clip, part["start"], part["end"], time)
                event |= {"picture": picture.name, "clip": clip.name}


def _hatched(mask: np.ndarray) -> bytes:
    """A PNG that is clear but for dark stripes where a mask is set."""
    zoom = _HATCHING_WIDTH / max(mask.shape)
    large = cv2.resize(mask.astype(np.uint8), None, None, zoom, zoom, cv2.INTER_NEAREST) > 0
    is_stripe = np.indices(large.shape).sum(0) % 14 < 3
    pixels = np.zeros((*large.shape, 4), np.uint8)
    pixels[large] = (40, 26, 17, 130)
    pixels[large & is_stripe] = (255, 255, 255, 130)
    return cv2.imencode(".png", pixels)[1].tobytes()


def _rounded(score: float) -> float | None:
    return None if math.isnan(score) else float(f"{score:.4g}")


def _write_call(path: Path, function: str, value: Any) -> None:
    """Data as a script, since a page that is opened from disk may not fetch files."""
    data = json.dumps(value, separators=(",", ":"), allow_nan=False)
    path.write_text(f"{function}({data});\n", encoding="utf-8")
