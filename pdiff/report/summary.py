"""How a scoring job went: its events, and what became of every second of its footage."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path

import numpy as np

from pdiff.console import counted
from pdiff.files import write_json
from pdiff.results import Event, event_id
from pdiff.video.coverage import EXPLANATIONS, Unscored
from pdiff.video.listing import PassedOver, absolute, describe_passed_over
from pdiff.video.recordings import time_of_day
from pdiff.video.source import Video

_LINES_OF_A_KIND = 10


@dataclass
class VideoSummary:
    """What was scored of one video, and what was not."""

    video: Video
    size: tuple[int, int] = (0, 0)
    frames: int = 0
    scored_frames: int = 0
    seconds: float = 0.0
    unscored: list[Unscored] = field(default_factory=list)
    ignored: np.ndarray | None = None
    """The working pixels that never count: those that the user and the model leave out."""
    problems: list[str] = field(default_factory=list)
    failed: bool = False
    """Whether it is damaged, or could not be scored to its end."""
    follows: str | None = None
    """The video before it, if the two are a recorder's consecutive pieces."""
    began: datetime | None = None
    """When it starts, if its name or metadata tells."""
    fingerprint: str | None = None
    """Of its content, if any of it was scored."""

    @property
    def ignored_share(self) -> float:
        return 0.0 if self.ignored is None else float(self.ignored.mean())


@dataclass
class Outcome:
    """How a scoring job went."""

    events: list[Event] = field(default_factory=list)
    faults: list[Event] = field(default_factory=list)
    """The times that a camera moved, or showed an unknown view."""
    videos: list[VideoSummary] = field(default_factory=list)
    passed_over: list[PassedOver] = field(default_factory=list)
    is_main: bool = True
    page: Path | None = None
    """The report, if one was made."""

    @property
    def frames(self) -> int:
        """How many frames have a score."""
        return sum(video.scored_frames for video in self.videos)

    @property
    def failed(self) -> list[str]:
        """The videos that are damaged, or could not be scored."""
        return [summary.video.name for summary in self.videos if summary.failed]

    @property
    def ok(self) -> bool:
        return not self.failed

    def identify_events(self) -> None:
        """Give each event and fault its id and its time of day."""
        starts = {summary.video.name: summary.began for summary in self.videos}
        taken: set[str] = set()
        for events in (self.events, self.faults):
            for place, event in enumerate(events):
                taken.add(name := event_id(event, taken))
                began = time_of_day(starts[event.video], event.start)
                events[place] = replace(event, id=name, began=began)

    def events_and_faults(self) -> list[Event]:
        """Both, in the order that they start."""
        order = {summary.video.name: place for place, summary in enumerate(self.videos)}
        return sorted(self.events + self.faults, key=lambda e: (order[e.video], e.first_frame))


def write_coverage(path: Path, outcome: Outcome) -> None:
    videos = [
        {
            "video": summary.video.name,
            "path": str(absolute(summary.video.path)),
            "fps": summary.video.fps,
            "fingerprint": summary.fingerprint,
            "began": time_of_day(summary.began, 0),
            "follows": summary.follows,
            "seconds": round(summary.seconds, 3),
            "frames": summary.frames,
            "scored_frames": summary.scored_frames,
            "ignored_share": round(summary.ignored_share, 4),
            "unscored": [_span_fields(span) for span in summary.unscored],
            "problems": summary.problems,
        }
        for summary in outcome.videos
    ]
    files = [{"path": str(file.path), "reason": file.reason} for file in outcome.passed_over]
    write_json(path, {"videos": videos, "passed_over": files})


def _span_fields(span: Unscored) -> dict[str, object]:
    return {
        "start": round(span.start, 3),
        "end": round(span.end, 3),
        "first_frame": span.first_frame,
        "last_frame": span.last_frame,
        "cause": span.cause,
    }


def describe_events(outcome: Outcome) -> list[str]:
    """Lines for the terminal: the strongest anomalies, each with its id."""
    lines = []
    for event in sorted(outcome.events, key=lambda event: -event.peak):
        when = f"{event.start:.1f} s to {event.end:.1f} s"
        if event.began:
            when += f" ({datetime.fromisoformat(event.began):%Y-%m-%d %H:%M:%S})"
        lines.append(f"  {event.id}  {event.video}, {when}: {event.description}")
    return _some(lines)


def describe_coverage(outcome: Outcome) -> list[str]:
    """Lines for the terminal: how much was scored, and all that was left out or went wrong."""
    spans = [span for video in outcome.videos for span in video.unscored]
    lines = [_describe_totals(outcome, spans)]
    lines += _some([_describe_span(span) for span in spans if span.cause != "warm-up"])
    lines += _describe_ignored(outcome.videos)
    if outcome.passed_over:
        lines.append(describe_passed_over(outcome.passed_over))
    return lines + _some([_describe_fault(event) for event in outcome.faults])


def _describe_totals(outcome: Outcome, spans: list[Unscored]) -> str:
    seconds = sum(video.seconds for video in outcome.videos)
    by_cause: dict[str, float] = defaultdict(float)
    for span in spans:
        by_cause[EXPLANATIONS[span.cause]] += span.end - span.start
    line = f"Scored {max(seconds - sum(by_cause.values()), 0):,.1f} s of {seconds:,.1f} s."
    causes = [f"{length:,.1f} s ({cause})" for cause, length in by_cause.items() if length]
    if unread := sum(not video.seconds for video in outcome.videos):
        causes.append(f"{counted(unread, 'video')} of unknown length")
    return f"{line} Not scored: {', '.join(causes)}." if causes else line


def _describe_span(span: Unscored) -> str:
    if span.cause == "failed" and not span.end:
        return f"  {span.video}, all of it: {EXPLANATIONS[span.cause]}."
    return f"  {span.describe()}"


def _describe_ignored(videos: list[VideoSummary]) -> Iterator[str]:
    shares = [video.ignored_share for video in videos if video.scored_frames]
    if any(shares):
        least, most = f"{min(shares):.1%}", f"{max(shares):.1%}"
        yield f"Ignored {most if least == most else f'{least} to {most}'} of the picture."


def _describe_fault(event: Event) -> str:
    until = f" to {event.end:.1f} s" if event.end > event.start else ""
    return f"Camera fault in {event.video}, {event.start:.1f} s{until}: {event.description}"


def _some(lines: list[str]) -> list[str]:
    more = len(lines) - _LINES_OF_A_KIND
    return [*lines[:_LINES_OF_A_KIND], f"  And {more:,} more."] if more > 0 else lines
