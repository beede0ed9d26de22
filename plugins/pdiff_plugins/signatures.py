"""What kind of incident lies at each place, as a vector that a memory can compare."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import pdiff

TRAITS = 16
"""How many channels of what a model observed are compared."""
_NEARBY, _EXTENT = 5, 9
"""In cells: the sides of the squares over which a thing is described, and measured."""
_STRENGTH_WEIGHT, _SIZE_WEIGHT = 0.8, 0.6
"""Of the logarithms of an incident's score, and of its area. Saved signatures include these."""
_SHARES, _STRONGER, _LARGER, _SMALLER = 0.5, 0.6, 0.5, 0.65
"""What counts in `unlikeness`, where what the terms observed counts 1."""
_SHRINKS = 0.25
"""Less of a fainter thing shows: its area goes with its strength to this power."""
_FEW = 8
"""Traits count less where there are more than this. Two views of a thing never agree in many."""
_SLIGHT = 2
"""A term's evidence is compared by ratio above about this, and by difference below."""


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


def unlikeness(found: Tensor, accepted: Tensor) -> Tensor:
    """(N, M): how far each of N signatures goes beyond each of M that were accepted.

    It is not symmetric. Accepting a thing also accepts a fainter one of its kind and size, such as
    a slower cyclist, but no term may say much more than it said then.
    """
    new, old = _unpacked(found), _unpacked(accepted)
    # What a term observed counts as far as it speaks in both, whatever its share in each.
    weights = (_FEW / old.kinds.count_nonzero(dim=2)).clamp(max=1)
    agreement = new.kinds.flatten(1) @ (old.kinds * weights[..., None]).flatten(1).T
    squares = 2 * (new.kinds.norm(dim=2) @ (old.kinds.norm(dim=2) * weights).T - agreement)
    squares += 2 * _SHARES**2 * (1 - new.roots @ old.roots.T)
    larger = new.size[:, None] - old.size
    smaller = -larger - _SHRINKS * (old.strength - new.strength[:, None]).relu_()
    squares += (_LARGER * larger.relu_() + _SMALLER * smaller.relu_()).square_()
    for now, then in zip(new.by_term.T, old.by_term.T, strict=True):
        squares += (now[:, None] - then).relu_().mul_(_STRONGER).square_()
    return squares.relu_().sqrt_()


class _Unpacked(NamedTuple):
    roots: Tensor
    kinds: Tensor
    """(N, terms, TRAITS): what each term observed, as long as its root, or 0 if nothing."""
    by_term: Tensor
    """Each term's strength. This and the next two are logarithms."""
    strength: Tensor
    size: Tensor


def _unpacked(rows: Tensor) -> _Unpacked:
    terms = (rows.shape[1] - 2) // (1 + TRAITS)
    roots, kinds, strength, size = rows.split([terms, terms * TRAITS, 1, 1], dim=1)
    kinds = kinds.unflatten(1, (terms, TRAITS))
    strength = (strength / _STRENGTH_WEIGHT).expm1()
    by_term = (roots.square() * strength.expm1() / _SLIGHT).log1p()
    return _Unpacked(roots, kinds, by_term, strength[:, 0], size[:, 0] / _SIZE_WEIGHT)
