"""The post-processor of `fast` and `accurate`: evidence that adds up place by place.

Its maps are so small that it works on the CPU, in NumPy and compiled loops.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import cv2
import numpy as np
import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

import pdiff
from pdiff_plugins.accepted import Accepted, Findings
from pdiff_plugins.compiled import compiled, greater
from pdiff_plugins.fusion import Term, WeightedSum
from pdiff_plugins.memories import ExemplarMemory
from pdiff_plugins.signatures import signature_length
from pdiff_plugins.things import LONG_ENOUGH, NOMINAL_FPS

_CELL = 8
_SLOW, _STEPS_THAT_MATTER = 1.7, 3
"""Frames are slow if one of the last few steps took so many working periods."""
_FOLLOW = 13
"""The side, in cells of 8 pixels, of the square within which smoothing follows a moving thing."""
_FOLLOWED = np.ones((_FOLLOW, _FOLLOW), np.uint8)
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
        self._is_summed = np.array([term.onset is None for term in terms])
        self._weights = np.array([term.weight for term in terms], np.float32)
        self._onsets = np.array([term.onset or 0 for term in terms], np.float32)
        self._discounts = np.array([getattr(t, "slow_discount", 0) for t in terms], np.float32)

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
        peaks = self._peaks(errors, watched)
        places = peaks.reshape(*peaks.shape[:2], -1)
        # What is nearly everywhere, such as noise or rain, is no incident. Ignored places count
        # here, since one thing may fill a small zone.
        whole = places if watched is None else self._peaks(errors, None).reshape(places.shape)
        quarter = places.shape[2] // 4
        if (is_crowded := (whole == 0).sum(2) <= quarter).any():
            places[is_crowded] -= np.partition(whole[is_crowded], quarter)[:, quarter, None]
            np.maximum(places, 0, out=places)
        maps, scalars = (
            dict(zip(self.settings, self._tensor(values).unbind(), strict=True))
            for values in (peaks, places.max(2))
        )
        return errors.with_values(maps | self._known.traits(errors), scalars)

    def _peaks(self, errors: pdiff.Errors, watched: Tensor | None) -> np.ndarray:
        """(terms, B, h, w): the worst window at each place."""
        rows, columns = self.setup.height // _CELL, self.setup.width // _CELL
        peaks = np.zeros((len(self.settings), len(errors), rows, columns), np.float32)
        for own, (_, error, side) in zip(peaks, self._errors_of_terms(errors), strict=True):
            is_coarse = error.shape[1:] == (rows, columns)  # The loop repeats its cells itself.
            grid = (rows, columns) if is_coarse else (2 * rows, 2 * columns)
            cells = pdiff.to_grid(error, grid, watched if error.shape[1:] != (1, 1) else None)
            lines = np.zeros((3, 2 * columns + side), np.float32)
            _pool_windows(own, np.ascontiguousarray(cells.numpy(force=True)), side, *lines)
        return peaks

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
        return self.fuse_rows(scaled, slice(None))

    def fuse_rows(self, scaled: pdiff.Errors, rows: slice) -> pdiff.Fused:
        options, terms = self.options, scaled.maps["terms"].numpy(force=True)
        raw = self._evidence(terms[rows])[0].max((1, 2))
        evidence, parts = self._evidence(_despiked(terms) if options.despike else terms)
        briefly = _gaussian(scaled.times, rows, options.map_smoothing, self._map_reach)
        slowly = _gaussian(scaled.times, rows, options.smoothing, self._score_reach)

        # A thing moves, so it is the highest value round each place that is smoothed.
        height = _mixed(slowly, _highest_nearby(evidence))
        # The map has that height, and the shape of the last few frames or of a thing's trace.
        shape = np.maximum(_mixed(briefly, evidence), _mixed(slowly, evidence))
        anomaly_map = shape + (height - _highest_nearby(shape))

        parts = _mixed(slowly, parts) + 1e-4
        term_maps = parts * (anomaly_map / parts.sum(1))[:, None]
        worst = anomaly_map.reshape(len(raw), -1).argmax(1)
        shares = term_maps.reshape(*parts.shape[:2], -1)[np.arange(len(raw)), :, worst]
        fused = shares, _doubled(np.maximum(anomaly_map, 0)), raw, _doubled(term_maps)
        return pdiff.Fused(*map(self._tensor, fused))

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
        threshold_holds = super().adopt(earlier, changed_models)
        return threshold_holds and earlier.options.least_threshold == self.options.least_threshold

    def _terms(self, pooled: pdiff.Errors) -> Tensor:
        """(B, terms, h, w): scaled and weighted."""
        periods = pooled.elapsed.numpy(force=True)[:, -_STEPS_THAT_MATTER:].max(1, keepdims=True)
        periods[periods <= _SLOW] = 1
        cameras = pooled.cameras.numpy(force=True)
        centres, spreads = (t.numpy(force=True)[cameras] for t in (self.centres, self.spreads))
        gains = self._weights / (spreads * periods**self._discounts)
        offsets = centres * gains + self._weights * self._onsets
        maps = [term.transformed(pooled.maps[name]) for name, term in self.settings.items()]
        terms = torch.stack(maps, dim=1).numpy(force=True)
        return self._tensor(terms * gains[..., None, None] - offsets[..., None, None])

    def _findings(self, pooled: pdiff.Errors, terms: Tensor) -> Findings:
        evidence, parts = map(self._tensor, self._evidence(terms.numpy(force=True)))
        return Findings(pooled, parts, evidence)

    def _evidence(self, terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(B, h, w), and each term's part where its group is above zero, (B, terms, h, w)."""
        count, _, height, width = terms.shape
        evidence, parts = np.empty((count, height * width), np.float32), np.empty_like(terms)
        flat = (values.reshape(count, -1, height * width) for values in (parts, terms))
        knee = np.float32(self.options.knee or np.inf)
        lines = np.empty((3, height * width), np.float32)
        _add_evidence(evidence, *flat, self._is_summed, knee, *lines)
        return evidence.reshape(count, height, width), parts

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.centres.device)


