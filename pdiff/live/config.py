"""A site's file: its keys, and reading it with its secrets filled in."""

from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

import cv2
import numpy as np
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    field_validator,
    model_validator,
)

from pdiff.core.component import Options
from pdiff.core.registry import Choice
from pdiff.errors import PdiffError, suggest
from pdiff.live.cameras import Period
from pdiff.live.monitor import parse_address
from pdiff.live.sinks import Sink
from pdiff.live.sources import WatchSettings, with_secrets
from pdiff.recipes.describe import Schema, file_schema
from pdiff.recipes.document import Document, Keys, read_document
from pdiff.recipes.load import validate


def _as_text(given: Any) -> Any:
    return str(given) if type(given) is int else given


def _as_list(given: Any) -> Any:
    return [given] if isinstance(given, str) else given


def _by_name(given: Any) -> Any:
    """A list's entries are named by their places, from 0."""
    return {str(n): entry for n, entry in enumerate(given)} if isinstance(given, list) else given


def _checked_period(text: str) -> str:
    Period.parse(text)
    return text


def _checked_corners(corners: list[tuple[float, float]]) -> list[tuple[float, float]]:
    if len(corners) < 3 or not cv2.contourArea(cv2.convexHull(np.array(corners, np.float32))):
        raise ValueError("a polygon needs three corners or more that are not in a line")
    return corners


Text = Annotated[str, BeforeValidator(_as_text, json_schema_input_type=str | int)]
Corners = Annotated[
    list[tuple[NonNegativeFloat, NonNegativeFloat]], AfterValidator(_checked_corners)
]
Periods = Annotated[
    list[Annotated[str, AfterValidator(_checked_period)]],
    Field(min_length=1),
    BeforeValidator(_as_list, json_schema_input_type=list[str] | str),
]
Sinks = Annotated[
    dict[str, Choice[Sink]],
    BeforeValidator(_by_name, json_schema_input_type=dict[str, Choice[Sink]] | list[Choice[Sink]]),
]


class _Section(Options):
    @model_validator(mode="before")
    @classmethod
    def _skip_empty_keys(cls, given: Any) -> Any:
        """A key whose lines are all commented out is as good as absent."""
        if not isinstance(given, dict):
            return given
        return {k: v for k, v in given.items() if v is not None or k not in cls.model_fields}


class ZoneConfig(_Section):
    """A polygon, as [x, y] corners in source pixels, or in shares of the picture from 0 to 1."""

    watch: Corners | None = None
    """The [x, y] corners of a polygon to watch. Nothing outside a camera's watched zones counts."""
    ignore: Corners | None = None
    """The [x, y] corners of a polygon to ignore, even where it overlaps a watched zone."""

    @model_validator(mode="after")
    def _has_one_polygon(self) -> Self:
        if (self.watch is None) == (self.ignore is None):
            raise ValueError("give its corners under either 'watch' or 'ignore'")
        return self


class CameraConfig(_Section):
    source: Text
    """An RTSP or HTTP URL, a webcam, a file or a folder."""
    model: Text
    """A model folder."""
    threshold: float | None = None
    """Start events above this score. Default: the model's."""
    zones: dict[str, ZoneConfig] = {}
    """Polygons to watch or to ignore, by name."""
    masks: Annotated[list[Path], BeforeValidator(_as_list, list[Path] | Path)] = []
    """Images that are white where the picture is ignored."""
    schedule: Periods | None = None
    """When anomalies are announced, such as 'mon-fri 18:00-07:00'. Default: always."""
    least_seconds: NonNegativeFloat = 0
    """The minimum duration of an anomaly. It is announced once it has lasted this long."""
    sinks: Sinks = {}
    """Sinks of its own, besides the shared ones."""
    shared_sinks: Annotated[list[Text], BeforeValidator(_as_list, list[str] | str)] | None = None
    """Which of the site's sinks get its notices. Default: all."""
    settings: WatchSettings = WatchSettings()
    """Changes to the site's settings."""
    set: dict[str, Any] = {}
    """Changes to how the model scores, as with --set."""
    fps: PositiveFloat | None = None
    """The frame rate of a folder of frames."""


class SiteConfig(_Section):
    """Paths are relative to this file. Any text may hold ${VARIABLE} or ${file:PATH}."""

    cameras: dict[str, CameraConfig] = Field(min_length=1)
    """The cameras, by names of your choosing."""
    sinks: Sinks = {}
    """The sinks that cameras share, by name."""
    settings: WatchSettings = WatchSettings()
    """When a camera counts as faulty, and which certificates to trust."""
    timezone: str | None = None
    """For schedules and the times at which events began, as in Europe/Oslo. Default: local."""
    listen: Text | None = None
    """PORT or HOST:PORT, for /healthz and /metrics. With no host, only this machine can connect."""
    state: Path | None = None
    """A folder for the notices that must outlast a restart. Default: site.state for site.yaml."""

    @field_validator("timezone")
    @classmethod
    def _is_a_time_zone(cls, name: str | None) -> str | None:
        try:
            return name and ZoneInfo(name).key
        except (ZoneInfoNotFoundError, ValueError, OSError):
            nearest = get_close_matches(name or "", available_timezones(), 1) or ["Europe/Oslo"]
            raise ValueError(f"give a time zone's name, such as {nearest[0]}") from None

    @field_validator("listen")
    @classmethod
    def _is_an_address(cls, text: str | None) -> str | None:
        if text is not None:
            parse_address(text)
        return text


class SiteFile:
    """A site's file as it was when this was made. No message quotes a value from it."""

    def __init__(self, path: Path) -> None:
        self._document = read_document(path)
        filled = Document(self._filled(self._document.value, ()), self._document.places)
        self.config = config = validate(SiteConfig, filled, has_secrets=True)
        for name, camera in config.cameras.items():
            for sink in camera.shared_sinks or ():
                if sink not in config.sinks:
                    with self.blaming("cameras", name, "shared_sinks"):
                        raise PdiffError(
                            f"there is no sink '{sink}'. {suggest(sink, config.sinks)}"
                        )

    @contextmanager
    def blaming(self, *keys: str) -> Iterator[None]:
        """Open an error's message with the line and the key that brought it about."""
        try:
            yield
        except (PdiffError, OSError) as error:
            raise PdiffError(f"{self._document.place(keys)}: {'.'.join(keys)}: {error}") from None

    def _filled(self, value: Any, keys: Keys) -> Any:
        if isinstance(value, dict):
            return {key: self._filled(inner, (*keys, key)) for key, inner in value.items()}
        if isinstance(value, list):
            return [self._filled(inner, (*keys, str(n))) for n, inner in enumerate(value)]
        # A source is filled in as it is opened, where its password is escaped and kept from names.
        if not isinstance(value, str) or keys[::2] == ("cameras", "source"):
            return value
        with self.blaming(*keys):
            return with_secrets(value)


def site_schema() -> Schema:
    """A JSON schema of a site's file, with the options of every sink on offer."""
    return file_schema(SiteConfig, "pdiff site", Sink.kind)
