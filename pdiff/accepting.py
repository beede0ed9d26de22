"""Telling a trained model that something is normal, by writing it into the model's memory."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from itertools import chain, takewhile
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor

from pdiff.core.postprocessing import Errors
from pdiff.core.registry import blaming
from pdiff.errors import FootageError, PdiffError
from pdiff.inference.detector import Detector
from pdiff.inference.stream import Measured, Step
from pdiff.model.ensemble import Ensemble
from pdiff.model.io import (
    Acceptance,
    ModelMetadata,
    load_model,
    locked_model,
    read_metadata,
    save_model,
)
from pdiff.report.marked import ScoredEvent, clip_event, find_events
from pdiff.results import Event
from pdiff.video.datasets import find_videos
from pdiff.video.frames import Frame, batches
from pdiff.video.reader import FrameReader
from pdiff.video.recordings import group_recordings
from pdiff.video.source import NOMINAL_FPS, Video

logger = logging.getLogger(__name__)

_LEAD_IN = 60
"""Seconds before an event that the stream is shown, so that it knows what came and stayed."""
_MARGIN = 8
"""Working pixels round an event's box that are accepted with it."""
_STEADYING = 4
"""Points of a track to either side, over which a box is steadied."""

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

    `results` may also be the folder in which a watch saves clips. Of such a clip, only its event is
    accepted. The model's folder is updated. Each video or event can be undone by its number.
    """
    model, ids = Path(model), list(events)
    if bool(ids) != (results is not None):
        raise PdiffError(
            "Give events' ids together with the folder of results, or of a watch's clips, that "
            "holds them."
        )
    if not (videos or ids):
        raise PdiffError("Give videos or events to accept.")
    given = {
        v: clip_event(v) for v in (find_videos(videos, split="test", fps=fps) if videos else ())
    }
    recordings = group_recordings([video for video, clip in given.items() if not clip])
    found = [clip for clip in given.values() if clip]
    found += find_events(Path(results), ids) if results is not None else []
    with locked_model(model):
        detector = Detector(*_open_to_change(model), device)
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
        ensemble, metadata = _open_to_change(model)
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


def _open_to_change(model: Path) -> tuple[Ensemble, ModelMetadata]:
    """Saving a model whose edited recipe has outdated its threshold would lose that for good."""
    ensemble, metadata = load_model(model)
    saved = read_metadata(model).calibration.threshold
    if saved is not None and metadata.calibration.threshold is None:
        raise PdiffError(
            f"The recipe in {model} has been edited since its threshold was set. Undo the edit, "
            "or run `pdiff calibrate` first."
        )
    return ensemble, metadata


def _remember(
    detector: Detector, videos: Sequence[Video], footage: Footage, event: Event | None = None
) -> Acceptance:
    listed, postprocessor = detector.metadata.accepted, detector.ensemble.postprocessor
    number = max((each.number for each in listed), default=0) + 1
    with blaming(postprocessor), torch.no_grad():
        patterns = postprocessor.remember(number, footage)
    if event and not patterns:
        logger.warning(
            f"Nothing of the event {event.id} was kept, so its like will still alarm. This model "
            f"finds nothing unusual there in {videos[0].path}. If the thing is already in the "
            "first frame, accept footage that starts before it came."
        )
    listed.append(
        Acceptance(
            number=number,
            video=videos[0].path.name,  # A model may be published, and folders can be private.
            event=event.id if event else None,
            start=event.start if event else None,
            end=event.end if event else None,
            patterns=patterns,
            when=datetime.now().astimezone().isoformat(timespec="seconds"),
        )
    )
    return listed[-1]


def _whole(detector: Detector, pieces: Sequence[Video]) -> Footage:
    """Every frame, with a mask of what alarms in it. The rest would widen what is silenced."""
    readers = FrameReader.for_pieces(pieces, detector.preprocessing)
    stream = detector.stream(may_idle=False)
    waiting: deque[Measured] = deque()

    def measured() -> Iterator[Measured]:
        for batch in stream.measure(chain.from_iterable(readers)):
            waiting.append(batch)
            yield batch

    heats = []
    for result in stream.replay(measured()):
        heats.append(result.heat)
        if len(heats) == len(waiting[0].steps):
            steps, pooled = waiting.popleft()
            scored = [(s, heat) for s, heat in zip(steps, heats, strict=True) if s.has_errors]
            heats = []
            if pooled:
                yield pooled, _stacked(detector, [_alarming(detector, *each) for each in scored])
    for reader in readers:
        reader.require_intact()
    detector.require_history(max(readers, key=lambda reader: reader.longest_run))


def _alarming(detector: Detector, step: Step, heat: np.ndarray | None) -> Tensor:
    """(H, W) at the working size: 1 round whatever is above the threshold at this step."""
    setup = detector.ensemble.setup
    if heat is None or detector.threshold is None:
        return torch.ones(setup.height, setup.width)
    above = cv2.resize((heat > detector.threshold).astype(np.uint8), (setup.width, setup.height))
    above = cv2.warpAffine(above, np.c_[np.eye(2), -np.array(step.shift)], above.shape[::-1])
    return torch.from_numpy(cv2.dilate(above, np.ones((2 * _MARGIN + 1,) * 2))).float()


def _during(detector: Detector, scored: ScoredEvent) -> Footage:
    """The event's frames, each with a mask of its box."""
    event = scored.event
    frames = _as_one_video(_readers(detector, scored))

    lead_in: deque[Frame] = deque()
    for frame, source in frames:
        if (source.video, source.index) == (event.video, event.first_frame):
            break
        lead_in.append(frame)
        while lead_in[0].time < frame.time - _LEAD_IN:
            lead_in.popleft()
    else:
        raise FootageError(f"{scored.videos[0].path} ends before the event {event.id} starts.")
    offset = frame.index - event.first_frame
    rest = takewhile(lambda later: later.index - offset <= event.last_frame, (f for f, _ in frames))

    stream = detector.stream(may_idle=False)
    for batch in batches(lead_in, detector.runtime.batch):
        stream.skip(batch)
    is_known = False
    for steps, pooled in stream.measure(chain([frame], rest)):
        is_known |= any(step.is_working and not step.is_unknown for step in steps)
        if pooled:
            scored_steps = (step for step in steps if step.has_errors)
            masks = [_mask(detector, event, s, offset, stream.size) for s in scored_steps]
            yield pooled, _stacked(detector, masks)
    if scored.is_clip and not is_known:
        raise FootageError(
            f"{scored.videos[0].path} shows a view that this model doesn't know. "
            "Give the model of the camera that it came from."
        )