@compiled
def _pool_windows(
    peaks: np.ndarray,
    cells: np.ndarray,
    side: int,
    sums: np.ndarray,
    columns: np.ndarray,
    windows: np.ndarray,
) -> None:
    """Raise each of `peaks` to the highest mean of the windows round its two by two cells.

    `cells` may be as coarse as `peaks`. What is not finite spreads, and so is noticed.
    """
    count, rows, width = cells.shape
    height, halvings = 2 * peaks.shape[1], int(rows == peaks.shape[1])
    inner, share = columns[(side - 1) // 2 :], np.float32(1 / (side * side))
    for frame in range(count):
        for y in range(height):
            total = np.float32(0)
            for x in range(len(sums)):
                sums[x] = 0
            for row in range(max(y - (side - 1) // 2, 0), min(y + side // 2 + 1, height)):
                line = cells[frame, row >> halvings]
                for x in range(width):
                    sums[x] += line[x]
                    total += abs(line[x])
            if total == 0:
                continue
            for x in range(width << halvings):
                inner[x], windows[x] = share * sums[x >> halvings], 0 * total
            for offset in range(side):
                shifted = columns[offset:]
                for x in range(width << halvings):
                    windows[x] += shifted[x]
            line = peaks[frame, y // 2]
            for x in range(len(line)):
                line[x] = greater(line[x], greater(windows[2 * x], windows[2 * x + 1]))


@compiled
def _add_evidence(
    evidence: np.ndarray,
    parts: np.ndarray,
    terms: np.ndarray,
    is_summed: np.ndarray,
    knee: np.float32,
    summed: np.ndarray,
    summed_parts: np.ndarray,
    highest: np.ndarray,
) -> None:
    """The sum of the groups above zero, or else the highest group. Above the knee it is a log."""
    count, kinds, places = terms.shape
    zero = np.float32(0)
    for frame in range(count):
        total, has_sum = evidence[frame], False
        for x in range(places):
            total[x], summed[x], summed_parts[x], highest[x] = 0, 0, 1e-6, -np.inf
        for kind in range(kinds):
            term, part = terms[frame, kind], parts[frame, kind]
            has_sum |= is_summed[kind]
            for x in range(places):
                part[x] = greater(zero, term[x])
                if is_summed[kind]:
                    summed[x] += term[x]
                    summed_parts[x] += part[x]
                else:
                    total[x] += part[x]
                    highest[x] = greater(highest[x], term[x])
        for x in range(places):
            if has_sum:
                highest[x] = greater(highest[x], summed[x])
            total[x] += greater(zero, summed[x]) - greater(zero, -highest[x])
        for kind in range(kinds):
            if is_summed[kind]:
                for x in range(places):
                    parts[frame, kind, x] *= greater(zero, summed[x]) / summed_parts[x]
        for x in range(places):
            if total[x] > knee:
                total[x] = knee * (1 + math.log(total[x] / knee))


def _despiked(values: np.ndarray) -> np.ndarray:
    """The median of each frame and its two neighbours."""
    medians, before, after = values.copy(), values[:-2], values[2:]
    inner = np.minimum(medians[1:-1], np.maximum(before, after), out=medians[1:-1])
    np.maximum(inner, np.minimum(before, after), out=inner)
    return medians


def _highest_nearby(maps: np.ndarray) -> np.ndarray:
    """Of (B, h, w). The maps are filtered as one picture, with gaps between them."""
    count, height, width = maps.shape
    padded = np.full((count, height + _FOLLOW // 2, width), -np.inf, np.float32)
    padded[:, :height] = maps
    highest = cv2.dilate(padded.reshape(-1, width), _FOLLOWED)
    return highest.reshape(padded.shape)[:, :height]


def _gaussian(times: np.ndarray, rows: slice, tenths: float, reach: int) -> np.ndarray:
    """For each of some rows, weights over time of at most `reach` frames to either side."""
    every = np.arange(len(times))
    is_near = np.abs(every[rows, None] - every) <= reach
    if not reach:
        return is_near.astype(np.float32)
    weights = np.exp(-0.5 * np.square((times[rows, None] - times) * (NOMINAL_FPS / tenths)))
    weights *= is_near & (weights >= 1e-6)  # Denormal numbers are slow.
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


def _mixed(weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    """A product of matrices, by torch because NumPy's would start threads of its own."""
    flat = torch.from_numpy(values.reshape(len(values), -1))
    return torch.from_numpy(weights).mm(flat).numpy().reshape(-1, *values.shape[1:])


def _doubled(maps: np.ndarray) -> np.ndarray:
    *others, height, width = maps.shape
    doubled = cv2.resize(maps.reshape(-1, width), None, None, 2, 2, cv2.INTER_NEAREST)
    return doubled.reshape(*others, 2 * height, 2 * width)
