"""A batch of clips: their frames, their signals and their random numbers."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pdiff.core.ops import Corners, crop, to_float
from pdiff.core.registry import blaming
from pdiff.core.signals import GENERATED, Origin, Part, Signal, Window, evaluating

_BANK_OFFSETS = 1_000_003
_FRAME_STRIDE = 618_041
_DRAW_STRIDE = 414_217


class Random(ABC):
    """Random numbers for each clip, so that results don't depend on how clips are batched."""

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
        self._frames = frames
        self._draws = 0

    def normal(self, *shape: int) -> Tensor:
        count = math.prod(shape)
        self._draws += 1
        offsets = (self._frames * _FRAME_STRIDE + self._draws * _DRAW_STRIDE) % _BANK_OFFSETS
        bank = _bank(self._seed, count, offsets.device)
        return bank.unfold(0, count, 1).index_select(0, offsets).view(-1, *shape)


@lru_cache(maxsize=16)
def _bank(seed: int, count: int, device: torch.device) -> Tensor:
    values = np.random.default_rng(seed).standard_normal(_BANK_OFFSETS + count, dtype=np.float32)
    return torch.from_numpy(values).to(device)


class StreamState:
    """Each part's state for one stream, made when it is first asked for."""

    def __init__(self) -> None:
        self._states: dict[Part, Any] = {}

    def of(self, part: Part) -> Any:
        if part not in self._states:
            self._states[part] = part.initial_state()
        return self._states[part]

    def hand_over(self, successors: Mapping[Part, Part]) -> None:
        """Give each part's state to the one that takes its place."""
        self._states = {successors[part]: state for part, state in self._states.items()}


class Run(NamedTuple):
    """Consecutive rows of a buffer that hold consecutive frames of one stream."""

    rows: range
    state: StreamState


@dataclass
class CachedFeature:
    """A signal's value for each row of a buffer, where `known`."""

    values: Tensor
    known: np.ndarray
    is_reused: bool = False
    """Whether later clips will want these values too, so that a stream should keep them."""


