"""The post-processor of `fast` and `accurate`: evidence that adds up place by place."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor
from torch.nn import functional

import pdiff
from pdiff_plugins.accepted import Accepted, Findings
from pdiff_plugins.fusion import Term, WeightedSum, median_of_three
from pdiff_plugins.memories import ExemplarMemory
from pdiff_plugins.signatures import signature_length
from pdiff_plugins.things import LONG_ENOUGH, NOMINAL_FPS

_SLOW, _STEPS_THAT_MATTER = 1.7, 3
"""Frames are slow if one of the last few steps took so many working periods."""
_FOLLOW = 13
"""The side, in cells of 8 pixels, of the square within which smoothing follows a moving thing."""
_SECONDS_A_PEAK_SPARED, _MOST_PEAKS_SPARED = 120, 5
_LONGEST_INCIDENT = 12  # Seconds.


class PlaceTerm(Term):
    """One error map's part in the evidence at each place."""

    slow_discount: NonNegativeFloat = 0
    """Weakens a term that compares frames while the camera runs at about half the working rate or
    less. The term is divided by the slowdown factor, raised to this power."""


class PositiveSum(WeightedSum):
    """Adds up the evidence at each place, so that no quiet term cancels another's alarm.

    Terms with no onset are summed first. That sum and each other term count only above zero.
    Each place is smoothed over time by itself, and the score is the map's highest value. Times are
    in tenths of a second, which are frames at 10 fps.
    """

    class Options(WeightedSum.Options):
        terms: pdiff.Named[PlaceTerm] = {}  # type: ignore[assignment]
        """The evidence that is added up."""
        least_threshold: PositiveFloat = 1
        """The minimum threshold. A camera gets it if its normal scores never rise above zero."""
        accepted: pdiff.Choice[pdiff.Memory] = pdiff.choose("exemplars")
        """Holds what `pdiff accept` was told is normal. It must be `exemplars` or a subclass."""
        likeness: tuple[PositiveFloat, PositiveFloat] = (0.35, 0.5)
        """Evidence is dropped within the first distance of it, and kept beyond the second."""

    @classmethod
    def check_options(cls, options: Any, models: Collection[str]) -> None:
        super().check_options(options, models)
        if not options.terms:
            raise ValueError(f"score.terms: '{cls.name}' needs at least one")
        for name, term in options.terms.items():
            if term.window is None:
                raise ValueError(f"score.terms.{name}: '{cls.name}' needs a window")

    def __init__(
        self, options: Options, setup: pdiff.Setup, offered: Mapping[str, Sequence[str]]
    ) -> None:
        super().__init__(options, setup, offered)
        terms = list(self.settings.values())
        summed = [index for index, term in enumerate(terms) if term.onset is None]
        alone = [[index] for index, term in enumerate(terms) if term.onset is not None]
        self._groups = [summed, *alone] if summed else alone

        frames_a_tenth = min((setup.fps or NOMINAL_FPS) / NOMINAL_FPS, 1)
        left = max(round(options.lookahead * frames_a_tenth) - self._despike_reach, 0)
        self._map_reach = min(round(1.3 * options.map_smoothing * frames_a_tenth), left)
        self._score_reach = min(round(3 * options.smoothing * frames_a_tenth), left)
        self.lookahead = self._despike_reach + max(self._map_reach, self._score_reach)

        accepted = options.accepted.build(setup, signature_length(len(options.terms)))
        if not isinstance(accepted, ExemplarMemory):
            raise pdiff.RecipeError(f"score.accepted: '{accepted.name}' can't be written into")
        self.accepted = accepted
        self._known = Accepted(accepted, options.terms, options.least_threshold, options.likeness)

    @property
    def reads_observations(self) -> bool:
        return len(self.accepted.keys) > 0

    def pool(self, errors: pdiff.Errors, watched: Tensor | None) -> pdiff.Errors:
        pooled = super().pool(errors, watched)
        maps = {}
        for name, windows in pooled.maps.items():
            cells = functional.max_pool2d(windows, 2)
            # What is nearly everywhere, such as noise or rain, is no incident.
            everywhere = cells.flatten(1).kthvalue(cells[0].numel() // 4 + 1).values
            maps[name] = cells.sub_(everywhere[:, None, None]).relu_()
        scalars = {name: cells.amax((1, 2)) for name, cells in maps.items()}
        return pooled.with_values(maps | self._known.traits(errors), scalars)

    def scale_of(self, values: Tensor, term: Term) -> tuple[float, float]:
        """No one stretch sets a `peak` scale, or an incident there would hide itself."""
        fps = self.setup.fps or NOMINAL_FPS
        if term.scale == "peak" and len(values) >= LONG_ENOUGH * fps:
            away = (torch.arange(len(values)) - values.argmax()).abs()
            values = values[away > _LONGEST_INCIDENT * fps]
        return super().scale_of(values, term)

    def scale(self, pooled: pdiff.Errors, state: Any) -> pdiff.Errors:
        terms = self._terms(pooled)
        if self.reads_observations:
            terms = self._known.silenced(terms, self._findings(pooled, terms))
        return pooled.with_values({"terms": terms})

    def fuse(self, scaled: pdiff.Errors) -> pdiff.Fused:
        options, terms = self.options, scaled.maps["terms"]
        raw = self._evidence(terms).amax((1, 2))
        if options.despike:
            terms = median_of_three(terms)
        evidence = self._evidence(terms)
        briefly = _gaussian(scaled.times, options.map_smoothing, self._map_reach).to(terms)
        slowly = _gaussian(scaled.times, options.smoothing, self._score_reach).to(terms)

        # A thing moves, so it is the highest value round each place that is smoothed.
        height = _mixed(slowly, pdiff.dilate(evidence, _FOLLOW))
        # The map has that height, and the shape of the last few frames or of a thing's trace.
        shape = _mixed(briefly, evidence).maximum(_mixed(slowly, evidence))
        anomaly_map = shape + (height - pdiff.dilate(shape, _FOLLOW))

        parts = _mixed(slowly, self._positive_parts(terms)) + 1e-4
        term_maps = parts * (anomaly_map / parts.sum(1))[:, None]
        worst = anomaly_map.flatten(1).max(1).indices
        shares = term_maps.flatten(2)[torch.arange(len(scaled)), :, worst]
        return pdiff.Fused(shares, _doubled(anomaly_map.relu()), raw, _doubled(term_maps))

    def levels(self, normal: pdiff.NormalScores, margin: float) -> tuple[float, float]:
        """Long footage holds a few oddities, so its very highest peaks are passed over."""
        spared = min(normal.seconds // _SECONDS_A_PEAK_SPARED, _MOST_PEAKS_SPARED)
        high = max(normal.peaks[min(int(spared), len(normal.peaks) - 1)], 0)
        # A soft maximum: the threshold starts to rise before normal scores have reached the least.
        threshold = math.cbrt(self.options.least_threshold**3 + (high * (1 + margin)) ** 3)
        return max(normal.median, 0), threshold

    def remember(self, key: int, footage: Iterable[tuple[pdiff.Errors, Tensor | None]]) -> int:
        found = ((self._findings(pooled, self._terms(pooled)), mask) for pooled, mask in footage)
        return self._known.remember(key, found)

    def forget(self, key: int) -> None:
        self.accepted.erase(key)

    def adopt(self, earlier: pdiff.PostProcessor, changed_models: Collection[str]) -> bool:
        if isinstance(earlier, PositiveSum) and earlier.reads_observations:
            if list(earlier.options.terms) != list(self.options.terms):
                raise pdiff.RecipeError(
                    "score.terms: what the model has accepted depends on them. Set a term's "
                    "weight to 0, or first take that back with `pdiff accept --undo`."
                )
            self.accepted.load_state_dict(earlier.accepted.state_dict())
        return super().adopt(earlier, changed_models)

    def _terms(self, pooled: pdiff.Errors) -> Tensor:
        """(B, terms, h, w): scaled and weighted."""
        periods = pooled.elapsed[:, -_STEPS_THAT_MATTER:].amax(1)[:, None, None]
        periods = periods.where(periods > _SLOW, 1)
        centres = self.centres[pooled.cameras, :, None, None]
        spreads = self.spreads[pooled.cameras, :, None, None]
        terms = []
        for index, (name, term) in enumerate(self.settings.items()):
            scaled = (term.transformed(pooled.maps[name]) - centres[:, index]) / spreads[:, index]
            if isinstance(term, PlaceTerm) and term.slow_discount:
                scaled /= periods**term.slow_discount
            terms.append(term.weight * (scaled - (term.onset or 0)))
        return torch.stack(terms, dim=1)

    def _findings(self, pooled: pdiff.Errors, terms: Tensor) -> Findings:
        return Findings(pooled, self._positive_parts(terms), self._evidence(terms))

    def _evidence(self, terms: Tensor) -> Tensor:
        """(B, h, w): the sum of the groups above zero, or else the highest group."""
        groups = torch.stack([terms[:, group].sum(1) for group in self._groups], dim=1)
        total = groups.relu().sum(1) + groups.amax(1).clamp_(max=0)
        if (knee := self.options.knee) is None:
            return total
        return total.clamp(max=knee) + knee * (total / knee).clamp_(min=1).log_()

    def _positive_parts(self, terms: Tensor) -> Tensor:
        """What each term has to say, where its group is above zero."""
        parts = terms.relu()
        if len(first := self._groups[0]) > 1:
            total = terms[:, first].sum(1, keepdim=True).relu_()
            parts[:, first] *= total / (parts[:, first].sum(1, keepdim=True) + 1e-6)
        return parts


def _gaussian(times: np.ndarray, tenths: float, reach: int) -> Tensor:
    """(B, B): weights over time, of at most `reach` frames to either side of each."""
    if not reach:
        return torch.eye(len(times))
    rows = np.arange(len(times))
    weights = np.exp(-0.5 * np.square((times[:, None] - times) * NOMINAL_FPS / tenths))
    weights[np.abs(rows[:, None] - rows) > reach] = 0
    weights[weights < 1e-6] = 0  # Denormal numbers are slow.
    return torch.from_numpy(weights / weights.sum(1, keepdims=True))


def _mixed(weights: Tensor, values: Tensor) -> Tensor:
    return (weights @ values.flatten(1)).view_as(values)


def _doubled(maps: Tensor) -> Tensor:
    return maps.repeat_interleave(2, dim=-2).repeat_interleave(2, dim=-1)
