"""Reading every frame and label at a path, to say what is there and what is wrong."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from pdiff.console import counted, duration, progress
from pdiff.errors import PdiffError
from pdiff.labels.annotations import Location, Timeline
from pdiff.labels.formats import read_labels
from pdiff.labels.regions import tracks_from_masks
from pdiff.video.coverage import Unscored
from pdiff.video.datasets import Dataset, Split, dataset_at, find_footage
from pdiff.video.frames import Preprocessing
from pdiff.video.listing import describe_passed_over
from pdiff.video.reader import FrameReader, working_rate
from pdiff.video.recordings import group_recordings
from pdiff.video.source import Video, VideoInfo

# Only the frames' times matter here. Gaps are judged as a model that works at 10 fps judges them.
_TIMED = Preprocessing(width=64, height=64, channels=1, stretch=True, fps=10)
_EVERY_FRAME = _TIMED.model_copy(update={"fps": None})
_SPANS_SHOWN = 20


class Check:
    """After construction, `lines` describe the data, and `problems` list what is wrong."""

    def __init__(self, path: Path, labels: Path | None = None, fps: float | None = None) -> None:
        self._root = path
        self._fps = fps
        self.lines: list[str] = []
        self.problems: list[str] = []
        self.failed = False
        """Whether a problem would make training or evaluation fail."""
        dataset = dataset_at(path)
        if dataset is None:
            timelines = self._read_split("Footage", "test")
        else:
            self._say("Benchmark", dataset.name)
            timelines = {}
            with self._noting():
                self._read_split("Train", "train")
            with self._noting():
                timelines = self._read_split("Test", "test")
        if timelines:
            with self._noting():
                self._labels(labels, dataset, timelines)

    @contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            yield
        except PdiffError as error:
            self.problems.append(str(error))
            self.failed = True

    def _say(self, title: str, first: str, *more: str) -> None:
        self.lines.append(f"{title:<11}{first}")
        self.lines += [f"{'':<11}{line}" for line in more]

    def _read_split(self, title: str, split: Split) -> dict[str, Timeline]:
        videos, passed_over = find_footage(self._root, split=split, fps=self._fps)
        timelines = {}
        kinds = Counter[str]()
        unscored: list[Unscored] = []
        with progress(f"Reading {title.lower()} videos", len(videos)) as advance:
            for video in videos:
                with self._noting():
                    info = video.probe()
                    timelines[video.name] = self._read(video, info, unscored)
                    kinds[_kind(video, info)] += 1
                advance(1)
        frames = sum(timeline.frames for timeline in timelines.values())
        seconds = sum(map(_seconds, timelines.values()))
        length = f", {duration(seconds)}" if seconds else ""
        details = [f"{count:,} at {kind}" for kind, count in kinds.most_common()]
        if joined := [pieces for pieces in group_recordings(videos) if len(pieces) > 1]:
            pieces = sum(map(len, joined))
            details.append(
                f"{pieces:,} are consecutive pieces of {counted(len(joined), 'recording')}"
            )
        if passed_over:
            details.append(describe_passed_over(passed_over))
        self._say(title, f"{counted(len(videos), 'video')}, {frames:,} frames{length}", *details)
        if unscored:
            self._say("Unscored", *_described(unscored))
        return timelines

    def _read(self, video: Video, info: VideoInfo, unscored: list[Unscored]) -> Timeline:
        """Decode every frame, and add the spans that no model could score to `unscored`."""
        # A folder's pictures are opened only if they are working frames.
        reader = FrameReader(video, _TIMED if info.fps and video.path.is_file() else _EVERY_FRAME)
        times = []
        first_at: dict[tuple[int, int], int] = {}
        for frame in reader:
            times.append(frame.time)
            if frame.pixels is not None:
                first_at.setdefault(frame.size, frame.index)
        self.problems += reader.problems
        for (width, height), index in list(first_at.items())[1:]:
            self.problems.append(
                f"{video.path}: its size changes to {width}x{height} at frame {index}."
            )
        if reader.damaged:
            self.failed = True
        unscored += reader.unscored
        timed = np.array(times) if info.fps else None
        return Timeline(len(times), timed, reader.size, Location(video.path, self._root))

    def _labels(
        self, file: Path | None, dataset: Dataset | None, timelines: dict[str, Timeline]
    ) -> None:
        labels = read_labels(file) if file else dataset.labels() if dataset else None
        if labels is None:
            self._say("Labels", "none")
            return
        flags = labels.fit(timelines)
        anomalous = sum(int(video.sum()) for video in flags.values())
        frames = sum(timeline.frames for timeline in timelines.values())
        unlabelled = counted(len(timelines) - len(flags), "video")
        self._say(
            "Labels",
            f"{anomalous:,} of {frames:,} frames anomalous, from {labels.path}",
            f"{unlabelled} without labels taken as normal",
        )
        if anomalous in (0, frames):
            self.problems.append(f"{labels.path} gives one class only, so AUC is undefined.")
        if dataset and (masks := dataset.masks()):
            masked = tracks_from_masks(masks, timelines)
            self._say("Masks", counted(len(masked), "video"))


def _kind(video: Video, info: VideoInfo) -> str:
    colour = "colour" if info.colour else "grey"
    kind = f"{info.width}x{info.height}, {colour}"
    if not info.fps:
        return f"{kind}, rate unknown (give --fps)"
    rate = working_rate([video], info.fps)
    slower = f" (new pictures at {rate:.3g} fps)" if rate != info.fps else ""
    return f"{kind}, {info.fps:.4g} fps{slower}"


def _seconds(timeline: Timeline) -> float:
    """How long a video lasts, with its gaps. 0 if its rate is unknown."""
    if timeline.times is None or timeline.frames < 2:
        return 0.0
    return float(timeline.times[-1] + np.median(np.diff(timeline.times)))


def _described(spans: list[Unscored]) -> list[str]:
    seconds = sum(span.end - span.start for span in spans)
    lines = [f"{duration(seconds)} in {counted(len(spans), 'span')}"]
    lines += [span.describe() for span in spans[:_SPANS_SHOWN]]
    if len(spans) > _SPANS_SHOWN:
        lines.append(f"and {len(spans) - _SPANS_SHOWN:,} more")
    return lines
