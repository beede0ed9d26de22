"""Telling which video files are a recorder's consecutive pieces of one recording.

Files are joined only on evidence that one starts as another ends: the times in their names, their
creation times, or timestamps that run on. Files that are merely numbered are joined if they are
equally long, and the movement at the end of one carries on at the start of the next.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

import av
import cv2

from pdiff.errors import FootageError
from pdiff.video.datasets import dataset_around
from pdiff.video.decode import Demuxer
from pdiff.video.listing import absolute, changing_numbers, natural_key
from pdiff.video.preprocess import thumbnail
from pdiff.video.sampling import amount_of_motion
from pdiff.video.source import Video

_DATE = r"(?<!\d)(?P<year>20\d\d)[-_./]?(?P<month>[01]\d)[-_./]?(?P<day>[0-3]\d)"
_MINUTE_AND_SECOND = r"(?P<minute>[0-5]\d)[-_.:m]?(?P<second>[0-5]\d)"
_TIME = rf"(?P<hour>[0-2]\d)[-_.:h]?{_MINUTE_AND_SECOND}"
_DATED_PATHS = [
    re.compile(pattern)
    for pattern in (
        # gate_2024-05-01_13-05-00.mp4
        rf"{_DATE}[^\d/]{{0,3}}{_TIME}[^/]*$",
        # 2024-05-01/gate/130500.mp4
        rf"{_DATE}(?P<camera>/(?:[^/]*/){{0,3}}(?:[^/]*?[^\d/])??){_TIME}(?!\d)[^/]*$",
        # 2024-05-01/13/gate/05.00.mp4
        rf"{_DATE}/(?P<hour>[0-2]\d)(?P<camera>/(?:[^/]*/)?){_MINUTE_AND_SECOND}\.\w+$",
    )
]
_UNIX_TIME = re.compile(r"(?<!\d)1[3-9]\d{8}(?=(\d{3})?(?!\d)[^/]*$)")
_TIME_OF_DAY = re.compile(rf"(?<!\d){_TIME}(?!\d)")
_TIME_IN_THE_HOUR = re.compile(r"(?P<hour>)(?P<minute>[0-5]\d)[-_.:m](?P<second>[0-5]\d)s?")

_SLACK = 1.5  # Seconds. Names and creation times are rounded to the second.
_SHORTEST_PIECE = 2.0  # Seconds. With less, the slack would let any counter pass for a time.
_EQUALLY_LONG = 0.75  # Of the longest. Pieces are cut at key frames, so their lengths vary.
_CLIP = re.compile("train|test", re.IGNORECASE)
_FRAMES_AT_A_SEAM = 4
_LARGER_STEP = 2.0  # How many times the motion of the frames beside it a seam may show.


class _Piece(NamedTuple):
    video: Video
    size: tuple[int, int]
    seconds: float
    period: float
    first_stamp: float
    named: datetime | None
    created: datetime | None


def group_recordings(videos: Sequence[Video]) -> list[list[Video]]:
    """Every video in one list: alone, or in order with the other pieces of its recording."""
    by_camera: dict[str, list[Video]] = defaultdict(list)
    for video in videos:
        by_camera[_camera(video)].append(video)
    recordings = []
    for own in by_camera.values():
        if len(own) == 1 or dataset_around(own[0].path):  # A benchmark scores each clip alone.
            recordings += [[video] for video in own]
        else:
            recordings += _runs(sorted(own, key=lambda v: natural_key(str(absolute(v.path)))))
    places = {video: place for place, video in enumerate(videos)}
    return sorted(recordings, key=lambda pieces: places[pieces[0]])


def start_time(video: Video) -> datetime | None:
    """When a video starts: by its dated name, which has no time zone, or by its creation time."""
    if dated := _dated(video.path):
        return dated[1]
    piece = _inspect(video)
    return piece.created if piece else None


def time_of_day(start: datetime | None, seconds: float) -> str | None:
    """So long after a start, in ISO 8601."""
    if start is None:
        return None
    return (start + timedelta(seconds=seconds)).isoformat(timespec="milliseconds")


def _camera(video: Video) -> str:
    """What the paths of one camera's pieces share: all but their times or counters."""
    path = absolute(video.path)
    if path.is_dir() or video.is_in_memory:
        return str(path)
    if dated := _dated(path):
        return dated[0]
    # The last number, or a time such as 13-05-00.
    stem = re.sub(r"((?<!\d)\d\d[-_.:](?=\d\d\b|\d\d_)){0,2}\d+(?=\D*$)", "", path.stem)
    return f"{path.parent / stem}{path.suffix}"


