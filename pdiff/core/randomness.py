"""Random numbers that belong to a clip, so that results don't depend on how clips are batched."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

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
