"""Finding the cameras in the training footage, and what each one's empty scene looks like."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pdiff.network.cameras import outlines
from pdiff.recipes.schema import FootageSettings
from pdiff.training.clocks import find_clocks
from pdiff.training.store import FrameStore

_SAME_CAMERA = 0.6
"""The least correlation between the outlines of two stretches from one camera."""
_FRAMES_FOR_A_GLANCE, _FRAMES_FOR_A_BACKGROUND = 5, 101


class Survey(NamedTuple):
    cameras: list[int]
    """The camera of each of the store's stretches."""
    backgrounds: Tensor
    watched: Tensor


def survey(store: FrameStore, settings: FootageSettings) -> Survey:
    stretches = store.stretches()
    cameras = _group(store, stretches, settings.cameras)
    backgrounds, watched = [], []
    for camera in range(max(cameras) + 1):
        own = [stretch for stretch, c in zip(stretches, cameras, strict=True) if c == camera]
        backgrounds.append(_median_frame(store, own, _FRAMES_FOR_A_BACKGROUND))
        clocks = np.zeros(store.pixels.shape[:2], bool)
        if settings.ignore_clocks:
            clocks = find_clocks(store, own, backgrounds[-1].permute(1, 2, 0).numpy())
        watched.append(torch.from_numpy(~clocks))
    return Survey(cameras, torch.stack(backgrounds), torch.stack(watched))


def _group(store: FrameStore, stretches: Sequence[range], most: int) -> list[int]:
    if most == 1:
        return [0] * len(stretches)
    leaders: list[Tensor] = []
    cameras = []
    for stretch in stretches:
        outline = outlines(_median_frame(store, [stretch], _FRAMES_FOR_A_GLANCE)[None])[0]
        likeness = [float(leader @ outline) for leader in leaders]
        is_new = max(likeness, default=0) < _SAME_CAMERA and bool(outline.any())
        if not leaders or (is_new and len(leaders) < most):
            leaders.append(outline)
            likeness.append(np.inf)
        cameras.append(int(np.argmax(likeness)))
    return cameras


def _median_frame(store: FrameStore, runs: Sequence[range], count: int) -> Tensor:
    rows = np.concatenate([np.arange(run.start, run.stop) for run in runs])
    chosen = rows[np.linspace(0, len(rows) - 1, count).astype(int)]
    return torch.from_numpy(store.pixels.read(chosen.tolist())).median(0).values.permute(2, 0, 1)
