"""Telling a trained model that something is normal, by writing it into the model's memory."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from itertools import chain, takewhile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pdiff.core.postprocessing import Errors
from pdiff.core.registry import blaming
from pdiff.errors import PdiffError
from pdiff.inference.detector import Detector
from pdiff.inference.stream import Step
from pdiff.model.io import Acceptance, load_model, locked_model, read_metadata, save_model
from pdiff.report.marked import ScoredEvent, find_events
from pdiff.results import Event
from pdiff.video.datasets import find_videos
from pdiff.video.frames import Frame
from pdiff.video.reader import FrameReader
from pdiff.video.recordings import group_recordings
from pdiff.video.source import Video

_LEAD_IN = 20
"""Seconds before an event that are scored too, so that the stream knows its background."""
_MARGIN = 8
"""Working pixels round an event's box that are accepted with it."""

Footage = Iterator[tuple[Errors, Tensor | None]]


def accept(
    model: str | Path,
    videos: str | Path | Iterable[str | Path] = (),
    *,
    results: str | Path | None = None,
    events: Iterable[str] = (),
    fps: float | None = None,
    device: str | None = None,
) -> list[Acceptance]:
    """Take whole videos, or events by their ids in a folder of `results`, as normal from now on.

    The model's folder is updated. Each video or event can be undone by its number.
    """
    model, ids = Path(model), list(events)
    if bool(ids) != (results is not None):
        raise PdiffError("Events are named by their ids and the folder of results that holds them.")
    if not (videos or ids):
        raise PdiffError("Give videos or events to accept.")
    recordings = group_recordings(find_videos(videos, split="test", fps=fps)) if videos else []
    found = find_events(Path(results), ids) if results is not None else []
    with locked_model(model):
        detector = Detector(*load_model(model), device)
        detector.require_scales()
        detector.runtime.passes_observations = True
        added = [_remember(detector, pieces, _whole(detector, pieces)) for pieces in recordings]
        added += [_remember(detector, e.videos, _during(detector, e), e.event) for e in found]
        save_model(model, detector.ensemble, detector.metadata, keep_recipe=True)
    return added


def accepted(model: str | Path) -> list[Acceptance]:
    """What a model has been told is normal, oldest first."""
    return read_metadata(Path(model)).accepted


def undo_accept(model: str | Path, numbers: Iterable[int]) -> list[Acceptance]:
    """Take back what was accepted under these numbers, and give it."""
    model, numbers = Path(model), set(numbers)
    with locked_model(model):
        ensemble, metadata = load_model(model)
        if unknown := numbers - {each.number for each in metadata.accepted}:
            raise PdiffError(
                f"{model} has accepted nothing under the number {min(unknown)}. "
                "`pdiff accept MODEL --list` shows the numbers."
            )
        undone = [each for each in metadata.accepted if each.number in numbers]
        metadata.accepted = [each for each in metadata.accepted if each not in undone]
        with blaming(ensemble.postprocessor):
            for number in numbers:
                ensemble.postprocessor.forget(number)
        save_model(model, ensemble, metadata, keep_recipe=True)
    return undone


def _remember(
    detector: Detector, videos: Sequence[Video], footage: Footage, event: Event | None = None
) -> Acceptance:
    listed, postprocessor = detector.metadata.accepted, detector.ensemble.postprocessor
    number = max((each.number for each in listed), default=0) + 1
    with blaming(postprocessor), torch.no_grad():
        patterns = postprocessor.remember(number, footage)
    listed.append(
        Acceptance(
            number=number,
            video=str(videos[0].path),
            event=event.id if event else None,
            start=event.start if event else None,
            end=event.end if event else None,
            patterns=patterns,
            when=datetime.now().astimezone().isoformat(timespec="seconds"),
        )
    )
    return listed[-1]


def _whole(detector: Detector, pieces: Sequence[Video]) -> Footage:
    readers = FrameReader.for_pieces(pieces, detector.preprocessing)
    for measured in detector.stream().measure(chain.from_iterable(readers)):
        if measured.pooled:
            yield measured.pooled, None
    for reader in readers:
        reader.require_intact()
    detector.require_history(max(readers, key=lambda reader: reader.longest_run))


def _during(detector: Detector, scored: ScoredEvent) -> Footage:
    """The event's frames, each with a mask of its box."""
    event = scored.event
    pieces = [scored.before, *scored.videos] if scored.before else scored.videos
    frames = _as_one_video(FrameReader.for_pieces(pieces, detector.preprocessing))

    lead_in: deque[Frame] = deque()
    for frame, source in frames:
        lead_in.append(frame)
        while lead_in[0].time < frame.time - _LEAD_IN:
            lead_in.popleft()
        if (source.video, source.index) == (event.video, event.first_frame):
            break
    offset = lead_in[-1].index - event.first_frame
    rest = takewhile(lambda frame: frame.index - offset <= event.last_frame, (f for f, _ in frames))

    stream = detector.stream()
    for steps, pooled in stream.measure(chain(lead_in, rest)):
        if pooled:
            scored_steps = (step for step in steps if step.has_errors)
            masks = [_mask(detector, event, s, offset, stream.size) for s in scored_steps]
            yield pooled, torch.stack(masks)[:, None].to(detector.runtime.device)


def _as_one_video(readers: Sequence[FrameReader]) -> Iterator[tuple[Frame, Frame]]:
    """Each frame as numbered and timed through all the pieces, and as it is in its own."""
    pairs = ((reader, frame) for reader in readers for frame in reader)
    for index, (reader, frame) in enumerate(pairs):
        yield frame._replace(index=index, time=reader.offset + frame.time, video=""), frame


def _mask(
    detector: Detector, event: Event, step: Step, offset: int, size: tuple[int, int]
) -> Tensor:
    """(H, W) at the working size: 1 where the event was at this step."""
    setup, frame = detector.ensemble.setup, step.frame.index - offset
    mask = torch.zeros(setup.height, setup.width)
    if frame >= event.first_frame:
        boxes = [point[1:] for point in event.track if point[0] <= frame]
        box = np.reshape(boxes[-1] if boxes else event.box or (0, 0, *size), (2, 2))
        box = box * (setup.width, setup.height) / size - step.shift + [[-_MARGIN], [_MARGIN]]
        left, top, right, bottom = box.round().clip(0).astype(int).ravel()
        mask[top:bottom, left:right] = 1
    return mask
