"""Watching several sources at once."""

import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack

from pdiff.errors import ModelError, PdiffError, suggest
from pdiff.inference.detector import Detector
from pdiff.inference.masks import Ignore
from pdiff.inference.stream import score_together
from pdiff.live.channel import Channel, SourceStatistics
from pdiff.live.readers import LiveReader, Reader, RecordingReader
from pdiff.live.sinks import Notice, Sink, SinkWorker, drain
from pdiff.live.sources import Given, LiveSource, WatchSettings, find_sources
from pdiff.video.recordings import group_recordings
from pdiff.video.source import Video

# Live frames gather for this long between rounds of scoring: some delay, for larger batches.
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
        self._detector = detector
        self._sources = find_sources(sources, fps)
        self._ignore = ignore or {}
        names = [source.name for source in self._sources]
        for name, regions in self._ignore.items():
            if name not in names:
                raise PdiffError(f"No source is named '{name}'. {suggest(name, names)}")
            detector.ignoring(*regions)  # So that a bad region is refused now.
        self._sinks = [sink if isinstance(sink, Sink) else _Function(sink) for sink in sinks]
        self._settings = settings or WatchSettings()
        self._stopping = threading.Event()
        self.tallies = {name: SourceStatistics() for name in names}
        """Each source's counts. Another thread may read them during the run."""
        self.undelivered = 0
        """After the run, how many notices the sinks failed to take."""

    def stop(self) -> None:
        """Make `run` return. Any thread may call this, and so may a signal handler."""
        self._stopping.set()

    def run(self) -> dict[str, SourceStatistics]:
        """Watch until every source has ended, or until `stop`. Open events are then ended."""
        workers = [SinkWorker(sink) for sink in self._sinks]
        channels = self._channels(workers)
        with ExitStack() as stack:  # One source's failure must not cost the others their notices.
            stack.callback(self._close, channels, workers)
            for channel in reversed(channels):
                stack.callback(channel.finish)
            while not self._stopping.is_set() and (active := _active(channels)):
                _score_round(active)
        return self.tallies

    def _channels(self, workers: Sequence[SinkWorker]) -> list[Channel]:
        preprocessing = self._detector.preprocessing
        side = max((sink.picture_side for sink in self._sinks), default=0)

        def channel(names: Sequence[str], reader: Reader) -> Channel:
            regions = [region for name in names for region in self._ignore.get(name, ())]
            tallies = {name: self.tallies[name] for name in names}
            detector = self._detector.ignoring(*regions)
            return Channel(tallies, detector, reader, workers, self._settings)

        cameras = [
            channel([source.name], LiveReader(source, preprocessing, side, self._settings))
            for source in self._sources
            if isinstance(source, LiveSource)
        ]
        videos = [source for source in self._sources if isinstance(source, Video)]
        recordings = [
            channel([piece.name for piece in pieces], RecordingReader(pieces, preprocessing, side))
            for pieces in group_recordings(videos)
        ]
        return cameras + recordings

    def _close(self, channels: Sequence[Channel], workers: Sequence[SinkWorker]) -> None:
        self.undelivered = drain(workers, self._patience)
        # A reader that is waiting on a silent socket ends by itself, at its timeout.
        deadline = time.monotonic() + 1
        for channel in channels:
            if channel.reader.is_alive():
                channel.reader.join(max(deadline - time.monotonic(), 0))

    def _patience(self) -> float:
        """How long to wait for a sink that takes nothing. Whoever stops a watch wants it soon."""
        patience = self._settings.sink_timeout
        return min(patience, _SECONDS_FOR_SINKS) if self._stopping.is_set() else patience


def _score_round(channels: Sequence[Channel]) -> None:
    """Score what has arrived from every source, in shared batches, and wait for more."""
    began = time.monotonic()
    if any(channel.is_behind for channel in channels):
        channels = [channel for channel in channels if channel.is_live]  # Recordings can wait.
    ready = [channel for channel in channels if channel.ready]
    for channel in ready:
        channel.gather()
    is_backed_up = any(channel.queue.backlog for channel in ready)
    results = score_together([channel.stream for channel in ready])
    for channel, own in zip(ready, results, strict=True):
        channel.publish(own)

    if is_backed_up:
        return
    if all(channel.is_live for channel in channels):
        time.sleep(max(began + _ROUND_SECONDS - time.monotonic(), 0))
    elif not any(channel.ready and not channel.is_live for channel in channels):
        time.sleep(_IDLE_SECONDS)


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
