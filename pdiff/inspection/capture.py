"""Scoring one frame while every part records what it does."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from pdiff.console import progress
from pdiff.core.ops import Places
from pdiff.core.signals import Part, Setup, Signal, parts_in
from pdiff.errors import FootageError, ModelError
from pdiff.inference.detector import Detector
from pdiff.inference.stream import FrameScore
from pdiff.manifest import drafting
from pdiff.model.ensemble import Ensemble
from pdiff.prefetch import prefetched
from pdiff.recipes.document import Overrides
from pdiff.video.datasets import Sources, find_videos
from pdiff.video.frames import Frame, batches
from pdiff.video.reader import FrameReader
from pdiff.video.source import Video

if TYPE_CHECKING:
    from pdiff.drawing import Figure

logger = logging.getLogger(__name__)

FILES = ARRAYS, PNG, PDF = "arrays.npz", "figure.png", "figure.pdf"


@dataclass(frozen=True)
class Inspection:
    """Every stage of a model's computation for one frame. A notebook draws its figure."""

    video: str
    frame: int
    """The working frame: the one that was asked for, or the earlier one whose score it repeats."""
    score: float
    threshold: float | None
    terms: dict[str, float]
    """Each term's part of the score."""
    arrays: dict[str, np.ndarray] = field(repr=False)
    """By names such as `frames`, `anomaly_map` and `main.estimate`."""

    def figure(self, panels: Sequence[str] = ()) -> "Figure":
        """A labelled matplotlib figure. `panels` chooses arrays by name, with `*` for any text."""
        from pdiff.inspection.figure import draw

        threshold = "" if self.threshold is None else f", threshold {self.threshold:.3g}"
        title = f"{self.video}, frame {self.frame}: score {self.score:.3g}{threshold}"
        return draw(self.arrays, title, panels)

    def save(self, out: str | Path, panels: Sequence[str] = ()) -> None:
        """Write `arrays.npz`, `figure.png` and `figure.pdf` in a folder."""
        figure = self.figure(panels)
        arrays: dict[str, Any] = self.arrays | {"frame": self.frame, "score": self.score}
        arrays |= {f"terms.{name}": value for name, value in self.terms.items()}
        with drafting(Path(out), FILES) as draft:
            np.savez_compressed(draft / ARRAYS, **arrays)
            figure.savefig(draft / PNG, dpi=200)
            figure.savefig(draft / PDF)

    def _repr_png_(self) -> bytes:
        return self.figure()._repr_png_()


def inspect(
    model: Detector | str | Path,
    video: Sources,
    frame: int,
    *,
    fps: float | None = None,
    overrides: Overrides = (),
    device: str | None = None,
) -> Inspection:
    """One frame's inputs, conditions, sampler steps, estimate, error maps and memory weights.

    The frame is numbered from 0, and gets the score that it would get in the whole video.
    """
    if not isinstance(model, Detector):
        model = Detector.load(model, overrides=overrides, device=device)
    elif overrides or device:
        raise ModelError("Give overrides and device to Detector.load, or name the model here.")
    videos = find_videos(video, split="test", fps=fps)
    if len(videos) != 1:
        raise FootageError(f"That is {len(videos)} videos, and a frame is inspected in one.")
    if frame < 0:
        raise FootageError(f"Frames count from 0, so there is no frame {frame}.")
    if frame >= videos[0].open().frames:  # A header may be a few frames off.
        _require_frame(videos[0], videos[0].count_frames(), frame)

    detector = copy(model)
    detector.runtime = model.runtime.with_every_map()
    ensemble = detector.ensemble
    frames, result, arrays = _run(detector, FrameReader(videos[0], detector.preprocessing), frame)
    if result.score is None or result.terms is None or result.heat is None:
        raise FootageError(
            f"Frame {frame} of {videos[0].path} has no score: it is lost, or lacks the "
            f"{ensemble.setup.history} working frames before it that the model needs."
        )
    if frames[-1].index != frame:
        logger.info(f"Frame {frame} repeats the score of the working frame {frames[-1].index}.")
    inputs = {
        "frames": np.stack([np.moveaxis(np.asarray(f.pixels), 2, 0) for f in frames]),
        "frame_numbers": np.array([f.index for f in frames]),
        "background": ensemble.scene.backgrounds[result.camera].cpu().numpy().copy(),
        "anomaly_map": result.heat,
    }
    terms = dict(zip(detector.terms, result.terms.tolist(), strict=True))
    name = videos[0].name
    return Inspection(name, frames[-1].index, result.score, model.threshold, terms, inputs | arrays)


