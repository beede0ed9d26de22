"""Background subtraction against a running background, which each stream keeps for itself."""

import math
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from pydantic import PositiveFloat
from torch import Tensor

import pdiff

PRESENCE = slice(0, 1)
"""The share of a cell that things cover."""
CONTRAST = slice(1, 2)
"""How much their brightness differs from the background's. Its sign can change with the light."""
DWELL = slice(2, 4)
"""The share that has been still for a second or so, and for most of a minute."""
TINT = slice(4, 6)
"""Their colour, as red less green and blue less yellow."""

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
_DWELL_RAMPS = ((0.3, 1.3), (15, 45))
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
        pictures = _log_colours(window.distinct)[window.runs[:, -1].tolist()]
        found = []
        for picture, camera, time in zip(
            pictures, window.cameras.tolist(), window.times, strict=True
        ):
            if camera not in window.state:
                empty = _log_colours(window.backgrounds[camera, None])[0]
                window.state[camera] = _Subtractor(
                    picture, empty, time, self.options.tolerance, self.setup.settle_seconds
                )
            found.append(window.state[camera].push(picture, time))
        things = torch.from_numpy(np.stack(found)).to(window.distinct.device)
        return pdiff.shrink(things, _CELL // _SHRINK)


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
        self._tolerance, self._settle_seconds = tolerance, settle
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

    def push(self, picture: np.ndarray, time: float) -> np.ndarray:
        """The extractor's channels for the next picture, (C, h, w) from `_log_colours`."""
        self._step = min(max(time - self._time, 0), 2)
        self._time = time
        self._note_changes(picture)
        differences = np.stack([self._without_light(picture - layer) for layer in self._layers])
        self._layers = picture - differences
        distances = _length(differences)
        compared = self._compare(distances)
        things = _things(picture, compared, self._covered_seconds > 0.35)
        # What has been lying there is still a thing while a passer-by confuses its outline.
        things |= (compared.excess > 1) & (self._still_seconds > 2)

        change = _length(picture - self._lately) / compared.tolerance
        moved = change > _MOVES
        self._lately += (picture - self._lately) * self._rate(0.2)
        # What matches the recent layer hasn't arrived, even where the older one is being used.
        has_arrived = things & (distances[0] > compared.tolerance)
        self._time_stillness(has_arrived, moved, change > _SWAYS)
        self._covered_seconds = self._timed(self._covered_seconds, things, 1)
        self._held = cv2.dilate(things.view(np.uint8), _NEIGHBOURS).view(bool)

        # Whatever differs but is no thing is light, or the ground where something has left.
        rates = np.where(distances < compared.tolerance, self._rate(_FOLLOWING), self._rate(60))
        rates[0][~moved] = self._rate(_FOLLOWING)
        rates[0][has_arrived] = rates[1][things] = 0
        self._layers += differences * rates[:, None]
        self._settle(picture, compared.background)
        return self._describe(picture, compared, things)

    def _clear_ghosts(self, first: np.ndarray) -> None:
        """Drop from the older layer what has gone, such as someone who sat through training."""
        difference = self._without_light(first - self._layers[1])
        distance = _length(difference)
        if (distance < self._tolerance).mean() > _SAME_SCENE:
            older = first - difference
            things = _things(first, self._against(older, distance), self._held)
            is_hidden = cv2.dilate(things.view(np.uint8), _NEIGHBOURS).view(bool)
            self._layers[1] = np.where(is_hidden, older, first)

    def _note_changes(self, picture: np.ndarray) -> None:
        """Start afresh if most of the picture changes at once, as when a light is switched on."""
        change = picture - self._previous
        changed = (_length(change) > 0.7 * self._tolerance).astype(np.float32)
        self._previous = picture
        self._busy += (cv2.dilate(changed, _NEIGHBOURS) - self._busy) * self._rate(3)
        upheaval = float((cv2.resize(changed, (8, 6), interpolation=cv2.INTER_AREA) > 0.3).mean())
        if upheaval > self._usual_upheaval + 0.4:
            # The ground beneath someone who lies there is lit like the ground nearby.
            relit = self._layers[0] + _local_mean(change, ~self._held)
            self._layers[0] = np.where(self._still_seconds > 1, relit, picture)
            self._lately += change
        self._usual_upheaval += (upheaval - self._usual_upheaval) * float(self._rate(1))

    def _without_light(self, difference: np.ndarray) -> np.ndarray:
        """Less the overall change of light, and then less what the background nearby did."""
        sample = difference[:, ::3, ::3].reshape(len(difference), -1)
        middle = sample.shape[1] // 2
        difference -= np.partition(sample, middle)[:, middle, None, None]
        is_background = (_length(difference) < self._tolerance) & ~self._held
        return difference - _local_mean(difference, is_background)

    def _compare(self, distances: np.ndarray) -> _Comparison:
        recent, older = distances[0], distances[1]
        use_older = cv2.blur(older, (3, 3)) < cv2.blur(recent, (3, 3))
        if (older < self._tolerance).mean() > _SAME_SCENE:
            # What keeps moving is no part of the scene, even if it was in the first frame.
            use_older |= (self._busy > 0.4) | self._stirring(recent, older)
        background = np.where(use_older, self._layers[1], self._layers[0])
        distance = np.where(use_older, older, recent)
        return self._against(background, distance)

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
        differs = older > self._tolerance
        count, regions = _regions(differs)
        is_beside = differs & (cv2.dilate(self._uncovered, _NEIGHBOURS) > 0)
        areas = np.bincount(regions[differs], minlength=count)
        is_stirring = np.bincount(regions[is_beside], minlength=count) > _STIRRING_SHARE * areas
        return cv2.dilate(is_stirring[regions].view(np.uint8), _NEIGHBOURS).view(bool)

    def _time_stillness(self, things: np.ndarray, moved: np.ndarray, sways: np.ndarray) -> None:
        """Movement winds the timer back, so a passer-by hardly affects what has long been still."""
        present, moving, swaying = (
            cv2.blur((things & mask).astype(np.float32), (5, 5)) for mask in (True, moved, sways)
        )
        # It doesn't start beside movement, and starts slowly in someone who only pauses.
        held_back = np.where(
            moving > _MOVING_SHARE * present, 1, _SWAY_DELAY * (swaying > _SWAY_SHARE * present)
        )
        unwound = self._step * (_UNWINDING * moved + held_back * (self._still_seconds < 1))
        seconds = self._timed(self._still_seconds, things, 0.3) - unwound
        self._still_seconds = np.maximum(seconds, 0, dtype=np.float32)

    def _settle(self, picture: np.ndarray, background: np.ndarray) -> None:
        """Take in what has stayed long enough, and remember the ground beneath it."""
        is_due = self._covered_seconds > self._settle_seconds
        if is_due.any():
            # All of it at once, although it covered some pixels a little before others.
            is_near = cv2.dilate(is_due.view(np.uint8), _NEIGHBOURS, iterations=16).view(bool)
            is_due = is_near & (self._covered_seconds > 0.8 * self._settle_seconds)
            settled = cv2.dilate(is_due.view(np.uint8), _NEIGHBOURS, iterations=2).view(bool)
            np.copyto(self._layers[1], background, where=settled)
            np.copyto(self._layers[0], picture, where=settled)
            self._covered_seconds[settled] = 0

    def _describe(
        self, picture: np.ndarray, compared: _Comparison, things: np.ndarray
    ) -> np.ndarray:
        channels = np.zeros((TINT.stop, *things.shape), np.float32)
        difference = picture - compared.background
        presence = np.minimum(compared.excess - 0.5, 1)
        channels[PRESENCE] = presence
        channels[CONTRAST] = np.abs(difference[0])
        for channel, (start, end) in zip(channels[DWELL], _DWELL_RAMPS, strict=True):
            dwell = things * np.clip((self._still_seconds - start) / (end - start), 0, 1)
            # Specks are mostly scraps of ground that something hid from the stream's start.
            area = cv2.boxFilter(dwell, -1, (5, 5), normalize=False)
            channel[:] = presence * dwell * np.clip((area - _SPECK) / _SPECK, 0, 1)
        if len(picture) > 1:
            # A tint that the background shares is the light's, and not the thing's.
            own = _length(difference[1:]) / (_length(picture[1:]) + 1e-6)
            channels[TINT] = picture[1:] * np.minimum(own, 1)
        return channels * things

    def _rate(self, seconds: float) -> np.float32:
        """The weight of this frame in a running mean over so long."""
        return np.float32(1 - math.exp(-self._step / seconds))

    def _timed(self, seconds: np.ndarray, running: np.ndarray, fading: float) -> np.ndarray:
        """A timer that fades where it isn't running, so that a glitch doesn't reset it."""
        return np.where(running, seconds + self._step, seconds * (1 - self._rate(fading)))


def _things(picture: np.ndarray, compared: _Comparison, is_familiar: np.ndarray) -> np.ndarray:
    """The regions of difference that are things, as a mask.

    A thing's outline is in the picture, where that of a thing that has left is in the background.
    And it hides the ground's texture, where light and shade leave that as it was. Less is asked
    of an outline that `is_familiar`, having just been a thing's.
    """
    differs = (compared.excess > 1).view(np.uint8)
    count, regions = _regions(differs)
    labels = regions.ravel()

    first, second = _outline(differs)

    def steps(image: np.ndarray) -> np.ndarray:
        flat = image.reshape(len(image), -1)
        return np.linalg.norm(flat[:, first] - flat[:, second], axis=0)

    ratio = np.where(is_familiar.ravel()[first] | is_familiar.ravel()[second], 0.7, 1.15)
    sharper = steps(picture) - ratio * steps(compared.background) - 0.03
    is_thing = np.bincount(np.maximum(labels[first], labels[second]), sharper, count) > 0
    # As in Canny's hysteresis, a faint region counts only if some of it is clear.
    is_thing &= np.bincount(regions[compared.excess > _CLEAR], minlength=count) > 0

    is_inner = cv2.erode(differs, _NEIGHBOURS).view(bool)
    seen, known = _texture(picture)[is_inner], _texture(compared.background)[is_inner]
    shared, seen_energy, known_energy, area = (
        np.bincount(regions[is_inner], values, count)
        for values in (seen * known, seen * seen, known * known, None)
    )
    is_thing &= (area < 20) | (shared <= 0.5 * np.sqrt(seen_energy * known_energy))

    things = is_thing[regions]
    # Encoders and captions leave stray lines along the picture's edge.
    things[[0, -1]] = things[:, [0, -1]] = False
    return things


def _regions(mask: np.ndarray) -> tuple[int, np.ndarray]:
    """How many connected regions there are, and each pixel's. Region 0 is outside the mask."""
    count, labels = cv2.connectedComponents(mask.view(np.uint8))
    return count, labels.astype(np.intp)


def _outline(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The flat indices of each pair of neighbours of which just one is in the mask."""
    width = mask.shape[1]
    rows, columns = np.nonzero(mask[:, 1:] != mask[:, :-1])
    left, upper = rows * width + columns, np.flatnonzero(mask[1:] != mask[:-1])
    return np.concatenate([left, upper]), np.concatenate([left + 1, upper + width])


def _log_colours(pixels: Tensor) -> np.ndarray:
    """Small pictures of log brightness and, in colour, two tints. Light adds to all alike."""
    logs = (pdiff.shrink(pixels, _SHRINK) + _BLACK).log_().cpu().numpy()
    if logs.shape[1] == 1:
        return logs
    return (_OPPONENTS @ logs.reshape(len(logs), 3, -1)).reshape(logs.shape)


def _length(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.square(vectors).sum(-3))


def _edges(picture: np.ndarray) -> np.ndarray:
    ranges = [cv2.morphologyEx(channel, cv2.MORPH_GRADIENT, _NEIGHBOURS) for channel in picture]
    return _length(np.stack(ranges))


def _texture(picture: np.ndarray) -> np.ndarray:
    """Fine detail, clipped so that a few strong edges don't outweigh the rest."""
    return cv2.Laplacian(picture[0], -1).clip(-0.08, 0.08)


def _local_mean(picture: np.ndarray, where: np.ndarray) -> np.ndarray:
    """Over a wide window, of some pixels only. It fades to zero where there are none."""

    def smoothed(image: np.ndarray) -> np.ndarray:
        return cv2.blur(cv2.blur(image, _LIGHT_WINDOW), _LIGHT_WINDOW)

    weights = where.astype(np.float32)
    totals = np.stack([smoothed(channel * weights) for channel in picture])
    return totals / (smoothed(weights) + 0.05)
