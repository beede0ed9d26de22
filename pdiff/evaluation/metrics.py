"""Metrics of frames, regions and events, with bootstrap intervals over videos."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from pdiff.errors import LabelError
from pdiff.labels.annotations import runs_of
from pdiff.labels.regions import overlap
from pdiff.results import Event

_RESAMPLES, _FEWEST_RESAMPLES = 1000, 200
_SCORES_TO_RESAMPLE = 100_000_000  # A few seconds' work.


class Sweep:
    """Counts hits and false alarms as the threshold falls. It sorts once, however often it counts.

    `hits` and `alarms` hold an array of scores for each video.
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
        hits, alarms = (np.append(0, weights[v].cumsum())[reach] for v, reach in self._sides)
        return hits, alarms


def area_to_one(x: np.ndarray, y: np.ndarray) -> float:
    """The area under a rising curve from x = 0 to 1. A curve that ends early stays level."""
    inside = np.searchsorted(x, 1, side="right")
    edge = np.interp(1, x[inside - 1 : inside + 1], y[inside - 1 : inside + 1])
    return float(np.trapezoid(np.append(y[:inside], edge), np.append(x[:inside], 1)))


def bootstrap(
    measure: Callable[[np.ndarray], dict[str, float | None]], videos: int, scores: int
) -> dict[str, list[float]]:
    """95% percentile intervals, from drawing whole videos with replacement.

    `measure` takes how often each video was drawn, and gives None for what is then undefined.
    """
    if videos < 2:
        return {}
    count = int(np.clip(_SCORES_TO_RESAMPLE // scores, _FEWEST_RESAMPLES, _RESAMPLES))
    draws = np.random.default_rng(0).multinomial(videos, np.full(videos, 1 / videos), size=count)
    results = [measure(weights) for weights in draws]
    values = {name: [r[name] for r in results if r[name] is not None] for name in results[0]}
    return {
        name: np.percentile(np.array(defined), (2.5, 97.5)).tolist()
        for name, defined in values.items()
        if defined
    }


class FrameMetrics:
    """Frames whose score is NaN are left out."""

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
        self._sweep = Sweep(self._anomalous, self._normal)

    def roc(self) -> tuple[np.ndarray, np.ndarray]:
        """False and true positive rates."""
        hits, alarms = self._sweep.counts(np.ones(len(self._normal)))
        return alarms / alarms[-1], hits / hits[-1]

    def micro_auc(self) -> float:
        return area_to_one(*self.roc())

    def video_aucs(self, *, padded: bool = False) -> np.ndarray:
        """Each video's own AUC, or NaN if it has one class.

        `padded` gives each a made-up normal and anomalous frame that are scored perfectly.
        """
        aucs = []
        for anomalous, normal in zip(self._anomalous, self._normal, strict=True):
            if padded:
                anomalous, normal = np.append(anomalous, np.inf), np.append(normal, -np.inf)
            ranked, pairs = np.sort(normal), len(anomalous) * len(normal)
            wins = ranked.searchsorted(anomalous, "left") + ranked.searchsorted(anomalous, "right")
            aucs.append(wins.sum() / 2 / pairs if pairs else np.nan)  # A tie is half a win.
        return np.array(aucs)

    def measure(self, weights: np.ndarray, video_aucs: np.ndarray) -> dict[str, float | None]:
        """The metrics with each video counted `weights` times. An undefined one is None."""
        metrics: dict[str, float | None] = dict.fromkeys(("micro_auc", "macro_auc", "ap", "eer"))
        defined = ~np.isnan(video_aucs)
        if weights[defined].any():
            metrics["macro_auc"] = float(np.average(video_aucs[defined], weights=weights[defined]))
        hits, alarms = self._sweep.counts(weights)
        if hits[-1] and alarms[-1]:
            recall, false_rate = hits / hits[-1], alarms / alarms[-1]
            precision = hits / np.maximum(hits + alarms, 1)
            metrics["micro_auc"] = area_to_one(false_rate, recall)
            metrics["ap"] = float(np.diff(recall) @ precision[1:])
            metrics["eer"] = float(np.interp(1, false_rate + recall, false_rate))
        return metrics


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


_GRACE = 1.001  # Seconds round a labelled event, with room for rounded times.


def event_metrics(
    events: Mapping[str, Sequence[Event]],
    labels: Mapping[str, np.ndarray],
    times: Mapping[str, np.ndarray],
) -> dict[str, Any]:
    """A labelled event is a run of anomalous frames. An event that touches none is false."""
    labelled = false_alarms = 0
    normal_seconds = 0.0
    delays, on_anomalous, on_normal = [], [], []
    for name, anomalous in labels.items():
        time, inside = times[name], np.zeros_like(anomalous)
        for event in events.get(name, ()):
            if not 0 <= event.first_frame <= event.last_frame < len(anomalous):
                raise LabelError(
                    f"'{name}' has {len(anomalous):,} frames, but an event runs from frame "
                    f"{event.first_frame} to {event.last_frame}."
                )
            frames = slice(event.first_frame, event.last_frame + 1)
            inside[frames] = True
            false_alarms += not anomalous[frames].any()
        near = anomalous.copy()
        for first, last in runs_of(anomalous):
            labelled += 1
            if (during := inside[first : last + 1]).any():
                delays.append(time[first + during.argmax()] - time[first])
            near[slice(*np.searchsorted(time, (time[first] - _GRACE, time[last] + _GRACE)))] = True
        on_anomalous.append(inside[anomalous])
        on_normal.append(inside[~near])
        # Frames times their usual length, so that a pause in the recording adds no footage.
        if len(time) > 1:
            normal_seconds += float((~anomalous).sum() * np.median(np.diff(time)))
    return {
        "raised": sum(map(len, events.values())),
        "labelled": labelled,
        "caught": len(delays),
        "caught_share": len(delays) / labelled,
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
