"""The interfaces that a model is composed from, besides Condition."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from pdiff.core.clips import Clips
from pdiff.core.condition import Declaration, Guidance
from pdiff.core.part import Part, Setup
from pdiff.core.patches import Corners, Places
from pdiff.core.randomness import Random
from pdiff.core.signal import Signal


class Recall(NamedTuple):
    """What a memory gives back."""

    features: Tensor
    """(N, out_channels, h, w)."""
    loss: Tensor | None = None
    distance: Tensor | None = None
    """(N, h, w): how far each query is from what the memory holds."""


class Memory(Part):
    """Filters features through learned normal patterns, given each patch's place."""

    kind = "memory"

    def __init__(self, options: Any, setup: Setup, channels: int) -> None:
        super().__init__(options, setup)
        self.out_channels = channels
        self.register_forward_hook(_check_recall)

    @abstractmethod
    def forward(self, features: Tensor, places: Places) -> Recall:
        """`features` is (N, channels, h, w)."""


def _check_recall(memory: Any, given: tuple[Tensor, ...], recall: Recall) -> None:
    count, _, height, width = (given[0] if given else recall.features).shape
    memory.require_shape(recall.features, (count, memory.out_channels, height, width))


@dataclass(frozen=True)
class Wiring:
    """What a denoiser must fit: the target's patches and the conditions' declarations."""

    channels: int
    size: tuple[int, int]
    """A patch's height and width, in the target's own pixels."""
    declarations: tuple[Declaration, ...]


class Denoiser(Part):
    """Estimates from noisy patches, their noise levels and guidance."""

    kind = "denoiser"

    def __init__(self, options: Any, setup: Setup, wiring: Wiring) -> None:
        super().__init__(options, setup)
        self.wiring = wiring

    @abstractmethod
    def forward(self, noisy: Tensor, level: Tensor, guidance: Sequence[Guidance]) -> Tensor:
        """Gives the shape of `noisy`. `level` is (N,), and `guidance` has one per condition."""


Prediction = Literal["epsilon", "v_prediction", "sample"]
"""The noise, v, or the clean patch, in diffusers' words."""


class Schedule(Part):
    """How noise is added, and what the denoiser is asked to predict. All of it stays in fp32."""

    kind = "schedule"

    @property
    @abstractmethod
    def prediction(self) -> Prediction:
        """What the denoiser predicts."""

    @abstractmethod
    def draw(self, random: Random, count: int) -> Tensor:
        """(clips, count) noise levels to train at. Denoisers embed them as sinusoids."""

    @abstractmethod
    def signal_share(self, level: Tensor) -> Tensor:
        """ᾱ at each level: the share of a noisy patch's variance that is signal."""

    @abstractmethod
    def level_at(self, sigma: float) -> float:
        """The level whose ratio of noise to signal is nearest `sigma`."""

    def diffusers_config(self) -> dict[str, Any] | None:
        """The arguments that give a diffusers scheduler this schedule, if there are any."""
        return None

    def noisy(self, clean: Tensor, noise: Tensor, level: Tensor) -> Tensor:
        """MA-PDM Eq. 2."""
        signal, spread = self._scales(level)
        return torch.addcmul(spread * noise, signal, clean)

    def goal(self, clean: Tensor, noise: Tensor, level: Tensor) -> Tensor:
        """What a perfect denoiser gives."""
        if self.prediction == "v_prediction":
            signal, spread = self._scales(level)
            return signal * noise - spread * clean
        return noise if self.prediction == "epsilon" else clean

    def clean(self, noisy: Tensor, output: Tensor, level: Tensor) -> Tensor:
        """The clean patch that a denoiser's output implies."""
        signal, spread = self._scales(level)
        if self.prediction == "v_prediction":
            return (signal * noisy).addcmul_(spread, output, value=-1)
        return (noisy - spread * output) / signal if self.prediction == "epsilon" else output

    def _scales(self, level: Tensor) -> tuple[Tensor, Tensor]:
        share = self.signal_share(level).view(-1, 1, 1, 1)
        return share.sqrt(), (1 - share).sqrt()


Predict = Callable[[Tensor, float], Tensor]
"""The denoiser over whole frames, with its guidance bound: (noisy, level) to output."""


class Sampler(Part):
    """Uses a denoiser to estimate the observed target. It never sees patches."""

    kind = "sampler"

    def __init__(self, options: Any, setup: Setup, schedule: Schedule) -> None:
        super().__init__(options, setup)
        self.schedule = schedule

    @abstractmethod
    def sample(self, predict: Predict, observed: Tensor, random: Random) -> Tensor:
        """An estimate with the shape of `observed`, (B, K, h, w)."""


class Cropper(Part):
    """Chooses patch positions."""

    kind = "cropper"

    @abstractmethod
    def corners(self, activity: Tensor, size: int, random: Random) -> Corners:
        """Corners on the grid of `activity`, (B, h, w), in order of clip.

        For training, give each clip the same number. For scoring, give no corner twice.
        """


class ErrorMap(Part):
    """Compares an estimate with what was observed."""

    kind = "error"

    @abstractmethod
    def forward(self, estimate: Tensor, observed: Tensor) -> Tensor:
        """(B, h, w), not negative, from two of (B, K, h, w)."""


class Target(Signal):
    """What is diffused. By default it is what `prepare` gives at the target frame."""

    kind = "target"

    def observe(self, clips: Clips) -> Tensor:
        """(B, K, h, w), at about unit variance."""
        return clips.latest(self)[:, 0]

    def activity(self, observed: Tensor) -> Tensor:
        """(B, h, w): how much is going on at each place, for croppers."""
        squares = observed.square()
        return squares[:, 0] if squares.shape[1] == 1 else squares.mean(1)

    def comparable(self, values: Tensor) -> Tensor:
        """An estimate or an observation in the units that errors are measured in."""
        return values


class Model(Part):
    """Gives losses for training clips and error maps for any clips."""

    kind = "model"

    @property
    def maps(self) -> tuple[str, ...]:
        """The names of the error maps on offer."""
        return ("error",)

    def losses(self, clips: Clips) -> dict[str, Tensor]:
        """Weighted terms, each a mean over the clips. Training minimises their sum."""
        return {}

    @abstractmethod
    def errors(self, clips: Clips, wanted: Collection[str]) -> dict[str, Tensor]:
        """At least the wanted maps, each (B, h, w) and spanning the frame at any resolution."""

    def pictures(self, clips: Clips) -> dict[str, Tensor]:
        """Images (B, K, h, w) that show a tracker how training is going."""
        return {name: error[:, None] for name, error in self.errors(clips, self.maps).items()}
