"""The contract of a data set reader."""

import tempfile
from pathlib import Path
from typing import get_args

import numpy as np

from pdiff.footage.dataset import Dataset, Split
from pdiff.footage.video import Video
from pdiff.labels.annotations import Timeline
from pdiff.testing.verdicts import require


def check_dataset(reader: type[Dataset], root: Path | None) -> None:
    with tempfile.TemporaryDirectory() as empty:
        require(not reader.recognises(Path(empty)), "claims an empty folder")
    if root is None:
        return
    require(reader.recognises(root), f"doesn't recognise {root}")
    dataset = reader(None, root)
    splits = {split: dataset.videos(split) for split in get_args(Split)}
    require(any(splits.values()), f"finds no video in {root}")
    for split, videos in splits.items():
        require(videos == dataset.videos(split), f"lists other {split} videos when asked again")
        require(len({v.name for v in videos}) == len(videos), f"names two {split} videos alike")
    training, testing = ({video.path for video in videos} for videos in splits.values())
    require(not training & testing, "puts a test video in the training split")
    if labels := dataset.labels():
        labels.fit({video.name: _timeline(video) for video in splits["test"]})


def _timeline(video: Video) -> Timeline:
    width, height, fps, frames, _ = video.probe()
    return Timeline(frames, np.arange(frames) / fps if fps else None, (width, height))
