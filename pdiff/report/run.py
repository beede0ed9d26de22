"""Scoring videos into a folder that holds this run's results, its report, and nothing stale."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from pdiff.footage import Video
from pdiff.processes import is_main_process, launched_count, together
from pdiff.report.layout import make_files_folder, remove_report
from pdiff.report.page import write_page
from pdiff.report.preview import Preview
from pdiff.results.folder import (
    EVENTS,
    PAGE,
    REGIONS,
    SCORES,
    remove_evaluation,
    require_replaceable,
)
from pdiff.scoring.detector import Detector
from pdiff.scoring.heat_files import HeatWriter, remove_heat
from pdiff.scoring.job import Outcome, score_videos
from pdiff.scoring.recorder import MakeRecorder
from pdiff.scoring.sharing import score_across_processes
from pdiff.scoring.vetting import require_any_usable

_MAPS = "maps"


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
    out, several = Path(out), launched_count() > 1
    with together():  # A mistake must not cost the earlier results.
        require_replaceable(out, [SCORES, REGIONS, EVENTS, *[PAGE] * report])
        require_any_usable(detector, videos)
    with together():
        if is_main_process():
            remove_report(out)
            remove_heat(out / _MAPS)
            remove_evaluation(out)
    recorders: list[MakeRecorder] = [partial(HeatWriter, out / _MAPS)] if maps else []
    if report:
        recorders.append(partial(Preview, make_files_folder(out), detector.threshold, labels))
    outcome = (score_across_processes if several else score_videos)(
        detector, videos, out, recorders
    )
    if report and outcome.is_main:
        names = (video.name for video in videos)
        outcome.page = write_page(out, names, model=model_name, threshold=detector.threshold)
    return outcome
