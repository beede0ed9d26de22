"""Deciding the working size and colour from the training footage."""

from collections.abc import Sequence

from pdiff.footage import Preparation, VideoInfo
from pdiff.recipes.schema import FootageSettings

_MULTIPLE = 16
_SHORTEST = 32
TYPICAL_FOOTAGE = VideoInfo(640, 480, 25.0, 0, colour=True)
"""Stands in where a recipe is built with no footage at hand."""


def preparation_for(
    settings: FootageSettings, footage: Sequence[VideoInfo] = (TYPICAL_FOOTAGE,)
) -> Preparation:
    """The middle video sets the shape, so that an odd one out is the one refused."""
    aspect = sorted(info.width / info.height for info in footage)[len(footage) // 2]
    width = height = settings.size
    if not settings.stretch:
        shorter = round(settings.size * min(aspect, 1 / aspect) / _MULTIPLE) * _MULTIPLE
        shorter = min(max(shorter, _SHORTEST), settings.size)
        width, height = (width, shorter) if aspect >= 1 else (shorter, height)
    seen_colour = settings.colour == "auto" and any(info.colour for info in footage)
    return Preparation(
        width=width,
        height=height,
        channels=3 if settings.colour == "rgb" or seen_colour else 1,
        stretch=settings.stretch,
        fps=settings.fps,
        resize=settings.resize,
        aspect=aspect,
    )
