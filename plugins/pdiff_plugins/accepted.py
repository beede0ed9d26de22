"""What `pdiff accept` does inside `positive-sum`: remember evidence, and silence its like."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import pdiff
from pdiff_plugins.fusion import Term
from pdiff_plugins.memories import ExemplarMemory
from pdiff_plugins.signatures import signatures, traits_of, unlikeness

_CELL = 8
_FAINT, _ALARMING = 0.2, 0.8
"""In least thresholds: the evidence that is looked up, and that is remembered."""
_HEART, _THING = 0.6, 7
"""A thing's heart has this share of the highest evidence in a square of so many cells a side."""
_MOST_SIGNATURES = 20_000


class Findings(NamedTuple):
    """What the terms say of B frames, place by place."""

    pooled: pdiff.Errors
    parts: Tensor
    """(B, terms that count, h, w): what each has to say, not negative."""
    evidence: Tensor
    """(B, h, w)"""


class Accepted:
    """Writes findings into a memory, and says how like those others are."""

    def __init__(
        self,
        memory: ExemplarMemory,
        terms: Mapping[str, Term],
        least_threshold: float,
        likeness: Sequence[float],
    ) -> None:
        memory.metric = unlikeness
        self._memory, self._terms = memory, terms
        self._least_threshold, self._likeness = least_threshold, likeness

    def traits(self, errors: pdiff.Errors) -> dict[str, Tensor]:
        """What the models observed, as maps to keep with the pooled errors."""
        grid = (self._memory.setup.height // _CELL, self._memory.setup.width // _CELL)
        observed = (name for name in errors.maps if name.endswith(".observed"))
        return {name: traits_of(errors.maps[name], grid) for name in observed}

    def remember(self, key: int, footage: Iterable[tuple[Findings, Tensor | None]]) -> int:
        memory = self._memory
        rows = memory.patterns.new_zeros(0, memory.out_channels + 3)
        for findings, mask in footage:
            where = _hearts(findings) & (findings.evidence > _ALARMING * self._least_threshold)
            if mask is not None:
                where &= functional.max_pool2d(mask, _CELL)[:, 0] > 0
            found, places = self._signatures(findings, where)
            rows = torch.cat([rows, torch.cat([found, torch.stack(places, 1)], dim=1)])
            if len(rows) > _MOST_SIGNATURES:
                rows = rows[memory.cover(*_split(rows))]
        return memory.write(key, *_split(rows))

    def silenced(self, terms: Tensor, findings: Findings) -> Tensor:
        """`terms`, without their evidence where that is like something accepted."""
        stands_out = findings.evidence > _FAINT * self._least_threshold
        if not (where := stands_out & _hearts(findings)).any():
            return terms
        found, places = self._signatures(findings, where)
        recall = self._memory(found[..., None, None], places)
        distance, weights = torch.zeros_like(findings.evidence), findings.evidence * where
        distance[where] = recall.distance[:, 0, 0]
        # A thing is judged whole, or its one odd corner would raise the alarm.
        near, far = self._likeness
        whole = torch.full_like(distance, far)
        for side in (2 * _THING + 1, _THING):
            total = pdiff.box_mean(weights, side)
            whole = (pdiff.box_mean(distance * weights, side) / total).where(total > 1e-4, whole)
        alike = ((far - whole) / max(far - near, 1e-6)).clamp(0, 1) * stands_out
        return terms - alike[:, None] * terms.relu()

    def _signatures(self, findings: Findings, where: Tensor) -> tuple[Tensor, pdiff.Places]:
        """A term with no weight keeps its columns, so that the memory outlasts turning it off."""
        pooled, given = findings.pooled, iter(findings.parts.unbind(1))
        nothing = torch.zeros_like(findings.evidence)
        parts = [next(given) if term.weight else nothing for term in self._terms.values()]
        traits = [pooled.maps.get(f"{t.model or name}.observed") for name, t in self._terms.items()]
        frame, row, column = where.nonzero(as_tuple=True)
        places = pdiff.Places(pooled.cameras[frame], row * _CELL, column * _CELL)
        return signatures(torch.stack(parts, dim=1), traits, where), places


def _hearts(findings: Findings) -> Tensor:
    """(B, h, w): where each thing's evidence is strongest. The rims of all things look alike."""
    total = findings.parts.sum(1)
    return total > _HEART * pdiff.dilate(total, _THING)


def _split(rows: Tensor) -> tuple[Tensor, pdiff.Places]:
    """Signatures, and the places in their last three columns."""
    return rows[:, :-3], pdiff.Places(*rows[:, -3:].long().T)
