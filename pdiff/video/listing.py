"""Which entries of a folder are footage, and in what order."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pdiff.console import counted

IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp"})
BARE_SUFFIXES = frozenset(
    {".h264", ".264", ".avc", ".h265", ".265", ".hevc", ".mjpeg", ".mjpg", ".m2v", ".dav"}
)
"""Those of files that may hold a stream with no container, and so no timestamps."""
VIDEO_SUFFIXES = BARE_SUFFIXES | frozenset(
    {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".ts", ".mts", ".m2ts", ".m2t", ".mpg"}
    | {".mpeg", ".vob", ".ps", ".wmv", ".asf", ".flv", ".f4v", ".3gp", ".3g2", ".ogv", ".gif"}
    | {".mxf", ".dv", ".y4m", ".ivf", ".nut"}
)
PREVIEWS = "report_files"
NOT_FOOTAGE = ".nomedia"
"""A file that marks a folder named `PREVIEWS` as a report's, and keeps it out of searches."""

_FRAGMENT = ".m4s"
_STILL = "still pictures"
_REASONS = {_FRAGMENT: "fragments with no video init file"} | dict.fromkeys(IMAGE_SUFFIXES, _STILL)
_STILLS = re.compile("snap|thumb|still", re.IGNORECASE)  # In a folder's name.
_SYSTEM_NAMES = frozenset(
    {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "Thumbs.db", "desktop.ini"}
)
_LARGEST_INIT = 1 << 16  # Bytes. An init file describes tracks, and holds no pictures.
_FEWEST_FRAMES_BESIDE_VIDEOS = 100
_NAMES_SHOWN = 5


class PassedOver(NamedTuple):
    """A file in a folder of footage that is not read."""

    path: Path
    reason: str


def describe_passed_over(files: Sequence[PassedOver]) -> str:
    """One line that counts them, and names the first few for each reason."""
    parts = []
    for reason in dict.fromkeys(file.reason for file in files):
        paths = [str(file.path) for file in files if file.reason == reason]
        more = f" and {len(paths) - _NAMES_SHOWN:,} more" if len(paths) > _NAMES_SHOWN else ""
        parts.append(f"{', '.join(paths[:_NAMES_SHOWN])}{more} ({reason})")
    return f"Passed over {counted(len(files), 'file')}: {'; '.join(parts)}."


def natural_key(name: str) -> list[str | int]:
    """Sorts `2` before `10`."""
    parts = re.split(r"(\d+)", name.casefold())
    return [int(part) if place % 2 else part for place, part in enumerate(parts)]


def absolute(path: Path) -> Path:
    """Without `..`, but with links left alone: a link's name is the name that the user knows."""
    return Path(os.path.normpath(path.absolute()))


def entries(folder: Path) -> list[Path]:
    """What a folder holds, in natural order and without hidden or system files."""
    visible = (p for p in folder.iterdir() if p.name[0] != "." and p.name not in _SYSTEM_NAMES)
    return sorted(visible, key=lambda path: (natural_key(path.stem), path.name))


def frame_files(folder: Path) -> list[Path]:
    return [path for path in entries(folder) if _is_frame(path)]


def footage_under(folder: Path) -> list[Path]:
    """Every video file and frame folder at or below a folder."""
    return [found for found in search(folder) if isinstance(found, Path)]


