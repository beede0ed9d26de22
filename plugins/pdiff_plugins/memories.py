"""MA-PDM's memories: banks of normal patterns, read by cross-attention."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional

import pdiff
from pdiff_plugins.blocks import from_tokens, to_tokens


class PatchMemory(pdiff.Memory):
    """A bank for each cell of the frame. A patch reads the one nearest its corner (Eq. 8)."""

    name = "patch"

    class Options(pdiff.Options):
        slots: PositiveInt = 64
        """Patterns in a bank."""

    def __init__(self, options: Options, setup: pdiff.Setup, channels: int) -> None:
        super().__init__(options, setup, channels)
        self.rows, self.columns = self.grid()
        self.banks = nn.Parameter(torch.randn(self.rows * self.columns, options.slots, channels))
        self.q, self.k, self.v = (nn.Linear(channels, channels) for _ in range(3))

    def grid(self) -> tuple[int, int]:
        setup = self.setup
        if not setup.patch:
            return 1, 1
        return -(-setup.height // setup.patch), -(-setup.width // setup.patch)

    def forward(self, features: Tensor, places: pdiff.Places) -> pdiff.Recall:
        row, column = self._nearest(places.top, self.rows), self._nearest(places.left, self.columns)
        bank = row * self.columns + column
        keys, values = (f(self.banks).index_select(0, bank)[:, None] for f in (self.k, self.v))
        queries = self.q(to_tokens(features))
        read = functional.scaled_dot_product_attention(queries, keys, values)
        if self.is_inspected:
            likeness = queries.float() @ keys.float().mT / keys.shape[3] ** 0.5
            self.record("weights", from_tokens(likeness.float().softmax(3), features))
        return pdiff.Recall(from_tokens(read, features))

    def _nearest(self, corner: Tensor, cells: int) -> Tensor:
        # Halves round to even, as in the authors' code.
        return (corner / max(self.setup.patch, 1)).round().long().clamp(max=cells - 1)


class GlobalMemory(PatchMemory):
    """One bank that every patch reads."""

    name = "global"

    class Options(PatchMemory.Options):
        slots: PositiveInt = 1024
        """Patterns in the bank."""

    def grid(self) -> tuple[int, int]:
        return 1, 1


class NoMemory(pdiff.Memory):
    """Passes features through unchanged."""

    name = "none"

    def forward(self, features: Tensor, places: pdiff.Places) -> pdiff.Recall:
        return pdiff.Recall(features)


class PrototypeMemory(pdiff.Memory):
    """Recalls the nearest of the cluster centres of normal features. It needs no training."""

    name = "prototypes"
    prototypes: Tensor

    class Options(pdiff.Options):
        slots: PositiveInt = 512
        """Clusters."""

    def __init__(self, options: Options, setup: pdiff.Setup, channels: int) -> None:
        super().__init__(options, setup, channels)
        self.register_buffer("prototypes", torch.zeros(options.slots, channels))

    def remember(self, patterns: Tensor) -> None:
        """Cluster (N, channels) by k-means. The part that holds this memory calls it in `fit`."""
        from sklearn.cluster import KMeans

        distinct = patterns.unique(dim=0).cpu()
        slots = len(self.prototypes)
        if len(distinct) > slots:
            k_means = KMeans(slots, init="random", n_init=1, max_iter=10, random_state=0)
            distinct = torch.from_numpy(k_means.fit(distinct.numpy()).cluster_centers_)
        self.prototypes.copy_(distinct[torch.arange(slots) % len(distinct)])

    def forward(self, features: Tensor, places: pdiff.Places) -> pdiff.Recall:
        likeness = features.movedim(1, 3) @ self.prototypes.T
        nearest = (self.prototypes.square().sum(1) - 2 * likeness).argmin(3)
        if self.is_inspected:
            self.record("weights", functional.one_hot(nearest, len(self.prototypes)).movedim(3, 1))
        return pdiff.Recall(self.prototypes[nearest].movedim(3, 1))
