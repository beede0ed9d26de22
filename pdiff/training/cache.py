"""Slow signals, such as RAFT's flow, worked out once and kept on disk across runs."""

import hashlib
import inspect
import math
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock

from pdiff.console import progress
from pdiff.core.signals import Signal
from pdiff.files import replacing
from pdiff.model.ensemble import Ensemble
from pdiff.training.data import FrameStore, RowFile

_BATCH = 16
_QUICK_SECONDS = 0.1


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("PDIFF_CACHE") or Path(home) / "pdiff")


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
        value, seconds_a_frame = _trial(signal, ensemble, store)
        files[signal] = _Repeated(value)
        seconds += 0 if _path(signal, ensemble, store).exists() else seconds_a_frame
    try:
        yield seconds
    finally:
        for signal in signals:
            del files[signal]


def _trial(signal: Signal, ensemble: Ensemble, store: FrameStore) -> tuple[np.ndarray, float]:
    """The first call pays for start-up. A quick signal is then timed on a whole batch."""
    stretch, seconds = max(store.segments(), key=len), math.inf
    for _ in range(3):
        count = _BATCH if seconds < _QUICK_SECONDS else 1
        started = time.monotonic()
        values = _values(signal, ensemble, store, stretch[: signal.span - 1 + count])
        seconds = min(seconds, (time.monotonic() - started) / len(values))
    return values[0], seconds


class _Repeated(RowFile):
    def __init__(self, row: np.ndarray) -> None:
        self._row = row

    def read(self, starts: Sequence[int], count: int = 1) -> np.ndarray:
        return np.repeat(self._row[None], len(starts) * count, axis=0)


def _path(signal: Signal, ensemble: Ensemble, store: FrameStore) -> Path:
    """Changes with the footage, its preparation, and the signal's options, weights and code."""
    settings = [store.key, type(signal).__qualname__, signal.options.model_dump_json()]
    digest = hashlib.sha256(repr([*settings, signal.shape]).encode())
    for tensor in [ensemble.cameras.backgrounds, *signal.state_dict(keep_vars=True).values()]:
        if not tensor.requires_grad:
            digest.update(tensor.cpu().flatten().view(torch.uint8).numpy().tobytes())
    # A plugin under development changes its code, and not its name.
    ancestry = type(signal).__mro__
    for ancestor in ancestry[: ancestry.index(Signal)]:
        if file := getattr(inspect.getmodule(ancestor), "__file__", None):
            digest.update(Path(file).read_bytes())
    return cache_folder() / f"{signal.name}-{digest.hexdigest()[:24]}.f16"


def _fill(signal: Signal, ensemble: Ensemble, store: FrameStore, path: Path) -> None:
    lead = signal.span - 1
    with (
        replacing(path) as scratch,
        scratch.open("wb") as file,
        progress(f"Caching {signal.name}", len(store)) as advance,
    ):
        for stretch in store.segments():
            file.write(np.zeros((len(stretch[:lead]), *signal.shape), np.float16).tobytes())
            advance(len(stretch[:lead]))
            for start in stretch[lead::_BATCH]:
                rows = range(start - lead, min(start + _BATCH, stretch.stop))
                file.write(_values(signal, ensemble, store, rows).tobytes())
                advance(len(rows) - lead)


def _values(signal: Signal, ensemble: Ensemble, store: FrameStore, rows: range) -> np.ndarray:
    """The signal at each of the rows that has a whole span among them."""
    lead = signal.span - 1
    pixels = torch.from_numpy(store.pixels.read([rows.start], len(rows)))
    buffer = ensemble.buffer(pixels, torch.from_numpy(store.rows["elapsed"][rows]))
    return buffer.track(signal, np.arange(lead, len(rows)))[lead:].half().cpu().numpy()
