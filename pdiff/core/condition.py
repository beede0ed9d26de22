"""The Condition interface: from a clip's history to guidance for a denoiser."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from pdiff.core.clips import Clips
from pdiff.core.patches import Corners, Places
from pdiff.core.registry import registry
from pdiff.core.signal import Signal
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
        training = self.training
        try:
            with torch.no_grad():
                return Declaration.of(self.eval()(self._blank_patches()))
        except RecipeError:
            raise
        except Exception as error:
            raise PluginError(
                f"On blank frames, {registry().describe(self)} failed with "
                f"{type(error).__name__}: {error}"
            ) from error
        finally:
            self.train(training)

    def guide(self, clips: Clips, corners: Corners | None, *, scored: bool = False) -> Guidance:
        """Run both stages on patches whose corners are in frame pixels, or on whole frames."""
        elapsed = clips.past_elapsed(self, self.steps)
        if corners is None:
            origin = torch.zeros_like(clips.cameras)
            values, places = clips.past(self, self.steps), Places(clips.cameras, origin, origin)
        else:
            values = clips.past_patches(self, self.steps, corners, self.setup.patch)
            places = Places(clips.cameras[corners.clip], corners.top, corners.left)
            elapsed = elapsed[corners.clip]
        guidance: Guidance = self(Patches(values, elapsed, places, scored))
        self._check(guidance, len(values))
        return guidance

    def _check(self, guidance: Guidance, count: int) -> None:
        tensors = [guidance.channels, guidance.embedding, *guidance.skips]
        counts = {len(tensor) for tensor in tensors if tensor is not None}
        if Declaration.of(guidance) != self.declaration or counts - {count}:
            raise PluginError(
                f"For {count} patches, {registry().describe(self)} gave "
                f"{Declaration.of(guidance)} for {sorted(counts)}, but declared {self.declaration}."
            )

    def _blank_patches(self) -> Patches:
        setup, (channels, height, width) = self.setup, self.shape
        if self.span > setup.history:
            raise RecipeError(f"'{self.name}' needs footage.history of {self.span} or more")
        if (height * self.cell, width * self.cell) != (setup.height, setup.width):
            raise ValueError(f"prepare() gave {width}x{height}, which doesn't divide the frame")
        if setup.patch % self.cell:
            raise RecipeError(f"'{self.name}' needs a patch that is a multiple of {self.cell}")
        if setup.patch:
            height = width = setup.patch // self.cell
        count = len(range(setup.history - self.span + 1)[self.steps])
        origin = torch.zeros(2, dtype=torch.long)
        values = torch.zeros(2, count, channels, height, width)
        return Patches(values, torch.ones(2, count), Places(origin, origin, origin))
