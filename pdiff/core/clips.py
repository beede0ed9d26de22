"""A batch of clips: their frames, their signals and their random numbers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from pdiff.core.ops import Corners, crop
from pdiff.core.signals import Signal, Window, to_float

_BANK_OFFSETS = 1_000_003
_FRAME_STRIDE = 618_041
_DRAW_STRIDE = 414_217


class Random(ABC):
    """Draws for a batch of clips. The first axis of each result is the clip."""

    @abstractmethod
    def normal(self, *shape: int) -> Tensor:
        """Standard normal values of shape (clips, *shape)."""

    def uniform(self, *shape: int) -> Tensor:
        """Values in [0, 1) of shape (clips, *shape)."""
        return torch.special.ndtr(self.normal(*shape)).clamp(max=1 - 2**-24)

    def integers(self, below: int, *shape: int) -> Tensor:
        """Values in range(below) of shape (clips, *shape)."""
        return (self.uniform(*shape) * below).long().clamp(max=below - 1)


class TrainingRandom(Random):
    """Fresh draws from (seed, step, index in the global batch)."""

    def __init__(self, seed: int, step: int, indices: Sequence[int], device: torch.device) -> None:
        states = [np.random.SeedSequence([seed, step, i]).generate_state(1) for i in indices]
        self._generators = [torch.Generator(device).manual_seed(int(s[0])) for s in states]
        self._device = device

    def normal(self, *shape: int) -> Tensor:
        draws = [torch.randn(shape, generator=g, device=self._device) for g in self._generators]
        return torch.stack(draws)


class ScoringRandom(Random):
    """Draws from (seed, frame, position), the same on every device.

    Each is a slice of one bank of noise, which is far cheaper than a generator for each frame.
    """

    def __init__(self, seed: int, frames: Tensor) -> None:
        self._seed = seed
        self._offsets = frames * _FRAME_STRIDE

    def normal(self, *shape: int) -> Tensor:
        count = math.prod(shape)
        self._offsets = (self._offsets + _DRAW_STRIDE) % _BANK_OFFSETS
        bank = _bank(self._seed, count, self._offsets.device)
        return bank.unfold(0, count, 1).index_select(0, self._offsets).view(-1, *shape)


@lru_cache(maxsize=16)
def _bank(seed: int, count: int, device: torch.device) -> Tensor:
    values = np.random.default_rng(seed).standard_normal(_BANK_OFFSETS + count, dtype=np.float32)
    return torch.from_numpy(values).to(device)


@dataclass
class Track:
    """A signal's value for each frame of a reel, where `known`."""

    values: Tensor
    known: np.ndarray


@dataclass
class FrameBuffer:
    """Prepared frames laid end to end. Overlapping clips share them, and their signals."""

    pixels: Tensor
    """(F, C, H, W), as bytes."""
    elapsed: Tensor
    cameras: Tensor
    backgrounds: Tensor
    tracks: dict[Signal, Track] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.pixels)

    def track(self, signal: Signal, rows: np.ndarray) -> Tensor:
        """A signal for every frame, worked out for at least the given ones."""
        if signal not in self.tracks:
            values = torch.empty(len(self), *signal.shape, device=self.pixels.device)
            self.tracks[signal] = Track(values, np.zeros(len(self), bool))
        track = self.tracks[signal]
        if len(missing := np.unique(rows[~track.known[rows]])):
            track.values.index_copy_(0, self.index(missing), self._prepare(signal, missing))
            track.known[missing] = True
        return track.values

    def index(self, rows: np.ndarray) -> Tensor:
        return torch.from_numpy(rows).to(self.pixels.device, non_blocking=True)

    def take(self, values: Tensor, rows: np.ndarray) -> Tensor:
        """`values[rows]`, by the quicker route."""
        return values.index_select(0, self.index(rows.ravel())).unflatten(0, rows.shape)

    def continuing(self, earlier: "FrameBuffer", count: int) -> "FrameBuffer":
        """This reel after the last `count` frames of an earlier one, whose signals are kept."""
        tracks = {}
        for signal, old in earlier.tracks.items():
            known = np.concatenate([old.known[-count:], np.zeros(len(self), bool)])
            tracks[signal] = Track(old.values.new_empty(len(known), *signal.shape), known)
            tracks[signal].values[: -len(self)] = old.values[-count:]
        return replace(
            self,
            pixels=torch.cat([earlier.pixels[-count:], self.pixels]),
            elapsed=torch.cat([earlier.elapsed[-count:], self.elapsed]),
            cameras=torch.cat([earlier.cameras[-count:], self.cameras]),
            tracks=tracks,
        )

    def _prepare(self, signal: Signal, rows: np.ndarray) -> Tensor:
        runs = rows[:, None] + np.arange(1 - signal.span, 1)
        distinct, within = np.unique(runs, return_inverse=True)
        window = Window(
            self.take(self.pixels, distinct),
            self.index(within),
            self.take(self.elapsed, runs),
            self.take(self.cameras, rows),
            self.backgrounds,
        )
        with torch.no_grad(), torch.autocast(self.pixels.device.type, enabled=False):
            values = signal.prepare(window)
        signal.require_shape(values, (len(rows), *signal.shape))
        return values.float()


@dataclass
class Clips:
    """B clips, each `history` frames and then a target frame."""

    buffer: FrameBuffer
    ends: np.ndarray
    """Each clip's target frame, as a row of the reel."""
    history: int
    random: Random

    def __len__(self) -> int:
        return len(self.ends)

    @property
    def cameras(self) -> Tensor:
        """(B,): each clip's camera, judged by its history."""
        return self.buffer.take(self.buffer.cameras, self.ends - 1)

    def frames(self, steps: slice = slice(None)) -> Tensor:
        """(B, steps, C, H, W) in [-1, 1]. The last step is the target frame."""
        return to_float(self.buffer.take(self.buffer.pixels, self._rows(1, 1, steps)))

    def latest(self, signal: Signal, count: int = 1) -> Tensor:
        """(B, count, K, h, w): a signal's newest values, the last of which sees the target."""
        return self._read(signal, self._rows(signal.span, 1, slice(-count, None)))

    def past(self, signal: Signal, steps: slice = slice(None)) -> Tensor:
        """(B, steps, K, h, w): a signal over the history, oldest first."""
        return self._read(signal, self._rows(signal.span, 0, steps))

    def past_elapsed(self, signal: Signal, steps: slice = slice(None)) -> Tensor:
        """(B, steps): the working periods that led up to each step of `past`."""
        return self.buffer.take(self.buffer.elapsed, self._rows(signal.span, 0, steps))

    def past_patches(self, signal: Signal, steps: slice, corners: Corners, size: int) -> Tensor:
        """(N, steps, K, p, p): patches of `past`. Corners and size are in frame pixels."""
        rows, cell = self._rows(signal.span, 0, steps), signal.cell
        top, left = corners.top[:, None] // cell, corners.left[:, None] // cell
        within = Corners(self.buffer.index(rows)[corners.clip], top, left)
        if signal.is_frames:
            return to_float(crop(self.buffer.pixels, within, size))
        return crop(self.buffer.track(signal, rows), within, size // cell)

    def _rows(self, span: int, stop: int, steps: slice) -> np.ndarray:
        return self.ends[:, None] + np.arange(span - 1 - self.history, stop)[steps]

    def _read(self, signal: Signal, rows: np.ndarray) -> Tensor:
        if signal.is_frames:
            return to_float(self.buffer.take(self.buffer.pixels, rows))
        return self.buffer.take(self.buffer.track(signal, rows), rows)
