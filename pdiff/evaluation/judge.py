"""One evaluation: from results and ground truth to the contents of `metrics.json`."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pdiff.errors import LabelError
from pdiff.evaluation.coverage import check_coverage
from pdiff.evaluation.events import event_metrics
from pdiff.evaluation.frames import FrameMetrics
from pdiff.evaluation.protocols import find_protocol
from pdiff.evaluation.ranking import bootstrap
from pdiff.evaluation.regions import RegionMetrics
from pdiff.evaluation.truth import GroundTruth
from pdiff.files import write_json
from pdiff.labels.matching import blaming
from pdiff.labels.names import VideoNames
from pdiff.results import Event, VideoScores, read_events, read_regions
from pdiff.results.folder import EVENTS, METRICS, REGIONS


class Judge:
    """Scores under a protocol, beside their labels. Making one checks that they fit."""

    def __init__(
        self,
        scores: Mapping[str, VideoScores],
        truth: GroundTruth,
        protocol: str,
        *,
        allow_gaps: bool,
    ) -> None:
        self._name, self._protocol, self._truth = protocol, find_protocol(protocol), truth
        check_coverage(scores, allow_gaps=allow_gaps)
        scores, self._fitted = truth.fit_scores(scores)
        self._labels = self._fitted.anomalous
        self._scores = {name: self._protocol.treat(scores[name]) for name in self._labels}
        self._lengths = {name: len(flags) for name, flags in self._labels.items()}
        self.frames = FrameMetrics(self._scores, self._labels)

    def metrics(self, beside: Path | None) -> dict[str, Any]:
        """Everything, with the regions and events in the folder `beside`, if they are there."""
        frames, fitted, once = self.frames, self._fitted, np.ones(len(self._labels))
        aucs = frames.video_aucs(padded=self._protocol.pads_macro)
        metrics: dict[str, Any] = {
            "protocol": self._name,
            **frames.measure(once, aucs),
            "intervals": bootstrap(lambda w: frames.measure(w, aucs), len(once), frames.frames),
            "constant": self._constant(),
            "frames": frames.frames,
            "anomalous_frames": frames.anomalous_frames,
            "frames_left_out": sum(self._lengths.values()) - frames.frames,
            "videos": len(once),
            "videos_left_out_of_macro": int(np.isnan(aucs).sum()),
            "videos_without_labels": len(fitted.unlabelled),
            "labels": {
                "path": str(self._truth.labels.path),
                "sha256": fitted.digest(),
                "frames": sum(self._lengths.values()),
                "anomalous_frames": sum(int(flags.sum()) for flags in self._labels.values()),
            },
        }
        if beside and (file := beside / REGIONS).exists():
            self._add_regions(metrics, file)
        if beside and (file := beside / EVENTS).exists():
            metrics["events"] = self._events(file, read_events(file))
        own = (None if math.isnan(auc) else auc for auc in aucs.tolist())
        return metrics | {"video_auc": dict(zip(self._labels, own, strict=True))}

    def write(self, metrics: dict[str, Any], out: Path) -> None:
        from pdiff.evaluation.plots import plot_roc, plot_timelines

        write_json(out / METRICS, metrics)
        title = f"Micro AUC {metrics['micro_auc']:.4f} ({self._name} protocol)"
        plot_roc(out / "roc.png", *self.frames.roc(), title)
        plot_timelines(out, self._scores, self._labels)

    def _constant(self) -> dict[str, float | None]:
        """What a score that knows nothing gets on the same frames, under the same protocol."""
        flat = {
            name: self._protocol.treat(VideoScores(np.where(np.isnan(scores), np.nan, 1.0)))
            for name, scores in self._scores.items()
        }
        frames = FrameMetrics(flat, self._labels)
        aucs = frames.video_aucs(padded=self._protocol.pads_macro)
        return frames.measure(np.ones(len(flat)), aucs)

    def _add_regions(self, metrics: dict[str, Any], file: Path) -> None:
        tracks = self._truth.tracks(self._fitted.timelines)
        if tracks is None:
            return
        # In an anomalous video with no masks, a true detection would pass for a false one.
        lengths = {
            n: c for n, c in self._lengths.items() if n in tracks or not self._labels[n].any()
        }
        detected = read_regions(file)
        with blaming(file):
            regions = RegionMetrics(VideoNames(self._labels).rekey(detected), tracks, lengths)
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

    def _events(self, file: Path, events: Sequence[Event]) -> dict[str, Any]:
        timelines = self._fitted.timelines.items()
        times = {name: line.times for name, line in timelines if line.times is not None}
        names, by_video = VideoNames(self._labels), dict[str, list[Event]]()
        with blaming(file):
            if len(times) < len(timelines):
                raise LabelError("judging events needs a time column in the scores, or --fps.")
            for event in events:
                by_video.setdefault(names.require(event.video), []).append(event)
            return event_metrics(by_video, self._labels, times)
