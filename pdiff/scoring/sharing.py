"""Sharing a scoring job among the processes of `accelerate launch`."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from pdiff.footage import Video
from pdiff.processes import require_shared
from pdiff.results import write_events
from pdiff.results.folder import EVENTS, REGIONS, SCORES
from pdiff.scoring.detector import Detector
from pdiff.scoring.job import Outcome, score_videos
from pdiff.scoring.recorder import MakeRecorder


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
