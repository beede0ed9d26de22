"""Signals that training reads from disk.

Slow ones, such as RAFT's flow, are kept across runs. Sequential ones, such as a running background,
are computed in the footage's order, as a stream would, and are kept beside the decoded frames.
"""

import hashlib
import inspect
import math
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from pdiff.console import progress
from pdiff.core.clips import FrameBuffer, Run, StreamState
from pdiff.core.registry import LOADED_SOURCE
from pdiff.core.signals import Signal, parts_in
from pdiff.files import cache_folder, replacing
from pdiff.model.ensemble import Ensemble
from pdiff.model.hardware import autocast, fewer_threads, pick_precision
from pdiff.training.data import FrameStore, RowFile

_BATCH = 16
_QUICK_SECONDS = 0.1
_TOKENS: WeakKeyDictionary[type, bytes] = WeakKeyDictionary()


def cached_signal(signal: Signal, ensemble: Ensemble, store: FrameStore) -> RowFile:
    """A signal's value for each of the store's rows. The first process to ask works it out."""
    path = _path(signal, ensemble, store)
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            # Under the lock, a partial file can only be what a killed run left.
            for stale in path.parent.glob(f".{path.name}.*"):
                stale.unlink()
            _fill(signal, ensemble, store, path)
    return RowFile(path, signal.shape, np.float16)


@contextmanager
def stand_ins(
    signals: Sequence[Signal], ensemble: Ensemble, store: FrameStore, files: dict[Signal, RowFile]
) -> Iterator[float]:
    """Let one frame's value stand for each signal's cache in `files`, so that steps can be timed.

    Yields the seconds a frame that filling those not yet on disk would take.
    """
    seconds = 0.0
    for signal in signals:
        if _path(signal, ensemble, store).exists():
            files[signal] = cached_signal(signal, ensemble, store)
        else:
            value, seconds_a_frame = _trial(signal, ensemble, store)
            files[signal] = _Repeated(value)
            seconds += seconds_a_frame
    try:
        yield seconds
    finally:
        for signal in signals:
            del files[signal]


def _trial(signal: Signal, ensemble: Ensemble, store: FrameStore) -> tuple[np.ndarray, float]:
    """The first call pays for start-up. A quick signal is then timed on a whole batch."""
    segment, seconds = max(store.segments(), key=len), math.inf
    for _ in range(3):
        count = _BATCH if seconds < _QUICK_SECONDS else 1
        started = time.monotonic()
        buffer = _buffer(ensemble, store, segment[: signal.span - 1 + count], StreamState())
        values = _values(signal, ensemble, buffer, signal.span - 1)
        seconds = min(seconds, (time.monotonic() - started) / len(values))
    return values[0], seconds


class _Repeated(RowFile):
    def __init__(self, row: np.ndarray) -> None:
        self._row = row

    def read(self, starts: Sequence[int], count: int = 1) -> np.ndarray:
        return np.repeat(self._row[None], len(starts) * count, axis=0)


def _path(signal: Signal, ensemble: Ensemble, store: FrameStore) -> Path:
    """Changes with the footage, its preprocessing, and the signal's options, weights and code."""
    settings = [store.key, type(signal).__qualname__, signal.options.model_dump_json()]
    digest = hashlib.sha256(repr([*settings, signal.shape, signal.setup.settle_seconds]).encode())
    for tensor in [ensemble.scene.backgrounds, *signal.state_dict(keep_vars=True).values()]:
        if not tensor.requires_grad:
            digest.update(tensor.cpu().flatten().view(torch.uint8).numpy().tobytes())
    # A plugin under development changes its code, and not its name.
    classes = [ancestor for part in parts_in(signal) for ancestor in type(part).__mro__]
    is_lasting = signal.cached
    for ancestor in dict.fromkeys(c for c in classes if c not in Signal.__mro__):
        module = inspect.getmodule(ancestor)
        file = getattr(module, "__file__", None)
        if file and getattr(module, ancestor.__name__, None) is ancestor:
            digest.update(getattr(module, LOADED_SOURCE, None) or Path(file).read_bytes())
        else:
            # No file holds the code of a notebook's class, or of one that has been reloaded since.
            digest.update(_TOKENS.setdefault(ancestor, os.urandom(16)))
            is_lasting = False
    folder = cache_folder() if is_lasting else store.folder
    return folder / f"{signal.name}-{digest.hexdigest()[:24]}.f16"


def _fill(signal: Signal, ensemble: Ensemble, store: FrameStore, path: Path) -> None:
    inner: dict[Signal, RowFile] = {}

    def load(rows: range, other: Signal) -> Tensor | None:
        """A sequential signal that this one reads is computed once, for all that read it."""
        if other is signal or not other.is_sequential:
            return None
        if other not in inner:
            inner[other] = cached_signal(other, ensemble, store)
        values = inner[other].read([rows.start], len(rows))
        return torch.from_numpy(values).to(ensemble.device).float()

    with (
        replacing(path) as scratch,
        scratch.open("wb") as file,
        progress(f"Caching {signal.name}", len(store)) as advance,
    ):
        for segment in store.segments():
            state, earlier = StreamState(), list[FrameBuffer]()
            for start in segment[::_BATCH]:
                rows = range(start, min(start + _BATCH, segment.stop))
                buffer = FrameBuffer.join([*earlier, _buffer(ensemble, store, rows, state)])
                buffer.features = {s: f for s, f in buffer.features.items() if s is signal}
                buffer.load = partial(load, range(rows.stop - len(buffer), rows.stop))
                file.write(_values(signal, ensemble, buffer, len(buffer) - len(rows)).tobytes())
                earlier = [buffer.tail(buffer.runs[0], signal.span)]
                advance(len(rows))


def _buffer(ensemble: Ensemble, store: FrameStore, rows: range, state: StreamState) -> FrameBuffer:
    pixels = torch.from_numpy(store.pixels.read([rows.start], len(rows)))
    return store.buffer(ensemble, np.array(rows), pixels, [Run(range(len(rows)), state)])


def _values(signal: Signal, ensemble: Ensemble, buffer: FrameBuffer, first: int) -> np.ndarray:
    """The signal from one row on, with zeros where too few frames come before."""
    rows = np.arange(max(first, signal.span - 1), len(buffer))
    values = np.zeros((len(buffer) - first, *signal.shape), np.float16)
    precision = pick_precision(ensemble.recipe.inference.precision, ensemble.device)
    if len(rows):
        with (
            fewer_threads(ensemble.recipe.inference.threads_an_operation),
            autocast(precision, ensemble.device),
        ):
            values[rows - first] = buffer.read(signal, rows).half().cpu().numpy()
    return values
