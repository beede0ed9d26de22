"""One evaluation: from results and ground truth to the contents of `metrics.json`."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pdiff.errors import LabelError
from pdiff.evaluation.metrics import FrameMetrics, RegionMetrics, bootstrap, event_metrics
from pdiff.evaluation.protocols import find_protocol
from pdiff.evaluation.truth import GroundTruth
from pdiff.files import locked, write_json
from pdiff.labels.matching import VideoNames, blaming
from pdiff.manifest import drafting, read_manifest
from pdiff.results import (
    EVENTS,
    METRICS,
    REGIONS,
    ROC,
    SCORES,
    Event,
    VideoScores,
    evaluation_files,
    read_events,
    read_regions,
    read_scores,
)

Scores = str | Path | Mapping[str, ArrayLike]

_LONGEST_HISTORY = 100  # Frames at a video's start.


class Evaluator:
    """Scores under a protocol, beside their labels. Making one checks that they fit."""

    def __init__(
        self,
        scores: Mapping[str, VideoScores],
        truth: GroundTruth,
        protocol: str,
        *,
        allow_gaps: bool,
    ) -> None:
        self._name = protocol
        self._protocol = find_protocol(protocol)
        self._truth = truth
        check_coverage(scores, allow_gaps=allow_gaps)
        scores, self.labels = truth.fit_scores(scores)
        self._anomalous = self.labels.anomalous
        self._scores = {name: self._protocol.treat(scores[name]) for name in self._anomalous}
        self._lengths = {name: len(flags) for name, flags in self._anomalous.items()}

    @cached_property
    def frames(self) -> FrameMetrics:
        return FrameMetrics(self._scores, self._anomalous)

    def metrics(self, beside: Path | None) -> dict[str, Any]:
        """Everything, with the regions and events in the folder `beside`, if they are there."""
        frames = self.frames
        aucs = frames.video_aucs(padded=self._protocol.pads_macro)
        all_frames = sum(self._lengths.values())
        metrics: dict[str, Any] = {
            "protocol": self._name,
            **frames.measure(aucs),
            "intervals": bootstrap(
                partial(frames.measure_weighted, aucs), len(aucs), frames.frames
            ),
            "constant": self._constant(),
            "frames": frames.frames,
            "anomalous_frames": frames.anomalous_frames,
            "frames_left_out": all_frames - frames.frames,
            "videos": len(aucs),
            "videos_left_out_of_macro": int(np.isnan(aucs).sum()),
            "videos_without_labels": len(self.labels.unlabelled),
            "labels": {
                "path": str(self._truth.labels.path),
                "sha256": self.labels.digest(),
                "frames": all_frames,
                "anomalous_frames": self.labels.anomalous_frames,
            },
        }
        if beside and (beside / REGIONS).exists():
            self._add_regions(metrics, beside / REGIONS)
        if beside and (beside / EVENTS).exists():
            metrics["events"] = self.events(beside / EVENTS)
        metrics["video_auc"] = {
            name: None if math.isnan(auc) else auc
            for name, auc in zip(self._anomalous, aucs.tolist(), strict=True)
        }
        return metrics

    def events(self, file: Path) -> dict[str, Any]:
        """The metrics of the events in a file. They need no incident among the labels."""
        events = read_events(file)
        timelines = self.labels.timelines
        times = {name: line.times for name, line in timelines.items() if line.times is not None}
        names = VideoNames(self._anomalous)
        with blaming(file):
            if len(times) < len(timelines):
                raise LabelError("judging events needs a time column in the scores, or --fps.")
            by_video: dict[str, list[Event]] = {}
            for event in events:
                pieces = tuple(
                    (names.require(name), first, last) for name, first, last in event.pieces
                )
                by_video.setdefault(names.require(event.video), []).append(
                    replace(event, pieces=pieces)
                )
            return event_metrics(by_video, self._anomalous, times)

    def write(self, metrics: dict[str, Any], out: Path) -> None:
        from pdiff.evaluation.plots import plot_roc, plot_timelines

        title = f"Micro AUC {metrics['micro_auc']:.4f} ({self._name} protocol)"
        names = evaluation_files(len(self._anomalous))
        with drafting(out, names, outdates=lambda name: name.startswith("timelines-")) as draft:
            write_json(draft / METRICS, metrics)
            plot_roc(draft / ROC, *self.frames.roc, title)
            plot_timelines(draft, self._scores, self._anomalous)

    def _constant(self) -> dict[str, float | None]:
        """What a score that knows nothing gets on the same frames, under the same protocol."""
        flat = {
            name: self._protocol.treat(VideoScores(np.where(np.isnan(scores), np.nan, 1.0)))
            for name, scores in self._scores.items()
        }
        frames = FrameMetrics(flat, self._anomalous)
        return frames.measure(frames.video_aucs(padded=self._protocol.pads_macro))

    def _add_regions(self, metrics: dict[str, Any], file: Path) -> None:
        tracks = self._truth.tracks(self.labels.timelines)
        if tracks is None:
            return
        # In an anomalous video with no masks, a true detection would pass for a false one.
        lengths = {
            name: length
            for name, length in self._lengths.items()
            if name in tracks or not self._anomalous[name].any()
        }
        detected = read_regions(file)
        with blaming(file):
            regions = RegionMetrics(VideoNames(self._anomalous).rekey(detected), tracks, lengths)
        metrics |= regions.measure(np.ones(len(lengths)))
        size = sum(map(len, [*detected.values(), *tracks.values()]))
        metrics["intervals"] |= bootstrap(regions.measure, len(lengths), size)
        metrics["regions"] = {
            "truth": "tracks file" if self._truth.tracks_file else "linked components of masks",
            "path": str(self._truth.tracks_file or self._truth.masks),
            "videos": len(lengths),
            "regions": sum(map(len, tracks.values())),
            "tracks": sum(len(np.unique(rows[:, 0])) for rows in tracks.values()),
        }


def evaluate(
    scores: Scores,
    labels: str | Path | None = None,
    *,
    data: str | Path | None = None,
    protocol: str = "default",
    out: str | Path | None = None,
    masks: str | Path | None = None,
    tracks: str | Path | None = None,
    fps: float | None = None,
    allow_gaps: bool = False,
) -> dict[str, Any]:
    """Evaluate scores against labels, and return what `metrics.json` holds.

    `scores` is a CSV, or maps each video's name to a score a frame (NaN for none). Regions and
    events beside a `scores.csv` are judged too. `data` is the footage: lengths are checked against
    it, and a benchmark supplies its own labels and masks. Without `out`, nothing is written.
    """
    truth = GroundTruth(
        _path(labels), _path(data), masks=_path(masks), tracks=_path(tracks), fps=fps
    )
    return evaluate_against(scores, truth, protocol, out=_path(out), allow_gaps=allow_gaps)


def evaluate_against(
    scores: Scores, truth: GroundTruth, protocol: str, *, out: Path | None, allow_gaps: bool
) -> dict[str, Any]:
    # A CSV of another name may share a folder with regions and events that are not its own.
    beside = None
    if not isinstance(scores, Mapping) and Path(scores).name == SCORES:
        beside = Path(scores).parent
    if truth.asked_for and not (beside and (beside / REGIONS).exists()):
        raise LabelError("Masks and tracks need a regions.csv beside a file named scores.csv.")
    with ExitStack() as stack:
        if out is not None and out.exists():
            stack.enter_context(locked(out))  # Its scores must not change while they are judged.
            _require_same_run(scores, out)
        evaluator = Evaluator(_load(scores), truth, protocol, allow_gaps=allow_gaps)
        metrics = evaluator.metrics(beside)
        if out is not None:
            evaluator.write(metrics, out)
    return metrics


def micro_auc(
    scores: Scores,
    labels: str | Path | None = None,
    *,
    data: str | Path | None = None,
    protocol: str = "default",
    fps: float | None = None,
    allow_gaps: bool = False,
) -> float:
    """The micro AUC alone, after the same checks as `evaluate`."""
    truth = GroundTruth(_path(labels), _path(data), fps=fps)
    return Evaluator(_load(scores), truth, protocol, allow_gaps=allow_gaps).frames.micro_auc()


def check_coverage(scores: Mapping[str, VideoScores], *, allow_gaps: bool) -> None:
    """Only a video's first frames may lack a score, unless gaps are allowed."""
    _check_rows({name: video.listed for name, video in scores.items() if video.listed is not None})
    for name, video in scores.items():
        empty = np.isnan(video.score)
        if empty.all():
            raise LabelError(f"'{name}' has no scores. It may be shorter than the model's history.")
        if np.isinf(video.score).any():
            raise LabelError(f"'{name}' has an infinite score.")
        gaps = np.flatnonzero(empty)
        history = int(empty.argmin())
        if history <= _LONGEST_HISTORY:
            gaps = gaps[history:]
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


def _require_same_run(scores: Scores, out: Path) -> None:
    """Metrics beside a run's scores and report would pass for that run's."""
    own = out / SCORES
    if not own.exists() or SCORES not in read_manifest(out):
        return
    if isinstance(scores, Mapping) or Path(scores).resolve() != own.resolve():
        raise LabelError(f"{out} holds the results of other scores. Choose another --out.")


def _path(given: str | Path | None) -> Path | None:
    return None if given is None else Path(given)


def _load(scores: Scores) -> dict[str, VideoScores]:
    if not isinstance(scores, Mapping):
        return read_scores(Path(scores))
    arrays = {name: np.asarray(values, float) for name, values in scores.items()}
    if not arrays or any(array.ndim != 1 for array in arrays.values()):
        raise LabelError("Scores must map each video's name to one score a frame.")
    return {name: VideoScores(array) for name, array in arrays.items()}
