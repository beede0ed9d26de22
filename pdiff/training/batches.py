"""Drawing training clips. A step's clips depend on the seed and the step alone."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pdiff.core.clips import Clips, Track
from pdiff.core.randomness import TrainingRandom
from pdiff.core.signal import Signal
from pdiff.network.network import Network
from pdiff.training.store import FrameStore, RowFile


class Loaded(NamedTuple):
    """Some of one step's clips, as read from disk."""

    step: int
    indices: Sequence[int]
    """Their places in the global batch."""
    pixels: Tensor
    elapsed: Tensor
    signals: dict[Signal, Tensor]


class ClipSource:
    def __init__(self, network: Network, store: FrameStore, ends: np.ndarray, seed: int) -> None:
        self._network, self._store, self._ends, self._seed = network, store, ends, seed
        self._history, settings = network.setup.history, network.recipe.train
        self.cached: dict[Signal, RowFile] = {}
        # The root keeps small, distant movement from being drowned by large.
        activity = np.sqrt(store.rows["activity"][ends], dtype=float) + 1e-9
        bias = settings.motion_bias
        self._cumulative = np.cumsum(bias * activity / activity.sum() + (1 - bias) / len(ends))

    def __len__(self) -> int:
        return len(self._ends)

    def seed_of(self, step: int, process: int) -> int:
        return int(np.random.SeedSequence([self._seed, step, process, 1]).generate_state(1)[0])

    def load(self, step: int, indices: Sequence[int]) -> Loaded:
        """Read clips from disk. This is safe on another thread."""
        draws = np.random.default_rng([self._seed, step]).random(max(indices) + 1)[list(indices)]
        return self.read(draws, step, indices)

    def read(self, draws: np.ndarray, step: int, indices: Sequence[int]) -> Loaded:
        """The clips that lie so far, from 0 to 1, through the weighted footage."""
        chosen = np.searchsorted(self._cumulative, draws * self._cumulative[-1])
        starts, length = (self._ends[chosen] - self._history).tolist(), self._history + 1
        elapsed = self._store.rows["elapsed"][np.add.outer(starts, np.arange(length)).ravel()]
        pixels = self._tensor(self._store.pixels.read(starts, length))
        signals = {s: self._tensor(file.read(starts, length)) for s, file in self.cached.items()}
        return Loaded(step, indices, pixels, torch.from_numpy(elapsed), signals)

    def clips(self, loaded: Loaded) -> Clips:
        reel = self._network.reel(loaded.pixels, loaded.elapsed)
        device = reel.pixels.device
        for signal, values in loaded.signals.items():
            on_device = values.to(device, non_blocking=True).float()
            reel.tracks[signal] = Track(on_device, np.ones(len(reel), bool))
        ends = np.arange(self._history, len(reel), self._history + 1)
        random = TrainingRandom(self._seed, loaded.step, loaded.indices, device)
        return Clips(reel, ends, self._history, random)

    def sample(self, count: int, step: int = 0) -> Clips:
        return self.clips(self.load(step, range(count)))

    def _tensor(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor.pin_memory() if self._network.cameras.watched.is_cuda else tensor


class Sample(Sequence[Clips]):
    """Batches of clips for parts to measure, in order. Each is read when it is asked for."""

    _CLIPS, _MOST_BATCHES = 16, 192

    def __init__(self, source: ClipSource) -> None:
        self._source = source
        count = min(len(source) // self._CLIPS + 1, self._MOST_BATCHES)
        self._draws = np.linspace(0, 1, count * self._CLIPS, endpoint=False).reshape(count, -1)

    def __len__(self) -> int:
        return len(self._draws)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        return self._source.clips(self._source.read(self._draws[index], 0, range(self._CLIPS)))
