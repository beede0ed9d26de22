"""Refusing scores with holes: leaving out the hard frames would flatter any detector."""

from collections.abc import Mapping

import numpy as np

from pdiff.errors import LabelError
from pdiff.results import VideoScores

_LONGEST_HISTORY = 100  # Frames at a video's start.


def check_coverage(scores: Mapping[str, VideoScores], *, allow_gaps: bool) -> None:
    """Only a video's first frames may lack a score, unless gaps are allowed."""
    for name, video in scores.items():
        empty = np.isnan(video.score)
        if empty.all():
            raise LabelError(f"'{name}' has no scores. It may be shorter than the model's history.")
        if np.isinf(video.score).any():
            raise LabelError(f"'{name}' has an infinite score.")
        history = int(empty.argmin())
        if video.listed is not None:
            if video.listed.argmax() == 1:
                raise LabelError(
                    f"The scores of '{name}' start at frame 1, and frames count from 0. Renumber "
                    "them, or add a row for frame 0 with an empty score."
                )
            if not (listed := video.listed[history:]).all():
                frame = history + int(listed.argmin())
                raise LabelError(f"The scores have no row for frame {frame} of '{name}'.")
        gaps = np.flatnonzero(empty)[history if history <= _LONGEST_HISTORY else 0 :]
        if len(gaps) and not allow_gaps:
            raise LabelError(
                f"The score is missing for {len(gaps):,} of the frames of '{name}', from frame "
                f"{gaps[0]}. If they were lost or follow a gap in the footage, --allow-gaps leaves "
                "them out and counts them."
            )