def _dated(path: Path) -> tuple[str, datetime] | None:
    """The path without its date and time, and those."""
    text = absolute(path).as_posix()
    for pattern in _DATED_PATHS:
        if found := pattern.search(text):
            year, month, day, hour, minute, second = (
                int(found[part]) for part in ("year", "month", "day", "hour", "minute", "second")
            )
            # A later long number or time is when the piece ends.
            rest = re.sub(r"\d{4,}|\d\d([-_.:]\d\d)+", "", text[found.end("second") :])
            camera = text[: found.start()] + found.groupdict().get("camera", "") + rest
            with suppress(ValueError):
                return re.sub(_DATE, "", camera), datetime(year, month, day, hour, minute, second)
    if found := _UNIX_TIME.search(text):
        camera = text[: found.start()] + re.sub(r"\d{3,}", "", text[found.end() :])
        return camera, datetime.fromtimestamp(int(found[0]))
    return None


def _named_time(path: Path) -> datetime | None:
    """The time in a file's path. With no date, it falls on an arbitrary day."""
    if dated := _dated(path):
        return dated[1]
    if found := _TIME_OF_DAY.search(path.stem) or _TIME_IN_THE_HOUR.fullmatch(path.stem):
        hours, minutes, seconds = (int(part or 0) for part in found.groups())
        return datetime.min + timedelta(hours=hours, minutes=minutes, seconds=seconds)
    return None


def _inspect(video: Video) -> _Piece | None:
    """None for a frame folder, and for a file that can't be read, which reading will report."""
    if video.path.is_dir() or video.is_in_memory:
        return None
    with suppress(FootageError), Demuxer(video.path, video.fps) as file:
        size = file.stream.cctx.width, file.stream.cctx.height
        named = _named_time(video.path)
        return _Piece(video, size, file.duration(), 1 / file.fps, file.start, named, file.created())
    return None


def _runs(videos: list[Video]) -> list[list[Video]]:
    """One camera's videos, in order, cut wherever one doesn't follow the last."""
    pieces = [_inspect(video) for video in videos]
    cut_by_length = _are_cut_by_length([piece for piece in pieces if piece])
    runs = [videos[:1]]
    for video, (before, after) in zip(videos[1:], pairwise(pieces), strict=True):
        if before and after and _follows(before, after, cut_by_length):
            runs[-1].append(video)
        else:
            runs.append([video])
    return runs


def _are_cut_by_length(pieces: list[_Piece]) -> bool:
    """Whether all but the last are about as long, and they aren't named as a data set's clips."""
    if len(pieces) < 2 or _CLIP.match(pieces[0].video.path.name):
        return False
    lengths = [piece.seconds for piece in pieces]
    return min(lengths[:-1]) >= _EQUALLY_LONG * max(lengths)


def _follows(before: _Piece, after: _Piece, cut_by_length: bool) -> bool:
    if before.size != after.size or not before.seconds:
        return False
    if abs(after.first_stamp - before.first_stamp - before.seconds) < 2.5 * before.period:
        return after.first_stamp > before.first_stamp
    if before.seconds < _SHORTEST_PIECE:
        return False
    for first, second in ((before.named, after.named), (before.created, after.created)):
        if first and second and abs((second - first).total_seconds() - before.seconds) <= _SLACK:
            return True
    numbers = changing_numbers([before.video.path, after.video.path])
    consecutive = numbers is not None and numbers[1] == numbers[0] + 1
    return cut_by_length and consecutive and _movement_carries_on(before.video, after.video)


def _movement_carries_on(before: Video, after: Video) -> bool:
    """Whether the step from one video to the next is like the steps on either side of it."""
    try:
        with Demuxer(before.path) as file:
            ending = [thumbnail(picture) for picture in file.last_pictures(_FRAMES_AT_A_SEAM)]
    except av.FFmpegError:
        return False
    slots = islice(after.open().read(), _FRAMES_AT_A_SEAM)
    opening = [thumbnail(slot.picture) for slot in slots if slot.picture is not None]
    if min(len(ending), len(opening)) < _FRAMES_AT_A_SEAM:
        return False
    # Smoothed, because a piece opens on a key frame, whose compression noise is all new.
    pictures = [cv2.blur(picture, (3, 3)) for picture in ending + opening]
    steps = [amount_of_motion(cv2.absdiff(a, b)) for a, b in pairwise(pictures)]
    seam = steps.pop(_FRAMES_AT_A_SEAM - 1)
    # An empty scene looks the same on any day, so something must be moving on both sides.
    moving = any(steps[: _FRAMES_AT_A_SEAM - 1]) and any(steps[_FRAMES_AT_A_SEAM - 1 :])
    return moving and seam <= _LARGER_STEP * sorted(steps)[-2]
