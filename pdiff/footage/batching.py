"""Grouping a stream of frames."""

from collections.abc import Iterable, Iterator

from pdiff.footage.preparation import Frame


def batches(frames: Iterable[Frame], size: int) -> Iterator[list[Frame]]:
    """Runs of frames with at most `size` working ones. A fresh frame always opens a run."""
    batch: list[Frame] = []
    working = 0
    for frame in frames:
        if batch and (frame.fresh or working == size):
            yield batch
            batch, working = [], 0
        batch.append(frame)
        working += frame.pixels is not None
    if batch:
        yield batch
