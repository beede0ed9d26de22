"""From the paths that a user gives to uniquely named videos."""

import math
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Literal

from pdiff.errors import FootageError
from pdiff.footage.listing import IMAGE_SUFFIXES, footage_under
from pdiff.footage.video import Video

Split = Literal["train", "test"]


def find_videos(
    paths: str | Path | Iterable[str | Path], *, split: Split, fps: float | None = None
) -> list[Video]:
    """The videos at each path: a file, a frame folder, a folder of either, or a benchmark's root.

    `split` picks a benchmark's part. `fps` is the rate of frame folders.
    """
    if fps is not None and not 0 < fps < math.inf:
        raise FootageError(f"--fps must be above 0, not {fps:g}.")
    found: dict[Path, Video] = {}
    for path in [paths] if isinstance(paths, str | Path) else paths:
        for video in _videos_at(Path(path), split):
            rate = fps if fps and video.path.is_dir() else video.fps
            found.setdefault(_absolute(video.path), replace(video, fps=rate))
    return _named_apart(list(found.values()))


def videos_under(folder: Path, fps: float | None = None) -> list[Video]:
    """Every video file and frame folder at or below a folder. Their names may collide."""
    return [_video(path, fps) for path in footage_under(folder)]


def _videos_at(path: Path, split: Split) -> list[Video]:
    if not path.exists():
        raise FootageError(f"{path} does not exist.")
    if not path.is_dir():
        if path.suffix.lower() in IMAGE_SUFFIXES:
            raise FootageError(f"{path} is a single picture. Give the folder of frames.")
        return [_video(path, None)]
    if videos := videos_under(path):
        return videos
    raise FootageError(f"{path} holds no video files and no folders of numbered frames.")


def _video(path: Path, fps: float | None) -> Video:
    return Video(_absolute(path).name, path, fps) if path.is_dir() else Video(path.stem, path)


def _absolute(path: Path) -> Path:
    """Without `..`, but with links left alone: a link's name is the name that the user knows."""
    return Path(os.path.normpath(path.absolute()))


def _named_apart(videos: list[Video]) -> list[Video]:
    """Add parent folders to the names that collide, and the extension where that can't help."""
    paths = [_absolute(video.path) for video in videos]
    siblings = Counter((path.parent, v.name) for path, v in zip(paths, videos, strict=True))
    names = [
        path.name if siblings[path.parent, video.name] > 1 else video.name
        for path, video in zip(paths, videos, strict=True)
    ]
    for depth in range(max((len(path.parents) for path in paths), default=0)):
        uses = Counter(names)
        for place, path in enumerate(paths):
            if uses[names[place]] > 1 and depth < len(path.parents):
                names[place] = f"{path.parents[depth].name}/{names[place]}"
    return [replace(video, name=name) for video, name in zip(videos, names, strict=True)]
