"""Drawing an inspection's arrays as labelled panels."""

import math
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import hsv_to_rgb

from pdiff.drawing import Figure
from pdiff.errors import PdiffError, suggest

_COLUMNS = 5
_WIDTH = 7.2  # Inches: both columns of a paper.
_POINTS = 6.5
_MOST_STEPS, _MOST_FRAMES = 5, 4
_UNSCORED = "#d9d9d9"

Arrays = Mapping[str, np.ndarray]


class Panel(NamedTuple):
    name: str
    """The array that it shows."""
    title: str
    image: np.ndarray
    """(h, w) for a colour map, or (h, w, 3) from 0 to 1. NaN is drawn in grey."""
    colours: str = "gray"
    limits: tuple[float, float] = (0, 1)
    has_bar: bool = False
    axes: tuple[str, str] | None = None
    """What its rows and columns are, if it is a table and not a picture."""
    under: np.ndarray | None = None
    """A picture that shows through where the image is low."""


def draw(arrays: Arrays, title: str, chosen: Sequence[str] = ()) -> Figure:
    """Each model starts a row, unless panels are `chosen`, which then come in that order."""
    groups = [list(_overview(arrays))]
    for model in dict.fromkeys(name.partition(".")[0] for name in arrays if "." in name):
        groups.append(list(_of_model(arrays, model)))
    if chosen:
        groups = [_choose([panel for group in groups for panel in group], chosen)]
    rows = [group[at : at + _COLUMNS] for group in groups for at in range(0, len(group), _COLUMNS)]

    # Placed by hand, so that every panel has one size whether or not it has a colour bar.
    height, width = arrays["frames"].shape[2:]
    pitch = _WIDTH / _COLUMNS
    side, above, below, heading = pitch - 0.16, 0.28, 0.3, 0.25
    tall = side * height / width
    size = (pitch * max(map(len, rows)), heading + len(rows) * (above + tall + below))
    figure = Figure(figsize=size)
    figure.text(0.5, 1 - 0.06 / size[1], title, ha="center", va="top", size=8, parse_math=False)
    for row, panels in enumerate(rows):
        bottom = size[1] - heading - row * (above + tall + below) - above - tall
        for column, panel in enumerate(panels):
            left = column * pitch + 0.08
            box = (left / size[0], bottom / size[1], side / size[0], tall / size[1])
            _show(figure.add_axes(box), panel, tall)
    return figure


def _choose(panels: list[Panel], patterns: Sequence[str]) -> list[Panel]:
    found = []
    for pattern in patterns:
        matches = [panel for panel in panels if fnmatchcase(panel.name, pattern)]
        if not matches:
            advice = suggest(pattern, {panel.name for panel in panels})
            raise PdiffError(f"There is no panel '{pattern}' for this frame. {advice}")
        found += matches
    return found


def _show(axes: Axes, panel: Panel, inches_tall: float) -> None:
    style: dict[str, Any] = {"aspect": "auto", "extent": (0, 1, 1, 0), "interpolation": "none"}
    low, high = panel.limits
    image = panel.image
    if panel.under is not None:
        axes.imshow(panel.under, cmap="gray", vmin=0, vmax=1, **style)
        style["alpha"] = 0.6
    if image.ndim == 3:
        image = np.nan_to_num(image, nan=0.85).clip(0, 1)
    colours = colormaps[panel.colours].with_extremes(bad=_UNSCORED)
    drawn = axes.imshow(image, cmap=colours, vmin=low, vmax=high, **style)
    lines = [textwrap.shorten(line, 34, placeholder="…") for line in panel.title.split("\n")]
    axes.set_title("\n".join(lines), size=_POINTS, pad=2.5, parse_math=False)
    axes.set(xticks=[], yticks=[])
    axes.spines[:].set_linewidth(0.4)
    if panel.axes:
        axes.set_xlabel(f"{panel.axes[0]} × {panel.axes[1]}", size=_POINTS - 1, labelpad=14)
    if panel.has_bar:
        strip = axes.inset_axes((0.06, -0.09 / inches_tall, 0.88, 0.05 / inches_tall))
        bar = axes.figure.colorbar(drawn, strip, orientation="horizontal", format="%.2g")
        bar.set_ticks([low, high])
        strip.tick_params(labelsize=_POINTS - 1, length=1.5, width=0.4, pad=1)
        strip.spines[:].set_linewidth(0.4)


def _overview(arrays: Arrays) -> Iterator[Panel]:
    frames, numbers = arrays["frames"] / 255, arrays["frame_numbers"]
    last = len(frames) - 1
    for step in [*_spread(last, _MOST_FRAMES - 1), last]:
        role = "target frame" if step == last else "history"
        yield Panel("frames", f"{role}\nframe {numbers[step]}", _picture(frames[step]))
    heat = _heat("anomaly_map", "anomaly map", arrays["anomaly_map"])
    yield heat._replace(under=frames[-1].mean(0))


