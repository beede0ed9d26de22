"""Scoring videos into a folder of results with its report, on one process or several."""

import logging
import shutil
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from itertools import pairwise
from pathlib import Path

from pdiff.console import progress
from pdiff.distributed import is_main_process, launched_count, require_shared, together
from pdiff.errors import FootageError
from pdiff.files import writing_to
from pdiff.inference.detector import Detector
from pdiff.inference.events import Region, find_regions
from pdiff.inference.recorders import HeatWriter, MakeRecorder, Recorder, heat_path
from pdiff.inference.stream import FrameScore
from pdiff.manifest import drafting
from pdiff.report.marked import accept_command
from pdiff.report.page import METRICS_SCRIPT, Flags, make_files_folder, write_page
from pdiff.report.preview import Preview
from pdiff.report.summary import Outcome, VideoSummary, write_coverage
from pdiff.results import (
    COVERAGE,
    EVENTS,
    PAGE,
    REGIONS,
    SCORES,
    RegionsWriter,
    ScoresWriter,
    write_events,
)
from pdiff.video.coverage import Unscored
from pdiff.video.frames import Frame
from pdiff.video.listing import PassedOver
from pdiff.video.preprocess import Picture
from pdiff.video.reader import FrameReader
from pdiff.video.recordings import group_recordings, start_time
from pdiff.video.source import NOMINAL_FPS, Video, stated_frames

logger = logging.getLogger(__name__)

UNFINISHED = "pdiff-unfinished"
"""Where a run writes until it ends, so that stopping it costs none of the earlier results."""
_MAPS = "maps"
_REASONS_SHOWN = 10


def score_and_report(
    detector: Detector,
    videos: Sequence[Video],
    out: str | Path,
    *,
    labels: Flags | None = None,
    model_name: str = "",
    model_folder: Path | None = None,
    report: bool = True,
    maps: bool = False,
    passed_over: Sequence[PassedOver] = (),
) -> Outcome:
    """Write what `pdiff score` writes. `labels` and `passed_over` are shown in the results."""
    out = Path(out)
    draft = out / UNFINISHED
    names = [SCORES, REGIONS, EVENTS, COVERAGE]
    if report:
        names += [PAGE, METRICS_SCRIPT]
    if maps:
        names += [heat_path(Path(_MAPS), video.name).as_posix() for video in videos]
    with ExitStack() as stack:
        with together():
            _require_any_usable(detector, videos)
            if is_main_process():
                stack.enter_context(drafting(out, names, outdates=lambda _: True, draft=UNFINISHED))
        recorders: list[MakeRecorder] = []
        if maps:
            recorders.append(partial(HeatWriter, draft / _MAPS))
        if report:
            recorders.append(partial(Preview, make_files_folder(draft), detector.threshold))
        score = _score_across_processes if launched_count() > 1 else score_videos
        with writing_to(draft):
            outcome = score(detector, videos, draft, recorders)
        outcome.passed_over = list(passed_over)
        if outcome.is_main:
            write_coverage(draft / COVERAGE, outcome)
        if outcome.is_main and report:
            write_page(
                draft,
                outcome,
                labels=labels,
                model=model_name,
                threshold=detector.threshold,
                accept=accept_command(model_folder, out),
            )
            outcome.page = out / PAGE
    return outcome


def score_videos(
    detector: Detector, videos: Sequence[Video], out: Path, recorders: Sequence[MakeRecorder] = ()
) -> Outcome:
    """Write `scores.csv`, `regions.csv` and `events.json`, and feed the recorders.

    A video that fails is reported, and the others are still scored.
    """
    return _score_recordings(detector, group_recordings(videos), out, recorders)


