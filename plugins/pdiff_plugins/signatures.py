"""What kind of incident lies at each place, as a vector that a memory can compare."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

import pdiff

TRAITS = 16
"""How many channels of what a model observed are compared."""
_NEARBY, _EXTENT = 5, 9
"""In cells: the sides of the squares over which a thing is described, and measured."""
_STRENGTH_WEIGHT, _SIZE_WEIGHT = 0.8, 0.6
"""Of the logarithms of an incident's score, and of its area."""


def signature_length(terms: int) -> int:
    return terms * (1 + TRAITS) + 2


def traits_of(observed: Tensor, grid: tuple[int, int]) -> Tensor:
    """(B, TRAITS, *grid), from a model's (B, K, h, w)."""
    observed = observed[:, :TRAITS].float()
    if observed.shape[2] > grid[0]:
        observed = observed.abs()  # Fine detail would cancel out.
    traits = functional.adaptive_avg_pool2d(observed, grid)
    return functional.pad(traits, (0, 0, 0, 0, 0, TRAITS - traits.shape[1]))


def signatures(parts: Tensor, traits: Sequence[Tensor | None], where: Tensor) -> Tensor:
    """(N, length), for the N cells of `where`, (B, h, w). `parts` is (B, terms, h, w).

    A signature says which terms raise the alarm, what each of those observed, such as the way a
    thing moves or its colour, and how strong and how large the whole is. It describes the cells
    nearby, weighted by their evidence, so a thing's edge has much the same one as its middle.
    """

    def nearby(values: Tensor) -> Tensor:
        return pdiff.box_mean(values, _NEARBY).movedim(1, 3)[where]

    total = parts.sum(1, keepdim=True)
    # The roots of shares, so that the squared distance is Hellinger's.
    roots = functional.normalize(nearby(parts), p=1, dim=1).sqrt()
    columns = [roots]
    for term, own in enumerate(traits):
        kind = roots.new_zeros(len(roots), TRAITS)
        if own is not None:
            kind = functional.normalize(nearby(own * parts[:, term, None]), dim=1)
        columns.append(kind * roots[:, term, None])
    strength = pdiff.dilate(total, _NEARBY)[:, 0][where]
    size = pdiff.box_mean(total, _EXTENT)[:, 0][where] / strength
    measures = [_STRENGTH_WEIGHT * strength.log1p().log1p(), _SIZE_WEIGHT * size.log()]
    return torch.cat([*columns, torch.stack(measures, dim=1)], dim=1)