def _of_model(arrays: Arrays, model: str) -> Iterator[Panel]:
    own = {n.removeprefix(f"{model}."): a for n, a in arrays.items() if n.startswith(f"{model}.")}

    def panel(name: str, label: str = "") -> tuple[str, str]:
        return f"{model}.{name}", f"{model}\n{label or name.replace('.', ' ')}"

    for name, array in own.items():
        owner, _, what = name.rpartition(".")
        label = owner.removeprefix("conditions.")
        if what == "channels":
            yield _view_like(array)(*panel(name, f"condition {label}"), array)
        elif what == "input" and owner != "steps" and f"{owner}.channels" not in own:
            yield _view_like(array[-1])(*panel(name, f"condition {label}"), array[-1])
        elif what == "embedding" and f"{owner}.input" not in own:
            table = _view_like(array[None])(*panel(name, f"condition {label}"), array[None])
            yield table._replace(axes=("patches", "channels"))
        elif what == "weights" and array.ndim == 4:
            yield _memory(*panel(name, f"{label.replace('.', ' ')} weights"), array)

    # One colour scale, so that they can be compared.
    view = _view_like(own["target"]) if own.get("target", np.empty(0)).ndim == 3 else None
    steps = own.get("steps.estimate", ())
    if view and len(steps) > 1:
        for step in _spread(len(steps), _MOST_STEPS):
            label = f"step {step + 1}, level {own['steps.level'][step]:.3g}"
            yield view(*panel("steps.estimate", label), steps[step])
    for name in ("estimate", "target"):
        if view and name in own:
            yield view(*panel(name), own[name])

    known = {"channels", "input", "embedding", "corners"} | (
        {"estimate", "target"} if view else set()
    )
    for name, array in own.items():
        if name.startswith("errors.") and array.ndim == 2:
            yield _heat(*panel(name, f"error map: {name.removeprefix('errors.')}"), array)
        elif array.ndim in (2, 3) and name.rpartition(".")[2] not in known:
            array = array.reshape(-1, *array.shape[-2:])
            yield _view_like(array)(*panel(name), array)


def _spread(count: int, most: int) -> list[int]:
    return np.unique(np.linspace(0, count - 1, min(count, most)).round().astype(int)).tolist()


def _picture(values: np.ndarray) -> np.ndarray:
    return values[0] if len(values) == 1 else np.moveaxis(values, 0, 2)


def _heat(name: str, title: str, values: np.ndarray) -> Panel:
    return Panel(name, title, values, "inferno", (0, _largest(values)), has_bar=True)


def _largest(values: np.ndarray) -> float:
    return float(np.nan_to_num(np.abs(values)).max(initial=0)) or 1


def _memory(name: str, title: str, weights: np.ndarray) -> Panel:
    """Each patch's mean weights. For a whole frame, those of each place, row by row."""
    if len(weights) > 1:
        return _heat(name, title, weights.mean((2, 3)))._replace(axes=("patches", "slots"))
    table = weights[0].reshape(weights.shape[1], -1).T
    return _heat(name, title, table)._replace(axes=("places", "slots"))


def _view_like(sample: np.ndarray) -> Callable[[str, str, np.ndarray], Panel]:
    """A way to draw arrays (K, h, w) on this one's scale."""
    channels, finite = len(sample), np.nan_to_num(sample.astype(float))
    largest, is_signed = _largest(sample), finite.min() < 0
    is_picture = not is_signed and largest <= 1

    def view(name: str, title: str, values: np.ndarray) -> Panel:
        if channels in (1, 3) and is_picture:
            return Panel(name, title, _picture(values))
        if channels == 1:
            colours, low = ("RdBu_r", -largest) if is_signed else ("viridis", 0)
            return Panel(name, title, values[0], colours, (low, largest), has_bar=True)
        if channels == 2:
            return Panel(name, f"{title} (as hue)", _flow_colours(values, largest))
        if channels == 3:
            scaled = (values / largest + 1) / 2 if is_signed else values / largest
            return Panel(name, title, _picture(scaled))
        return Panel(name, f"{title} (PCA)", _principal_colours(values, finite))

    return view


def _flow_colours(flow: np.ndarray, fastest: float) -> np.ndarray:
    """Hue for the direction, and white where it is still."""
    x, y = np.nan_to_num(flow)
    hue = np.arctan2(y, x) / (2 * math.pi) % 1
    rgb = hsv_to_rgb(np.dstack([hue, (np.hypot(x, y) / fastest).clip(0, 1), np.ones_like(x)]))
    return np.where(np.isnan(flow[0])[..., None], np.nan, rgb)


def _principal_colours(values: np.ndarray, sample: np.ndarray) -> np.ndarray:
    """The sample's first three principal components, as red, green and blue."""
    points = sample.reshape(len(sample), -1)
    mean = points.mean(1, keepdims=True)
    axes = np.linalg.eigh((points - mean) @ (points - mean).T).eigenvectors[:, :-4:-1]
    scale = _largest(axes.T @ (points - mean))
    return np.tensordot(values - mean[..., None], axes, (0, 0)) / (2 * scale) + 0.5
