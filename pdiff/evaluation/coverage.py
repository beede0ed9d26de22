"""Refusing scores with holes: leaving out the hard frames would flatter any detector."""

from collections.abc import Mapping

import numpy as np

from pdiff.errors import LabelError
from pdiff.results import VideoScores

_LONGEST_HISTORY = 100  # Frames at a video's start.


def check_coverage(scores: Mapping[str, VideoScores], *, allow_gaps: bool) -> None:
    """Only a video's first frames may lack a score, unless gaps are allowed."""
    _check_rows({name: video.listed for name, video in scores.items() if video.listed is not None})
    for name, video in scores.items():
        empty = np.isnan(video.score)
        if empty.all():
            raise LabelError(f"'{name}' has no scores. It may be shorter than the model's history.")
        if np.isinf(video.score).any():
            raise LabelError(f"'{name}' has an infinite score.")
        history = int(empty.argmin())
        gaps = np.flatnonzero(empty)[history if history <= _LONGEST_HISTORY else 0 :]
        if len(gaps) and not allow_gaps:
            raise LabelError(
                f"The score is missing for {len(gaps):,} of the frames of '{name}', from frame "
                f"{gaps[0]}. If they were lost or follow a gap in the footage, --allow-gaps leaves "
                "them out and counts them."
            )


def _check_rows(listed: Mapping[str, np.ndarray]) -> None:
    """Many tools write no rows while history fills, but then every video starts at one frame."""
    start = min((int(rows.argmax()) for rows in listed.values()), default=0)
    if start == 1:
        raise LabelError(
            "The scores start at frame 1, and frames count from 0. Renumber them, or give each "
            "video a row for frame 0 with an empty score."
        )
    for name, rows in listed.items():
        if not rows[start:].all():
            frame = start + int(rows[start:].argmin())
            raise LabelError(f"The scores have no row for frame {frame} of '{name}'.")