def _readers(detector: Detector, scored: ScoredEvent) -> list[FrameReader]:
    """For the event's pieces, which pass quickly over what comes before its lead-in."""
    event, preprocessing = scored.event, detector.preprocessing
    if scored.is_clip:  # Its pixels are square, whatever the camera's are.
        preprocessing = preprocessing.model_copy(update={"stretch": True})
    before = [scored.before] if scored.before and event.start < _LEAD_IN else []
    readers = FrameReader.for_pieces([*before, *scored.videos], preprocessing)
    source = readers[0].video.open()
    first_frame = event.first_frame + (source.frames if before else 0)
    readers[0].first_needed = first_frame - round(_LEAD_IN * (source.fps or NOMINAL_FPS))
    return readers


def _stacked(detector: Detector, masks: list[Tensor]) -> Tensor:
    return torch.stack(masks)[:, None].to(detector.runtime.device)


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
        box = np.reshape(_box_at(event, frame) or (0, 0, *size), (2, 2))
        box = box * (setup.width, setup.height) / size - step.shift + [[-_MARGIN], [_MARGIN]]
        left, top, right, bottom = box.round().clip(0).astype(int).ravel()
        mask[top:bottom, left:right] = 1
    return mask


def _box_at(event: Event, frame: int) -> Sequence[float] | None:
    """A median, since for a moment a box also takes in any other incident that it passes."""
    latest = sum(point[0] <= frame for point in event.track) - 1
    if latest < 0:
        return event.box
    reach = min(_STEADYING, latest, len(event.track) - 1 - latest)
    return np.median(event.track[latest - reach : latest + reach + 1], axis=0)[1:].tolist()