def _score_recordings(
    detector: Detector, recordings: list[list[Video]], out: Path, recorders: Sequence[MakeRecorder]
) -> Outcome:
    outcome = Outcome()
    out.mkdir(parents=True, exist_ok=True)
    (out / EVENTS).unlink(missing_ok=True)
    total = stated_frames(video for pieces in recordings for video in pieces)
    with (
        ScoresWriter(out / SCORES, ("raw", *(f"term_{name}" for name in detector.terms))) as scores,
        RegionsWriter(out / REGIONS) as regions,
        progress("Scoring", total) as advance,
    ):
        try:
            # Each job is made a turn early, so that its video is read while another is scored.
            jobs = (_Job(detector, pieces, recorders) for pieces in recordings)
            job = next(jobs, None)
            while job:
                following = next(jobs, None)
                job.run(_RowWriter(scores, regions, advance), outcome)
                job = following
        except KeyboardInterrupt:
            logger.info(
                f"Stopped after {outcome.frames:,} frames. The results in {out} are incomplete."
            )
            raise
        finally:
            outcome.identify_events()
            write_events(out / EVENTS, outcome.events_and_faults())
    return outcome


class _RowWriter:
    """Writes a frame's score and regions. A repeated frame takes the regions before it."""

    def __init__(
        self, scores: ScoresWriter, regions: RegionsWriter, advance: Callable[[float], None]
    ) -> None:
        self._scores = scores
        self._regions = regions
        self._advance = advance
        self._found: list[Region] = []

    def __call__(self, result: FrameScore) -> None:
        self._advance(1)
        if result.terms is None or result.heat is None:
            self._scores.write(result.video, result.frame, result.time, None)
            return
        extras = (result.raw, *result.terms.tolist())
        self._scores.write(result.video, result.frame, result.time, result.score, extras)
        if not result.repeated:
            self._found = find_regions(result.heat, result.size)
        for region in self._found:
            self._regions.write(result.video, result.frame, *region)


class _Piece:
    """One video of a recording, as it is read and scored."""

    def __init__(self, reader: FrameReader) -> None:
        self.reader = reader
        self.summary = VideoSummary(reader.video)
        self.recorders: list[Recorder] = []
        self.failure: str | None = None
        self.camera = 0
        self._time = 0.0

    def add(self, result: FrameScore) -> None:
        for recorder in self.recorders:
            recorder.add(result)
        summary = self.summary
        summary.frames += 1
        summary.seconds = result.time + (result.time - self._time)
        self._time = result.time
        if result.score is not None:
            summary.scored_frames += 1
            summary.size = result.size
            self.camera = result.camera

    def close(self) -> None:
        """Complete the summary, and say what went wrong."""
        while self.recorders:
            self.recorders.pop().close()
        reader, summary = self.reader, self.summary
        began = start_time(summary.video)
        summary.began = began.astimezone() if began and began.tzinfo else began
        if summary.scored_frames:
            with suppress(OSError, FootageError):  # A recorder may have deleted it by now.
                summary.fingerprint = summary.video.fingerprint()
        else:
            summary.size = reader.size
        # After a failure, more may have been read than was scored.
        spans = (span for span in reader.unscored if span.start < summary.seconds)
        summary.unscored = [span._replace(end=min(span.end, summary.seconds)) for span in spans]
        summary.problems = list(reader.problems)
        summary.failed = reader.damaged
        if self.failure:
            self.fail(self.failure)
        for problem in summary.problems:
            logger.log(logging.ERROR if summary.failed else logging.WARNING, problem)

    def fail(self, reason: str) -> None:
        """Account for the rest of the video, as long as its header says that it is."""
        summary = self.summary
        summary.failed = True
        summary.problems.append(reason)
        start = summary.seconds
        with suppress(FootageError):
            source = summary.video.open()
            summary.seconds = max(start, source.frames / (source.fps or NOMINAL_FPS))
        if summary.seconds > start or not summary.frames:
            name = summary.video.name
            summary.unscored.append(Unscored(name, None, None, start, summary.seconds, "failed"))


