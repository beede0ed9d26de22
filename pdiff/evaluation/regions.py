"""Region- and track-based detection criteria (Ramachandra and Jones, WACV 2020)."""

from collections.abc import Mapping

import numpy as np

from pdiff.errors import LabelError
from pdiff.evaluation.ranking import Sweep, area_to_one
from pdiff.labels.tracks import overlap

_MIN_OVERLAP = 0.1
_REGIONS_PER_FOUND = 10  # A track is found once one region in ten is.


class RegionMetrics:
    """RBDC and TBDC over the videos in `frames`, which gives how many frames each has.

    `regions` has rows of (frame, box, score), and `tracks` of (track, frame, box).
    """

    def __init__(
        self,
        regions: Mapping[str, np.ndarray],
        tracks: Mapping[str, np.ndarray],
        frames: Mapping[str, int],
    ) -> None:
        by_region, by_track, false = [], [], []
        for name, count in frames.items():
            detected = regions.get(name, np.empty((0, 6)))
            true = tracks.get(name, np.empty((0, 6)))
            if (detected[:, 0] >= count).any():
                raise LabelError(f"'{name}' has regions after its last frame, {count - 1}.")
            found_at, matched = _match(detected, true)
            by_region.append(found_at)
            by_track.append(_track_scores(true[:, 0], found_at))
            false.append(detected[~matched, 5])
        self._frames = np.array(list(frames.values()))
        self._criteria = {
            name: (Sweep([s[s > -np.inf] for s in found], false), np.array([len(s) for s in found]))
            for name, found in (("rbdc", by_region), ("tbdc", by_track))
        }

    def measure(self, weights: np.ndarray) -> dict[str, float | None]:
        """Both criteria with each video counted `weights` times, or None with nothing to find."""
        metrics: dict[str, float | None] = dict.fromkeys(self._criteria)
        for name, (sweep, totals) in self._criteria.items():
            if total := weights @ totals:
                found, false = sweep.counts(weights)
                metrics[name] = area_to_one(false / (weights @ self._frames), found / total)
        return metrics


def _match(detected: np.ndarray, true: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The best score at which each true region is found, and which detections found one."""
    order = np.argsort(detected[:, 0])
    frames = detected[order, 0]
    first, stop = frames.searchsorted(true[:, 1], "left"), frames.searchsorted(true[:, 1], "right")
    counts = stop - first
    # Every pair of a true region and a detection in its frame.
    region = np.repeat(np.arange(len(true)), counts)
    detection = order[np.arange(counts.sum()) + np.repeat(stop - counts.cumsum(), counts)]
    hit = overlap(true[region, 2:], detected[detection, 1:5]) >= _MIN_OVERLAP
    found_at, matched = np.full(len(true), -np.inf), np.zeros(len(detected), bool)
    np.maximum.at(found_at, region[hit], detected[detection[hit], 5])
    matched[detection[hit]] = True
    return found_at, matched


def _track_scores(tracks: np.ndarray, found_at: np.ndarray) -> np.ndarray:
    """The best score at which each track is found."""
    order = np.lexsort((-found_at, tracks))
    _, starts, lengths = np.unique(tracks[order], return_index=True, return_counts=True)
    return found_at[order][starts + (lengths - 1) // _REGIONS_PER_FOUND]
