"""From the paths that a user gives to named videos, through a benchmark's reader if one fits."""

import logging
import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

from pdiff.core.component import Component
from pdiff.core.registry import registry
from pdiff.errors import FootageError
from pdiff.urls import redacted, resembles_url
from pdiff.video.arrays import is_array, is_picture
from pdiff.video.listing import (
    IMAGE_SUFFIXES,
    PassedOver,
    absolute,
    describe_passed_over,
    footage_under,
    fragments_after,
    search,
)
from pdiff.video.source import Video

if TYPE_CHECKING:
    from pdiff.labels.matching import Labels

logger = logging.getLogger(__name__)

Split = Literal["train", "test"]
Sources = str | Path | Video | Iterable[Any]
"""A path, a `Video`, the frames of one video as an array or a tensor, or a list of any of these."""

_DEEPEST_VIDEO = 3  # Folders below a root, as in testing/frames/01.


class Archive(NamedTuple):
    """A file that a benchmark is downloaded as."""

    url: str
    sha256: str


class Footage(NamedTuple):
    """What a search found."""

    videos: list[Video]
    passed_over: list[PassedOver]


class Dataset(Component):
    """Reads a benchmark as it was downloaded."""

    kind = "dataset"
    archives: ClassVar[tuple[Archive, ...]] = ()
    """What `pdiff data fetch` downloads and unpacks side by side."""
    homepage: ClassVar[str] = ""
    """Where people get it, if it can't be fetched."""
    generic: ClassVar[bool] = False
    """Whether the layout is a loose one, which gives way to any other reader that fits."""

    def __init__(self, options: Any, root: Path) -> None:
        super().__init__(options)
        self.root = root

    @classmethod
    @abstractmethod
    def recognises(cls, root: Path) -> bool:
        """Whether a folder has this layout. It is asked of many folders, so keep it quick."""

    @abstractmethod
    def videos(self, split: Split) -> list[Video]:
        """The videos of a split. Those for training must all be normal."""

    @abstractmethod
    def labels(self) -> "Labels | None":
        """The labels of the test videos, if they are there."""

    def masks(self) -> Path | None:
        """The folder of the test videos' pixel masks, if it is there."""
        return None


def dataset_at(root: Path) -> Dataset | None:
    """The benchmark whose root this is."""
    if not root.is_dir():
        return None
    fitting = [reader for reader in registry().all(Dataset) if reader.recognises(root)]
    fitting = [reader for reader in fitting if not reader.generic] or fitting
    if len(fitting) > 1:
        names = " and of ".join(reader.name for reader in fitting)
        raise FootageError(f"{root} has the layout of {names}. Keep each in its own folder.")
    return fitting[0](None, root) if fitting else None


def dataset_around(path: Path) -> Dataset | None:
    """The benchmark that a path is the root of, or lies in."""
    if dataset := dataset_at(path):
        return dataset
    for parent in absolute(path).parents[:_DEEPEST_VIDEO]:
        try:
            if dataset := dataset_at(parent):
                return dataset
        except PermissionError:  # The user's footage may lie in someone else's folder.
            break
    return None


def find_videos(paths: Sources, *, split: Split, fps: float | None = None) -> list[Video]:
    """The videos at each path: a file, a frame folder, a folder of either, or a benchmark's root.

    `split` picks a benchmark's part. `fps` is the rate of frame folders and of bare streams. Files
    that are passed over are named in a warning.
    A `Video`, an array or a tensor may stand for a path.
    """
    videos, passed_over = find_footage(paths, split=split, fps=fps)
    if passed_over:
        logger.warning(describe_passed_over(passed_over))
    return videos


def find_footage(paths: Sources, *, split: Split, fps: float | None = None) -> Footage:
    """As `find_videos`, but it returns the files that it passes over, and logs nothing."""
    if fps is not None and not 0 < fps < math.inf:
        raise FootageError(f"--fps must be above 0, not {fps:g}.")
    found: dict[Path, Video] = {}
    passed_over: dict[Path, PassedOver] = {}
    benchmarks: dict[Path, dict[Path, Video]] = {}
    for source in _listed(paths):
        if isinstance(source, Video):
            footage = Footage([source], [])
        else:
            footage = _footage_at(source, split, benchmarks)
        for video in footage.videos:
            video = replace(video, fps=fps or video.fps)
            if found.setdefault(absolute(video.path), video) != video and video.is_in_memory:
                raise FootageError(f"Two videos are called '{video.name}'. Give each its own name.")
        passed_over |= {absolute(file.path): file for file in footage.passed_over}
    unread = [file for path, file in passed_over.items() if path not in found]
    return Footage(_named_apart(list(found.values())), unread)


