"""Background subtraction against a running background, which each stream keeps for itself.

OpenCV filters the pictures, and compiled loops apply the rules for each pixel.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from pydantic import PositiveFloat
from torch import Tensor

import pdiff
from pdiff_plugins.compiled import clipped, compiled, inlined, shrunk

PRESENCE = slice(0, 1)
"""The share of a cell that things cover."""
CONTRAST = slice(1, 2)
"""How much their brightness differs from the background's. Its sign can change with the light."""
DWELL = slice(2, 4)
"""The share that has been still for a second or so, and for most of a minute."""
TINT = slice(4, 6)
"""Their colour, as red less green and blue less yellow."""

_PRESENCE, _CONTRAST, _DWELL, _TINT = (part.start for part in (PRESENCE, CONTRAST, DWELL, TINT))

_SHRINK, _CELL = 4, 8
"""In frame pixels: the side of the background's pixels, and of a cell of the output."""
_BLACK = 24
"""Added before taking logarithms, so that noise in the dark stays small."""
_OPPONENTS = np.array([[1 / 3, 1 / 3, 1 / 3], [0.7, -0.7, 0], [-0.35, -0.35, 0.7]], np.float32)
_NEIGHBOURS = np.ones((3, 3), np.uint8)
_LIGHT_WINDOW = (11, 11)
_TREMBLE = 0.15
"""The share of an edge's contrast by which a steady camera's picture may change."""
_CLEAR = 1.75
"""In tolerances: a difference that is surely more than noise."""
_SPECK = 2.5
"""In the background's pixels: the largest area whose staying counts for nothing."""
_UNWINDING = 4
"""The seconds of stillness that a second of movement undoes."""
_MOVES, _SWAYS = 0.8, 0.25
"""In tolerances: how much a pixel changes if what it shows moves, or only sways."""
_MOVING_SHARE, _SWAY_SHARE = 0.3, 0.1
"""A place moves, or sways, while more than this much of the things round it does."""
_SWAY_DELAY = 0.8
"""The share of its time that isn't counted while it sways. Not all, since noise looks the same."""
_SAME_SCENE = 0.7
"""The share of the picture that must match the older layer for it to be trusted."""
_STIRRING, _STIRRING_SHARE = 5, 0.15
"""A thing stirs for so many seconds after this share of it has shifted."""
_FOLLOWING = 0.5
"""The seconds by which the background lags the light. Only quicker change can be a thing."""
_DWELL_RAMPS = ((0.3, 1.3), (15.0, 45.0))
"""The seconds of stillness over which each of the `DWELL` channels rises from 0 to 1."""


