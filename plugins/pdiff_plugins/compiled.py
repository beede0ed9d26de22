"""Loops that Numba compiles, for the built-ins that work on small pictures.

On a few thousand pixels, calling NumPy or torch costs more than the arithmetic does. Compiling
takes far longer if a loop allocates arrays or calls other loops, so Python does both.
"""

from typing import TypeVar

import numba
import numpy as np
from torch import Tensor

# NaN and infinity keep their meaning, so that a broken model is still noticed.
_SETTINGS = {"fastmath": {"reassoc", "contract", "arcp", "nsz"}, "error_model": "numpy"}

compiled = numba.njit(cache=True, **_SETTINGS)
"""For a function that Python calls. Its machine code is kept on disk until its own file changes."""
inlined = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_SETTINGS)
"""For a small function that only compiled code calls."""

Number = TypeVar("Number", float, np.float32)


@inlined
def clipped(value: Number, low: Number, high: Number) -> Number:
    """NaN becomes `low`."""
    value = value if value > low else low
    return value if value < high else high


@inlined
def greater(first: np.float32, second: np.float32) -> np.float32:
    """`max`, as a single vector instruction. A second value that is NaN stays so."""
    return first if first > second else second


def shrunk(frames: Tensor, factor: int) -> np.ndarray:
    """The mean of each square block of frames (N, C, H, W), which are bytes."""
    count, channels, height, width = frames.shape
    small = np.zeros((count, channels, height // factor, width // factor), np.float32)
    rows = frames.numpy(force=True).reshape(-1, width)
    _shrink_rows(
        small.reshape(-1, width // factor), np.ascontiguousarray(rows), np.zeros(width, np.float32)
    )
    return small


@compiled
def _shrink_rows(small: np.ndarray, rows: np.ndarray, line: np.ndarray) -> None:
    factor = len(rows) // len(small)
    for y in range(len(small)):
        for row in range(y * factor, (y + 1) * factor):
            for x in range(len(line)):
                line[x] += np.float32(rows[row, x])
        add_blocks(small[y], line)


@inlined
def add_blocks(means: np.ndarray, line: np.ndarray) -> None:
    """Add the means of square blocks, given the sums of their columns. Those are then zeroed."""
    side = len(line) // len(means)
    share = np.float32(1 / (side * side))
    # A stride that is a constant is several times quicker.
    if side == 2:
        for x in range(len(means)):
            means[x] += share * (line[2 * x] + line[2 * x + 1])
    elif side == 4:
        for x in range(len(means)):
            means[x] += share * (line[4 * x] + line[4 * x + 1] + line[4 * x + 2] + line[4 * x + 3])
    else:
        for x in range(len(line)):
            means[x // side] += share * line[x]
    for x in range(len(line)):
        line[x] = 0
