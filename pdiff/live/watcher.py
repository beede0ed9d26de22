"""Watching several sources at once."""

import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

from pdiff.errors import ModelError, PdiffError, suggest
from pdiff.footage import Video
from pdiff.live.channel import Channel, Tally
from pdiff.live.outlet import Outlet
from pdiff.live.readers import LiveReader, Reader, RecordingReader
from pdiff.live.settings import WatchSettings
from pdiff.live.sink import Notice, Sink
from pdiff.live.sources import Given, LiveSource, find_sources
from pdiff.scoring.detector import Detector
from pdiff.scoring.ignoring import Ignore

# Live frames gather for this long between calls to the scorer: some delay, for fewer calls.
_ROUND_SECONDS = 0.15
_IDLE_SECONDS = 0.01
_SECONDS_FOR_SINKS = 10
_RECORDINGS_AT_ONCE = 4


class Watcher:
    """Scores streams, webcams and recordings, and tells the sinks of each event's start and end.

    A mapping of `sources` names them. A sink may be a plain function of a `Notice`. `ignore` adds
    regions for single sources, by name, and `fps` is the rate of frame folders.
    """

    def __init__(
        self,
        detector: Detector,
        sources: Given | Iterable[Given] | Mapping[str, Given],
        sinks: Iterable[Sink | Callable[[Notice], object]],
        *,
        ignore: Mapping[str, Sequence[Ignore]] | None = None,
        fps: float | None = None,
        settings: WatchSettings | None = None,
    ) -> None:
        if detector.threshold is None:
            raise ModelError("The model has no threshold yet. Set one with `pdiff calibrate`.")
        self._sources, ignore = find_sources(sources, fps), ignore or {}
        self._detectors = {
            s.name: detector.ignoring(*ignore.get(s.name, ())) for s in self._sources
        }
        for name in ignore.keys() - self._detectors.keys():
            raise PdiffError(f"No source is named '{name}'. {suggest(name, self._detectors)}")
        self._sinks = [sink if isinstance(sink, Sink) else _Function(sink) for sink in sinks]
        self._settings = settings or WatchSettings()
        self._stopping = threading.Event()
        self.tallies = {name: Tally() for name in self._detectors}
        """Each source's counts. Another thread may read them during the run."""

    def stop(self) -> None:
        """Make `run` return. Any thread may call this, and so may a signal handler."""
        self._stopping.set()

    def run(self) -> dict[str, Tally]:
        """Watch until every source has ended, or until `stop`. Open events are then ended."""
        outlets = [Outlet(sink, self.stop) for sink in self._sinks]
        channels = [
            Channel(s.name, self._detectors[s.name], self._reader(s), outlets, self._settings)
            for s in self._sources
        ]
        self.tallies = {channel.name: channel.tally for channel in channels}
        try:
            while not self._stopping.is_set() and (active := _active(channels)):
                self._round(active)
        finally:
            for channel in channels:
                channel.finish()
            deadline = time.monotonic() + _SECONDS_FOR_SINKS
            for outlet in outlets:
                outlet.close(deadline)
            # One that is waiting on a silent socket ends by itself, at its timeout.
            deadline = time.monotonic() + 1
            for reader in filter(Reader.is_alive, (channel.reader for channel in channels)):
                reader.join(max(deadline - time.monotonic(), 0))
        return self.tallies

    def _round(self, channels: Sequence[Channel]) -> None:
        began = time.monotonic()
        for channel in channels:
            if channel.ready and not self._stopping.is_set():
                channel.step()
        recordings = [c for c in channels if c.inbox.max_lag is None and not c.finished]
        if not recordings and not any(channel.inbox.backed_up for channel in channels):
            time.sleep(max(began + _ROUND_SECONDS - time.monotonic(), 0))
        elif recordings and not any(channel.ready for channel in recordings):
            time.sleep(_IDLE_SECONDS)

    def _reader(self, source: LiveSource | Video) -> Reader:
        side = max((sink.picture_side for sink in self._sinks), default=0)
        preparation = self._detectors[source.name].preparation
        if isinstance(source, Video):
            return RecordingReader(source, preparation, side)
        return LiveReader(source, preparation, side, self._settings)


def _active(channels: Sequence[Channel]) -> list[Channel]:
    """Every live source and the next few recordings, with their readers started."""
    unfinished = [channel for channel in channels if not channel.finished]
    recordings = [c for c in unfinished if isinstance(c.reader, RecordingReader)]
    waiting = set(recordings[_RECORDINGS_AT_ONCE:])
    active = [channel for channel in unfinished if channel not in waiting]
    for channel in active:
        if channel.reader.ident is None:
            channel.reader.start()
    return active


class _Function(Sink):
    name = "function"

    def __init__(self, function: Callable[[Notice], object]) -> None:
        super().__init__()
        self._function = function

    def send(self, notice: Notice) -> None:
        self._function(notice)
