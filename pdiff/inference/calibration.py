"""Calibration: from normal footage, with no labels, to the scales and each camera's threshold."""

import logging
import math
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from pdiff.console import duration, progress
from pdiff.core.postprocessing import Errors, NormalScores
from pdiff.core.registry import blaming
from pdiff.errors import FootageError
from pdiff.inference.runtime import Runtime
from pdiff.inference.stream import Measured, Stream
from pdiff.labels.annotations import runs_of
from pdiff.model.checkpoint import SavedClip
from pdiff.model.io import (
    Baseline,
    Calibration,
    CameraCalibration,
    Outlier,
    release_level,
)
from pdiff.video.frames import Frame

logger = logging.getLogger(__name__)

_CONFIDENCE = 0.95
_HIGHEST_USEFUL_BOUND = 10
"""False alarms an hour. A looser bound says nothing, and would be misread as a forecast."""
_FRAMES_A_PEAK, _PEAKS_KEPT = 50, 100
_FEWEST_OUTLIERS, _SECONDS_AN_OUTLIER = 2, 600
"""So many spans may be left out, and one more for so much footage. More are a pattern."""
_PADDING = 1.0
"""Seconds round an outlier that are left out with it."""


class CalibrationClip(NamedTuple):
    """Some normal footage."""

    video: str
    read: Callable[[], Iterable[Frame]]
    frames: int
    """About how many it has, for the progress bar."""
    unseen: bool
    """Whether training never saw it. Only such footage can bound the false-alarm rate."""
    follows: bool = False
    """Whether it carries straight on from the clip before, and so takes over its stream."""

    @classmethod
    def of(cls, saved: SavedClip, read: Callable[[], Iterable[Frame]]) -> "CalibrationClip":
        return cls(saved.name, read, saved.frames, saved.unseen, saved.follows)


def fit_calibration(
    runtime: Runtime,
    clips: Sequence[CalibrationClip],
    *,
    alarms_per_hour: float | None = None,
    earlier: Calibration | None = None,
    keep_outliers: bool = False,
) -> Calibration:
    """Run the networks once over normal footage, and set the threshold.

    With an `earlier` calibration the scales stay, and the footage behind it still counts as normal.
    """
    ratio = None if keep_outliers else runtime.ensemble.recipe.calibration.outlier_ratio
    thresholds = _Thresholds(runtime, earlier, ratio)
    with progress("Calibrating", sum(clip.frames for clip in clips)) as advance:
        stream = None

        def measure(clip: CalibrationClip) -> Iterator[Measured]:
            nonlocal stream
            if stream is None or not clip.follows:
                stream = Stream(runtime, Calibration(), clip.video)
            for measured in stream.measure(clip.read()):
                advance(len(measured.steps))
                yield measured

        if earlier is None:
            with tempfile.TemporaryFile() as file:
                spool = _Spool(file, map(measure, clips))
                series, outliers = _fit_scales(runtime, clips, spool, thresholds)
        else:
            series = [_Series.of(runtime, clip, measure(clip)) for clip in clips]
            outliers = thresholds.outliers(series)
    calibration = thresholds.calibration(series, outliers, alarms_per_hour)
    for outlier in calibration.left_out:
        logger.warning(
            f"{outlier.video} looks anomalous from {outlier.start:.1f} s to {outlier.end:.1f} s, "
            "so that part was not used to set the threshold. If it is normal, run "
            "`pdiff calibrate` on it with --keep-outliers."
        )
    return calibration


@dataclass(frozen=True)
class _Series:
    """One clip's results, with an entry for each frame."""

    clip: CalibrationClip
    scores: np.ndarray
    """−∞ where there is none."""
    times: np.ndarray
    cameras: np.ndarray

    @classmethod
    def of(cls, runtime: Runtime, clip: CalibrationClip, measured: Iterable[Measured]) -> "_Series":
        rows = [
            (-np.inf if result.score is None else result.score, result.time, result.camera)
            for result in Stream(runtime, Calibration(), clip.video).replay(measured)
        ]
        return cls(clip, *np.array(rows).reshape(-1, 3).T)

    def only(self, kept: np.ndarray) -> "_Series":
        return replace(self, scores=np.where(kept, self.scores, -np.inf))

    @property
    def seconds(self) -> float:
        scored = np.isfinite(self.scores)
        return float(np.diff(self.times)[scored[1:] & scored[:-1]].sum())


