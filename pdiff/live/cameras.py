"""All that one camera is watched with: its source, model, sinks, zones and schedule."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, tzinfo
from typing import NamedTuple

import numpy as np

from pdiff.errors import ModelError
from pdiff.inference.detector import Detector
from pdiff.inference.masks import Polygon
from pdiff.live.sinks import Sink
from pdiff.live.sources import LiveSource, WatchSettings
from pdiff.results import Event
from pdiff.video.recordings import group_recordings
from pdiff.video.source import Video

_DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_MINUTES_A_DAY = 24 * 60
_HOURS = re.compile(r"(?<![\d:])(\d\d?):([0-5]\d)-(\d\d?):([0-5]\d)$")
_PERIOD_HELP = "write days, hours or both, such as 'mon-fri 18:00-07:00' or 'sat,sun'"
_ZONE_GRID = (256, 256)


class Period(NamedTuple):
    """Some hours of some days of the week. Hours that pass midnight run into the next day."""

    days: frozenset[int]
    start: int
    """Minutes after midnight."""
    minutes: int

    @classmethod
    def parse(cls, text: str) -> "Period":
        """From such as "mon-fri 18:00-07:00", "sat,sun" or "22:00-06:00"."""
        text = re.sub(r"\s*(?:[-–—]|\bto\b)\s*", "-", text.strip().lower())
        if not text:
            raise ValueError(_PERIOD_HELP)
        start, end = 0, _MINUTES_A_DAY
        if hours := _HOURS.search(text):
            start, end = (60 * int(hours[group]) + int(hours[group + 1]) for group in (1, 3))
            text = text[: hours.start()]
        if start == end or start >= _MINUTES_A_DAY or end > _MINUTES_A_DAY:
            raise ValueError("hours are two different times from 00:00 to 24:00")
        days: set[int] = set()
        for span in re.findall(r"[^,\s]+", text) or ["mon-sun"]:
            first, last = _day(span.partition("-")[0]), _day(span.split("-", 1)[-1])
            days.update((first + step) % 7 for step in range((last - first) % 7 + 1))
        return cls(frozenset(days), start, (end - start) % _MINUTES_A_DAY or _MINUTES_A_DAY)

    def holds(self, moment: datetime) -> bool:
        days_ago, since = divmod(60 * moment.hour + moment.minute - self.start, _MINUTES_A_DAY)
        return since < self.minutes and (moment.weekday() + days_ago) % 7 in self.days


def _day(name: str) -> int:
    for number, day in enumerate(_DAYS):
        if len(name) >= 3 and day.startswith(name):
            return number
    raise ValueError(_PERIOD_HELP)


@dataclass(frozen=True)
class Rules:
    """Which of a camera's anomalies are announced, and what their places are called."""

    least_seconds: float = 0
    schedule: Sequence[Period] = ()
    """Empty means always."""
    timezone: tzinfo | None = None
    """None is the machine's."""
    zones: Sequence[Polygon] = ()

    def allow(self, seconds: float, moment: datetime | None) -> bool:
        """Whether to announce an anomaly that has lasted so long. An unknown time is no excuse."""
        if round(seconds, 3) < self.least_seconds:
            return False
        if moment is None or not self.schedule:
            return True
        return any(period.holds(moment) for period in self.schedule)

    def zones_of(self, event: Event, size: tuple[int, int]) -> tuple[str, ...]:
        """The zones that its boxes have touched, in a source of (width, height)."""
        if not (self.zones and event.box):
            return ()
        boxes = np.array([event.box, *(point[1:] for point in event.track)])
        covered = np.zeros(_ZONE_GRID[::-1], bool)
        for left, top, right, bottom in boxes * (_ZONE_GRID * 2) // (size * 2):
            covered[top:bottom, left:right] = True
        return tuple(z.name for z in self.zones if z.mask(size, _ZONE_GRID)[covered].any())


@dataclass(frozen=True)
class CameraSetup:
    """Cameras that share a sink give it the same name."""

    sources: Sequence[LiveSource | Video]
    """A live source, or a recording's pieces."""
    detector: Detector
    sinks: Mapping[str, Sink]
    settings: WatchSettings
    rules: Rules = field(default_factory=Rules)

    def __post_init__(self) -> None:
        if self.detector.threshold is None:
            raise ModelError("The model has no threshold yet. Set one with `pdiff calibrate`.")
        self.detector.require_scales()

    @property
    def name(self) -> str:
        return self.sources[0].name

    @property
    def names(self) -> list[str]:
        return [source.name for source in self.sources]


def group_sources(sources: Sequence[LiveSource | Video]) -> list[Sequence[LiveSource | Video]]:
    """Each live source alone, and then each recording's pieces together."""
    cameras = [[source] for source in sources if isinstance(source, LiveSource)]
    return [*cameras, *group_recordings([s for s in sources if isinstance(s, Video)])]