@dataclass
class FrameBuffer:
    """Frames laid end to end. Overlapping clips share them, and the signals computed from them."""

    pixels: Tensor
    """(F, C, H, W), as bytes."""
    elapsed: Tensor
    cameras: Tensor
    times: np.ndarray
    backgrounds: Tensor
    runs: list[Run]
    aliases: Mapping[Signal, Signal] = field(default_factory=dict)
    """Signals that are equal to another, and so take its values."""
    features: dict[Signal, CachedFeature] = field(default_factory=dict)
    load: Callable[[Signal], Tensor | None] | None = None
    """In training, gives a signal's value for every row if that is kept on disk."""
    watched: Tensor | None = None
    origins: Sequence[Origin] = ()
    """One for each row, or none if the frames are generated."""
    # Models that share a signal may run on different threads.
    _locks: dict[Signal, threading.RLock] = field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return len(self.times)

    def origins_of(self, rows: np.ndarray) -> list[list[Origin]]:
        """For a table of rows."""
        origins = self.origins or [GENERATED] * len(self)
        return [[origins[row] for row in run] for run in rows.tolist()]

    def index(self, rows: np.ndarray) -> Tensor:
        index = torch.from_numpy(rows)
        return index if self.pixels.is_cpu else index.to(self.pixels.device, non_blocking=True)

    def take(self, values: Tensor, rows: np.ndarray) -> Tensor:
        """`values[rows]`, by the quicker route."""
        taken = values.index_select(0, self.index(rows.ravel()))
        return taken if rows.ndim == 1 else taken.view(*rows.shape, *values.shape[1:])

    def values(self, signal: Signal, rows: np.ndarray | None = None) -> Tensor:
        """A signal for every row, computed for the given ones. A sequential one needs none.

        `rows` has a line for each clip.
        """
        signal = self.aliases.get(signal, signal)
        with self._locks.setdefault(signal, threading.RLock()):
            feature = self._feature(signal)
            feature.is_reused |= signal.is_sequential or (
                rows is not None and rows.size > len(rows)
            )
            if signal.is_sequential:
                for run in self.runs:
                    self._advance(signal, feature, run)
            elif rows is not None and len(missing := rows[~feature.known[rows]]):
                missing = np.unique(missing)
                feature.values.index_copy_(0, self.index(missing), self._prepare(signal, missing))
                feature.known[missing] = True
        return feature.values

    def read(self, signal: Signal, rows: np.ndarray) -> Tensor:
        """(*rows.shape, K, h, w)."""
        if signal.is_frames:
            return to_float(self.take(self.pixels, rows))
        return self.take(self.values(signal, rows), rows)

    def tail(self, run: Run, count: int) -> "FrameBuffer":
        """A copy of a run's last frames and their signals, to continue its stream from."""
        kept = run.rows[-count:]
        rows = slice(kept.start, kept.stop)
        features = {
            signal: CachedFeature(feature.values[rows].clone(), feature.known[rows], True)
            for signal, feature in self.features.items()
            if feature.is_reused
        }
        return replace(
            self,
            pixels=self.pixels[rows].clone(),
            elapsed=self.elapsed[rows],
            cameras=self.cameras[rows],
            times=self.times[rows],
            origins=self.origins[rows],
            runs=[Run(range(len(kept)), run.state)],
            features=features,
        )

    @staticmethod
    def join(buffers: Sequence["FrameBuffer"]) -> "FrameBuffer":
        """Buffers of one run each, end to end. Neighbours from one stream become one run."""
        if len(buffers) == 1:
            return buffers[0]
        joined = replace(
            buffers[-1],
            pixels=torch.cat([buffer.pixels for buffer in buffers]),
            elapsed=torch.cat([buffer.elapsed for buffer in buffers]),
            cameras=torch.cat([buffer.cameras for buffer in buffers]),
            times=np.concatenate([buffer.times for buffer in buffers]),
            origins=[origin for buffer in buffers for origin in buffer.origins],
            runs=[],
            features={},
            load=None,
        )
        stop = 0
        for buffer in buffers:
            start, stop = stop, stop + len(buffer)
            for signal, feature in buffer.features.items():
                combined = joined._feature(signal)
                combined.values[start:stop] = feature.values
                combined.known[start:stop] = feature.known
                combined.is_reused = feature.is_reused
            state = buffer.runs[0].state
            if joined.runs and joined.runs[-1].state is state:
                start = joined.runs.pop().rows.start
            joined.runs.append(Run(range(start, stop), state))
        return joined

    def _feature(self, signal: Signal) -> CachedFeature:
        if signal not in self.features:
            values = self.load(signal) if self.load else None
            known = np.full(len(self), values is not None)
            if values is None:
                values = torch.empty(len(self), *signal.shape, device=self.pixels.device)
            self.features[signal] = CachedFeature(values, known)
        return self.features[signal]

    def _advance(self, signal: Signal, feature: CachedFeature, run: Run) -> None:
        """Give a sequential signal the frames of a run that it has not seen yet."""
        rows = np.arange(run.rows.start + signal.span - 1, run.rows.stop)
        rows = rows[~feature.known[rows]]
        if not len(rows):
            return
        due = rows
        if signal.fps is not None:
            # By the clock, so that the same frames are due however they are batched.
            period = np.floor(self.times * signal.fps + 1e-6)
            is_due = period[rows] != period[rows - 1]
            is_due[0] |= rows[0] == run.rows.start or not feature.known[rows[0] - 1]
            due = rows[is_due]
        if len(due):
            values = self._prepare(signal, due, run.state.of(signal))
            feature.values.index_copy_(0, self.index(due), values)
        if len(due) < len(rows):
            held = np.setdiff1d(rows, due)
            sources = np.append(rows[0] - 1, due)
            sources = sources[np.searchsorted(sources, held) - 1]
            feature.values.index_copy_(0, self.index(held), self.take(feature.values, sources))
        feature.known[rows] = True

    def _prepare(self, signal: Signal, rows: np.ndarray, state: Any = None) -> Tensor:
        def read(other: Signal) -> Tensor:
            if other.span > signal.span:
                raise ValueError(f"it reads '{other.name}', which has a longer span")
            return self.read(other, rows)

        runs = rows[:, None] + np.arange(1 - signal.span, 1)
        distinct = np.flatnonzero(np.bincount(runs.ravel()))
        window = Window(
            distinct=_resized(self.take(self.pixels, distinct), signal.input_size),
            runs=self.index(distinct.searchsorted(runs)),
            elapsed=self.take(self.elapsed, runs),
            cameras=self.take(self.cameras, rows),
            backgrounds=_resized(self.backgrounds, signal.input_size),
            times=self.times[rows].tolist(),
            state=state,
            read=read,
            origins=self.origins_of(runs),
        )
        with blaming(signal), evaluating(signal), _precision_of(signal, self.pixels.device):
            values = signal.prepare(window)
        signal.require_shape(values, (len(rows), *signal.shape))
        return values.float()


_RUN_PRECISION: ContextVar[torch.dtype | None] = ContextVar("precision", default=None)


