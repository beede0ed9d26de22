"""Which entries of a folder are footage, and in what order."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp"})
VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".ts", ".mts", ".m2ts", ".mpg", ".mpeg"}
    | {".wmv", ".asf", ".flv", ".3gp", ".h264", ".h265", ".mjpeg"}
)
NOT_FOOTAGE = ".nomedia"
"""A file that keeps its folder out of searches, as a report's previews must be."""
_SYSTEM_FOLDERS = frozenset({"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"})


def natural_key(name: str) -> list[str | int]:
    """Sorts `2` before `10`."""
    parts = re.split(r"(\d+)", name.casefold())
    return [int(part) if place % 2 else part for place, part in enumerate(parts)]


def absolute(path: Path) -> Path:
    """Without `..`, but with links left alone: a link's name is the name that the user knows."""
    return Path(os.path.normpath(path.absolute()))


def entries(folder: Path) -> list[Path]:
    """What a folder holds, in natural order and without hidden or system files."""
    visible = (p for p in folder.iterdir() if p.name[0] != "." and p.name not in _SYSTEM_FOLDERS)
    return sorted(visible, key=lambda path: (natural_key(path.stem), path.name))


def frame_files(folder: Path) -> list[Path]:
    return [path for path in entries(folder) if _is_frame(path)]


def footage_under(folder: Path, _above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Every video file and frame folder at or below a folder."""
    if (real := folder.resolve()) in _above:  # A link back to a parent.
        return
    frames, inside = 0, list[Path]()
    for path in entries(folder):
        if _is_frame(path):
            frames += 1
        elif path.is_dir() and not (path / NOT_FOOTAGE).exists():
            inside += footage_under(path, _above | {real})
        elif path.suffix.lower() in VIDEO_SUFFIXES:
            inside.append(path)
    # A picture or two beside each video is a thumbnail.
    if frames > max(1, 2 * len(inside)):
        yield folder
    yield from inside


def _is_frame(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES and re.search(r"\d", path.stem) is not None
