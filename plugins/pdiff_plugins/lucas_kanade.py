"""A coarse, robust Lucas-Kanade optical flow, which is far cheaper than a dense one."""

from collections.abc import Sequence
from typing import Literal

import cv2
import numpy as np
import torch
from numpy import float32
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor

import pdiff
from pdiff_plugins.compiled import add_blocks, clipped, compiled, greater, inlined, shrunk
from pdiff_plugins.flow import Flow

CELL = 8
_FAST_LEVELS, _FAST_OUTLIER, _FAST_DAMPING = (8, 4, 4), 0.1, 3e-5
_NEIGHBOURS = np.ones((3, 3), np.uint8)
_FAST_SPEED = 4
"""In pixels a frame. Above it, the usual refinements start to lose a thing."""


class LucasKanadeFlow(Flow):
    """Robust pyramidal Lucas-Kanade flow, a vector for each 8-pixel cell. It runs on the CPU."""

    name = "lk-flow"
    cached = True

    class Options(Flow.Options):
        levels: tuple[Literal[1, 2, 4, 8], ...] = Field((4, 2, 2), min_length=1)
        """How much the frames are shrunk for each refinement."""
        edge: PositiveFloat = 0.04
        """Gradients steeper than this get equal weight, so that high-contrast areas don't
        dominate."""
        outlier: PositiveFloat = 0.03
        """Pixels whose brightness misfits the flow by this much, such as swinging legs, get less
        weight."""
        damping: PositiveFloat = 1e-4
        """The squared gradient under which a cell counts as featureless, and its flow fades."""
        fast_things: bool = False
        """Also search coarsely for what moves too far for `levels`, such as a runner nearby."""
        least_change: NonNegativeFloat = 0
        """Match the frames' exposures, and fade the flow where no pixel nearby then changes by this
        much. Otherwise changing light reads as movement. The range of brightness is 2."""

    def __init__(self, options: Options, setup: pdiff.Setup) -> None:
        super().__init__(options, setup)
        if options.fast_things and min(options.levels) > min(_FAST_LEVELS):
            raise pdiff.RecipeError(f"fast_things needs a level of {min(_FAST_LEVELS)} or less")
        if any(side % CELL or side < 2 * CELL for side in (setup.height, setup.width)):
            raise pdiff.RecipeError(f"'{self.name}' needs sides of 16 or more that divide by 8")
        self.shape = (2, setup.height // CELL, setup.width // CELL)

    def look(self, pixels: Tensor) -> Tensor:
        small = shrunk(pixels, min(self.options.levels)) / float32(127.5) - 1
        return pdiff.to_grey(torch.from_numpy(small)).to(pixels.device)

    def flow(self, before: Tensor, after: Tensor) -> Tensor:
        # Pair by pair, which keeps the work in the processor's cache.
        pairs = zip(before.numpy(force=True)[:, 0], after.numpy(force=True)[:, 0], strict=True)
        flows = np.array([self._between(first, second) for first, second in pairs])
        return torch.from_numpy(flows).to(before.device)

    def _between(self, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """(2, rows, columns), in frame pixels."""
        options, fading = self.options, np.ones(1, float32)
        if options.least_change:
            before = _exposed_like(before, after)
            fading = _fading(before, after, CELL // min(options.levels), options.least_change)
            if not fading.any():
                return np.zeros(self.shape, float32)
        pyramid = {min(options.levels): np.array([before, after])}
        while (coarsest := max(pyramid)) < CELL:
            pyramid[2 * coarsest] = np.array([_shrunk(image, 2) for image in pyramid[coarsest]])
        flow = self._search(pyramid, options.levels, options.outlier, options.damping)
        if options.fast_things:
            flow = self._with_fast_things(pyramid, flow)
        return flow * fading

    def _with_fast_things(self, pyramid: dict[int, np.ndarray], flow: np.ndarray) -> np.ndarray:
        fast = self._search(pyramid, _FAST_LEVELS, _FAST_OUTLIER, _FAST_DAMPING)
        is_fast = cv2.magnitude(fast[0], fast[1]) > _FAST_SPEED
        if not is_fast.any():
            return flow
        # The coarse search is noisy, so it is believed only where it fits the frames far better.
        misfit, fast_misfit = (_misfit(pyramid[min(_FAST_LEVELS)], each) for each in (flow, fast))
        return np.where(is_fast & (fast_misfit + 0.01 < 0.7 * misfit), fast, flow)

    def _search(
        self, pyramid: dict[int, np.ndarray], levels: Sequence[int], outlier: float, damping: float
    ) -> np.ndarray:
        """A Gauss-Newton step at each level, whose pixels are so many frame pixels wide."""
        flow = np.zeros(self.shape, float32)
        for step, pixel in enumerate(levels):
            before, after = pyramid[pixel]
            if step:
                before = _warped(before, flow)
            # The first step has no guess for a pixel to miss.
            strictness = outlier**-2 if step else 0.0
            sums = np.zeros((2, 5, *self.shape[1:]), float32)
            lines = np.zeros((7, before.shape[1] + 2), float32)
            _refine(flow, before, after, self.options.edge**-2, strictness, damping, sums, lines)
        return flow


def _exposed_like(image: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The image, with the other's mean brightness and contrast."""
    (mean, variance), (other_mean, other_variance) = _moments(image), _moments(other)
    gain = ((other_variance + 1e-4) / (variance + 1e-4)) ** 0.5
    return image * gain + (other_mean - gain * mean)


@compiled
def _moments(image: np.ndarray) -> tuple[float, float]:
    total = squares = 0.0
    for y in range(image.shape[0]):
        for x in range(image.shape[1]):
            total += image[y, x]
            squares += image[y, x] * image[y, x]
    return total / image.size, (squares - total * total / image.size) / (image.size - 1)


def _fading(before: np.ndarray, after: np.ndarray, cell: int, least_change: float) -> np.ndarray:
    """Each cell's weight, from the greatest change in and round it."""
    weights = np.zeros((len(before) // cell, before.shape[1] // cell), float32)
    _weigh_changes(weights, before, after, least_change, np.zeros(before.shape[1], float32))
    return cv2.dilate(weights, _NEIGHBOURS)


@compiled
def _weigh_changes(
    weights: np.ndarray, before: np.ndarray, after: np.ndarray, least: float, line: np.ndarray
) -> None:
    cell = len(before) // len(weights)
    for row in range(len(weights)):
        for y in range(row * cell, (row + 1) * cell):
            for x in range(len(line)):
                line[x] = greater(line[x], abs(after[y, x] - before[y, x]))
        for column in range(weights.shape[1]):
            change = float32(0)
            for x in range(column * cell, (column + 1) * cell):
                change, line[x] = greater(change, line[x]), 0
            weights[row, column] = clipped(2 * change / least - 1, 0.0, 1.0)


def _misfit(pair: np.ndarray, flow: np.ndarray) -> np.ndarray:
    """How much two frames still differ round each cell, once the first is moved along the flow."""
    difference = cv2.absdiff(_warped(pair[0], flow), pair[1])
    cells = _shrunk(difference, len(difference) // flow.shape[1])
    return cv2.GaussianBlur(cells, (3, 3), 0, borderType=cv2.BORDER_REPLICATE)


def _shrunk(image: np.ndarray, factor: int) -> np.ndarray:
    return cv2.resize(image, None, None, 1 / factor, 1 / factor, cv2.INTER_AREA)


@compiled
def _refine(
    flow: np.ndarray,
    before: np.ndarray,
    after: np.ndarray,
    steepness: float,
    strictness: float,
    damping: float,
    sums: np.ndarray,
    lines: np.ndarray,
) -> None:
    """One step, in place. `before` has been moved along `flow`. The last two arrays are zeros."""
    _, rows, columns = flow.shape
    own, nearby, pixel = sums[0], sums[1], float32(CELL * rows / len(before))
    _sum_products(own, before, after, float32(steepness), float32(strictness), lines)
    # Solving for the whole flow, not a correction, keeps neighbours from drifting apart.
    for y in range(rows):
        for x in range(columns):
            u, v = flow[0, y, x] / pixel, flow[1, y, x] / pixel
            own[3, y, x] += own[0, y, x] * u + own[1, y, x] * v
            own[4, y, x] += own[1, y, x] * u + own[2, y, x] * v
    for product in range(5):
        _blur(nearby[product], own[product], lines[0])
    for y in range(rows):
        for x in range(columns):
            xx, yy = nearby[0, y, x] + float32(damping), nearby[2, y, x] + float32(damping)
            xy, xt, yt = nearby[1, y, x], nearby[3, y, x], nearby[4, y, x]
            scale = pixel / (xx * yy - xy * xy)
            flow[0, y, x], flow[1, y, x] = scale * (yy * xt - xy * yt), scale * (xx * yt - xy * xt)


@inlined
def _sum_products(
    sums: np.ndarray,
    before: np.ndarray,
    after: np.ndarray,
    steepness: float32,
    strictness: float32,
    lines: np.ndarray,
) -> None:
    """Add up each cell's weighted means of the products of gradients: xx, xy, yy, xt and yt."""
    height, width = before.shape
    side, quarter = height // sums.shape[1], float32(0.25)
    xx, xy, yy, xt, yt = lines[0], lines[1], lines[2], lines[3], lines[4]
    across, down = lines[5], lines[6]
    for y in range(height):
        first, second = before[y], after[y]
        above, below = max(y - 1, 0), min(y + 1, height - 1)
        for x in range(width):
            down[x] = before[below, x] + after[below, x] - before[above, x] - after[above, x]
        for x in range(width - 2):
            across[x + 1] = first[x + 2] + second[x + 2] - first[x] - second[x]
        across[0] = first[1] + second[1] - first[0] - second[0]
        across[width - 1] = first[-1] + second[-1] - first[-2] - second[-2]
        for x in range(width):
            dx, dy, dt = quarter * across[x], quarter * down[x], first[x] - second[x]
            inverse_weight = float32(1) + steepness * (dx * dx + dy * dy) + strictness * dt * dt
            wx, wy = dx / inverse_weight, dy / inverse_weight
            xx[x] += wx * dx
            xy[x] += wx * dy
            yy[x] += wy * dy
            xt[x] += wx * dt
            yt[x] += wy * dt
        if y % side == side - 1:
            for product in range(5):
                add_blocks(sums[product, y // side], lines[product, :width])


@inlined
def _blur(blurred: np.ndarray, cells: np.ndarray, line: np.ndarray) -> None:
    """A 3×3 binomial blur."""
    rows, columns = cells.shape
    inner, right = line[1:], line[2:]
    for y in range(rows):
        above, row, below = cells[max(y - 1, 0)], cells[y], cells[min(y + 1, rows - 1)]
        for x in range(columns):
            inner[x] = above[x] + row[x] + row[x] + below[x]
        line[0], inner[columns] = inner[0], inner[columns - 1]
        for x in range(columns):
            blurred[y, x] = (line[x] + inner[x] + inner[x] + right[x]) / float32(16)


def _warped(image: np.ndarray, flow: np.ndarray) -> np.ndarray:
    """The image, moved along a coarser flow that is in frame pixels."""
    width, rows = image.shape[1], flow.shape[1]
    wide = cv2.resize(flow.reshape(2 * rows, -1), (width, 2 * rows)).reshape(2, rows, width)
    warped = np.empty_like(image)
    _resample(
        warped, image.ravel(), wide, np.empty((2, width), float32), np.empty(width, np.uint32)
    )
    return warped


@compiled
def _resample(
    warped: np.ndarray,
    pixels: np.ndarray,
    flow: np.ndarray,
    shares: np.ndarray,
    corners: np.ndarray,
) -> None:
    """Bilinear, and exact where some versions of OpenCV round. `flow` is as wide as the image."""
    (height, width), rows = warped.shape, flow.shape[1]
    scale, right, down = float32(height / rows / CELL), shares[0], shares[1]
    for y in range(height):
        upper, share = _within(float32((y + 0.5) * rows / height - 0.5), rows)
        for x in range(width):
            u = _lerp(flow[0, upper, x], flow[0, upper + 1, x], share)
            v = _lerp(flow[1, upper, x], flow[1, upper + 1, x], share)
            column, right[x] = _within(float32(x) - scale * u, width)
            row, down[x] = _within(float32(y) - scale * v, height)
            corners[x] = row * width + column
        for x in range(width):
            above, below = corners[x], corners[x] + np.uint32(width)
            top = _lerp(pixels[above], pixels[above + np.uint32(1)], right[x])
            bottom = _lerp(pixels[below], pixels[below + np.uint32(1)], right[x])
            warped[y, x] = _lerp(top, bottom, down[x])


@inlined
def _within(place: float32, length: int) -> tuple[np.int32, float32]:
    """The first of the two pixels to interpolate, and the second's share. NaN counts as 0."""
    place = clipped(place, float32(0), float32(length - 1))
    first = np.int32(clipped(place, float32(0), float32(length - 2)))
    return first, place - float32(first)


@inlined
def _lerp(first: float32, second: float32, share: float32) -> float32:
    return first + share * (second - first)
