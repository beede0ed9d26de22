"""Pictures of an evaluation."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.collections import PolyCollection

from pdiff.drawing import LINE, SHADE, Figure
from pdiff.labels.annotations import runs_of
from pdiff.results import VIDEOS_A_PAGE, timeline_pages

_ROW_INCHES, _TITLE_INCHES = 0.55, 0.45


def plot_roc(path: Path, false_rate: np.ndarray, true_rate: np.ndarray, title: str) -> None:
    figure = Figure(figsize=(4.6, 4.6), layout="constrained")
    axes = figure.subplots()
    axes.plot((0, 1), (0, 1), ":", color="grey")
    axes.plot(false_rate, true_rate, color=LINE)
    axes.set(xlabel="False positive rate", ylabel="True positive rate", title=title, aspect=1)
    figure.savefig(path, dpi=120)


def plot_timelines(
    folder: Path, scores: Mapping[str, np.ndarray], labels: Mapping[str, np.ndarray]
) -> None:
    """A strip a video, all on one scale: `timelines.png`, then `timelines-2.png` and so on."""
    joined = np.concatenate(list(scores.values()))
    low, high = np.nanmin(joined), np.nanmax(joined)
    names = list(labels)
    for page, file in enumerate(timeline_pages(len(names))):
        shown = names[page * VIDEOS_A_PAGE : (page + 1) * VIDEOS_A_PAGE]
        heights = {name: (scores[name] - low) / (high - low or 1) for name in shown}
        title = f"Scores from {low:.3g} to {high:.3g}. Labelled anomalies are shaded."
        figure = _page(heights, labels, title)
        figure.savefig(folder / file, dpi=90, pil_kwargs={"compress_level": 1})


def _page(
    heights: Mapping[str, np.ndarray], labels: Mapping[str, np.ndarray], title: str
) -> Figure:
    # One set of axes for the whole page: matplotlib takes far longer over one for each video.
    inches = len(heights) * _ROW_INCHES + _TITLE_INCHES
    figure = Figure(figsize=(10, inches))
    axes = figure.add_axes((0.01, 0.005, 0.98, 1 - _TITLE_INCHES / inches))
    axes.set(xlim=(0, 1), ylim=(len(heights), 0), title=title)
    axes.set_axis_off()
    shaded = []
    for row, (name, height) in enumerate(heights.items()):
        frames, top, bottom = len(height), row + 0.28, row + 0.98
        axes.text(0, top - 0.04, f"{name} ({frames:,} frames)", size=7, parse_math=False)
        axes.plot((np.arange(frames) + 0.5) / frames, bottom - 0.7 * height, color=LINE, lw=1)
        for first, last in runs_of(labels[name]):
            left, right = first / frames, (last + 1) / frames
            shaded.append([(left, top), (right, top), (right, bottom), (left, bottom)])
    axes.add_collection(PolyCollection(shaded, facecolors=SHADE))
    axes.hlines(np.arange(len(heights)) + 0.98, 0, 1, color="lightgrey", lw=0.6)
    return figure
