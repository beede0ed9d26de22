"""Draws the manual's pictures from the folder that `pdiff demo` wrote. `make pictures` runs it."""

import json
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Polygon, Rectangle

import pdiff
from pdiff.demo.scene import INCIDENTS, SECONDS, actors, film

BLUE, RED, GREEN, PINK = "#1f4e8c", "#c0272d", "#1b7f4b", "#f6c9c4"
TERM_COLOURS = {
    "pixels": "#4477aa",
    "motion": "#66ccee",
    "scene": "#228833",
    "stays": "#ccbb44",
    "colour": "#aa3377",
}
RUNNER_FRAME = 76
PATCH = 32


def timeline(rows: np.ndarray, events: list[dict], calibration: dict) -> Figure:
    figure = Figure(figsize=(8, 2.8), layout="constrained")
    axes = figure.add_subplot(xlabel="seconds", ylabel="score", xlim=(2, 27), ylim=(-2.5, 6.5))
    axes.plot(rows["time"], rows["score"], color=BLUE)
    for name, style in (("threshold", "--"), ("release", ":")):
        axes.axhline(calibration[name], color="black", linestyle=style, linewidth=1)
    axes.text(27.2, calibration["threshold"], "threshold", va="bottom")
    axes.text(27.2, calibration["release"], "release level", va="top")
    for event, name in zip(events[:2], INCIDENTS, strict=False):
        axes.axvspan(event["start"], event["end"], color=PINK)
        axes.text((event["start"] + event["end"]) / 2, 5.2, f"event:\n{name}", ha="center", size=8)
    arrow = {"arrowstyle": "->"}
    start = events[0]["start"], calibration["threshold"]
    end = events[0]["end"], calibration["release"]
    axes.annotate("starts", start, (start[0] - 2.6, 3), arrowprops=arrow)
    axes.annotate("ends", end, (end[0] + 1.4, 3), arrowprops=arrow)
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def terms(rows: np.ndarray, events: list[dict], frames: list[np.ndarray]) -> Figure:
    figure = Figure(figsize=(8, 4), layout="constrained")
    grid = figure.add_gridspec(2, len(events), height_ratios=(1, 1.7))
    axes = figure.add_subplot(grid[1, :], xlabel="seconds", ylabel="score", xlim=(0, SECONDS))
    shares = [np.nan_to_num(rows[f"term_{name}"]).clip(0) for name in TERM_COLOURS]
    axes.stackplot(rows["time"], shares, labels=TERM_COLOURS, colors=TERM_COLOURS.values())
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(TERM_COLOURS), frameon=False)
    for place, (event, (name, actor)) in enumerate(zip(events, INCIDENTS.items(), strict=True)):
        middle = (event["start"] + event["end"]) / 2
        axes.text(middle, event["peak"] + 0.2, place + 1, ha="center")
        view = figure.add_subplot(grid[0, place], xticks=[], yticks=[])
        view.imshow(frames[number := round(10 * middle)])
        left, top, right, bottom = actor.box(number / 10)
        size = right - left + 12, bottom - top + 12
        view.add_patch(Rectangle((left - 6, top - 6), *size, fill=False, color=RED))
        view.set_title(f"{place + 1}. {name}", size=8)
    axes.margins(y=0.15)
    return figure


def patches(arrays: dict[str, np.ndarray]) -> Figure:
    """One ordinary patch and the runner's, on their way through the model `pixels`."""
    conditions = arrays["pixels.conditions.motion.channels"]
    target, error = arrays["pixels.target"][0], arrays["pixels.errors.error"]
    frame = np.moveaxis(arrays["frames"][-1], 0, 2)
    cuts = [np.s_[top : top + PATCH, left : left + PATCH] for top, left in arrays["pixels.corners"]]
    runner = max(cuts, key=lambda cut: error[cut].sum())
    walker = max(cuts, key=lambda cut: np.abs(target[cut]).sum() - 4 * error[cut].sum())
    signed = {"cmap": "RdBu_r", "vmin": -9, "vmax": 9}
    columns = [
        ("the patch", frame, {}),
        ("condition: the\nchange at t − 2", conditions[0], signed),
        ("condition: the\nchange at t − 1", conditions[1], signed),
        ("target: the\nchange at t", target, signed),
        ("the denoiser's\nestimate", arrays["pixels.estimate"][0], signed),
        ("error", error, {"cmap": "inferno", "vmin": 0, "vmax": 9}),
    ]

    figure = Figure(figsize=(8, 5.4), layout="constrained")
    above, below = figure.subfigures(2, height_ratios=(1, 1.25))
    whole = above.add_subplot(xticks=[], yticks=[])
    whole.set_title("Patches are taken where something changes", size=10)
    whole.imshow(frame)
    for cut, colour, width in [
        *((c, "white", 0.7) for c in cuts),
        (walker, GREEN, 2.5),
        (runner, RED, 2.5),
    ]:
        corner = cut[1].start - 0.5, cut[0].start - 0.5
        whole.add_patch(Rectangle(corner, PATCH, PATCH, fill=False, color=colour, linewidth=width))
    table = below.subplots(2, len(columns), subplot_kw={"xticks": [], "yticks": []})
    examples = ((walker, "a walker", GREEN), (runner, "the runner", RED))
    for row, (cut, name, colour) in zip(table, examples, strict=True):
        row[0].set_ylabel(name, color=colour, weight="bold")
        for axes, (_, values, style) in zip(row, columns, strict=True):
            axes.imshow(values[cut], **style)
    for axes, (title, *_) in zip(table[0], columns, strict=True):
        axes.set_title(title, size=9)
    return figure


def zones(frame: np.ndarray) -> Figure:
    """The zones of the example in site.md."""
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.add_subplot(xticks=[0, 1500, 1920], yticks=[0, 400, 700, 1080])
    axes.imshow(frame, extent=(0, 1920, 1080, 0))
    axes.add_patch(Rectangle((0, 0), 1920, 400, color="black", alpha=0.55))
    axes.add_patch(Rectangle((0, 400), 1920, 680, fill=False, color=BLUE, linewidth=4))
    axes.add_patch(Polygon([(1500, 400), (1920, 400), (1920, 700)], color=RED, alpha=0.8))
    label = {"color": "white", "weight": "bold", "ha": "center", "va": "center"}
    axes.text(960, 200, "in no watched zone: doesn't count", **label)
    axes.text(960, 975, "drive: watch", **label, bbox={"color": BLUE})
    axes.text(1790, 485, "hedge:\nignore", **label, size=9)
    return figure


def save(figure: Figure, name: str) -> None:
    figure.savefig(Path(__file__).with_name(f"{name}.png"), dpi=110)


def main(demo: Path) -> None:
    rows = np.genfromtxt(demo / "results/scores.csv", delimiter=",", names=True)
    events = json.loads((demo / "results/events.json").read_text())
    calibration = json.loads((demo / "model/model.json").read_text())["calibration"]
    frames = list(film(actors(), SECONDS))
    inspection = pdiff.inspect(demo / "model", demo / "street.mp4", RUNNER_FRAME)

    save(timeline(rows, events, calibration), "timeline")
    save(terms(rows, events, frames), "terms")
    save(patches(inspection.arrays), "patches")
    save(zones(frames[0]), "zones")
    save(inspection.figure(["frames", "anomaly_map", "pixels.*", "motion.errors.*"]), "inspect")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
