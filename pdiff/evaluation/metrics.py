"""Metrics of frames, regions and events, with bootstrap intervals over videos."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from pdiff.errors import LabelError
from pdiff.labels.annotations import runs_of
from pdiff.labels.incidents import caught_by
from pdiff.labels.regions import overlap
from pdiff.results import Event

Metrics = dict[str, float | None]
"""Figures by name. One that is undefined is None."""

_MIN_IOU = 0.1
_REGIONS_PER_FOUND = 10  # A track is found once one region in ten is.

# In seconds, with a millisecond to spare for rounded times.
_LABEL_MARGIN = 1.001  # Frames this near to an incident don't count as normal.

_MAX_RESAMPLES = 1000
_MIN_RESAMPLES = 200
_SCORES_TO_RESAMPLE = 100_000_000  # A few seconds' work.


class FrameMetrics:
    """AUC, average precision and equal error rate. Frames whose score is NaN are left out."""

    def __init__(self, scores: Mapping[str, np.ndarray], labels: Mapping[str, np.ndarray]) -> None:
        scored = {name: ~np.isnan(scores[name]) for name in labels}
        self._anomalous = [scores[name][scored[name] & labels[name]] for name in labels]
        self._normal = [scores[name][scored[name] & ~labels[name]] for name in labels]
        self.anomalous_frames = sum(map(len, self._anomalous))
        self.frames = self.anomalous_frames + sum(map(len, self._normal))
        if self.anomalous_frames in (0, self.frames):
            only = "anomalous" if self.anomalous_frames else "normal"
            raise LabelError(
                f"All {self.frames:,} scored frames are labelled {only}, and AUC needs both "
                "normal and anomalous frames."
            )
        self._scores = np.concatenate([*self._anomalous, *self._normal])
        self._labels = np.arange(self.frames) < self.anomalous_frames

    @cached_property
    def roc(self) -> tuple[np.ndarray, np.ndarray]:
        """False and true positive rates."""
        from sklearn.metrics import roc_curve

        false_rate, true_rate, _ = roc_curve(self._labels, self._scores)
        return false_rate, true_rate

    def micro_auc(self) -> float:
        from sklearn.metrics import auc

        return float(auc(*self.roc))

    def video_aucs(self, *, padded: bool = False) -> np.ndarray:
        """Each video's own AUC, or NaN if it has one class.

        `padded` gives each a made-up normal and anomalous frame that are scored perfectly.
        """
        from sklearn.metrics import roc_auc_score

        highest = np.nextafter(self._scores.max(), np.inf)
        lowest = np.nextafter(self._scores.min(), -np.inf)
        aucs = np.full(len(self._normal), np.nan)
        for video, (anomalous, normal) in enumerate(
            zip(self._anomalous, self._normal, strict=True)
        ):
            if padded:
                anomalous = np.append(anomalous, highest)
                normal = np.append(normal, lowest)
            if len(anomalous) and len(normal):
                labels = np.repeat([True, False], [len(anomalous), len(normal)])
                aucs[video] = roc_auc_score(labels, np.concatenate([anomalous, normal]))
        return aucs

    def measure(self, video_aucs: np.ndarray) -> Metrics:
        from sklearn.metrics import average_precision_score

        return {
            "micro_auc": self.micro_auc(),
            "macro_auc": _macro_auc(video_aucs, np.ones(len(video_aucs))),
            "ap": float(average_precision_score(self._labels, self._scores)),
            "eer": _equal_error_rate(*self.roc),
        }

    def measure_weighted(self, video_aucs: np.ndarray, weights: np.ndarray) -> Metrics:
        """The same with each video counted `weights` times, quickly enough for the bootstrap."""
        metrics: Metrics = dict.fromkeys(("micro_auc", "macro_auc", "ap", "eer"))
        metrics["macro_auc"] = _macro_auc(video_aucs, weights)
        hits, alarms = self._sweep.counts(weights)
        if hits[-1] > 0 and alarms[-1] > 0:
            true_rate = hits / hits[-1]
            false_rate = alarms / alarms[-1]
            precision = hits / np.maximum(hits + alarms, 1)
            metrics["micro_auc"] = _area_to_one(false_rate, true_rate)
            metrics["ap"] = float(np.diff(true_rate) @ precision[1:])
            metrics["eer"] = _equal_error_rate(false_rate, true_rate)
        return metrics

    @cached_property
    def _sweep(self) -> "ThresholdSweep":
        return ThresholdSweep(self._anomalous, self._normal)


def _macro_auc(video_aucs: np.ndarray, weights: np.ndarray) -> float | None:
    defined = ~np.isnan(video_aucs)
    if not weights[defined].any():
        return None
    return float(np.average(video_aucs[defined], weights=weights[defined]))


def _equal_error_rate(false_rate: np.ndarray, true_rate: np.ndarray) -> float:
    return float(np.interp(1, false_rate + true_rate, false_rate))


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
        region_scores, track_scores, false_scores = [], [], []
        for name, count in frames.items():
            detected = regions.get(name, np.empty((0, 6)))
            true = tracks.get(name, np.empty((0, 6)))
            if (detected[:, 0] >= count).any():
                raise LabelError(f"'{name}' has regions after its last frame, {count - 1}.")
            found_at, matched = _match(detected, true)
            region_scores.append(found_at)
            track_scores.append(_track_scores(true[:, 0], found_at))
            false_scores.append(detected[~matched, 5])
        self._frames = np.array(list(frames.values()))
        self._criteria: dict[str, tuple[ThresholdSweep, np.ndarray]] = {}
        for criterion, by_video in (("rbdc", region_scores), ("tbdc", track_scores)):
            found = [scores[scores > -np.inf] for scores in by_video]
            totals = np.array([len(scores) for scores in by_video])
            self._criteria[criterion] = ThresholdSweep(found, false_scores), totals

    def measure(self, weights: np.ndarray) -> Metrics:
        """Both criteria with each video counted `weights` times, or None with nothing to find."""
        metrics: Metrics = dict.fromkeys(self._criteria)
        for name, (sweep, totals) in self._criteria.items():
            if total := weights @ totals:
                found, false = sweep.counts(weights)
                metrics[name] = _area_to_one(false / (weights @ self._frames), found / total)
        return metrics


def _match(detected: np.ndarray, true: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The best score at which each true region is found, and which detections found one."""
    order = np.argsort(detected[:, 0])
    frames = detected[order, 0]
    first = frames.searchsorted(true[:, 1], "left")
    stop = frames.searchsorted(true[:, 1], "right")
    counts = stop - first
    # Every pair of a true region and a detection in its frame.
    region = np.repeat(np.arange(len(true)), counts)
    detection = order[np.arange(counts.sum()) + np.repeat(stop - counts.cumsum(), counts)]
    hit = overlap(true[region, 2:], detected[detection, 1:5]) >= _MIN_IOU
    found_at = np.full(len(true), -np.inf)
    np.maximum.at(found_at, region[hit], detected[detection[hit], 5])
    matched = np.zeros(len(detected), bool)
    matched[detection[hit]] = True
    return found_at, matched


