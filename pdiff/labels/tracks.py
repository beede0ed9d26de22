"""Where anomalies are: boxes grouped into tracks, from a file or from pixel masks.

A video's tracks are rows of (track, frame, x_min, y_min, x_max, y_max).
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

import cv2
import numpy as np

from pdiff.errors import LabelError
from pdiff.footage.listing import VIDEO_SUFFIXES, entries
from pdiff.labels.annotations import Timeline
from pdiff.labels.formats import AVENUE_ENDING
from pdiff.labels.masks import read_masks
from pdiff.labels.matching import blaming
from pdiff.labels.names import VideoNames
from pdiff.results.regions import BOX_COLUMNS, read_box
from pdiff.tables import Table

_COLUMNS = ("track", "frame", *BOX_COLUMNS)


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
    names, rows = VideoNames(videos), defaultdict(list)
    ids: dict[str, int] = {}
    for file in files:
        table = Table(file, _COLUMNS, header_optional=True)
        own = next(iter(videos)) if file == path and len(videos) == 1 else file.stem
        for row in table:
            frame, box = table.frame(row, "frame"), read_box(table, row)
            given = table.name(row) if "video" in row else own
            with blaming(file):
                name = names.require(given)
            if frame >= videos[name].frames:
                raise table.error(f"'{name}' has no frame {frame}. Frames count from 0")
            rows[name].append((ids.setdefault(table.name(row, "track"), len(ids)), frame, *box))
    return {name: np.array(regions) for name, regions in rows.items()}


def tracks_from_masks(folder: Path, videos: Mapping[str, Timeline]) -> dict[str, np.ndarray]:
    """From a folder that has, for some videos, a mask video, a folder of masks or an array."""
    if not folder.is_dir():
        raise LabelError(f"{folder} is not a folder of masks.")
    found = entries(folder)
    # UCSD keeps Test001_gt beside the footage Test001.
    found = [path for path in found if path.stem.endswith("_gt")] or found
    names, tracks = VideoNames(videos), {}
    for path in found:
        if not (path.is_dir() or path.suffix.lower() in {".npy", ".mat", *VIDEO_SUFFIXES}):
            continue
        stem = path.name if path.is_dir() else Path(path.name.replace(AVENUE_ENDING, ".mat")).stem
        if (name := names.find(stem.removesuffix("_gt"))) is not None:
            tracks[name] = link_components(read_masks(path, name, videos[name]))
    return tracks


def link_components(masks: Iterable[np.ndarray]) -> np.ndarray:
    """Box each 8-connected component. It continues the previous frame's best-overlapping track."""
    rows: list[tuple[float, ...]] = []
    before, before_ids, tracks = np.empty((0, 4)), list[int](), 0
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
                ids[place], tracks = tracks, tracks + 1
            rows.append((ids[place], frame, *box))
        before, before_ids = boxes, ids
    return np.array(rows, float).reshape(-1, 6)


def _boxes(mask: np.ndarray) -> np.ndarray:
    pixels = np.ascontiguousarray(mask, bool).view(np.uint8)
    left, top, width, height = cv2.boundingRect(pixels)  # Most of a mask is empty.
    if not width:
        return np.empty((0, 4))
    stats = cv2.connectedComponentsWithStats(pixels[top : top + height, left : left + width])[2]
    corners = stats[1:, :2] + np.array([left, top])
    return np.hstack([corners, corners + stats[1:, 2:4]]).astype(float)
