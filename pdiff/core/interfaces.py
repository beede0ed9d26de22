"""The interfaces that a model is composed from."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from pdiff.core.clips import Clips, Random
from pdiff.core.ops import Corners, Places
from pdiff.core.registry import blaming, registry
from pdiff.core.signals import Part, Setup, Signal, evaluating
from pdiff.errors import PluginError, RecipeError


class Patches(NamedTuple):
    """What a condition's per-patch stage sees."""

    values: Tensor
    """(N, steps, K, p, p): what `prepare` gave over the history, oldest first."""
    elapsed: Tensor
    """(N, steps): the working periods that led up to each step."""
    places: Places
    scored: bool = False
    """Whether the score uses this condition's `residual`."""


class Guidance(NamedTuple):
    """What a condition gives for N patches. Any field may be left out."""

    channels: Tensor | None = None
    """(N, K, p, p), joined to the denoiser's input."""
    skips: tuple[Tensor, ...] = ()
    """Feature maps (N, K, h, w), added to the denoiser's skips."""
    embedding: Tensor | None = None
    """(N, D), added to the noise level's embedding."""
    loss: Tensor | None = None
    """A mean over patches, added to the training loss."""
    residual: Tensor | None = None
    """(N, K, p, p), whose square is an error map under the condition's name in the recipe."""


@dataclass(frozen=True)
class Declaration:
    """The sizes of a condition's guidance, from which a denoiser sizes itself."""

    channels: int = 0
    skips: tuple[tuple[int, ...], ...] = ()
    """The (K, h, w) of each."""
    embedding: int = 0

    @classmethod
    def of(cls, guidance: Guidance) -> "Declaration":
        return cls(
            0 if guidance.channels is None else guidance.channels.shape[1],
            tuple(tuple(skip.shape[1:]) for skip in guidance.skips),
            0 if guidance.embedding is None else guidance.embedding.shape[1],
        )


class Condition(Signal):
    """Turns a clip's history, never its target frame, into guidance.

    Override `prepare` (whole frames, no gradients), `forward` (patches, learned), or both.
    """

    kind = "condition"
    steps: slice = slice(None)
    """Which of the history's values `forward` gets."""
    has_error_map: bool = False
    """Whether `forward` gives a `residual` when asked."""

    def forward(self, patches: Patches) -> Guidance:
        """Default: every step's values, as input channels."""
        return Guidance(channels=patches.values.flatten(1, 2))

    @cached_property
    def declaration(self) -> Declaration:
        """What `forward` gives. Override it if a trial on blank patches won't do."""
        patches = self._blank_patches()
        with blaming(self, "On blank frames,"), evaluating(self):
            return Declaration.of(self(patches))

    def guide(self, clips: Clips, corners: Corners | None, *, scored: bool = False) -> Guidance:
        """Run both stages on patches whose corners are in frame pixels, or on whole frames."""
        elapsed = clips.past_elapsed(self, self.steps)
        if corners is None:
            origin = torch.zeros_like(clips.cameras)
            values, places = clips.past(self, self.steps), Places(clips.cameras, origin, origin)
        else:
            values = clips.past_patches(self, self.steps, corners)
            places = Places(clips.cameras[corners.clip], corners.top, corners.left)
            elapsed = elapsed[corners.clip]
        with blaming(self):
            guidance: Guidance = self(Patches(values, elapsed, places, scored))
        self._check(guidance, len(values))
        if self.is_inspected:
            self._record_guidance(clips, guidance, places)
        return guidance

    def _record_guidance(self, clips: Clips, guidance: Guidance, places: Places) -> None:
        if self.steps != slice(0, 0):
            self.record("input", clips.past(self, self.steps)[0])
        if guidance.channels is not None:
            self.record("channels", guidance.channels, places)
        if guidance.embedding is not None:
            self.record("embedding", guidance.embedding)
        for index, skip in enumerate(guidance.skips):
            self.record(f"skips.{index}", skip)

    def _check(self, guidance: Guidance, count: int) -> None:
        tensors = [guidance.channels, guidance.embedding, *guidance.skips]
        counts = {len(tensor) for tensor in tensors if tensor is not None}
        if Declaration.of(guidance) != self.declaration or counts - {count}:
            raise PluginError(
                f"For {count} patches, {registry().describe(self)} gave "
                f"{Declaration.of(guidance)} for {sorted(counts)}, but declared {self.declaration}."
            )

    def _blank_patches(self) -> Patches:
        setup = self.setup
        if self.span > setup.history:
            raise RecipeError(f"'{self.name}' needs footage.history of {self.span} or more")
        self.require_fit()
        channels, height, width = self.shape
        if setup.patch:
            height = width = self.patch_size()
        count = len(range(setup.history - self.span + 1)[self.steps])
        origin = torch.zeros(2, dtype=torch.long)
        values = torch.zeros(2, count, channels, height, width)
        return Patches(values, torch.ones(2, count), Places(origin, origin, origin))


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
    """The sizes of a denoiser's inputs: the target's patches and the conditions' guidance."""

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
    suits_training: bool = True
    """Whether it gives every clip the same number of patches."""
    suits_scoring: bool = True
    """Whether it never gives a corner twice."""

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
        """An estimate or an observation in the units that errors are measured in.

        It may be on another grid that spans the frame, as decoded latents are.
        """
        return values

    def reference(self, clips: Clips, observed: Tensor) -> Tensor:
        """What a `comparable` estimate is compared with. Default: the observation, likewise."""
        return self.comparable(observed)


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
        """At least the wanted errors: maps (B, h, w) that span the frame, or scalars (B,)."""

    def observed(self, clips: Clips) -> Tensor | None:
        """(B, K, h, w): what the errors are about, such as flow. It tells incidents apart."""
        return None

    def pictures(self, clips: Clips) -> dict[str, Tensor]:
        """Images (B, K, h, w) that show a tracker how training is going."""
        errors = self.errors(clips, self.maps)
        return {name: error[:, None] for name, error in errors.items() if error.ndim == 3}


