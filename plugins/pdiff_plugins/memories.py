"""Memories of normal patterns: MA-PDM's banks, cluster centres, and exemplars."""

from collections.abc import Callable

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

import pdiff
from pdiff_plugins.blocks import from_tokens, to_tokens

_FAR = 1e3
_PAIRS_AT_ONCE = 1 << 20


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


class ExemplarMemory(pdiff.Memory):
    """Recalls the nearest of the patterns that were written into it, near where each was seen."""

    name = "exemplars"
    patterns: Tensor
    places: Tensor
    """(N, 3): each pattern's camera, top and left."""
    keys: Tensor

    class Options(pdiff.Options):
        reach: PositiveFloat = 32
        """In frame pixels. Place counts only beyond it, where twice as far is a distance of 0.5."""
        resolution: PositiveFloat = 0.15
        """Of patterns that are written together, one stands for all within this distance."""
        most: PositiveInt = 1000
        """The most patterns that one writing keeps."""

    def __init__(self, options: Options, setup: pdiff.Setup, channels: int) -> None:
        super().__init__(options, setup, channels)
        self.register_buffer("patterns", torch.zeros(0, channels))
        self.register_buffer("places", torch.zeros(0, 3, dtype=torch.long))
        self.register_buffer("keys", torch.zeros(0, dtype=torch.long))
        self.register_load_state_dict_pre_hook(_resize_buffers)
        self.metric: Callable[[Tensor, Tensor], Tensor] = torch.cdist
        """The (N, M) distances from queries to patterns. The part that holds this may set it."""

    def cover(self, patterns: Tensor, places: pdiff.Places) -> list[int]:
        """Which of (N, channels) would stand for them all, by farthest-point sampling."""
        cameras, top, left = places
        # Every camera, and every 16 pixels of a path, keeps its own.
        spread = torch.stack([100 * cameras, top, left], 1) * self.options.resolution / 16
        points = torch.cat([patterns, spread], dim=1)
        gaps = points.new_full((len(points),), torch.inf)
        chosen: list[int] = []
        while len(chosen) < self.options.most and (gaps > self.options.resolution).any():
            chosen.append(int(gaps.argmax()))
            gaps = gaps.minimum((points - points[chosen[-1]]).norm(dim=1))
        return chosen

    def write(self, key: int, patterns: Tensor, places: pdiff.Places) -> int:
        """Keep the patterns that cover these, under a key. Give how many that is."""
        kept = self.cover(patterns, places)
        self.patterns = torch.cat([self.patterns, patterns[kept]])
        self.places = torch.cat([self.places, torch.stack(places, 1)[kept]])
        self.keys = torch.cat([self.keys, self.keys.new_full((len(kept),), key)])
        return len(kept)

    def erase(self, key: int) -> None:
        kept = self.keys != key
        self.patterns, self.places = self.patterns[kept], self.places[kept]
        self.keys = self.keys[kept]

    def forward(self, features: Tensor, places: pdiff.Places) -> pdiff.Recall:
        if not len(self.keys):
            return pdiff.Recall(features, distance=torch.full_like(features[:, 0], _FAR))
        queries = features.movedim(1, 3).flatten(0, 2)
        where = torch.stack(places, 1).repeat_interleave(features[0, 0].numel(), dim=0)
        count = max(_PAIRS_AT_ONCE // len(self.keys), 1)
        found = map(self._nearest, queries.split(count), where.split(count))
        distance, nearest = (torch.cat(c).view_as(features[:, 0]) for c in zip(*found, strict=True))
        return pdiff.Recall(self.patterns[nearest].movedim(3, 1), distance=distance)

    def _nearest(self, queries: Tensor, where: Tensor) -> tuple[Tensor, Tensor]:
        away = torch.cdist(where[:, 1:].float(), self.places[:, 1:].float())
        away = (away / self.options.reach - 1).relu_() / 2
        away.masked_fill_(where[:, :1] != self.places[:, 0], _FAR)
        return self.metric(queries, self.patterns).hypot(away).min(1)


def _resize_buffers(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    for name, own in list(module.named_buffers()):
        if (saved := state.get(prefix + name)) is not None:
            setattr(module, name, own.new_empty(len(saved), *own.shape[1:]))