Records = dict[Part, dict[str, tuple[Tensor, Places | None]]]


@contextmanager
def _recording(ensemble: Ensemble) -> Iterator[Records]:
    records: Records = {part: {} for part in ensemble.named_parts().values()}
    with ExitStack() as stack:
        if ensemble.recipe.inference.compile:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for part, own in records.items():
            part._records = own
            stack.callback(delattr, part, "_records")
        yield records


def _require_frame(video: Video, count: int, number: int) -> None:
    if number >= count:
        raise FootageError(f"{video.path} has {count:,} frames, so no frame {number:,}.")


def _run(
    detector: Detector, reader: FrameReader, number: int
) -> tuple[list[Frame], FrameScore, dict[str, np.ndarray]]:
    """The frame's clip, its result, and what was recorded of it."""
    ensemble = detector.ensemble
    stream = detector.stream(name=reader.video.name, may_idle=False)
    lookahead = ensemble.postprocessor.lookahead
    # A signal with a rate of its own may have last run some frames ago.
    paced = {signal: 1 / signal.fps for signal in ensemble.parts(Signal) if signal.fps}
    longest_period = max(paced.values(), default=0)
    groups = _by_working_frame(reader)
    clip: deque[Frame] = deque(maxlen=ensemble.setup.history + 1)
    recent: deque[list[Frame]] = deque()

    def lead_in() -> Iterator[Frame]:
        """The frames before those that are recorded, which it leaves in `recent`."""
        for group in groups:
            recent.append(group)
            clip.append(group[0])
            recorded_from = group[0].time - longest_period
            while len(recent) > lookahead + 1 and recent[0][0].time <= recorded_from:
                yield from recent.popleft()
            if group[-1].index >= number:
                return

    # The networks are spared the frames that the score doesn't depend on.
    others = [p for p in ensemble.parts(Part) if not isinstance(p, Signal)]
    remembers = any(part.has_state for part in others if part is not ensemble.scene)
    take = stream.feed if remembers else stream.skip
    with progress("Reading up to the frame", number) as advance:
        for batch in prefetched(batches(lead_in(), detector.runtime.batch)):
            take(batch)
            advance(len(batch))
    *before, own = recent
    _require_frame(reader.video, own[-1].index + 1, number)

    with _recording(ensemble) as records:
        for group in before:
            stream.feed(group)
        for part in records.keys() - {part for signal in paced for part in parts_in(signal)}:
            records[part].clear()
        results = stream.feed(own)
    arrays = {
        f"{name}.{title}": _as_array(*recorded, part.setup)
        for name, part in ensemble.named_parts().items()
        for title, recorded in records[part].items()
    }
    results += stream.feed(chain.from_iterable(islice(groups, lookahead)))
    results += stream.close()
    return list(clip), next(result for result in results if result.frame == number), arrays


def _by_working_frame(frames: Iterable[Frame]) -> Iterator[list[Frame]]:
    """Each working frame, with the frames after it that repeat its score."""
    group: list[Frame] = []
    for frame in frames:
        if group and frame.pixels is not None:
            yield group
            group = []
        group.append(frame)
    yield group


def _as_array(values: Tensor, places: Places | None, setup: Setup) -> np.ndarray:
    """Patches are averaged into a frame, which is NaN where there is none."""
    array = (values.float() if values.is_floating_point() else values).cpu().numpy()
    if places is None:
        return array
    if not setup.patch:
        return array[0]
    side = array.shape[-1]
    scale = side / setup.patch
    rows, columns = (max(round(n * scale), side) for n in (setup.height, setup.width))
    total = np.zeros((array.shape[1], rows, columns), np.float32)
    count = np.zeros((rows, columns), np.float32)
    for patch, top, left in zip(array, places.top.tolist(), places.left.tolist(), strict=True):
        top, left = min(round(top * scale), rows - side), min(round(left * scale), columns - side)
        total[:, top : top + side, left : left + side] += patch
        count[top : top + side, left : left + side] += 1
    return total / np.where(count, count, np.nan)
