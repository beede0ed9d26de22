"""The labels that results are judged against, and the checks that the two belong together."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from pdiff.errors import LabelError
from pdiff.labels.annotations import LengthError, Timeline, Timelines
from pdiff.labels.formats import read_labels
from pdiff.labels.matching import VideoNames, some
from pdiff.labels.regions import read_tracks, tracks_from_masks
from pdiff.results import VideoScores
from pdiff.video.datasets import Sources, dataset_around, find_footage
from pdiff.video.listing import absolute, natural_key
from pdiff.video.source import Video


@dataclass(frozen=True)
class FrameLabels:
    """A flag for every frame of every video."""

    anomalous: dict[str, np.ndarray]
    timelines: dict[str, Timeline]
    unlabelled: list[str]
    """The videos that the labels don't mention, which count as normal."""

    @property
    def anomalous_frames(self) -> int:
        return sum(int(flags.sum()) for flags in self.anomalous.values())

    @property
    def has_both_classes(self) -> bool:
        return 0 < self.anomalous_frames < sum(map(len, self.anomalous.values()))

    def digest(self) -> str:
        """A hash of the flags alone, so that every copy of a benchmark's labels gives the same."""
        rows = (flags.astype(np.uint8).tobytes() for flags in self.anomalous.values())
        return hashlib.sha256(b"\n".join(rows)).hexdigest()


class GroundTruth:
    """Labels from a file or from the benchmark at `data`, with the footage if that is given.

    They must mark some frames and not others, as AUC needs, unless `allow_one_class` is set.
    """

    def __init__(
        self,
        labels: Path | None = None,
        data: Sources | None = None,
        *,
        masks: Path | None = None,
        tracks: Path | None = None,
        fps: float | None = None,
        allow_one_class: bool = False,
    ) -> None:
        if masks and tracks:
            raise LabelError("Give either --masks or --tracks, not both.")
        for path in (masks, tracks):
            if path and not path.exists():
                raise LabelError(f"{path} does not exist.")
        self.videos, self.passed_over = find_footage(
            [] if data is None else data, split="test", fps=fps
        )
        root = data if isinstance(data, Path) else None
        dataset = dataset_around(root) if root else None
        found = None
        if labels:
            found = read_labels(labels)
        elif dataset:
            found = dataset.labels()
        if found is None:
            where = f"No labels were found in {root}." if root else "Scores need labels."
            raise LabelError(f"{where} Give --labels, or a benchmark's root as --data.")
        self.labels = found
        self.fps = fps
        self.tracks_file = tracks
        self._allow_one_class = allow_one_class
        self.asked_for = masks or tracks
        """Masks or tracks that the user named, and that must therefore be used."""
        self.masks = masks or (dataset.masks() if dataset and not tracks else None)
        # A benchmark's labels fit its whole test set, even if only a part is being evaluated.
        others = _left_out(dataset.videos("test"), self.videos) if dataset and not labels else []
        self._footage = Timelines([*self.videos, *others], root)
        self._tracks: tuple[dict[str, int], dict[str, np.ndarray]] | None = None

    def fit_footage(self) -> FrameLabels:
        """Fit the labels, and any masks or tracks, to the footage before it is scored."""

        def fit(timelines: Mapping[str, Timeline]) -> FrameLabels:
            fitted = self._fit({video.name: timelines[video.name] for video in self.videos})
            self.tracks(fitted.timelines)
            return fitted

        return self._footage.check(fit)

    def flags_at(self, times: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The anomalous frames, by the times that scoring found. A header's rate is an average."""
        known = self._footage.known
        read = {
            name: replace(known[name], frames=len(own), times=own)
            for name, own in times.items()
            if len(own)
        }
        try:
            return self.labels.fit(known | read)
        except LabelError:  # A video failed midway. The evaluation says so, once scores are saved.
            return self.fit_footage().anomalous

    def fit_scores(
        self, scores: Mapping[str, VideoScores]
    ) -> tuple[dict[str, VideoScores], FrameLabels]:
        """The scores under their videos' names, and the labels fitted to them."""
        if self.videos:
            scores = self._by_video(scores)
            self._footage.check(lambda timelines: _check_lengths(scores, timelines))
        timelines = {name: self._timeline(name, video) for name, video in scores.items()}
        return dict(scores), self._fit(timelines)

    def tracks(self, timelines: Mapping[str, Timeline]) -> dict[str, np.ndarray] | None:
        """The true regions of the videos that have them, or None without masks or tracks."""
        lengths = {name: timeline.frames for name, timeline in timelines.items()}
        if self._tracks is None or self._tracks[0] != lengths:
            if self.tracks_file:
                self._tracks = lengths, read_tracks(self.tracks_file, timelines)
            elif self.masks:
                self._tracks = lengths, tracks_from_masks(self.masks, timelines)
            else:
                return None
        if any(len(regions) for regions in self._tracks[1].values()):
            return self._tracks[1]
        if self.asked_for:
            raise LabelError(f"{self.asked_for} marks no region in these videos.")
        return None

    def _fit(self, timelines: dict[str, Timeline]) -> FrameLabels:
        masks = self.labels.fit(self._footage.known | timelines)
        names = sorted(timelines, key=natural_key)
        anomalous = {
            name: masks.get(name, np.zeros(timelines[name].frames, bool)) for name in names
        }
        fitted = FrameLabels(anomalous, timelines, [name for name in names if name not in masks])
        if not (fitted.has_both_classes or self._allow_one_class):
            marked = "every" if fitted.anomalous_frames else "no"
            raise LabelError(
                f"{self.labels.path} marks {marked} frame of these videos as anomalous, and AUC "
                "needs both normal and anomalous frames."
            )
        return fitted

    def _by_video(self, scores: Mapping[str, VideoScores]) -> dict[str, VideoScores]:
        named = VideoNames(video.name for video in self.videos).rekey(scores)
        if missing := [video.name for video in self.videos if video.name not in named]:
            raise LabelError(f"There are no scores for {some(missing)}.")
        return named

    def _timeline(self, name: str, video: VideoScores) -> Timeline:
        frames = np.arange(len(video))
        footage = self._footage.known.get(name, Timeline(len(video)))
        if video.time is not None:
            timed = ~np.isnan(video.time)
            times = np.interp(frames, frames[timed], video.time[timed])
            if (np.diff(times) < 0).any():
                raise LabelError(f"The times in the scores of '{name}' run backwards.")
            return replace(footage, times=times)
        if footage.times is None and self.fps:
            return replace(footage, times=frames / self.fps)
        return footage


def _left_out(test_set: list[Video], chosen: list[Video]) -> list[Video]:
    paths = {absolute(video.path) for video in chosen}
    others = [video for video in test_set if absolute(video.path) not in paths]
    if len(others) + len(chosen) != len(test_set):
        raise LabelError("These are not the benchmark's test videos, so give --labels for them.")
    return others


def _check_lengths(scores: Mapping[str, VideoScores], footage: Mapping[str, Timeline]) -> None:
    for name, video in scores.items():
        if len(video) != footage[name].frames:
            raise LengthError(
                f"'{name}' has {footage[name].frames:,} frames, but its scores run to frame "
                f"{len(video) - 1}. Frames count from 0."
            )
