"""Regions that never count towards a score: rectangles, polygons and masks."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps

from pdiff.errors import FootageError, PdiffError
from pdiff.video.frames import Preprocessing
from pdiff.video.listing import IMAGE_SUFFIXES
from pdiff.video.preprocess import ASPECT_TOLERANCE

_RECTANGLE = "X_MIN,Y_MIN,X_MAX,Y_MAX in source pixels"
_OVERHANG = 1.02
"""A polygon that reaches further beyond the picture was drawn on a larger one."""


@dataclass(frozen=True)
class Polygon:
    """Its corners are in source pixels, or in shares of the picture's sides if none is above 1."""

    name: str
    corners: Sequence[tuple[float, float]]

    def mask(self, size: tuple[int, int], grid: tuple[int, int]) -> np.ndarray:
        """The cells of a grid (across, down) that it touches, in a source of (width, height)."""
        corners = np.array(self.corners, float)
        shares = corners if corners.max() <= 1 else corners / size
        if shares.max() > _OVERHANG:
            raise FootageError(
                f"The zone '{self.name}' reaches beyond the {size[0]}x{size[1]} picture."
            )
        mask = np.zeros(grid[::-1], np.uint8)
        cells = np.minimum(shares * grid, np.subtract(grid, 1)).astype(np.int32)
        return cv2.fillPoly(mask, [cells], (1,)) > 0


@dataclass(frozen=True)
class Outside:
    """All that lies in none of some polygons."""

    polygons: Sequence[Polygon]

    def mask(self, size: tuple[int, int], grid: tuple[int, int]) -> np.ndarray:
        return ~np.any([polygon.mask(size, grid) for polygon in self.polygons], axis=0)


Ignore = str | Path | Sequence[float] | np.ndarray | Polygon | Outside
"""(x_min, y_min, x_max, y_max) or the same as text, a mask's file, a mask (H, W), or a shape."""


class Ignored:
    """Regions, checked as far as they can be before the footage's size is known."""

    def __init__(self, regions: Iterable[Ignore], preprocessing: Preprocessing) -> None:
        self.regions = [_read(region) for region in regions]
        self._working = preprocessing.width, preprocessing.height
        self._masks: dict[tuple[int, int], np.ndarray] = {}

    def mask(self, size: tuple[int, int]) -> np.ndarray:
        """The working pixels that the regions touch, in a source of (width, height)."""
        if size not in self._masks:
            fitted = [self._fit(region, size) for region in self.regions]
            if (mask := np.any(fitted, axis=0)).all():
                raise FootageError("The ignored regions cover the whole picture.")
            self._masks[size] = mask
        return self._masks[size]

    def _fit(self, region: np.ndarray | Polygon | Outside, size: tuple[int, int]) -> np.ndarray:
        if not isinstance(region, np.ndarray):
            return region.mask(size, self._working)
        return self._fit_mask(region, size) if region.ndim == 2 else self._fit_box(region, size)

    def _fit_box(self, box: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        if (box[:2] >= size).any():
            raise FootageError(
                f"The ignored rectangle {_shown(box)} lies outside the {size[0]}x{size[1]} picture."
            )
        left, top, right, bottom = box * np.tile(self._working, 2) / np.tile(size, 2)
        mask = np.zeros(self._working[::-1], bool)
        mask[int(top) : math.ceil(bottom), int(left) : math.ceil(right)] = True
        return mask

    def _fit_mask(self, mask: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        height, width = mask.shape
        if abs(width / height * size[1] / size[0] - 1) > ASPECT_TOLERANCE:
            raise FootageError(
                f"The mask is {width}x{height}, which is not the shape of the {size[0]}x{size[1]} "
                "picture. Paint it over a frame of this camera."
            )
        shares = cv2.resize(mask.astype(np.float32), self._working, interpolation=cv2.INTER_AREA)
        return shares > 1e-3


def _read(region: Ignore) -> np.ndarray | Polygon | Outside:
    """A box (4,), a mask (H, W), or a shape as it is."""
    if isinstance(region, Polygon | Outside):
        return region
    if isinstance(region, str | Path) and Path(region).is_file():
        return _read_mask(Path(region))
    if isinstance(region, str | Path) and Path(region).suffix.lower() in IMAGE_SUFFIXES:
        raise PdiffError(f"The mask image {region} does not exist.")
    words = re.split(r"[,;\s]+", region.strip("()[] ")) if isinstance(region, str) else region
    try:
        values = np.asarray(words, float)
    except (ValueError, TypeError):
        raise PdiffError(f"'{region}' is neither a mask image nor {_RECTANGLE}.") from None
    if values.ndim == 2 and np.asarray(words).dtype in (bool, np.uint8):
        return _checked(values > 0, "The mask")
    if values.shape != (4,) or not np.isfinite(values).all():
        raise PdiffError(f"A region is {_RECTANGLE}, or a mask of bool or uint8, not {region}.")
    if (values < 0).any() or (values[2:] - values[:2] < 1).any():
        raise PdiffError(
            f"The rectangle {_shown(values)} must be {_RECTANGLE}: its top left corner, then its "
            "bottom right one."
        )
    return values


def _read_mask(path: Path) -> np.ndarray:
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise PdiffError(f"{path} can't be read as a mask image: {error}") from error
    pixels = np.asarray(image.convert("RGBA"))
    # On a clear layer any paint counts, even black.
    paint = pixels[..., :3].max(2) if pixels[..., 3].all() else pixels[..., 3]
    if np.mean(abs(paint - paint.max() / 2) < paint.max() / 4) > 0.1:
        raise PdiffError(f"{path} has shades of grey. A mask is white where ignored, else black.")
    return _checked(paint > paint.max() / 2, str(path))


def _checked(mask: np.ndarray, name: str) -> np.ndarray:
    if mask.all() or not mask.any():
        marked = "the whole picture" if mask.any() else "nothing"
        raise PdiffError(f"{name} marks {marked}. A mask is white where ignored, else black.")
    return mask


def _shown(box: np.ndarray) -> str:
    return ",".join(f"{edge:g}" for edge in box)