def _listed(sources: Any) -> list[Path | Video]:
    if is_picture(sources):
        raise FootageError(f"The array is a single picture, of shape {tuple(sources.shape)}.")
    # Taken apart, a colour video of shape (3, T, H, W) would pass for three grey ones.
    if is_array(sources) and sources.ndim <= 4:
        return [Video.from_frames(sources)]
    given = [sources] if isinstance(sources, str | PathLike | Video) else list(sources)
    if given and is_picture(given[0]):
        return [Video.from_frames(given)]
    listed: list[Path | Video] = []
    for place, source in enumerate(given):
        if isinstance(source, str | PathLike):
            source = Path(source)
        elif not isinstance(source, Path | Video):
            source = Video.from_frames(source, f"array{place}")
        listed.append(source)
    return listed


def videos_under(folder: Path, fps: float | None = None) -> list[Video]:
    """Every video file and frame folder at or below a folder, which need not exist."""
    return [_video(path, fps) for path in footage_under(folder)] if folder.is_dir() else []


def _footage_at(path: Path, split: Split, benchmarks: dict[Path, dict[Path, Video]]) -> Footage:
    if not path.exists():
        if resembles_url(str(path)):
            raise FootageError(
                f"{redacted(str(path))} is not a file. For a live camera, use `pdiff watch`."
            )
        raise FootageError(f"{path} does not exist.")
    dataset = dataset_around(path)
    if dataset and dataset.root == path:
        if videos := dataset.videos(split):
            return Footage(videos, [])
        raise FootageError(f"{path} has the layout of {dataset.name}, but no {split} videos.")
    if dataset:
        # Part of a benchmark: its reader knows the frame rate, and tells footage from masks.
        if dataset.root not in benchmarks:
            benchmarks[dataset.root] = _by_path(dataset)
        here = absolute(path)
        if videos := [v for at, v in benchmarks[dataset.root].items() if at.is_relative_to(here)]:
            return Footage(videos, [])
    return _plain_footage(path)


def _by_path(dataset: Dataset) -> dict[Path, Video]:
    # A reader that lacks its list of splits must not stop the use of single videos.
    with suppress(FootageError):
        return {video.path: video for video in dataset.videos("train") + dataset.videos("test")}
    return {}


def _plain_footage(path: Path) -> Footage:
    if not path.is_dir():
        if path.suffix.lower() in IMAGE_SUFFIXES:
            raise FootageError(f"{path} is a single picture. Give the folder of frames.")
        return Footage([_video(path, None)], [])
    found = list(search(path))
    videos = [_video(entry, None) for entry in found if isinstance(entry, Path)]
    passed_over = [entry for entry in found if isinstance(entry, PassedOver)]
    if not videos:
        others = f" {describe_passed_over(passed_over)}" if passed_over else ""
        raise FootageError(
            f"{path} holds no video files and no folders of numbered frames.{others}"
        )
    # Read as plain folders, a benchmark's test videos and masks would end up in training.
    between = {up for video in videos for up in video.path.parents if path in up.parents}
    if roots := sorted(str(folder) for folder in between if dataset_at(folder)):
        raise FootageError(f"{path} holds a benchmark. Give its root: {' or '.join(roots)}.")
    return Footage(videos, passed_over)


def _video(path: Path, fps: float | None) -> Video:
    if path.is_dir():
        return Video(absolute(path).name, path, fps)
    return Video(absolute(path).parent.name if fragments_after(path) else path.stem, path)


def _named_apart(videos: list[Video]) -> list[Video]:
    """Add parent folders to the names that collide, and the extension where that can't help."""
    paths = [absolute(video.path) for video in videos]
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
