"""The built-in post-processor: a weighted sum of scaled errors, smoothed over time."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, Literal, Self

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

import pdiff

CELL = 4
"""The side of an anomaly map's cell, in working pixels."""
_DISPLAY_WINDOW = 16
_QUANTILES = {"quantile": (0.5, 0.95), "range": (0, 1), "peak": (0, 0.99)}
_LEAST_RATIO = 1.3


class Term(pdiff.Options):
    """One error map's part in the score."""

    model: str | None = None
    """The model that gives the map. Default: the term's own name."""
    map: str = "error"
    """Which of the model's error maps."""
    weight: float = 1
    """Multiplies the term. At 0 the map is not computed."""
    window: PositiveInt | None = None
    """Average the error over a sliding window of this many pixels a side, and score the highest
    window. Null takes the whole frame's mean."""
    transform: Literal["none", "sqrt", "log"] = "none"
    """Applied to the pooled error. `log` gives a negative PSNR, up to scale."""
    scale: Literal["none", "quantile", "range", "peak"] = "none"
    """Which values in a camera's normal footage are mapped to 0 and 1. `quantile` takes the median
    and the 95th percentile, `range` the minimum and the maximum, and `peak` zero and the 99th
    percentile."""
    least_spread: PositiveFloat = 1e-9
    """The minimum distance between those two values, so that noise in a quiet scene isn't
    magnified."""
    onset: float | None = None
    """Only the part of the scaled term above this value counts."""
    description: str = ""
    """What an event says was unusual, when this term raised it."""

    @model_validator(mode="after")
    def _has_a_zero(self) -> Self:
        if (self.transform, self.scale) == ("log", "peak"):
            raise ValueError("the scale 'peak' counts from zero, which a logarithm doesn't have")
        return self

    def transformed(self, values: Tensor) -> Tensor:
        if self.transform == "log":
            return (values + 1e-12).log()
        return values.sqrt() if self.transform == "sqrt" else values


