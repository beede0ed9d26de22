"""Targets that describe the things in front of the background: where, how long, what colour."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Sequence

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional

import pdiff
from pdiff_plugins.background import CONTRAST, DWELL, PRESENCE, TINT

_FOLDS = 8
_CONSISTENT = 1.5
"""A reach is enough if no fold of the footage exceeds the others' tolerance by this ratio."""
_INCIDENT = 2
"""So many times the tolerance, or its floor, is an incident even in the normal footage."""
NOMINAL_FPS = 10
LONG_ENOUGH = 60
"""In fewer seconds of footage than this, much that is normal happens only once."""


class _Things(pdiff.Target):
    """A function of the running background's channels."""

    class Options(pdiff.Options):
        background: pdiff.Choice[pdiff.Extractor] = pdiff.choose("running-background")
        """Finds the foreground. Another extractor must give the same channels."""

    def __init__(self, options: Options, setup: pdiff.Setup) -> None:
        super().__init__(options, setup)
        self.background = options.background.build(setup)
        _, height, width = self.background.shape
        channels = self.describe(torch.zeros(1, *self.background.shape)).shape[1]
        self.shape = (channels, height, width)

    @abstractmethod
    def describe(self, things: Tensor) -> Tensor:
        """(B, K, h, w), from the background's channels."""

    def observe(self, clips: pdiff.Clips) -> Tensor:
        things = clips.latest(self.background)[:, 0]
        if not clips.watched.view(torch.uint8).min():  # Far quicker than `all`.
            # A clock's digits arrive and stay too, and would make that normal all round it.
            hidden = functional.adaptive_max_pool2d((~clips.watched).float(), self.shape[1:])
            things = things * (1 - hidden[clips.cameras, None])
        return self.describe(things)

    def activity(self, observed: Tensor) -> Tensor:
        return observed.abs().amax(1)


class Tint(_Things):
    """The colour of the foreground, wherever it is. It is zero in grey or infrared footage."""

    def describe(self, things: Tensor) -> Tensor:
        return 5 * things[:, TINT]


class _Tolerated(_Things):
    """Values in units of a tolerance: the most that normal footage showed nearby.

    How far "nearby" reaches is cross-validated for each camera. Where people keep to a path it is
    short, and where each takes a new line it is long.
    """

    tolerance: Tensor

    class Options(_Things.Options):
        reach: tuple[PositiveInt, PositiveInt] = (16, 56)
        """What was normal in one place is also normal within a radius. These are its smallest and
        largest values, in frame pixels."""
        floor: PositiveFloat = 0.1
        """The minimum tolerance, where normal footage showed nothing. A cell that is all foreground
        has a value of 1."""

    def __init__(self, options: Options, setup: pdiff.Setup) -> None:
        super().__init__(options, setup)
        self.register_buffer("tolerance", torch.ones(setup.cameras, *self.shape))

    def fit(self, sample: Sequence[pdiff.Clips]) -> None:
        seen = defaultdict(list)
        seconds: dict[int, float] = defaultdict(float)
        for clips in sample:
            values = super().observe(clips)
            for camera in clips.cameras.unique().tolist():
                own = values[clips.cameras == camera]
                seen[camera].append(own.amax(0))
                seconds[camera] += len(own) / (self.setup.fps or NOMINAL_FPS)
        for camera, maxima in seen.items():
            folds = torch.stack(maxima).tensor_split(min(_FOLDS, len(maxima)))
            most = torch.stack([fold.amax(0) for fold in folds])
            self.tolerance[camera] = self._tolerance_of(most, seconds[camera] >= LONG_ENOUGH)

    def observe(self, clips: pdiff.Clips) -> Tensor:
        ratios = super().observe(clips) / self.tolerance.index_select(0, clips.cameras)
        if self.training:  # What the tolerance left out must not be learned either.
            ratios = ratios * (ratios.amax(1, keepdim=True) <= _INCIDENT)
        return 2 * ratios

    def _tolerance_of(self, folds: Tensor, is_long: bool) -> Tensor:
        """(K, h, w), from the most that each fold of one camera's footage showed."""
        least, most = sorted(max(pixels // self.cell, 1) for pixels in self.options.reach)
        floor = self.options.floor
        if is_long:
            folds = _without_incident(folds, most, floor)
        # A cell more than the folds need of each other.
        enough = (r for r in range(least, most) if _unexplained(folds, r - 1).max() < floor)
        reach = next(enough, most)
        nearby = pdiff.blur(pdiff.dilate(folds.amax(0, keepdim=True), 2 * reach + 1))[0]
        # What turned up in new places in two folds may turn up anywhere. Once may be an incident.
        unexplained = _unexplained(folds, reach).sort(dim=0).values[-2:][0]
        return nearby + (_CONSISTENT * unexplained).clamp(min=floor)[:, None, None]


def _without_incident(folds: Tensor, reach: int, floor: float) -> Tensor:
    """Drop a fold or two that stand far out from the rest, if those all explain each other.

    Calibration then finds that stretch, and names it.
    """
    for length in (1, 2) if len(folds) == _FOLDS else ():
        for first in range(_FOLDS - length + 1):
            rest = torch.cat([folds[:first], folds[first + length :]])
            both = torch.stack([folds[first : first + length].amax(0), rest.amax(0)])
            stands_out = _unexplained(both, reach)[0].max() > _INCIDENT * floor
            if stands_out and _unexplained(rest, reach).max() < floor:
                return rest
    return folds


def _unexplained(folds: Tensor, reach: int) -> Tensor:
    """(folds, K): the floor that each fold needs, if the others set the tolerance."""
    if len(folds) == 1:
        return folds.amax((2, 3))
    others = pdiff.dilate(folds, 2 * reach + 1).topk(2, dim=0).values[1]
    return (folds / _CONSISTENT - others).amax((2, 3))


class Presence(_Tolerated):
    """The foreground's place, size and contrast, relative to what is normal there."""

    def describe(self, things: Tensor) -> Tensor:
        return _with_surroundings(torch.cat([things[:, PRESENCE], things[:, CONTRAST] / 2], dim=1))


class Dwell(_Tolerated):
    """Where foreground has stood still and for how long, relative to what is normal there."""

    def describe(self, things: Tensor) -> Tensor:
        return _with_surroundings(things[:, DWELL])


def _with_surroundings(values: Tensor) -> Tensor:
    """Each occupied cell also gets the means round it, which tell a large thing from a small."""
    is_occupied = values[:, :1] > 0
    return torch.cat([values, 1.5 * pdiff.box_mean(values, 3) * is_occupied], dim=1)