class _Span(NamedTuple):
    """A stretch of time in one of the series."""

    series: int
    start: float
    end: float
    peak: float

    def covers(self, times: np.ndarray) -> np.ndarray:
        return (times >= self.start - _PADDING) & (times <= self.end + _PADDING)


def _outside(spans: Iterable[_Span], index: int, times: np.ndarray) -> np.ndarray:
    kept = np.ones(len(times), bool)
    for span in spans:
        if span.series == index:
            kept &= ~span.covers(times)
    return kept


def _without(series: Sequence[_Series], spans: Sequence[_Span]) -> list[_Series]:
    return [own.only(_outside(spans, index, own.times)) for index, own in enumerate(series)]


def _alarms(series: Sequence[_Series], threshold: float, release: float) -> list[_Span]:
    """The spans above `release` that pass the threshold, with short lulls bridged."""
    alarms = []
    for index, own in enumerate(series):
        spans: list[_Span] = []
        for first, last in runs_of(own.scores > release):
            peak = float(own.scores[first : last + 1].max())
            span = _Span(index, float(own.times[first]), float(own.times[last]), peak)
            if spans and span.start - spans[-1].end <= 2 * _PADDING:
                before = spans.pop()
                span = span._replace(start=before.start, peak=max(before.peak, peak))
            spans.append(span)
        alarms += [span for span in spans if span.peak > threshold]
    return alarms


class _Spool:
    """Measured footage in a temporary file, so that memory doesn't grow with it."""

    def __init__(self, file: Any, clips: Iterable[Iterable[Measured]]) -> None:
        self._file = file
        self.offsets: list[list[int]] = []
        for batches in clips:
            self.offsets.append([])
            for measured in batches:
                self.offsets[-1].append(file.tell())
                pickle.dump(measured, file)

    def read(self, offset: int) -> Measured:
        self._file.seek(offset)
        return pickle.load(self._file)


class _Pooled(Sequence[Errors]):
    """A spool's pooled errors outside some spans. Each batch is read when it is asked for."""

    def __init__(self, spool: _Spool, left_out: Sequence[_Span]) -> None:
        self._spool = spool
        self._parts: list[tuple[int, slice]] = []
        for index, offsets in enumerate(spool.offsets):
            for offset in offsets:
                if pooled := spool.read(offset).pooled:
                    kept = runs_of(_outside(left_out, index, pooled.times))
                    self._parts += [(offset, slice(first, last + 1)) for first, last in kept]

    def __len__(self) -> int:
        return len(self._parts)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        offset, rows = self._parts[index]
        pooled = self._spool.read(offset).pooled
        assert pooled is not None
        return pooled[rows]


def _fit_scales(
    runtime: Runtime, clips: Sequence[CalibrationClip], spool: _Spool, thresholds: "_Thresholds"
) -> tuple[list[_Series], list[_Span]]:
    """Fit the post-processor to all but the outliers, and give the scores and those outliers."""
    postprocessor = runtime.ensemble.postprocessor

    def scores_without(left_out: Sequence[_Span]) -> list[_Series]:
        with blaming(postprocessor), torch.no_grad():
            postprocessor.calibrate(_Pooled(spool, left_out))
            postprocessor.is_calibrated.fill_(True)
        pairs = zip(clips, spool.offsets, strict=True)
        return [_Series.of(runtime, clip, map(spool.read, offsets)) for clip, offsets in pairs]

    series = scores_without([])
    # An incident that helped to set the scales doesn't stand out by them. So the worst span of
    # each camera is judged by scales that were measured without it.
    if not (suspects := thresholds.suspects(series)):
        return series, []
    outliers = thresholds.outliers(scores_without(suspects))
    return scores_without(outliers), outliers