class WeightedSum(pdiff.PostProcessor):
    """Scales each term by its camera's normal footage, smooths it over time, and sums them.

    Terms with a window are summed place by place, and the worst place counts. Faint signs that
    agree on where they are then outweigh a stronger one that stands alone. The other terms are
    scalars, which are filtered apart from the maps and added.
    """

    centres: Tensor
    spreads: Tensor
    """Both are (cameras, terms), and a term becomes (value − centre) / spread."""

    class Options(pdiff.Options):
        terms: pdiff.Named[Term] = {}
        """Summed to give the score. Default: the first map of each model."""
        despike: bool = False
        """Take each place's median over three frames, which removes one-frame glitches."""
        knee: PositiveFloat | None = None
        """Above this the sum grows only logarithmically, so that smoothing doesn't spread a high
        peak far."""
        map_smoothing: NonNegativeFloat = 0
        """The σ of a Gaussian over time at each place, in working frames."""
        smoothing: NonNegativeFloat = 0
        """The σ of a Gaussian over the score, in working frames."""
        lookahead: int = Field(10, ge=0, le=1000)
        """The most working frames after its own that a score may depend on."""

        @model_validator(mode="after")
        def _despike_within_lookahead(self) -> Self:
            if self.despike and not self.lookahead:
                raise ValueError("despike needs a lookahead of 1 or more")
            return self

    @classmethod
    def check_options(cls, options: Any, models: Collection[str]) -> None:
        for name, term in options.terms.items():
            if (model := term.model or name) not in models:
                advice = pdiff.suggest(model, models)
                raise ValueError(f"score.terms.{name}: there is no model '{model}'. {advice}")
        if options.terms and not any(term.weight for term in options.terms.values()):
            raise ValueError("score.terms: every weight is 0")

    def __init__(
        self, options: Options, setup: pdiff.Setup, offered: Mapping[str, Sequence[str]]
    ) -> None:
        super().__init__(options, setup, offered)
        self.settings = terms = _terms_that_count(options.terms, offered)
        self.wanted = [f"{term.model}.{term.map}" for term in terms.values()]
        self.terms = {n: pdiff.TermInfo(str(t.model), t.description) for n, t in terms.items()}
        self._windowed = [name for name, term in terms.items() if term.window]
        self._whole_frame = [name for name, term in terms.items() if not term.window]
        self.is_local = not self._whole_frame

        self._despike_reach = 1 if options.despike else 0
        left = options.lookahead - self._despike_reach
        self._map_reach = min(math.ceil(1.3 * options.map_smoothing), left)
        self._score_reach = min(math.ceil(3 * options.smoothing), left - self._map_reach)
        self.lookahead = self._despike_reach + self._map_reach + self._score_reach

        self.register_buffer("centres", torch.zeros(setup.cameras, len(terms)))
        self.register_buffer("spreads", torch.ones(setup.cameras, len(terms)))
        self.is_calibrated.fill_(all(term.scale == "none" for term in terms.values()))

    def pool(self, errors: pdiff.Errors, watched: Tensor | None) -> pdiff.Errors:
        """Each term's scalar is its pooled error, and its map shows where that lies."""
        grid = (self.setup.height // CELL, self.setup.width // CELL)
        maps, scalars = {}, {}
        for name, error, side in self._errors_of_terms(errors):
            cells = pdiff.to_grid(error, grid, watched if error.shape[1:] != (1, 1) else None)
            windows = pdiff.box_mean(cells, side)
            worst = windows.amax((1, 2))
            if self.settings[name].window:
                maps[name], scalars[name] = windows, worst
            else:
                scalars[name] = cells.mean((1, 2))
                maps[name] = windows * (scalars[name] / worst.clamp(min=1e-30))[:, None, None]
        return errors.with_values(maps, scalars)

    def _errors_of_terms(self, errors: pdiff.Errors) -> Iterator[tuple[str, Tensor, int]]:
        """Each term's name, its map, and the side of its window in cells. A scalar is 1×1."""
        for (name, term), source in zip(self.settings.items(), self.wanted, strict=True):
            is_scalar = source in errors.scalars
            error = errors.scalars[source].view(-1, 1, 1) if is_scalar else errors.maps[source]
            yield name, error, max(round((term.window or _DISPLAY_WINDOW) / CELL), 1)

    def calibrate(self, normal: Sequence[pdiff.Errors]) -> None:
        batches = [
            (errors.cameras, torch.stack([*errors.scalars.values()], 1)) for errors in normal
        ]
        cameras, pooled = (torch.cat(parts).cpu() for parts in zip(*batches, strict=True))
        for camera in range(self.setup.cameras):
            own = pooled[cameras == camera] if (cameras == camera).any() else pooled
            for index, term in enumerate(self.settings.values()):
                centre, spread = self.scale_of(own[:, index], term)
                self.centres[camera, index], self.spreads[camera, index] = centre, spread

    def scale_of(self, values: Tensor, term: Term) -> tuple[float, float]:
        """The centre and the spread, from one camera's pooled errors in order."""
        if term.scale == "none":
            return 0, 1
        # Frames in which nothing was scored would otherwise set the scale of an empty scene.
        active = values[values > 0] if values.any() else values
        low, high = np.quantile(term.transformed(active.double()).numpy(), _QUANTILES[term.scale])
        if term.scale == "peak":
            low = 0
        elif term.scale == "quantile":
            # In a very regular scene, a slight change of noise or codec would pass for an anomaly.
            high = max(high, low * _LEAST_RATIO)
        return low, max(high - low, term.least_spread)

    def scale(self, pooled: pdiff.Errors, state: Any) -> pdiff.Errors:
        centres, spreads = self.centres[pooled.cameras], self.spreads[pooled.cameras]

        def stacked(names: list[str], values: dict[str, Tensor]) -> Tensor:
            """(B, terms, places), weighted."""
            columns = []
            for name in names:
                term, index = self.settings[name], list(self.settings).index(name)
                column = term.transformed(values[name].reshape(len(pooled), -1))
                column = (column - centres[:, index, None]).div_(spreads[:, index, None])
                if term.onset is not None:
                    column.sub_(term.onset).relu_()
                columns.append(column.mul_(term.weight))
            return torch.stack(columns, dim=1)

        maps, scalars = {}, {"raw": torch.zeros_like(centres[:, 0])}
        if self._windowed:
            maps["windowed"] = stacked(self._windowed, pooled.maps)
            scalars["raw"] += self._softened(maps["windowed"].sum(1).amax(1, True))[:, 0]
        if self._whole_frame:
            maps["display"] = stacked(self._whole_frame, pooled.maps)
            scalars["means"] = stacked(self._whole_frame, pooled.scalars)
            scalars["raw"] += self._softened(scalars["means"]).sum((1, 2))
        return pooled.with_values(maps, scalars)

    def fuse(self, scaled: pdiff.Errors) -> pdiff.Fused:
        shares, maps = [], []
        if self._windowed:
            maps.append(windowed := self._steadied(scaled.maps["windowed"]))
            worst = windowed.sum(1).max(1).indices
            shares.append(windowed[torch.arange(len(scaled)), :, worst])
        if self._whole_frame:
            maps.append(self._steadied(scaled.maps["display"]))
            shares.append(self._steadied(scaled.scalars["means"])[..., 0])
        terms = _smoothed(self._in_order(shares), self.options.smoothing, self._score_reach)
        term_maps = self._in_order(maps).unflatten(2, (self.setup.height // CELL, -1))
        return pdiff.Fused(terms, term_maps.sum(1).relu_(), scaled.scalars["raw"], term_maps)

    def levels(self, normal: pdiff.NormalScores, margin: float) -> tuple[float, float]:
        """The highest normal score counts as no less than a `quantile` term's weight."""
        weights = [term.weight for term in self.settings.values() if term.scale == "quantile"]
        if max(weights, default=0) <= 0:
            return super().levels(normal, margin)
        # Otherwise a scene where nothing happens would alarm at once.
        least = float(self._softened(torch.tensor([[max(weights)]], dtype=torch.float64)))
        usual = max(normal.median, 0)
        return usual, usual + max(normal.peaks[0] - usual, least) * (1 + margin)

    def adopt(self, earlier: pdiff.PostProcessor, changed_models: Collection[str]) -> bool:
        """The threshold survives dropping a term, or changing the filters over time."""
        if type(earlier) is not type(self) or not earlier.is_calibrated:
            return False
        assert isinstance(earlier, WeightedSum)
        scales_hold, threshold_holds = True, earlier.options.knee == self.options.knee
        for index, (name, term) in enumerate(self.settings.items()):
            before = earlier.settings.get(name)
            if before is None or term.model in changed_models:
                differences = {"model"}
            else:
                differences = {key for key, value in term if getattr(before, key) != value}
            threshold_holds &= differences <= {"description"}
            if differences <= {"description", "weight", "onset"}:
                earlier_index = list(earlier.settings).index(name)
                self.centres[:, index] = earlier.centres[:, earlier_index]
                self.spreads[:, index] = earlier.spreads[:, earlier_index]
            elif term.scale != "none":
                scales_hold = False
        self.is_calibrated.fill_(scales_hold)
        return threshold_holds

    def _softened(self, terms: Tensor) -> Tensor:
        """Terms (B, T, ...), shrunk alike wherever their sum is above the knee."""
        if self.options.knee is None:
            return terms
        excess = terms.sum(1, keepdim=True).div_(self.options.knee).clamp_(min=1)
        return terms * excess.log().add_(1).div_(excess)

    def _steadied(self, values: Tensor) -> Tensor:
        if self.options.despike:
            values = median_of_three(values)
        return _smoothed(self._softened(values), self.options.map_smoothing, self._map_reach)

    def _in_order(self, groups: list[Tensor]) -> Tensor:
        """The windowed terms and the others, together in the recipe's order."""
        if len(groups) == 1:
            return groups[0]
        grouped = self._windowed + self._whole_frame
        return torch.cat(groups, dim=1)[:, [grouped.index(name) for name in self.settings]]


def _terms_that_count(
    given: Mapping[str, Term], offered: Mapping[str, Sequence[str]]
) -> dict[str, Term]:
    """Those with a weight, each with its model named."""
    terms = {}
    for name, term in (given or {n: Term(map=maps[0]) for n, maps in offered.items()}).items():
        if not term.weight:
            continue
        model = term.model or name
        if term.map not in offered[model]:
            raise pdiff.RecipeError(
                f"score.terms.{name}.map: the model '{model}' has no map '{term.map}'. "
                + pdiff.suggest(term.map, offered[model])
            )
        terms[name] = term.model_copy(update={"model": model})
    return terms


def median_of_three(values: Tensor) -> Tensor:
    padded = torch.cat([values[:1], values, values[-1:]])
    before, after = padded[:-2], padded[2:]
    return values.minimum(before.maximum(after)).maximum(before.minimum(after))


def _smoothed(values: Tensor, sigma: float, reach: int) -> Tensor:
    """A Gaussian along the first axis. The first and last rows stand in for those beyond."""
    if not reach:
        return values
    weights = _gaussian_rows(len(values), sigma, reach, values.device)
    return (weights @ values.flatten(1)).view_as(values)


@lru_cache(maxsize=64)
def _gaussian_rows(count: int, sigma: float, reach: int, device: torch.device) -> Tensor:
    offsets = torch.arange(-reach, reach + 1)
    taps = (-0.5 * (offsets.double() / sigma) ** 2).softmax(0).expand(count, -1)
    sources = (torch.arange(count)[:, None] + offsets).clamp(0, count - 1)
    return torch.zeros(count, count).double().scatter_add_(1, sources, taps).float().to(device)
