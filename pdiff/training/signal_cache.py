"""Slow signals, such as RAFT's flow, worked out once and kept on disk across runs."""

import hashlib
import os
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock

from pdiff.console import progress
from pdiff.core.signal import Signal
from pdiff.files import replacing
from pdiff.network.network import Network
from pdiff.training.store import FrameStore, RowFile

_BATCH = 16


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("PDIFF_CACHE") or Path(home) / "pdiff")


def cached_signal(signal: Signal, network: Network, store: FrameStore) -> RowFile:
    """A signal's value for each of the store's rows. The first process to ask works it out."""
    path = cache_folder() / f"{signal.name}-{_key(signal, store)}.f16"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            # Under the lock, a partial file can only be what a killed run left.
            for stale in path.parent.glob(f".{path.name}.*"):
                stale.unlink()
            _compute(signal, network, store, path)
    return RowFile(path, signal.shape, np.float16)


def _key(signal: Signal, store: FrameStore) -> str:
    """Changes with the footage, its preparation, and the signal's options and fixed weights."""
    settings = [store.key, type(signal).__qualname__, signal.options.model_dump_json()]
    digest = hashlib.sha256(repr(settings).encode())
    for name, tensor in signal.state_dict(keep_vars=True).items():
        if not tensor.requires_grad:
            digest.update(name.encode() + tensor.cpu().numpy().tobytes())
    # A plugin under development changes its code, and not its name.
    digest.update(Path(type(signal).prepare.__code__.co_filename).read_bytes())
    return digest.hexdigest()[:24]


def _compute(signal: Signal, network: Network, store: FrameStore, path: Path) -> None:
    lead = signal.span - 1
    with (
        replacing(path) as scratch,
        scratch.open("wb") as file,
        progress(f"Caching {signal.name}", len(store)) as advance,
    ):
        for stretch in store.stretches():
            file.write(np.zeros((len(stretch[:lead]), *signal.shape), np.float16).tobytes())
            for start in stretch[lead::_BATCH]:
                rows = range(start - lead, min(start + _BATCH, stretch.stop))
                pixels = torch.from_numpy(store.pixels.read([rows.start], len(rows)))
                reel = network.reel(pixels, torch.from_numpy(store.rows["elapsed"][rows]))
                values = reel.track(signal, np.arange(lead, len(rows)))[lead:]
                file.write(values.half().cpu().numpy().tobytes())
                advance(len(values))
