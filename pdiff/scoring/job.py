"""Scoring many videos into a folder of results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pdiff.console import progress, say
from pdiff.errors import FootageError
from pdiff.footage import Frame, FrameReader, Picture, Video, stated_frames
from pdiff.results import Event, RegionsWriter, ScoresWriter, write_events
from pdiff.results.folder import EVENTS, REGIONS, SCORES
from pdiff.scoring.detector import Detector
from pdiff.scoring.events import Change
from pdiff.scoring.recorder import MakeRecorder
from pdiff.scoring.regions import Region, find_regions


@dataclass
class Outcome:
    """How a scoring job went."""

    events: list[Event] = field(default_factory=list)
    frames: int = 0
    failed: list[str] = field(default_factory=list)
    """The videos that are damaged, or could not be scored at all."""
    is_main: bool = True
    page: Path | None = None
    """The report, if one was made."""

    @property
    def ok(self) -> bool:
        return not self.failed


def score_videos(
    detector: Detector, videos: Sequence[Video], out: Path, recorders: Sequence[MakeRecorder] = ()
) -> Outcome:
    """Write `scores.csv`, `regions.csv` and `events.json`, and feed the recorders.

    A video that fails is reported, and the others are still scored.
    """
    outcome = Outcome()
    out.mkdir(parents=True, exist_ok=True)
    (out / EVENTS).unlink(missing_ok=True)
    with (
        ScoresWriter(out / SCORES, ("raw", *(f"term_{name}" for name in detector.terms))) as scores,
        RegionsWriter(out / REGIONS) as regions,
        progress("Scoring", stated_frames(videos)) as advance,
    ):
        try:
            # Each job is made a turn early, so that its video is read while another is scored.
            jobs = (_VideoJob(detector, video, outcome, recorders) for video in videos)
            job = next(jobs, None)
            while job:
                following = next(jobs, None)
                job.run(scores, regions, advance)
                job = following
        except KeyboardInterrupt:
            say(f"Stopped after {outcome.frames:,} frames. The results in {out} are incomplete.")
            raise
        finally:
            write_events(out / EVENTS, outcome.events)
    return outcome


class _VideoJob:
    def __init__(
        self, detector: Detector, video: Video, outcome: Outcome, recorders: Sequence[MakeRecorder]
    ) -> None:
        self._detector, self._video, self._outcome = detector, video, outcome
        self._reader = reader = FrameReader(video, detector.preparation, self._show)
        self._tracker = detector.tracker(video.name)
        self._recorders = [make(self._reader) for make in recorders]
        self._results = detector.scorer(lambda: reader.size).run(reader)

    def run(
        self, scores: ScoresWriter, regions: RegionsWriter, advance: Callable[[float], None]
    ) -> None:
        failure = []
        try:
            self._score(scores, regions, advance)
        except FootageError as error:
            failure = [str(error)]
        finally:
            self._keep(self._tracker.close())
            problems = self._reader.problems + failure
            for recorder in self._recorders:
                recorder.close(problems)
        failed = failure or self._reader.damaged
        for problem in problems:
            say(f"{'Error' if failed else 'Warning'}: {problem}")
        if failed:
            self._outcome.failed.append(self._video.name)

    def _score(
        self, scores: ScoresWriter, regions: RegionsWriter, advance: Callable[[float], None]
    ) -> None:
        name, reader = self._video.name, self._reader
        heat, found = None, list[Region]()
        for result in self._results:
            if result.heat is not None and result.heat is not heat:
                heat, found = result.heat, find_regions(result.heat, reader.size)
            extras = () if result.terms is None else (result.raw, *result.terms.tolist())
            scores.write(name, result.frame, result.time, result.score, extras)
            for region in found if extras else ():
                regions.write(name, result.frame, *region)
            self._keep(self._tracker.push(result, reader.size))
            for recorder in self._recorders:
                recorder.add(result)
            self._outcome.frames += 1
            advance(1)
        self._detector.require_scored(heat is not None, self._video.path)

    def _show(self, frame: Frame, picture: Picture) -> None:
        for recorder in self._recorders:
            recorder.see(frame, picture)

    def _keep(self, changes: list[Change]) -> None:
        for change in changes:
            for recorder in self._recorders:
                recorder.note(change)
            if change.kind == "end":
                self._outcome.events.append(change.event)