class _Job:
    """One recording through one stream. Another thread starts to read it at once."""

    def __init__(
        self, detector: Detector, videos: list[Video], recorders: Sequence[MakeRecorder]
    ) -> None:
        self._detector = detector
        self._make_recorders = recorders
        history = detector.recipe.footage.history
        readers = FrameReader.for_pieces(videos, detector.preprocessing, self._show, history)
        self._pieces = [_Piece(reader) for reader in readers]
        for before, piece in pairwise(self._pieces):
            piece.summary.follows = before.summary.video.name
        self._being_read = self._pieces[0]
        self._stream = detector.stream(name=videos[0].name)
        self._results = self._stream.run(self._frames())

    def run(self, write: Callable[[FrameScore], None], outcome: Outcome) -> None:
        waiting = deque(self._pieces)
        outcome.videos += [piece.summary for piece in self._pieces]
        try:
            with closing(self._results):
                for result in self._results:
                    while waiting[0].summary.video.name != result.video:
                        self._close(waiting.popleft())
                    write(result)
                    waiting[0].add(result)
            if not any(piece.failure for piece in self._pieces):
                is_scored = any(piece.summary.scored_frames for piece in self._pieces)
                self._detector.require_scored(is_scored, waiting[0].summary.video.path)
        except FootageError as error:
            for piece in waiting:
                piece.failure = piece.failure or str(error)
        finally:
            self._stream.end_events()
            outcome.events += self._stream.events
            outcome.faults += self._stream.faults
            for piece in waiting:
                self._close(piece)

    def _frames(self) -> Iterator[Frame]:
        """A piece that fails is left, and the next starts afresh."""
        for piece in self._pieces:
            self._being_read = piece
            piece.recorders = [make(piece.summary.video) for make in self._make_recorders]
            try:
                yield from piece.reader
            except FootageError as error:
                piece.failure = str(error)

    def _show(self, frame: Frame, picture: Picture) -> None:
        for recorder in self._being_read.recorders:
            recorder.see(frame, picture)

    def _close(self, piece: _Piece) -> None:
        if piece.summary.scored_frames:
            piece.summary.ignored = self._stream.ignored_pixels(piece.camera)
        piece.close()


def _score_across_processes(
    detector: Detector, videos: Sequence[Video], out: Path, recorders: Sequence[MakeRecorder]
) -> Outcome:
    """As `score_videos`, with each process that has joined taking a run of whole recordings."""
    from accelerate import PartialState
    from accelerate.utils import gather_object

    state = PartialState()
    require_shared(out)
    rank, count = state.process_index, state.num_processes
    parts = [out / f".part-{index}" for index in range(count)]
    recordings = group_recordings(videos)
    own = recordings[len(recordings) * rank // count : len(recordings) * (rank + 1) // count]
    outcomes = gather_object([_score_recordings(detector, own, parts[rank], recorders)])
    whole = Outcome(
        events=[event for outcome in outcomes for event in outcome.events],
        faults=[fault for outcome in outcomes for fault in outcome.faults],
        videos=[video for outcome in outcomes for video in outcome.videos],
        is_main=state.is_main_process,
    )
    whole.identify_events()
    if whole.is_main:
        for name in (SCORES, REGIONS):
            _join_tables([part / name for part in parts], out / name)
        write_events(out / EVENTS, whole.events_and_faults())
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


def _require_any_usable(detector: Detector, videos: Sequence[Video]) -> None:
    """Read the start of each video, until one suits the model."""
    detector.require_scales()
    reasons = []
    for video in videos:
        try:
            require_usable(detector, video)
            return
        except FootageError as error:
            reasons.append(str(error))
    lines = reasons[:_REASONS_SHOWN]
    if len(reasons) > _REASONS_SHOWN:
        lines.append(f"And {len(reasons) - _REASONS_SHOWN:,} more.")
    raise FootageError("\n".join([*lines, "Nothing was scored."]))


def require_usable(detector: Detector, video: Video) -> None:
    reader = FrameReader(video, detector.preprocessing)
    history = detector.recipe.footage.history
    for _ in reader:
        if reader.longest_run > history:
            break
    if reader.longest_run <= history and reader.damaged:
        reader.require_intact()
    detector.require_history(reader)
    if detector.ignored.regions:
        detector.ignored.mask(reader.size)
