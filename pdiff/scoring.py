"""Scoring videos into a folder of results with its report, on one process or several."""

import logging
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from pdiff.console import progress
from pdiff.distributed import is_main_process, launched_count, require_shared, together
from pdiff.errors import FootageError
from pdiff.files import writing_to
from pdiff.inference.detector import Detector
from pdiff.inference.events import Change, Region, find_regions
from pdiff.inference.recorders import HeatWriter, MakeRecorder, heat_path
from pdiff.manifest import drafting
from pdiff.report.page import FILES, METRICS_SCRIPT, make_files_folder, write_page
from pdiff.report.preview import Preview
from pdiff.results import (
    EVENTS,
    PAGE,
    REGIONS,
    SCORES,
    Event,
    RegionsWriter,
    ScoresWriter,
    write_events,
)
from pdiff.video.frames import Frame
from pdiff.video.preprocess import Picture
from pdiff.video.reader import FrameReader
from pdiff.video.source import Video, stated_frames

logger = logging.getLogger(__name__)

UNFINISHED = "pdiff-unfinished"
"""Where a run writes until it ends, so that stopping it costs none of the earlier results."""
_MAPS = "maps"
_REASONS_SHOWN = 10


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
            logger.info(
                f"Stopped after {outcome.frames:,} frames. The results in {out} are incomplete."
            )
            raise
        finally:
            write_events(out / EVENTS, outcome.events)
    return outcome


class _VideoJob:
    def __init__(
        self, detector: Detector, video: Video, outcome: Outcome, recorders: Sequence[MakeRecorder]
    ) -> None:
        self._detector, self._video, self._outcome = detector, video, outcome
        self._reader = reader = FrameReader(video, detector.preprocessing, self._show)
        self._stream = detector.stream(name=video.name, keep_events=False)
        self._recorders = [make(self._reader) for make in recorders]
        self._results = self._stream.run(reader)

    def run(
        self, scores: ScoresWriter, regions: RegionsWriter, advance: Callable[[float], None]
    ) -> None:
        failure = []
        try:
            self._score(scores, regions, advance)
        except FootageError as error:
            failure = [str(error)]
        finally:
            self._keep(self._stream.end_events())
            problems = self._reader.problems + failure
            for recorder in self._recorders:
                recorder.close(problems)
        failed = failure or self._reader.damaged
        for problem in problems:
            logger.log(logging.ERROR if failed else logging.WARNING, problem)
        if failed:
            self._outcome.failed.append(self._video.name)

    def _score(
        self, scores: ScoresWriter, regions: RegionsWriter, advance: Callable[[float], None]
    ) -> None:
        name = self._video.name
        heat, found = None, list[Region]()
        for result in self._results:
            if result.heat is not None and not result.repeated:
                heat, found = result.heat, find_regions(result.heat, result.size)
            extras = () if result.terms is None else (result.raw, *result.terms.tolist())
            scores.write(name, result.frame, result.time, result.score, extras)
            for region in found if extras else ():
                regions.write(name, result.frame, *region)
            self._keep(result.changes)
            for recorder in self._recorders:
                recorder.add(result)
            self._outcome.frames += 1
            advance(1)
        self._detector.require_scored(heat is not None, self._video.path)

    def _show(self, frame: Frame, picture: Picture) -> None:
        for recorder in self._recorders:
            recorder.see(frame, picture)

    def _keep(self, changes: Sequence[Change]) -> None:
        for change in changes:
            for recorder in self._recorders:
                recorder.note(change)
            if change.kind == "end":
                self._outcome.events.append(change.event)


def score_across_processes(
    detector: Detector, videos: Sequence[Video], out: Path, recorders: Sequence[MakeRecorder] = ()
) -> Outcome:
    """As `score_videos`, with each process that has joined taking a run of the videos."""
    from accelerate import PartialState
    from accelerate.utils import gather_object

    state = PartialState()
    require_shared(out)
    rank, count = state.process_index, state.num_processes
    parts = [out / f".part-{index}" for index in range(count)]
    own = videos[len(videos) * rank // count : len(videos) * (rank + 1) // count]
    outcomes = gather_object([score_videos(detector, own, parts[rank], recorders)])
    whole = Outcome(
        [event for outcome in outcomes for event in outcome.events],
        sum(outcome.frames for outcome in outcomes),
        [name for outcome in outcomes for name in outcome.failed],
        state.is_main_process,
    )
    if whole.is_main:
        for name in (SCORES, REGIONS):
            _join_tables([part / name for part in parts], out / name)
        write_events(out / EVENTS, whole.events)
        for part in parts:
            shutil.rmtree(part)
    return whole


def _join_tables(parts: Sequence[Path], whole: Path) -> None:
    with whole.open("wb") as joined:
        for part in parts:
            with part.open("rb") as table:
                if part != parts[0]:
                    table.readline()
                shutil.copyfileobj(table, joined)


def require_any_usable(detector: Detector, videos: Sequence[Video]) -> None:
    """Read the start of each video, until one suits the model."""
    detector.require_scales()
    reasons = []
    for video in videos:
        try:
            return _vet(detector, video)
        except FootageError as error:
            reasons.append(str(error))
    lines = reasons[:_REASONS_SHOWN]
    if len(reasons) > _REASONS_SHOWN:
        lines.append(f"And {len(reasons) - _REASONS_SHOWN:,} more.")
    raise FootageError("\n".join([*lines, "Nothing was scored."]))


def _vet(detector: Detector, video: Video) -> None:
    reader, history = FrameReader(video, detector.preprocessing), detector.recipe.footage.history
    for _ in reader:
        if reader.longest_run > history:
            break
    if reader.longest_run <= history and reader.damaged:
        reader.require_intact()
    detector.require_history(reader)
    if detector.ignored.regions:
        detector.ignored.mask(reader.size)


def score_and_report(
    detector: Detector,
    videos: Sequence[Video],
    out: str | Path,
    *,
    labels: Mapping[str, np.ndarray] | None = None,
    model_name: str = "",
    report: bool = True,
    maps: bool = False,
) -> Outcome:
    """Write what `pdiff score` writes. `labels` has a flag for each frame of each video."""
    out = Path(out)
    names = [SCORES, REGIONS, EVENTS]
    if report:
        names += [PAGE, f"{FILES}/{METRICS_SCRIPT}"]
    if maps:
        names += [heat_path(Path(_MAPS), video.name).as_posix() for video in videos]
    with ExitStack() as stack:
        with together():
            require_any_usable(detector, videos)
            if is_main_process():
                stack.enter_context(drafting(out, names, outdates=lambda _: True, draft=UNFINISHED))
        draft = out / UNFINISHED
        recorders: list[MakeRecorder] = []
        if maps:
            recorders.append(partial(HeatWriter, draft / _MAPS))
        if report:
            recorders.append(partial(Preview, make_files_folder(draft), detector.threshold, labels))
        score = score_across_processes if launched_count() > 1 else score_videos
        with writing_to(draft):
            outcome = score(detector, videos, draft, recorders)
        if report and outcome.is_main:
            shown = (video.name for video in videos)
            write_page(draft, shown, model=model_name, threshold=detector.threshold)
            outcome.page = out / PAGE
    return outcome
