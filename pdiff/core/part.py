"""The base of the components that make up a network."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from pdiff.core.component import Component
from pdiff.core.registry import registry
from pdiff.errors import PluginError

if TYPE_CHECKING:
    from pdiff.core.clips import Clips


@dataclass(frozen=True)
class Setup:
    """What a part may assume of the prepared footage."""

    channels: int
    height: int
    width: int
    history: int
    """How many frames come before a clip's target frame."""
    cameras: int = 1
    patch: int = 0
    """The side of a patch in pixels, or 0 where the model takes whole frames."""


class Part(Component, nn.Module):
    """A component whose parameters and buffers are trained and saved with the model.

    The constructor must read no file and download nothing, because it also runs when a saved model
    is opened. Such work belongs in `fit`.
    """

    def __init__(self, options: Any, setup: Setup) -> None:
        super().__init__(options)
        self.setup = setup

    def fit(self, sample: Sequence["Clips"]) -> None:
        """Load pretrained weights, or measure batches of normal clips, once before training.

        `sample` has up to a few thousand clips, spread over the footage and in its order. The
        parts inside this one have been fitted already.
        """

    def require_shape(self, given: Tensor, expected: Sequence[int]) -> None:
        """Blame this part, by name and origin, if a tensor that it gave has the wrong shape."""
        if tuple(given.shape) != tuple(expected):
            raise PluginError(
                f"A tensor from {registry().describe(self)} has shape {tuple(given.shape)}, "
                f"where {tuple(expected)} was declared."
            )
