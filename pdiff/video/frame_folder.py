"""Reading a folder of numbered pictures as a video."""

import math
from collections.abc import Collection, Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from pdiff.errors import FootageError
from pdiff.video.frames import MAX_SIDE, check_size
from pdiff.video.listing import changing_numbers, frame_files
from pdiff.video.source import NOMINAL_FPS, Slot, Source, Wanted, always, span

_DETAIL_TO_SPARE = 1.5  # A JPEG is decoded at no less than this times the working size.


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


class FrameFolder(Source):
    """Frames in the order of their numbers. A missing number is a lost frame."""

    def __init__(self, path: Path, fps: float | None, known_corrupt: Collection[str] = ()) -> None:
        super().__init__(path)
        self.fps = fps
        self._known_corrupt = known_corrupt
        files = frame_files(path)
        if not files:
            raise FootageError(f"{path} holds no numbered JPEG, PNG, TIFF or BMP frames.")
        self._files = dict(zip(self._places(files), files, strict=True))
        self.frames = max(self._files) + 1

    def read(self, wanted: Wanted = always) -> Iterator[Slot]:
        for index in range(self.frames):
            time = index / (self.fps or NOMINAL_FPS)
            file = self._files.get(index)
            if file is None or not wanted(time):
                yield Slot(time, lost=file is None)
                continue
            try:
                picture, self.full_size = read_image(file, self.averaged_to)
                yield Slot(time, picture)
            except (OSError, ValueError, SyntaxError) as error:  # Pillow raises all three.
                expected = file.name in self._known_corrupt
                reason = "it is corrupt in the benchmark itself" if expected else error
                self.note(f"frame {index} ({file.name}) is lost: {reason}.", damage=not expected)
                yield Slot(time, lost=True)

    def _places(self, files: list[Path]) -> list[int]:
        """Each file's frame index, which leaves room for missing numbers."""
        in_order = list(range(len(files)))
        numbers = changing_numbers(files)
        if numbers is None:
            return in_order
        for (a, first), (b, second) in pairwise(zip(numbers, files, strict=True)):
            if a == b:
                raise FootageError(
                    f"{self.path}: {first.name} and {second.name} have the same frame number. "
                    "Keep one set of frames in a folder."
                )
        step = math.gcd(*(number - numbers[0] for number in numbers))
        places = [(number - numbers[0]) // step for number in numbers]
        if np.median(np.diff(places)) > 1 or places[-1] > 100 * len(files):
            self.note("its numbers are uneven, so frames are taken in order.", damage=False)
            return in_order
        if step > 1:
            self.note(f"its numbers go up by {step}; each file is one frame.", damage=False)
        for (a, first), (b, second) in pairwise(zip(places, files, strict=True)):
            if b > a + 1:
                gap = f"a gap between {first.name} and {second.name}"
                self.note(f"{gap}, so {span(a + 1, b - 1)} will have no score.", damage=False)
        return places
