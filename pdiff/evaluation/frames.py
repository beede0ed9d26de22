"""Frame-level metrics: micro and macro AUC, average precision and equal error rate."""

from collections.abc import Mapping

import numpy as np

from pdiff.errors import LabelError
from pdiff.evaluation.ranking import Sweep, area_to_one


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