class _Thresholds:
    """Turns each camera's normal scores into its threshold."""

    def __init__(self, runtime: Runtime, earlier: Calibration | None, ratio: float | None) -> None:
        ensemble = runtime.ensemble
        self._postprocessor, self._ratio = ensemble.postprocessor, ratio
        self._margin = ensemble.recipe.calibration.margin
        self._release_share = ensemble.recipe.calibration.release
        self._baselines: list[Baseline | None] = [None] * ensemble.setup.cameras
        if earlier and earlier.cameras:
            self._baselines = [camera.baseline for camera in earlier.cameras]

    def suspects(self, series: Sequence[_Series]) -> list[_Span]:
        """Each camera's worst span, if that is a small part of its footage."""
        suspects = []
        for own, _ in self._by_camera(series) if self._ratio else ():
            if summary := _summarise(own):
                level = (summary.median + summary.peaks[0]) / 2
                worst = sorted(_alarms(own, level, level), key=lambda span: span.peak)[-1:]
                if sum(part.seconds for part in _without(own, worst)) > summary.seconds / 2:
                    suspects += worst
        return suspects

    def outliers(self, series: Sequence[_Series]) -> list[_Span]:
        """The few spans that lie far above the threshold that all the rest would set."""
        return [span for camera in self._by_camera(series) for span in self._outliers_of(*camera)]

    def calibration(
        self, series: Sequence[_Series], outliers: Sequence[_Span], alarms_per_hour: float | None
    ) -> Calibration:
        cameras: list[CameraCalibration | None] = []
        rates, seconds = [], 0.0
        for own, baseline in self._by_camera(series):
            summary = _summarise(_without(own, outliers))
            if (baseline := baseline or summary) is None:
                cameras.append(None)
                continue
            normal = _combined(baseline, summary)
            usual, threshold = self._levels(normal)
            unseen = [part for part in own if part.clip.unseen]
            if own_seconds := sum(part.seconds for part in unseen):
                if alarms_per_hour is not None:
                    threshold = self._lowered(threshold, usual, unseen, baseline, alarms_per_hour)
                # What was left out still counts here, since it may have been normal after all.
                rates.append(upper_rate(self._count_events(unseen, threshold, usual), own_seconds))
                seconds += own_seconds
            cameras.append(
                CameraCalibration(
                    threshold=threshold, usual=usual, highest=normal.peaks[0], baseline=baseline
                )
            )
        if not any(cameras):
            raise FootageError("None of the footage could be scored, so it sets no threshold.")
        top = max(filter(None, cameras), key=lambda camera: camera.threshold)
        return Calibration(
            threshold=top.threshold,
            release=self._release(top.threshold, top.usual),
            highest=top.highest,
            unseen_seconds=round(seconds, 3),
            alarms_per_hour=max(rates, default=None),
            cameras=[camera or top.model_copy(update={"baseline": None}) for camera in cameras],
            left_out=[
                Outlier(video=series[s.series].clip.video, start=s.start, end=s.end, peak=s.peak)
                for s in outliers
            ],
        )

    def _by_camera(
        self, series: Sequence[_Series]
    ) -> Iterator[tuple[list[_Series], Baseline | None]]:
        for camera, baseline in enumerate(self._baselines):
            yield [own.only(own.cameras == camera) for own in series], baseline

    def _levels(self, normal: NormalScores) -> tuple[float, float]:
        with blaming(self._postprocessor):
            return self._postprocessor.levels(normal, self._margin)

    def _outliers_of(self, series: Sequence[_Series], baseline: Baseline | None) -> list[_Span]:
        summary = _summarise(series)
        if summary is None or self._ratio is None:
            return []
        whole = _combined(baseline or summary, summary)
        earlier_seconds = baseline.seconds if baseline else 0
        most = _FEWEST_OUTLIERS + summary.seconds // _SECONDS_AN_OUTLIER
        # Suppose each peak in turn, lowest first, to be the highest that is really normal.
        for rank in reversed(range(len(whole.peaks))):
            highest = whole.peaks[rank]
            usual, threshold = self._levels(whole._replace(peaks=whole.peaks[rank:]))
            alarms = _alarms(series, threshold, max(highest, self._release(threshold, usual)))
            if not 0 < len(alarms) <= most or (baseline and baseline.peaks[0] > highest):
                continue
            rest = _summarise(_without(series, alarms))
            is_most = earlier_seconds + (rest.seconds if rest else 0) >= summary.seconds / 2
            is_highest = rest is None or rest.peaks[0] <= highest
            least = usual + self._ratio * (threshold - usual)
            if is_most and is_highest and all(span.peak >= least for span in alarms):
                return alarms
        return []

    def _release(self, threshold: float, usual: float) -> float:
        return release_level(threshold, usual, self._release_share)

    def _lowered(
        self,
        threshold: float,
        usual: float,
        unseen: Sequence[_Series],
        baseline: Baseline,
        wanted: float,
    ) -> float:
        """The lowest threshold at which both the new footage and the baseline keep to a rate."""
        seconds = sum(own.seconds for own in unseen)
        allowed = int(min(wanted * baseline.seconds / 3600, len(baseline.peaks) - 1))
        lowest = max(baseline.peaks[allowed], usual)
        scores = np.pad(_end_to_end(unseen), 1, constant_values=-np.inf)
        is_top = (scores[1:-1] >= scores[:-2]) & (scores[1:-1] >= scores[2:])
        tops = np.unique(scores[1:-1][is_top])[::-1]
        candidates = tops[(tops > lowest) & (tops <= threshold)].tolist()
        if lowest > usual:
            candidates.append(lowest)
        for candidate in candidates:
            if upper_rate(self._count_events(unseen, candidate, usual), seconds) > wanted:
                break
            threshold = candidate
        return threshold

    def _count_events(self, series: Sequence[_Series], threshold: float, usual: float) -> int:
        """How often the score rises over the threshold, with no lull bridged."""
        scores = _end_to_end(series)
        return len(
            np.unique(np.cumsum(scores <= self._release(threshold, usual))[scores > threshold])
        )


