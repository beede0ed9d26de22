"""Recording some minutes of live cameras, for `train` to learn from."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from datetime import datetime, timedelta
from pathlib import Path

from pydantic import ValidationError

from pdiff.console import progress
from pdiff.distributed import launched_count
from pdiff.errors import FootageError, PdiffError
from pdiff.files import writing_to
from pdiff.live.readers import Arrival, Break, LiveReader
from pdiff.live.sources import LiveSource, WatchSettings, live_source
from pdiff.model.io import require_vacant
from pdiff.recipes.schema import FootageSettings
from pdiff.video.frames import MAX_SIDE, Preprocessing
from pdiff.video.writer import Recording

logger = logging.getLogger(__name__)

_CRF = 12  # So that the model learns the camera's noise, and not this encoder's.
_OVERSIZE = 3  # Times the working size, which leaves the working pixels as they would have been.
_SHORTEST_FILE = 2.0
_LONGEST_STEP = 2.0  # Seconds. A longer gap between frames is not counted as footage.
_LONGEST_OUTAGE = 300
_POLL_SECONDS = 0.05
_STAMP = "%Y-%m-%d_%H-%M-%S"
_UNFINISHED = "-unfinished"
_ANY_SHAPE = Preprocessing(width=32, height=32, channels=1, stretch=True)


def footage_for_training(
    data: Sequence[str],
    minutes: float | None,
    out: Path | None,
    read_settings: Callable[[], FootageSettings],
    *,
    trust: Path | None = None,
    resume: bool = False,
    overwrite: bool = False,
) -> list[Path]:
    """The paths in `data`, with a folder of what its cameras show for so many minutes from now.

    That is kept beside the model, since it can't be had again. `resume` takes the latest one.
    """
    # With no --minutes, a name such as 01 is a folder that is missing, and not a webcam.
    sources = [live_source(text) if minutes or not text.isdecimal() else None for text in data]
    paths = [Path(text) for text, source in zip(data, sources, strict=True) if source is None]
    cameras = [source for source in sources if source]
    if not cameras and minutes is None:
        return paths
    if not cameras:
        raise PdiffError("--minutes is for a live camera, and --data names none.")
    if minutes is None or not 0 < minutes < float("inf"):
        raise PdiffError("Say how long to record a live camera with --minutes, such as 10.")
    if out is None:
        raise PdiffError("A live camera needs --out, and --dry-run needs recorded footage.")

    home = out.resolve().with_name(f"{out.resolve().name}-footage")
    if resume and (finished := sorted(home.glob("????-??-??_??-??-??"))):
        return [*paths, finished[-1]]
    if launched_count() > 1:
        raise PdiffError("Several processes can't share a live camera. Give recorded footage.")
    if not (overwrite or resume):
        require_vacant(out)
    for path in paths:
        if not path.exists():
            raise FootageError(f"{path} does not exist.")
    try:
        patient = WatchSettings(trust=trust, max_lag=60, lost_after=10)
    except ValidationError as error:
        raise PdiffError(f"--trust: {error.errors()[0]['msg']}") from None

    folder = home / f"{datetime.now():{_STAMP}}"
    draft = folder.with_name(folder.name + _UNFINISHED)
    settings = read_settings()  # Only now: a resumed run's recipe may be an earlier release's.
    side = _OVERSIZE * settings.size if settings.resize == "area" else MAX_SIDE
    try:
        record_cameras(cameras, 60 * minutes, draft, side, patient)
    except BaseException:
        if draft.exists():
            logger.info(f"What was recorded is in {draft}. To train on it, give that as --data.")
        raise
    draft.rename(folder)
    logger.info(f"The footage is in {folder}. The model doesn't need it once it is trained.")
    return [*paths, folder]


def record_cameras(
    cameras: Sequence[LiveSource], seconds: float, folder: Path, side: int, settings: WatchSettings
) -> None:
    """Save so many seconds of each. Time in which a camera is lost doesn't count."""
    with ExitStack() as stack:
        stack.enter_context(writing_to(folder))
        advance = stack.enter_context(progress("Recording", round(seconds * len(cameras))))
        recorders = []
        for number, camera in enumerate(cameras, 1):
            reader = LiveReader(camera, _ANY_SHAPE, side, settings)
            recorders.append(_Recorder(camera.name, reader, folder / f"camera{number}", seconds))
            stack.callback(recorders[-1].close)
            reader.start()
        while recorders := [recorder for recorder in recorders if not recorder.is_done]:
            for recorder in recorders:
                before = recorder.seconds
                recorder.save_arrivals()
                advance(recorder.seconds - before)
            time.sleep(_POLL_SECONDS)


class _Recorder:
    """Saves one camera's frames in a file for each connection, named by when that began."""

    def __init__(self, name: str, reader: LiveReader, stem: Path, wanted: float) -> None:
        self.seconds = 0.0
        self.is_done = False
        self._name, self._reader, self._stem, self._wanted = name, reader, stem, wanted
        self._began = datetime.now()
        self._heard_at = time.monotonic()
        self._has_worked = False
        self._recording: Recording | None = None
        self._path = stem
        self._first = self._latest = self._earlier_seconds = 0.0

    def save_arrivals(self) -> None:
        queue = self._reader.queue
        for item in queue.take(queue.backlog + 1):
            if isinstance(item, Break):
                self._note(item)
            else:
                self._save(item)
            if self.is_done:
                self.close()
                return
        if time.monotonic() - self._heard_at > _LONGEST_OUTAGE:
            raise FootageError(f"{self._name} has sent no picture for {_LONGEST_OUTAGE} s.")

    def close(self) -> None:
        self._reader.queue.closed.set()
        self._end_file()
        self._reader.join(1)

    def _save(self, arrival: Arrival) -> None:
        if arrival.picture is None:
            return
        self._heard_at, self._has_worked = time.monotonic(), True
        if self._recording is None:
            began = self._began + timedelta(seconds=arrival.time)
            self._path = self._stem.with_name(f"{self._stem.name}_{began:{_STAMP}}.mp4")
            self._recording = Recording(self._path, _CRF)
            self._first = self._latest = arrival.time
        self._recording.add(arrival.picture, arrival.time - self._first)
        self.seconds += min(arrival.time - self._latest, _LONGEST_STEP)
        self._latest = arrival.time
        self.is_done = self.seconds >= self._wanted

    def _note(self, stop: Break) -> None:
        was_recording = self._recording is not None
        self._end_file()
        if not self._has_worked or (stop.final and not self.seconds):
            raise FootageError(f"{self._name} can't be recorded: {stop.reason or 'It ended.'}")
        if stop.final:
            self.is_done = True
            logger.warning(f"{self._name} ended after {self.seconds:.0f} s. {stop.reason or ''}")
        elif was_recording:
            logger.warning(f"{self._name} is lost, and is being tried again: {stop.reason}")

    def _end_file(self) -> None:
        recording, self._recording = self._recording, None
        if recording is None:
            return
        recording.close()
        if self._latest - self._first < min(_SHORTEST_FILE, self._wanted):
            self._path.unlink()  # Training would refuse it as too short.
            self.seconds = self._earlier_seconds
        self._earlier_seconds = self.seconds
