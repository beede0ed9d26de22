"""TS-MemCVAE's memory, after MNAD's."""

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn
from torch.nn import functional

import pdiff


class PrototypeMemory(pdiff.Memory):
    """A few unit-length items. Each position reads a mix of them, which is joined to its query."""

    name = "prototype"

    class Options(pdiff.Options):
        items: int = Field(10, ge=2)
        """How many prototypes. They are learned by gradient, and stay fixed while scoring."""
        compactness: NonNegativeFloat = 0.15
        """λ_c, the weight of a query's squared distance to its nearest item."""
        separateness: NonNegativeFloat = 0.15
        """λ_d, the weight of the hinge on nearest minus second-nearest distance."""
        margin: NonNegativeFloat = 1
        """The hinge's margin."""

    def __init__(self, options: Options, setup: pdiff.Setup, channels: int) -> None:
        super().__init__(options, setup, channels)
        self.out_channels = 2 * channels
        self.items = nn.Parameter(functional.normalize(torch.randn(options.items, channels)))

    def forward(self, features: Tensor, places: pdiff.Places) -> pdiff.Recall:
        # Distances between near unit vectors vanish in half precision.
        with torch.autocast(features.device.type, enabled=False):
            queries = functional.normalize(features.float().movedim(1, -1), dim=-1)
            items = functional.normalize(self.items)
            likeness = queries @ items.T
            read = likeness.softmax(-1) @ items
        squared = (2 - 2 * likeness.topk(2).values).clamp(min=1e-8)
        nearest, second = squared.sqrt().unbind(-1)
        hinge = (nearest - second + self.options.margin).relu()
        distance = squared[..., 0]
        loss = self.options.compactness * distance.mean() + self.options.separateness * hinge.mean()
        return pdiff.Recall(torch.cat([queries, read], -1).movedim(-1, 1), loss, distance)
