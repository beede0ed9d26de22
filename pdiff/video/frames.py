"""The preprocessing that a model asks for, and the frames that it gets."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Literal, NamedTuple

from pydantic import Field

from pdiff.core.component import Options
from pdiff.errors import FootageError

if TYPE_CHECKING:
    import numpy as np

    from pdiff.video.source import Video

MAX_SIDE = 8192
"""The longest side of any picture that pdiff reads. 8K video is 7,680 pixels wide."""


class Preprocessing(Options):
    """How footage is brought to a model."""

    width: int = Field(gt=0, le=MAX_SIDE)
    """The working width in pixels."""
    height: int = Field(gt=0, le=MAX_SIDE)
    """The working height in pixels."""
    channels: Literal[1, 3] = 3
    """1 for grey, 3 for RGB."""
    stretch: bool = False
    """Whether pictures of any shape are accepted, and stretched to the working size."""
    fps: float | None = Field(default=None, gt=0)
    """The working frame rate. Without one, every frame is used."""
    resize: Literal["area", "bilinear"] = "area"
    """`area` is antialiased and fast. `bilinear` is OpenCV's, which the papers use."""
    aspect: float | None = Field(default=None, gt=0)
    """Width over height of the training footage. Without `stretch`, other shapes are refused."""


class Frame(NamedTuple):
    """One frame of the source. Only working frames carry pixels."""

    index: int  # type: ignore[assignment]  # Hides tuple.index, which a frame has no use for.
    """Its place in the source, from 0."""
    time: float
    """Seconds from the start."""
    pixels: "np.ndarray | None" = None
    """uint8 (H, W, C) at the working size. None between working frames and for a lost frame."""
    lost: bool = False
    """Whether it is missing or could not be decoded."""
    elapsed: float = 1.0
    """The time since the previous working frame, in working periods."""
    discontinuity: bool = False
    """True on the first working frame and after a gap: history must start again."""
    video: str = ""
    """The name of the video that it is from. Default: the stream's."""
    size: tuple[int, int] = (0, 0)
    """The width and height of a working frame's source picture."""
    source: "Video | None" = None
    """The video that a working frame was read from."""


def check_size(name: object, width: int, height: int) -> None:
    if max(width, height) > MAX_SIDE:
        raise FootageError(
            f"{name} is {width}x{height}, and pdiff reads at most {MAX_SIDE} pixels a side. "
            "Scale it down."
        )


def batches(frames: Iterable[Frame], size: int) -> Iterator[list[Frame]]:
    """Runs of frames with at most `size` working ones. A discontinuity opens a new run."""
    batch: list[Frame] = []
    working = 0
    for frame in frames:
        if batch and (frame.discontinuity or working == size):
            yield batch
            batch = []
            working = 0
        batch.append(frame)
        if frame.pixels is not None:
            working += 1
    if batch:
        yield batch