def search(folder: Path) -> Iterator[Path | PassedOver]:
    """Every video file and frame folder at or below a folder, and every other file."""
    found = list(_walk(folder, frozenset()))
    videos = [entry for entry in found if isinstance(entry, Path)]
    holding_videos = {video.parent for video in videos}
    for entry in found:
        if not isinstance(entry, list):
            yield entry
            continue
        # Recorders save snapshots and thumbnails beside their videos, or in a folder near them.
        here = entry[0].parent
        if here in holding_videos:
            are_frames = len(entry) >= _FEWEST_FRAMES_BESIDE_VIDEOS and _are_counted(entry)
        elif videos:
            are_frames = _are_counted(entry) and not _STILLS.search(here.name)
        else:
            are_frames = True
        if are_frames:
            yield here
        else:
            yield from _stills(entry)


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path | list[Path] | PassedOver]:
    """Video files, each folder's numbered pictures if they may be frames, and the other files."""
    real = folder.resolve()
    if real in above:  # A link back to a parent.
        return
    if above and folder.name == PREVIEWS and (folder / NOT_FOOTAGE).exists():
        return
    paths = entries(folder)
    fragments = {fragment for path in paths for fragment in fragments_after(path)}
    pictures = []
    inside: list[Path | list[Path] | PassedOver] = []
    for path in paths:
        if _is_frame(path):
            pictures.append(path)
        elif path.is_dir():
            inside += _walk(path, above | {real})
        elif _is_video(path):
            inside.append(path)
        elif path not in fragments:
            inside.append(PassedOver(path, _REASONS.get(path.suffix.lower(), "unknown type")))
    footage = [entry for entry in inside if not isinstance(entry, PassedOver)]
    stems = {e.stem if isinstance(e, Path) else e[0].parent.name for e in footage}
    inside = [e for e in inside if not (isinstance(e, PassedOver) and _is_side_data(e.path, stems))]
    if len(pictures) > max(1, 2 * len(footage)):
        yield pictures
    else:  # A picture or two for each video is a thumbnail.
        yield from _stills(pictures)
    yield from inside


def _is_side_data(path: Path, stems: set[str]) -> bool:
    """Whether these are arrays for one of the videos, as `gate.depth.npy` is for `gate.mp4`."""
    starts = (path.name[: end.start()] for end in re.finditer(r"[._-]", path.name))
    return path.suffix in (".npy", ".npz") and any(start in stems for start in starts)


def _stills(pictures: list[Path]) -> Iterator[PassedOver]:
    return (PassedOver(picture, _STILL) for picture in pictures)


def changing_numbers(files: Sequence[Path]) -> list[int] | None:
    """The number that changes from name to name, if exactly one does."""
    numbers = [[int(n) for n in re.findall(r"\d+", file.stem)] for file in files]
    if len({len(row) for row in numbers}) > 1:
        return None
    changing = [list(column) for column in zip(*numbers, strict=True) if len(set(column)) > 1]
    return changing[0] if len(changing) == 1 else None


def fragments_after(init: Path) -> list[Path]:
    """The fragments that follow an init file of HLS or DASH, in order. Other files have none."""
    if not _is_init(init):
        return []
    siblings = entries(init.parent)
    fragments = [p for p in siblings if p.suffix.lower() == _FRAGMENT and not _is_init(p)]
    if len([path for path in siblings if _is_init(path)]) == 1:
        return fragments
    # With several tracks, `init-stream0.m4s` goes with `chunk-stream0-00001.m4s`.
    words = _words(init) - {"init"}
    return [fragment for fragment in fragments if words <= _words(fragment, numbered=True)]


def _words(path: Path, numbered: bool = False) -> set[str]:
    stem = re.sub(r"\d+$", "", path.stem) if numbered else path.stem
    return set(re.findall(r"[a-z]+\d*|\d+", stem.lower()))


def _is_init(path: Path) -> bool:
    if "init" not in path.name.lower() or path.suffix.lower() not in (".mp4", _FRAGMENT):
        return False
    return (
        path.is_file() and path.stat().st_size < _LARGEST_INIT and b"mdat" not in path.read_bytes()
    )


def _is_video(path: Path) -> bool:
    if _is_init(path):
        return b"vide" in path.read_bytes()  # The handler of a video track. Sound has its own.
    return path.suffix.lower() in VIDEO_SUFFIXES


def _is_frame(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES and re.search(r"\d", path.stem) is not None


def _are_counted(pictures: Sequence[Path]) -> bool:
    """Whether names go up in even steps, as frames' do and the times of snapshots don't."""
    numbers = changing_numbers(pictures)
    if numbers is None:
        return False
    step = math.gcd(*(number - numbers[0] for number in numbers))
    return max(numbers) - min(numbers) < 2 * step * len(numbers)
