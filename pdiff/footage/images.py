"""Reading one picture file."""

import math
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from pdiff.errors import FootageError
from pdiff.footage.preparation import MAX_SIDE, check_size

_DETAIL_TO_SPARE = 1.5


def read_image(path: Path, averaged_to: int | None) -> tuple[np.ndarray, tuple[int, int]]:
    """An upright picture (HxW of uint8 or uint16, or HxWx3 RGB), and its own width and height.

    A JPEG that will be averaged down to so many pixels a side is decoded part of the way there.
    """
    try:
        image = Image.open(path)
    except Image.DecompressionBombError as error:
        raise FootageError(f"{path} is over the limit of {MAX_SIDE} pixels a side.") from error
    with image:
        width, height = image.size
        check_size(path, width, height)
        if image.mode in ("I", "F"):
            raise FootageError(f"{path} has 32-bit pixels. Save frames with 8 or 16 bits.")
        if averaged_to:
            # Only by a factor of both sides, or the last pixels would hang over the edge.
            most = max(max(width, height) / averaged_to / _DETAIL_TO_SPARE, 1)
            factor = math.gcd(width, height, 2 ** int(math.log2(most)))
            image.draft(None, (width // factor, height // factor))
        factor = width // image.width
        ImageOps.exif_transpose(image, in_place=True)
        size = image.width * factor, image.height * factor
        if image.mode.startswith("I;16"):
            return np.asarray(image).astype(np.uint16), size
        return np.asarray(image if image.mode in ("L", "RGB") else image.convert("RGB")), size
