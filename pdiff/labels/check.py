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
from pdiff.video.datasets import Dataset, dataset_at, find_videos
from pdiff.video.preprocess import picture_size
from pdiff.video.source import Video


class Check:
    """After construction, `lines` describe the data, and `problems` list what is wrong."""

    def __init__(self, path: Path, labels: Path | None = None, fps: float | None = None) -> None:
        self._root = path
        self.lines: list[str] = []
        self.problems: list[str] = []
        self.failed = False
        """Whether a problem would make training or evaluation fail."""
        dataset = dataset_at(path)
        if dataset is None:
            timelines = self._survey("Footage", find_videos(path, split="test", fps=fps))
        else:
            self.lines.append(f"Benchmark  {dataset.name}")
            timelines = {}
            with self._noting():
                self._survey("Train", find_videos(path, split="train", fps=fps))
            with self._noting():
                timelines = self._survey("Test", find_videos(path, split="test", fps=fps))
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

    def _survey(self, title: str, videos: list[Video]) -> dict[str, Timeline]:
        timelines, kinds, seconds = {}, Counter[str](), 0.0
        with progress(f"Reading {title.lower()} videos", len(videos)) as advance:
            for video in videos:
                with self._noting():
                    info = video.probe()
                    timeline = timelines[video.name] = self._read(video)
                    rate = f"{info.fps:.4g} fps" if info.fps else "rate unknown (give --fps)"
                    colour = "colour" if info.colour else "grey"
                    kinds[f"{info.width}x{info.height}, {colour}, {rate}"] += 1
                    seconds += timeline.frames / info.fps if info.fps else 0
                advance(1)
        frames = sum(timeline.frames for timeline in timelines.values())
        length = f", {duration(seconds)}" if seconds else ""
        self.lines.append(f"{title:<11}{counted(len(videos), 'video')}, {frames:,} frames{length}")
        self.lines += [f"{'':<11}{count:,} at {kind}" for kind, count in kinds.most_common()]
        return timelines

    def _read(self, video: Video) -> Timeline:
        source, times = video.open(), list[float]()
        first_at: dict[tuple[int, int], int] = {}
        for time, picture, _ in source.read():
            if picture is not None:
                first_at.setdefault(picture_size(picture), len(times))
            times.append(time)
        for (width, height), index in list(first_at.items())[1:]:
            source.note(f"its size changes to {width}x{height} at frame {index}.", damage=False)
        self.problems += source.problems
        self.failed |= source.damaged
        timed = np.array(times) if source.fps else None
        return Timeline(len(times), timed, next(iter(first_at)), Location(video.path, self._root))

    def _labels(
        self, file: Path | None, dataset: Dataset | None, timelines: dict[str, Timeline]
    ) -> None:
        labels = read_labels(file) if file else dataset.labels() if dataset else None
        if labels is None:
            self.lines.append("Labels     none")
            return
        flags = labels.fit(timelines)
        anomalous = sum(int(video.sum()) for video in flags.values())
        frames = sum(timeline.frames for timeline in timelines.values())
        unlabelled = counted(len(timelines) - len(flags), "video")
        self.lines += [
            f"Labels     {anomalous:,} of {frames:,} frames anomalous, from {labels.path}",
            f"{'':<11}{unlabelled} without labels taken as normal",
        ]
        if anomalous in (0, frames):
            self.problems.append(f"{labels.path} gives one class only, so AUC is undefined.")
        if dataset and (masks := dataset.masks()):
            masked = tracks_from_masks(masks, timelines)
            self.lines.append(f"Masks      {counted(len(masked), 'video')}")