def _track_scores(tracks: np.ndarray, found_at: np.ndarray) -> np.ndarray:
    """The best score at which each track is found."""
    order = np.lexsort((-found_at, tracks))
    _, starts, lengths = np.unique(tracks[order], return_index=True, return_counts=True)
    return found_at[order][starts + (lengths - 1) // _REGIONS_PER_FOUND]


def event_metrics(
    events: Mapping[str, Sequence[Event]],
    labels: Mapping[str, np.ndarray],
    times: Mapping[str, np.ndarray],
) -> dict[str, Any]:
    """An incident is a run of anomalous frames. An event that catches none is false.

    Events may overlap. Those that are camera faults are left out.
    """
    incidents = {name: runs_of(anomalous) for name, anomalous in labels.items()}
    inside = {name: np.zeros_like(anomalous) for name, anomalous in labels.items()}
    alarms = [
        replace(event, video=name)
        for name in labels
        for event in events.get(name, ())
        if event.kind == "anomaly"
    ]
    false_alarms = 0
    delay_of: dict[tuple[str, int], float] = {}  # By the incident's video and first frame.
    for event in alarms:
        for name, first, last in event.parts:
            if not 0 <= first <= last < len(labels[name]):
                raise LabelError(
                    f"'{name}' has {len(labels[name]):,} frames, but an event runs from frame "
                    f"{first} to {last}."
                )
            inside[name][first : last + 1] = True
        caught = caught_by(event, incidents, times)
        if not caught:
            false_alarms += 1
        for incident, delay in caught.items():
            delay_of[incident] = min(delay, delay_of.get(incident, delay))
    delays = list(delay_of.values())
    labelled = sum(map(len, incidents.values()))

    normal_seconds = 0.0
    on_anomalous, on_normal = [], []
    for name, anomalous in labels.items():
        time = times[name]
        near = anomalous.copy()
        for first, last in incidents[name]:
            start = time.searchsorted(time[first] - _LABEL_MARGIN)
            stop = time.searchsorted(time[last] + _LABEL_MARGIN)
            near[start:stop] = True
        on_anomalous.append(inside[name][anomalous])
        on_normal.append(inside[name][~near])
        # Frames times their usual length, so that a pause in the recording adds no footage.
        if len(time) > 1:
            normal_seconds += float((~anomalous).sum() * np.median(np.diff(time)))
    return {
        "raised": len(alarms),
        "labelled": labelled,
        "caught": len(delays),
        "caught_share": len(delays) / labelled if labelled else None,
        "false_alarms": false_alarms,
        "normal_hours": normal_seconds / 3600,
        "false_alarms_per_hour": 3600 * false_alarms / normal_seconds if normal_seconds else None,
        "median_delay": float(np.median(delays)) if delays else None,
        "max_delay": float(max(delays)) if delays else None,
        "anomalous_frames_inside": _share(on_anomalous),
        "normal_frames_inside": _share(on_normal),
    }


def _share(flags: list[np.ndarray]) -> float | None:
    joined = np.concatenate(flags)
    return float(joined.mean()) if len(joined) else None


def bootstrap(
    measure: Callable[[np.ndarray], Metrics], videos: int, scores: int
) -> dict[str, list[float]]:
    """95% percentile intervals, from drawing whole videos with replacement.

    `measure` takes how often each video was drawn.
    """
    if videos < 2:
        return {}
    count = int(np.clip(_SCORES_TO_RESAMPLE // scores, _MIN_RESAMPLES, _MAX_RESAMPLES))
    draws = np.random.default_rng(0).multinomial(videos, np.full(videos, 1 / videos), size=count)
    results = [measure(weights) for weights in draws]
    intervals = {}
    for name in results[0]:
        defined = [result[name] for result in results if result[name] is not None]
        if defined:
            intervals[name] = np.percentile(np.array(defined), (2.5, 97.5)).tolist()
    return intervals


class ThresholdSweep:
    """Counts hits and false alarms as the threshold falls, with a weight for each video.

    It sorts once, where scikit-learn would sort again for each of the bootstrap's draws. `hits`
    and `alarms` hold an array of scores for each video.
    """

    def __init__(self, hits: Sequence[np.ndarray], alarms: Sequence[np.ndarray]) -> None:
        levels = np.unique(-np.concatenate([*hits, *alarms]))
        # Between two hits a curve is flat, so the steps at and just before a hit describe it all.
        with_hit = np.isin(levels, -np.concatenate(hits))
        kept = with_hit | np.append(with_hit[1:], True)[: len(levels)]
        self._sides = [self._ranked(side, levels[kept]) for side in (hits, alarms)]

    @staticmethod
    def _ranked(scores: Sequence[np.ndarray], levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each score's video, from the highest score down, and how many reach each level."""
        joined = -np.concatenate(scores)
        order = np.argsort(joined)
        videos = np.repeat(np.arange(len(scores)), [len(part) for part in scores])
        return videos[order], np.append(0, np.searchsorted(joined[order], levels, side="right"))

    def counts(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Hits and false alarms at each threshold, from none to all."""
        hits, alarms = (
            np.append(0, weights[videos].cumsum())[reached] for videos, reached in self._sides
        )
        return hits, alarms


def _area_to_one(x: np.ndarray, y: np.ndarray) -> float:
    """The area under a rising curve from x = 0 to 1. A curve that ends early stays level."""
    inside = np.searchsorted(x, 1, side="right")
    edge = np.interp(1, x[inside - 1 : inside + 1], y[inside - 1 : inside + 1])
    return float(np.trapezoid(np.append(y[:inside], edge), np.append(x[:inside], 1)))