@contextmanager
def _precision_of(signal: Signal, device: torch.device) -> Iterator[None]:
    """A signal in fp32 may read one in mixed precision, so the run's own is remembered."""
    dtype = _RUN_PRECISION.get()
    if torch.is_autocast_enabled(device.type):
        dtype = torch.get_autocast_dtype(device.type)
    if dtype is None:
        yield
        return
    token = _RUN_PRECISION.set(dtype)
    try:
        with torch.autocast(device.type, dtype, signal.mixed_precision):
            yield
    finally:
        _RUN_PRECISION.reset(token)


def _resized(pixels: Tensor, size: tuple[int, int] | None) -> Tensor:
    if size is None or pixels.shape[2:] == size:
        return pixels
    resized = functional.interpolate(pixels.float(), size, mode="bilinear", antialias=True)
    return resized.round_().byte()


@dataclass
class Clips:
    """B clips, each `history` frames and then a target frame."""

    buffer: FrameBuffer
    ends: np.ndarray
    """Each clip's target frame, as a row of the buffer."""
    history: int
    random: Random

    def __len__(self) -> int:
        return len(self.ends)

    @cached_property
    def cameras(self) -> Tensor:
        """(B,): each clip's camera, judged by its history."""
        return self.buffer.take(self.buffer.cameras, self.ends - 1)

    @property
    def backgrounds(self) -> Tensor:
        """(cameras, C, H, W), as bytes: each camera's background."""
        return self.buffer.backgrounds

    @property
    def watched(self) -> Tensor:
        """(cameras, H, W): false where the scene leaves pixels out of the score, as on a clock."""
        if self.buffer.watched is None:
            return torch.ones_like(self.backgrounds[:, 0], dtype=torch.bool)
        return self.buffer.watched

    @property
    def times(self) -> np.ndarray:
        """(B,): the time of each target frame, in seconds."""
        return self.buffer.times[self.ends]

    @property
    def origins(self) -> list[list[Origin]]:
        """For each clip, which frame of which video each of its frames is. The target is last."""
        return self.buffer.origins_of(self._rows(1, 1, slice(None)))

    def states(self, part: Part) -> list[Any]:
        """A part's state for each clip. One stream's clips share theirs, and come in order.

        Training draws clips at random, so there each has a new state.
        """
        runs = self.buffer.runs
        which = np.searchsorted([run.rows.stop for run in runs], self.ends, side="right")
        return [runs[index].state.of(part) for index in which]

    def frames(self, steps: slice = slice(None)) -> Tensor:
        """(B, steps, C, H, W) in [-1, 1]. The last step is the target frame."""
        return to_float(self.buffer.take(self.buffer.pixels, self._rows(1, 1, steps)))

    def latest(self, signal: Signal, count: int = 1) -> Tensor:
        """(B, count, K, h, w): a signal's newest values, the last of which sees the target."""
        return self.buffer.read(signal, self._rows(signal.span, 1, slice(-count, None)))

    def past(self, signal: Signal, steps: slice = slice(None)) -> Tensor:
        """(B, steps, K, h, w): a signal over the history, oldest first."""
        return self.buffer.read(signal, self._rows(signal.span, 0, steps))

    def past_elapsed(self, signal: Signal, steps: slice = slice(None)) -> Tensor:
        """(B, steps): the working periods that led up to each step of `past`."""
        return self.buffer.take(self.buffer.elapsed, self._rows(signal.span, 0, steps))

    def past_patches(self, signal: Signal, steps: slice, corners: Corners) -> Tensor:
        """(N, steps, K, p, p): patches of `past`, with corners in frame pixels."""
        rows = self._rows(signal.span, 0, steps)
        size = signal.patch_size()
        top = _to_grid(corners.top, signal.setup.height, signal.shape[1], size)
        left = _to_grid(corners.left, signal.setup.width, signal.shape[2], size)
        within = Corners(self.buffer.index(rows)[corners.clip], top[:, None], left[:, None])
        if signal.is_frames:
            return to_float(crop(self.buffer.pixels, within, size))
        return crop(self.buffer.values(signal, rows), within, size)

    def _rows(self, span: int, stop: int, steps: slice) -> np.ndarray:
        return self.ends[:, None] + np.arange(span - 1 - self.history, stop)[steps]


def _to_grid(starts: Tensor, pixels: int, cells: int, size: int) -> Tensor:
    """Where patches start on an axis of so many cells, given where they do in pixels."""
    if cells != pixels:
        starts = starts * cells // pixels
    return starts.clamp(max=cells - size)
