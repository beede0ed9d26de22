"""Where anomalies are: boxes grouped into tracks, from a file or from pixel masks.

A video's tracks are an array with rows of (track, frame, x_min, y_min, x_max, y_max).
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import reduce
from pathlib import Path

import cv2
import numpy as np

from pdiff.errors import LabelError
from pdiff.labels.annotations import LengthError, Timeline
from pdiff.labels.formats import AVENUE_ENDING, load_cells, load_npy
from pdiff.labels.matching import VideoNames, blaming
from pdiff.results import BOX_COLUMNS, read_box
from pdiff.tables import Table
from pdiff.video.listing import VIDEO_SUFFIXES, entries, frame_files
from pdiff.video.preprocess import Picture, to_luma, to_rgb
from pdiff.video.source import Video

_TRACK_COLUMNS = ("track", "frame", *BOX_COLUMNS)
_NOTES = re.compile(r"read_?me|licen[cs]e", re.IGNORECASE)
_SHANGHAITECH_CLIP = re.compile(r"\d\d_\d{3,4}")
_HALF = 127
_LUMA_OF_HALF_BLUE = 14  # The darkest that a colour with a channel above half can be.


def overlap(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Intersection over union of boxes, which broadcast against each other."""
    sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
    shared = sides.clip(0).prod(-1)
    areas = (a[..., 2:] - a[..., :2]).prod(-1) + (b[..., 2:] - b[..., :2]).prod(-1)
    return shared / np.maximum(areas - shared, 1e-9)


def read_tracks(path: Path, videos: Mapping[str, Timeline]) -> dict[str, np.ndarray]:
    """From a CSV with a `video` column, or from files named after their videos."""
    files = [path]
    if path.is_dir():
        files = [file for file in entries(path) if file.suffix.lower() in (".csv", ".txt")]
    notes = [file for file in files if file != path and _NOTES.fullmatch(file.stem)]
    names = VideoNames.of(videos)
    rows = defaultdict(list)
    ids: dict[str, int] = {}
    for file in files:
        if file in notes:
            continue
        table = Table(file, _TRACK_COLUMNS, header_optional=True)
        own = next(iter(videos)) if file == path and len(videos) == 1 else file.stem
        # The AED repository's boxes include their last pixel. Its files are known by having no
        # header, and by their readme or ShanghaiTech's names.
        is_aed = not table.header_line and (notes or _SHANGHAITECH_CLIP.fullmatch(file.stem))
        for row in table:
            frame = table.frame(row, "frame")
            left, top, right, bottom = read_box(table, row)
            if is_aed:
                right, bottom = right + 1, bottom + 1
            given = table.name(row) if "video" in row else own
            with blaming(file):
                name = names.require(given)
            if frame >= videos[name].frames:
                raise table.error(f"'{name}' has no frame {frame}. Frames count from 0")
            track = ids.setdefault(table.name(row, "track"), len(ids))
            rows[name].append((track, frame, left, top, right, bottom))
    return {name: np.array(regions) for name, regions in rows.items()}


def tracks_from_masks(folder: Path, videos: Mapping[str, Timeline]) -> dict[str, np.ndarray]:
    """From a folder that has, for some videos, a mask video, a folder of masks or an array."""
    if not folder.is_dir():
        raise LabelError(f"{folder} is not a folder of masks.")
    found = entries(folder)
    # UCSD keeps Test001_gt beside the footage Test001.
    found = [path for path in found if path.stem.endswith("_gt")] or found
    names = VideoNames(videos)
    tracks = {}
    for path in found:
        if not (path.is_dir() or path.suffix.lower() in {".npy", ".mat", *VIDEO_SUFFIXES}):
            continue
        stem = path.name if path.is_dir() else Path(path.name.replace(AVENUE_ENDING, ".mat")).stem
        if (name := names.find(stem.removesuffix("_gt"))) is not None:
            tracks[name] = link_components(read_masks(path, name, videos[name]))
    return tracks


def read_masks(path: Path, name: str, timeline: Timeline) -> Iterator[np.ndarray]:
    """A mask (H, W) for each frame. They must fit the video in size and number."""
    count = 0
    for mask in _masks(path):
        if mask.ndim != 2:
            raise LabelError(f"{path} holds no pixel masks: their shape must be (frames, H, W).")
        size = mask.shape[::-1]
        if timeline.size is not None and size != timeline.size:
            raise LabelError(f"The masks {path} are {size}, but '{name}' is {timeline.size}.")
        count += 1
        yield mask
    if count != timeline.frames:
        raise LengthError(
            f"{path} has {count:,} masks, but '{name}' has {timeline.frames:,} frames."
        )


def _masks(path: Path) -> Iterator[np.ndarray]:
    if path.suffix == ".npy":
        return iter(load_npy(path))
    if path.suffix == ".mat":
        return iter(load_cells(path, "volLabel"))
    return _decoded_masks(path)


def _decoded_masks(path: Path) -> Iterator[np.ndarray]:
    lossless = path.is_dir() and not any(
        file.suffix.lower() in (".jpg", ".jpeg") for file in frame_files(path)
    )
    for index, (_, picture, _) in enumerate(Video(path.name, path).open().read()):
        if picture is None:
            raise LabelError(f"{path}: the mask of frame {index} is missing or unreadable.")
        yield _marked(picture, lossless)


def _marked(picture: Picture, lossless: bool) -> np.ndarray:
    """Where any channel is above zero or, after lossy compression, above half."""
    if isinstance(picture, np.ndarray):
        brightest = reduce(np.maximum, np.atleast_3d(picture).transpose(2, 0, 1))
        return brightest > (0 if lossless else np.iinfo(picture.dtype).max // 2)
    # Converting to RGB costs more than all the rest, and only a dark colour needs it.
    luma = to_luma(picture)
    may_be_coloured = cv2.inRange(luma, np.array(_LUMA_OF_HALF_BLUE), np.array(_HALF)).any()
    return _marked(to_rgb(picture) if may_be_coloured else luma, lossless)


def link_components(masks: Iterable[np.ndarray]) -> np.ndarray:
    """Box each 8-connected component. It continues the previous frame's best-overlapping track."""
    rows: list[tuple[float, ...]] = []
    new_ids = itertools.count()
    before = np.empty((0, 4))
    before_ids: list[int] = []
    for frame, mask in enumerate(masks):
        boxes = _boxes(mask)
        ids = [-1] * len(boxes)
        shares = overlap(boxes[:, None], before[None])
        while shares.any():
            new, old = np.unravel_index(shares.argmax(), shares.shape)
            ids[new] = before_ids[old]
            shares[new] = shares[:, old] = 0
        for place, box in enumerate(boxes):
            if ids[place] < 0:
                ids[place] = next(new_ids)
            rows.append((ids[place], frame, *box))
        before, before_ids = boxes, ids
    return np.array(rows, float).reshape(-1, 6)


def _boxes(mask: np.ndarray) -> np.ndarray:
    """The bounding box of each connected component."""
    pixels = np.ascontiguousarray(mask, bool).view(np.uint8)
    left, top, width, height = cv2.boundingRect(pixels)  # Most of a mask is empty.
    if not width:
        return np.empty((0, 4))
    stats = cv2.connectedComponentsWithStats(pixels[top : top + height, left : left + width])[2]
    corners = stats[1:, :2] + np.array([left, top])
    return np.hstack([corners, corners + stats[1:, 2:4]]).astype(float)