class RunningBackground(pdiff.Extractor):
    """Background subtraction with a running background: the foreground in each 8-pixel cell.

    The background follows the light, and takes in a thing once it has stayed for
    `events.settle_seconds`. The channels are `PRESENCE`, `CONTRAST`, `DWELL` and `TINT`.
    """

    class Options(pdiff.Options):
        tolerance: PositiveFloat = 0.12
        """The least difference that counts, as the logarithm of a ratio of brightness."""

    def __init__(self, options: Options, setup: pdiff.Setup) -> None:
        super().__init__(options, setup)
        self.shape = (TINT.stop, setup.height // _CELL, setup.width // _CELL)

    def initial_state(self) -> dict[int, "_Subtractor"]:
        """By camera, since the scene may come to know the stream as another."""
        return {}

    def prepare(self, window: pdiff.Window) -> Tensor:
        pictures = _log_colours(window.distinct)
        things = np.zeros((len(window.runs), *self.shape), np.float32)
        frames = zip(window.runs.tolist(), window.cameras.tolist(), window.times, strict=True)
        for cells, ((row,), camera, time) in zip(things, frames, strict=True):
            if camera not in window.state:
                empty = _log_colours(window.backgrounds[camera, None])[0]
                window.state[camera] = _Subtractor(
                    pictures[row], empty, time, self.options.tolerance, self.setup.settle_seconds
                )
            window.state[camera].push(pictures[row], time, cells)
        return torch.from_numpy(things).to(window.distinct.device)


@dataclass
class _Comparison:
    """A picture against the nearer layer of the background."""

    background: np.ndarray
    tolerance: np.ndarray
    excess: np.ndarray
    """The difference, in tolerances."""


class _Subtractor:
    """One stream's background, in two layers. A pixel that matches either is background.

    The recent layer starts as the stream's first frame, so what was already there raises nothing.
    The older one has the training footage's background behind that, so neither does its leaving.
    """

    def __init__(
        self, first: np.ndarray, empty: np.ndarray, time: float, tolerance: float, settle: float
    ) -> None:
        self._tolerance, self._settle_seconds = float(tolerance), settle
        self._layers = np.stack([first, empty])
        self._time = time
        self._step = 0.0
        self._previous = first
        self._lately = first.copy()
        """The mean of the last few pictures."""
        self._usual_upheaval = 0.0
        self._held = np.zeros(first.shape[1:], bool)
        """Things and their rims, behind which the background can't be seen."""
        self._busy = np.zeros(first.shape[1:], np.float32)
        """The share of the last few seconds in which each pixel changed."""
        self._uncovered = np.zeros_like(self._busy)
        """1 where the older layer has just come out from behind the recent one. It then fades."""
        self._still_seconds = np.zeros_like(self._busy)
        self._covered_seconds = np.zeros_like(self._busy)
        self._clear_ghosts(first)

    def push(self, picture: np.ndarray, time: float, cells: np.ndarray) -> None:
        """Take the next picture, (C, h, w), and add the extractor's channels for it to `cells`."""
        self._step = float(min(max(time - self._time, 0), 2))
        self._time = time
        self._note_changes(picture)
        recent, older = (self._relight(layer, picture) for layer in self._layers)
        compared = self._compare(recent, older)
        things = _things(picture, compared, self._covered_seconds)
        # What has been lying there is still a thing while a passer-by confuses its outline.
        things |= (compared.excess > 1) & (self._still_seconds > 2)

        change = _distance(picture, self._lately) / compared.tolerance
        self._lately += (picture - self._lately) * self._rate(0.2)
        # What matches the recent layer hasn't arrived, even where the older one is being used.
        has_arrived = things & (recent > compared.tolerance)
        self._time_stillness(has_arrived, change)
        _run_timer(self._covered_seconds, things, self._step, self._rate(1))
        self._held = _grown(things)

        # Whatever differs but is no thing is light, or the ground where something has left.
        rates = self._rate(_FOLLOWING), self._rate(60)
        is_calm = (recent < compared.tolerance) | (change <= _MOVES)
        _follow(self._layers[0], picture, has_arrived, is_calm, *rates)
        _follow(self._layers[1], picture, things, older < compared.tolerance, *rates)
        self._settle(picture, compared.background)
        _describe(cells, picture, compared.background, compared.excess, things, self._still_seconds)

    def _clear_ghosts(self, first: np.ndarray) -> None:
        """Drop from the older layer what has gone, such as someone who sat through training."""
        older = self._layers[1].copy()
        distance = self._relight(older, first)
        if self._is_same_scene(distance):
            things = _things(first, self._against(older, distance), self._covered_seconds)
            self._layers[1] = np.where(_grown(things), older, first)

    def _is_same_scene(self, distance: np.ndarray) -> bool:
        return int(np.count_nonzero(distance < self._tolerance)) > _SAME_SCENE * distance.size

    def _note_changes(self, picture: np.ndarray) -> None:
        """Start afresh if most of the picture changes at once, as when a light is switched on."""
        previous, self._previous = self._previous, picture
        changed = _distance(picture, previous) > 0.7 * self._tolerance
        cv2.accumulateWeighted(_grown(changed).view(np.uint8), self._busy, self._rate(3))
        blocks = cv2.resize(changed.astype(np.float32), (8, 6), interpolation=cv2.INTER_AREA)
        upheaval = np.count_nonzero(blocks > 0.3) / blocks.size
        if upheaval > self._usual_upheaval + 0.4:
            # The ground beneath someone who lies there is lit like the ground nearby.
            change = picture - previous
            relit = self._layers[0] + _local_mean(change, ~self._held)
            self._layers[0] = np.where(self._still_seconds > 1, relit, picture)
            self._lately += change
        self._usual_upheaval += (upheaval - self._usual_upheaval) * self._rate(1)

    def _relight(self, layer: np.ndarray, picture: np.ndarray) -> np.ndarray:
        """Give a layer the picture's light, and say how far each pixel then is from the picture's.

        That is the overall change of light, and then what the background nearby did.
        """
        sample = (picture[:, ::3, ::3] - layer[:, ::3, ::3]).reshape(len(layer), -1)
        sample.partition(middle := sample.shape[1] // 2)
        layer += sample[:, middle, None, None]
        is_background = (_distance(picture, layer) < self._tolerance) & ~self._held
        layer += _local_mean(picture - layer, is_background)
        return _distance(picture, layer)

    def _compare(self, recent: np.ndarray, older: np.ndarray) -> _Comparison:
        """`recent` and `older` are the picture's distances from the two layers."""
        use_older = cv2.blur(older, (3, 3)) < cv2.blur(recent, (3, 3))
        if self._is_same_scene(older):
            # What keeps moving is no part of the scene, even if it was in the first frame.
            use_older |= (self._busy > 0.4) | self._stirring(recent, older)
        background = _chosen(use_older, self._layers[1], self._layers[0])
        return self._against(background, _chosen(use_older, older[None], recent[None])[0])

    def _against(self, background: np.ndarray, distance: np.ndarray) -> _Comparison:
        tolerance = self._tolerance + _TREMBLE * _edges(background)
        return _Comparison(background, tolerance, distance / tolerance)

    def _stirring(self, recent: np.ndarray, older: np.ndarray) -> np.ndarray:
        """The whole of each thing that has lately uncovered some of the ground beside it.

        That tells someone who stands there from a parked van, which passers-by only hide.
        """
        shows_ground = (older < self._tolerance) & (recent > 2 * self._tolerance)
        self._uncovered = np.maximum(self._uncovered - self._step / _STIRRING, shows_ground)
        if not self._uncovered.any():
            return shows_ground
        count, regions = cv2.connectedComponents((older > self._tolerance).view(np.uint8))
        is_beside = _grown(self._uncovered > 0)
        return _grown(_regions_with_share(regions, count, is_beside, _STIRRING_SHARE))

    def _time_stillness(self, things: np.ndarray, change: np.ndarray) -> None:
        """Movement winds the timer back, so a passer-by hardly affects what has long been still."""
        is_starting = self._still_seconds < 1
        _run_timer(self._still_seconds, things, self._step, self._rate(0.3))
        _unwind(self._still_seconds, is_starting, things, change, self._step)

    def _settle(self, picture: np.ndarray, background: np.ndarray) -> None:
        """Take in what has stayed long enough, and remember the ground beneath it."""
        if self._covered_seconds.max() > self._settle_seconds:
            # All of it at once, although it covered some pixels a little before others.
            is_near = _grown(self._covered_seconds > self._settle_seconds, 16)
            settled = _grown(is_near & (self._covered_seconds > 0.8 * self._settle_seconds), 2)
            np.copyto(self._layers[1], background, where=settled)
            np.copyto(self._layers[0], picture, where=settled)
            self._covered_seconds[settled] = 0

    def _rate(self, seconds: float) -> float:
        """The weight of this frame in a running mean over so long."""
        return 1 - math.exp(-self._step / seconds)


def _things(picture: np.ndarray, compared: _Comparison, covered_seconds: np.ndarray) -> np.ndarray:
    """The regions of difference that are things, as a mask."""
    count, regions = cv2.connectedComponents((compared.excess > 1).view(np.uint8))
    things = np.zeros(regions.shape, bool)
    if count > 1:
        background, excess = compared.background, compared.excess
        sums = np.zeros((count, 6))
        _judge(things, sums, regions, picture, background, excess, covered_seconds)
    return things


@compiled
def _judge(
    things: np.ndarray,
    sums: np.ndarray,
    regions: np.ndarray,
    picture: np.ndarray,
    background: np.ndarray,
    excess: np.ndarray,
    covered_seconds: np.ndarray,
) -> None:
    """Mark the regions that are things. `sums` is zeros.

    A thing's outline is in the picture, where that of a thing that has left is in the background.
    And it hides the ground's texture, where light and shade leave that as it was. Less is asked
    of an outline that has just been a thing's.
    """
    sharper, clear, inside, shared, seen_energy, known_energy = 0, 1, 2, 3, 4, 5
    height, width = regions.shape
    for y in range(height):
        for x in range(width):
            region, neighbours_outside = regions[y, x], 0
            if not region:
                continue
            sums[region, clear] += excess[y, x] > _CLEAR
            for row in range(max(y - 1, 0), min(y + 2, height)):
                for column in range(max(x - 1, 0), min(x + 2, width)):
                    neighbours_outside += regions[row, column] == 0
                    if not regions[row, column] and (row == y or column == x):
                        lately = max(covered_seconds[y, x], covered_seconds[row, column])
                        ratio = 0.7 if lately > 0.35 else 1.15
                        least = ratio * _step(background, y, x, row, column) + 0.03
                        sums[region, sharper] += _step(picture, y, x, row, column) - least
            if not neighbours_outside:
                seen, known = _texture(picture, y, x), _texture(background, y, x)
                sums[region, inside] += 1
                sums[region, shared] += seen * known
                sums[region, seen_energy] += seen * seen
                sums[region, known_energy] += known * known

    # Encoders and captions leave stray lines along the picture's edge.
    for y in range(1, height - 1):
        for x in range(1, width - 1):
            region = regions[y, x]
            # As in Canny's hysteresis, a faint region counts only if some of it is clear.
            if sums[region, sharper] > 0 and sums[region, clear] > 0:
                energy = math.sqrt(sums[region, seen_energy] * sums[region, known_energy])
                things[y, x] = sums[region, inside] < 20 or sums[region, shared] <= energy / 2


@inlined
def _step(picture: np.ndarray, y: int, x: int, row: int, column: int) -> float:
    """How much two pixels differ."""
    squares = 0.0
    for channel in range(len(picture)):
        difference = picture[channel, y, x] - picture[channel, row, column]
        squares += difference * difference
    return math.sqrt(squares)


def _regions_with_share(
    regions: np.ndarray, count: int, marked: np.ndarray, share: float
) -> np.ndarray:
    """The regions of which more than a share is marked, as a mask."""
    areas = np.bincount(regions[regions > 0], minlength=count)
    has_share = np.bincount(regions[marked], minlength=count) > share * areas
    has_share[0] = False
    return has_share.take(regions)


@compiled
def _run_timer(seconds: np.ndarray, running: np.ndarray, step: float, fading: float) -> None:
    """A timer fades where it isn't running, so that a glitch doesn't reset it."""
    for y in range(seconds.shape[0]):
        for x in range(seconds.shape[1]):
            # It ends at zero, since arithmetic on denormal numbers is slow.
            faded = seconds[y, x] * (1 - fading) if seconds[y, x] > 1e-9 else 0.0
            seconds[y, x] = seconds[y, x] + step if running[y, x] else faded


@compiled
def _unwind(
    seconds: np.ndarray,
    is_starting: np.ndarray,
    things: np.ndarray,
    change: np.ndarray,
    step: float,
) -> None:
    """Take off the time in which a pixel, or the things round it, were not still."""
    height, width = seconds.shape
    for y in range(height):
        for x in range(width):
            if not seconds[y, x]:
                continue
            present = moving = swaying = 0
            for row in range(y - 2, y + 3):
                for column in range(x - 2, x + 3):
                    near = _mirrored(row, height), _mirrored(column, width)
                    if things[near]:
                        present += 1
                        moving += change[near] > _MOVES
                        swaying += change[near] > _SWAYS
            unwinding = _UNWINDING if change[y, x] > _MOVES else 0.0
            # It doesn't start beside movement, and starts slowly in someone who only pauses.
            if is_starting[y, x] and moving > _MOVING_SHARE * present:
                unwinding += 1
            elif is_starting[y, x] and swaying > _SWAY_SHARE * present:
                unwinding += _SWAY_DELAY
            seconds[y, x] = max(seconds[y, x] - step * unwinding, 0.0)


@inlined
def _mirrored(index: int, length: int) -> int:
    return length - 1 - abs(length - 1 - abs(index))


@compiled
def _follow(
    layer: np.ndarray,
    picture: np.ndarray,
    is_hidden: np.ndarray,
    is_quick: np.ndarray,
    quickly: float,
    slowly: float,
) -> None:
    """Move a layer towards the picture, at one of two rates."""
    for channel in range(len(layer)):
        for y in range(layer.shape[1]):
            for x in range(layer.shape[2]):
                rate = np.float32(quickly if is_quick[y, x] else slowly)
                difference = picture[channel, y, x] - layer[channel, y, x]
                layer[channel, y, x] += np.float32(0) if is_hidden[y, x] else rate * difference


@compiled
def _describe(
    cells: np.ndarray,
    picture: np.ndarray,
    background: np.ndarray,
    excess: np.ndarray,
    things: np.ndarray,
    still_seconds: np.ndarray,
) -> None:
    """Add each pixel of a thing to its cell."""
    height, width = things.shape
    side = _CELL // _SHRINK
    for y in range(height):
        for x in range(width):
            if not things[y, x]:
                continue
            cell, share = cells[:, y // side, x // side], 1 / (side * side)
            presence = share * min(excess[y, x] - 0.5, 1.0)
            cell[_PRESENCE] += presence
            cell[_CONTRAST] += share * abs(picture[0, y, x] - background[0, y, x])
            for ramp in range(len(_DWELL_RAMPS)):
                dwell = _dwell(still_seconds[y, x], ramp)
                if dwell > 0:
                    # Specks are mostly scraps of ground that something hid from the stream's start.
                    area = 0.0
                    for row in range(y - 2, y + 3):
                        for column in range(x - 2, x + 3):
                            near = _mirrored(row, height), _mirrored(column, width)
                            area += things[near] * _dwell(still_seconds[near], ramp)
                    cell[_DWELL + ramp] += presence * dwell * clipped(area / _SPECK - 1, 0.0, 1.0)
            if len(picture) > 1:
                # A tint that the background shares is the light's, and not the thing's.
                red, blue = picture[1, y, x], picture[2, y, x]
                added = math.hypot(red - background[1, y, x], blue - background[2, y, x])
                own = share * min(added / (math.hypot(red, blue) + 1e-6), 1.0)
                cell[_TINT] += own * red
                cell[_TINT + 1] += own * blue


@inlined
def _dwell(seconds: float, ramp: int) -> float:
    start, end = _DWELL_RAMPS[ramp]
    return clipped((seconds - start) / (end - start), 0.0, 1.0)


def _log_colours(pixels: Tensor) -> np.ndarray:
    """Small pictures of log brightness and, in colour, two tints. Light adds to all alike."""
    logs = np.log(shrunk(pixels, _SHRINK) + _BLACK)
    if logs.shape[1] == 1:
        return logs
    return (_OPPONENTS @ logs.reshape(len(logs), 3, -1)).reshape(logs.shape)


def _grown(mask: np.ndarray, pixels: int = 1) -> np.ndarray:
    return cv2.dilate(mask.view(np.uint8), _NEIGHBOURS, iterations=pixels).view(bool)


def _chosen(mask: np.ndarray, where_set: np.ndarray, elsewhere: np.ndarray) -> np.ndarray:
    chosen = elsewhere.copy()
    for channel, source in zip(chosen, where_set, strict=True):
        cv2.copyTo(source, mask.view(np.uint8), channel)
    return chosen


def _distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return _length(first - second)


def _length(vectors: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
    if len(vectors) == 1:
        return np.abs(vectors[0])
    return cv2.magnitude(cv2.magnitude(vectors[0], vectors[1]), vectors[2])


def _edges(picture: np.ndarray) -> np.ndarray:
    return _length([cv2.morphologyEx(each, cv2.MORPH_GRADIENT, _NEIGHBOURS) for each in picture])


@inlined
def _texture(picture: np.ndarray, y: int, x: int) -> float:
    """Fine detail, clipped so that a few strong edges don't outweigh the rest."""
    _, height, width = picture.shape
    laplacian = -4.0 * picture[0, y, x]
    for offset in (-1, 1):
        laplacian += picture[0, _mirrored(y + offset, height), x]
        laplacian += picture[0, y, _mirrored(x + offset, width)]
    return clipped(laplacian, -0.08, 0.08)


def _local_mean(picture: np.ndarray, where: np.ndarray) -> np.ndarray:
    """Over a wide window, of some pixels only. It fades to zero where there are none."""
    weighted = np.concatenate([picture * where, where[None]])
    for image in weighted:
        cv2.blur(cv2.blur(image, _LIGHT_WINDOW), _LIGHT_WINDOW, image)
    return weighted[:-1] / (weighted[-1] + 0.05)