def _summarise(series: Sequence[_Series]) -> Baseline | None:
    scores = np.concatenate([own.scores[np.isfinite(own.scores)] for own in series])
    if not len(scores):
        return None
    peaks = np.maximum.reduceat(scores, np.arange(0, len(scores), _FRAMES_A_PEAK))
    return Baseline(
        seconds=round(sum(own.seconds for own in series), 3),
        median=float(np.median(scores)),
        peaks=np.sort(peaks)[::-1][:_PEAKS_KEPT].tolist(),
    )


def _combined(baseline: Baseline, more: Baseline | None) -> NormalScores:
    """The median stays the baseline's, so that quiet footage doesn't lower the threshold."""
    if more is None or more == baseline:
        return NormalScores(baseline.median, baseline.peaks, baseline.seconds)
    peaks = sorted(baseline.peaks + more.peaks, reverse=True)
    return NormalScores(baseline.median, peaks, baseline.seconds + more.seconds)


def _end_to_end(series: Sequence[_Series]) -> np.ndarray:
    return np.concatenate([np.append(own.scores, -np.inf) for own in series])


def upper_rate(events: int, seconds: float) -> float:
    """The highest hourly rate of a Poisson process that this count leaves plausible."""
    from scipy.special import gammaincinv

    return float(gammaincinv(events + 1, _CONFIDENCE)) * 3600 / seconds


def describe(calibration: Calibration, wanted: float | None = None) -> str:
    """The threshold, and the bound that its footage puts on false alarms."""
    if calibration.threshold is None:
        return "There is no threshold yet. Set one with `pdiff calibrate`."
    opening = f"Threshold {calibration.threshold:.4g}."
    if calibration.highest is not None:
        opening += f" The highest score in the normal footage was {calibration.highest:.4g}."
    if (rate := calibration.alarms_per_hour) is None:
        return (
            f"{opening}\nThe model was trained on all of that footage, so it can't show how often "
            "false alarms will come. To find out, run `pdiff calibrate` on other normal video."
        )
    goal, unseen = wanted or 1, duration(calibration.unseen_seconds)
    lines = [opening]
    if rate <= max(goal, _HIGHEST_USEFUL_BOUND):
        shown = f"{math.ceil(rate):,}" if rate >= 10 else f"{rate:.2g}"
        lines.append(
            f"{unseen} of it was new to the model. On similar footage, false alarms will not "
            f"exceed {shown} an hour (95% confidence). That is an upper limit, not a forecast."
        )
    else:
        lines.append(
            f"Only {unseen} of it was new to the model, which is too little to show how rare "
            "false alarms will be."
        )
    if rate > goal:
        needed = duration(upper_rate(0, 3600) * 3600 / goal)
        unmet = "The rate that you asked for is not guaranteed. " if wanted else ""
        lines.append(
            f"{unmet}To guarantee fewer than {goal:g} an hour, run `pdiff calibrate` on at least "
            f"{needed} of normal video that the model was not trained on."
        )
    return "\n".join(lines)