Shape = tuple[int, ...]


class Intake(nn.Module):
    """Feeds the conditions' guidance into a denoiser's input, embedding and skips.

    Features that mirror the denoiser's skips are added one to one. Any other is added to every
    skip of the nearest size, through a 1×1 convolution where widths differ.
    """

    def __init__(self, wiring: Wiring, embedding: int, skips: Sequence[Shape]) -> None:
        """`embedding` is the denoiser's embedding width, and `skips` its skips' (K, h, w)."""
        super().__init__()
        self.channels = wiring.channels + sum(d.channels for d in wiring.declarations)
        self.projections = nn.ModuleList(
            nn.Identity() if d.embedding in (0, embedding) else nn.Linear(d.embedding, embedding)
            for d in wiring.declarations
        )
        self.adapters = nn.ModuleList()
        self._routes: list[tuple[int, int, int]] = []
        for condition, declaration in enumerate(wiring.declarations):
            for feature, skip in _pairs(declaration.skips, tuple(skips)):
                widths = declaration.skips[feature][0], skips[skip][0]
                same = widths[0] == widths[1]
                self.adapters.append(nn.Identity() if same else nn.Conv2d(*widths, 1))
                self._routes.append((condition, feature, skip))

    def input(self, noisy: Tensor, guidance: Sequence[Guidance]) -> Tensor:
        """The conditions' channels, then the noisy patch."""
        given = [_resized(g.channels, noisy) for g in guidance if g.channels is not None]
        return torch.cat([*given, noisy], dim=1)

    def embedding(self, own: Tensor, guidance: Sequence[Guidance]) -> Tensor:
        for project, given in zip(self.projections, guidance, strict=True):
            if given.embedding is not None:
                own = own + project(given.embedding)
        return own

    def skips(self, own: Sequence[Tensor], guidance: Sequence[Guidance]) -> list[Tensor]:
        skips = list(own)
        for adapt, (condition, feature, skip) in zip(self.adapters, self._routes, strict=True):
            added = adapt(guidance[condition].skips[feature])
            skips[skip] = skips[skip] + _resized(added, skips[skip])
        return skips


def _pairs(features: tuple[Shape, ...], skips: tuple[Shape, ...]) -> list[tuple[int, int]]:
    mirrored = len(skips) if features[: len(skips)] == skips else 0
    pairs = [(index, index) for index in range(mirrored)]
    for feature in range(mirrored, len(features)):
        gaps = [abs(skip[1] - features[feature][1]) for skip in skips]
        pairs += [(feature, skip) for skip, gap in enumerate(gaps) if gap == min(gaps)]
    return pairs


def _resized(values: Tensor, like: Tensor) -> Tensor:
    if values.shape[2:] == like.shape[2:]:
        return values
    mode = "area" if values.shape[2] > like.shape[2] else "nearest"
    return functional.interpolate(values, size=like.shape[2:], mode=mode)
