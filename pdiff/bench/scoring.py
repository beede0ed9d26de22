"""How quickly footage is scored."""

from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import av
import cv2
import numpy as np

from pdiff.bench.workload import Figure, Workload, best_rate
from pdiff.demo.scene import record
from pdiff.footage import find_videos
from pdiff.report.run import score_and_report

_FPS, _TIMES = "frames/s", "x plain MA-PDM"


def fast(work: Workload) -> Iterator[Figure]:
    yield Figure("plain MA-PDM", work.baseline, _FPS)
    detector = work.fast()
    rate = work.file_rate(detector)
    yield Figure("fast, from file to scores", rate, _FPS)
    yield Figure("fast, from file to scores", rate / work.baseline, _TIMES)

    ungated = [f"models.{name}.score_cropper=sliding-window" for name in detector.recipe.models]
    rate = work.file_rate(work.fast(ungated))
    yield Figure("fast, every patch scored", rate, _FPS)
    yield Figure("fast, every patch scored", rate / work.baseline, _TIMES)

    out = work.folder / "report"
    rate = best_rate(lambda: score_and_report(detector, work.videos, out).frames, 2)
    yield Figure("fast, with the report", rate, _FPS)


def in_memory(work: Workload) -> Iterator[Figure]:
    detector, pictures = work.fast(), work.pictures(2000)
    if detector.preparation.channels == 1:
        pictures = [np.ascontiguousarray(picture[..., 1]) for picture in pictures]
    frames = np.stack(list(islice(cycle(pictures), 20_000 if work.on_gpu else 2000)))
    rate = best_rate(lambda: len(detector.score(frames, work.fps).score))
    yield Figure("fast, frames in memory", rate, _FPS)


def full_hd(work: Workload) -> Iterator[Figure]:
    """The same footage, stretched to 1080p. At 30 fps, one frame in three is a working frame."""
    detector, pictures = work.fast(), work.pictures(2000)
    own = work.file_rate(detector)
    detector.preparation = detector.preparation.model_copy(update={"stretch": True})
    for fps in (10, 30):
        large = (cv2.resize(picture, (1920, 1080)) for picture in pictures)
        path, name = record(work.folder / "1080p.mp4", large, fps, crf="23"), f"1080p at {fps} fps"
        decoding = best_rate(partial(_decode, path))
        rate = work.file_rate(detector, find_videos(path, split="test"))
        yield Figure(f"{name}, decoding alone", decoding, _FPS)
        yield Figure(f"{name}, fast", rate, _FPS)
        share = 100 * rate / min(decoding, own)
        yield Figure(f"{name}, fast", share, "% of the lesser of decoding and its usual rate")


def _decode(path: Path) -> int:
    with av.open(str(path)) as container:
        container.streams.video[0].thread_type = "AUTO"
        return sum(1 for _ in container.decode(video=0))


def paper(work: Workload, compiled: bool = False) -> Iterator[Figure]:
    yield Figure("plain MA-PDM", work.baseline, _FPS)
    detector = work.paper([f"score.compile={compiled}"])
    rate = work.paper_rate(detector, 314 if work.on_gpu else 1)
    name = f"ma-pdm in {detector.runtime.precision}{', compiled' * compiled}"
    yield Figure(name, rate, _FPS)
    yield Figure(name, rate / work.baseline, _TIMES)
