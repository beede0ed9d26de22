"""torchvision's RAFT flow, the OF row of MA-PDM's Table 5."""

from collections.abc import Sequence
from functools import cached_property
from typing import Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor
from torch.nn import functional

import pdiff
from pdiff_plugins.conditions.flow import Flow
from pdiff_plugins.pretrained import Frozen, load_weights, read_weights


class RAFTFlow(Flow):
    """RAFT's flow, with torchvision's weights or a local file's. They are saved with the model."""

    cached = True
    loaded: Tensor

    class Options(Flow.Options):
        variant: Literal["small", "large"] = "large"
        """Which of torchvision's two networks."""
        weights: str | None = None
        """A safetensors or PyTorch file with torchvision's names. Null downloads its default."""
        iterations: PositiveInt = 12
        """Refinements of the flow."""
        least_side: int = Field(128, ge=128)
        """Frames with a shorter side are enlarged to this for RAFT."""

    def __init__(self, options: Options, setup: pdiff.Setup) -> None:
        from torchvision.models import get_model

        super().__init__(options, setup)
        self.architecture = f"raft_{options.variant}"
        self.raft = Frozen(get_model(self.architecture, weights=None))
        self.register_buffer("loaded", torch.tensor(False))

    @cached_property
    def shape(self) -> tuple[int, int, int]:
        return 2, self.setup.height, self.setup.width

    def fit(self, sample: Sequence[pdiff.Clips]) -> None:
        from torchvision.models import get_model_weights

        published = get_model_weights(self.architecture).DEFAULT
        weights = read_weights(
            self.name,
            self.options.weights,
            lambda: published.get_state_dict(check_hash=True, weights_only=True),
        )
        load_weights(self.raft.network, weights, self.architecture)
        self.loaded.fill_(True)

    def flow(self, before: Tensor, after: Tensor) -> Tensor:
        if not self.loaded:
            raise pdiff.ModelError(f"'{self.name}' has no weights yet. Train the model first.")
        size = before.shape[2:]
        zoom = max(self.options.least_side / min(size), 1)
        height, width = (-(-round(side * zoom) // 8) * 8 for side in size)
        pair = [_resized(f, (height, width)).expand(-1, 3, -1, -1) for f in (before, after)]
        flow = self.raft.network(*pair, num_flow_updates=self.options.iterations)[-1]
        back = flow.new_tensor([size[1] / width, size[0] / height])
        return _resized(flow, size) * back[:, None, None]


def _resized(images: Tensor, size: Sequence[int]) -> Tensor:
    return functional.interpolate(images, tuple(size), mode="bilinear", antialias=True)
