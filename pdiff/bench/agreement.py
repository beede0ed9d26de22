"""How closely MA-PDM's tuned paths keep the order of its plain scores."""

from collections.abc import Iterator

import numpy as np

from pdiff.bench.workload import Figure, Workload
from pdiff.scoring.detector import Detector


def agreement(work: Workload) -> Iterator[Figure]:
    """bf16 is measured on any hardware, though it is slow where it isn't native."""
    from scipy.stats import spearmanr

    plain = _scores(work, "fp32", plain=True)
    for precision in ("fp32", "bf16"):
        correlation = spearmanr(plain, _scores(work, precision)).statistic
        yield Figure(f"reduced ma-pdm in {precision}", correlation, "rank correlation with plain")


def _scores(work: Workload, precision: str, *, plain: bool = False) -> np.ndarray:
    changes = {"score.precision": precision}
    detector = Detector.load(
        work.reduced_folder, device=work.device, overrides=changes, plain=plain
    )
    every = np.concatenate([detector.score(video).score for video in work.videos])
    return every[np.isfinite(every)]
