"""What to watch, and how: from what a user types to named streams, webcams and recordings."""

import os
import re
import ssl
import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import quote

from pydantic import FilePath, PositiveFloat, field_validator

from pdiff.core.component import Options
from pdiff.errors import FootageError
from pdiff.urls import is_url, redacted, resembles_url, with_login_escaped
from pdiff.video.datasets import find_videos
from pdiff.video.source import Video

_SCHEMES = ("rtsp", "rtsps", "http", "https")
_WEBCAM = re.compile(r"\d{1,2}|webcam:.+|/dev/video\d+|/dev/v4l/.+")
_PLACEHOLDER = re.compile(r"\$\{(?:file:(?P<file>[^}]+)|(?P<variable>[A-Za-z_]\w*))\}")

Given = str | Path | int
"""A URL, a webcam's number or device, a video file, or a folder."""


class WatchSettings(Options):
    """Times are in seconds."""

    max_lag: PositiveFloat = 2.0
    """Once live frames wait this long to be scored, some are skipped."""
    lost_after: PositiveFloat = 5.0
    """A stream that is silent for this long is lost. One that closes is lost at once."""
    frozen_after: PositiveFloat = 10.0
    """A camera that shows no new picture for this long is frozen."""
    covered_after: PositiveFloat = 2.0
    """A camera that shows almost no detail for this long is covered."""
    unscored_after: PositiveFloat = 3.0
    """Report a fault once this many seconds of footage have arrived and got no score."""
    longest_retry: PositiveFloat = 10.0
    """The wait before reconnecting starts at half a second, and doubles up to this."""
    sink_timeout: PositiveFloat = 60.0
    """Once the sources have ended, a sink that takes no notice for this long is given up."""
    trust: FilePath | None = None
    """A PEM file of cameras' own certificates, or of the authorities that signed them."""

    @field_validator("trust")
    @classmethod
    def _holds_certificates(cls, path: Path | None) -> Path | None:
        if path:
            try:
                ssl.create_default_context(cafile=path)
            except ssl.SSLError:
                raise ValueError(f"{path} holds no certificate in PEM form") from None
        return path


@dataclass(frozen=True)
class LiveSource:
    """Something that FFmpeg opens, and that sends frames at its own pace."""

    name: str
    address: str = field(repr=False)
    driver: str | None = None
    """FFmpeg's input device, for a webcam."""


def find_sources(
    given: Given | Iterable[Given] | Mapping[str, Given], fps: float | None = None
) -> list[LiveSource | Video]:
    """A mapping names its sources. No two get the same name."""
    found: list[LiveSource | Video] = []
    if isinstance(given, Mapping):
        for name, one in given.items():
            sources = find_sources(one, fps)
            found += [
                replace(s, name=f"{name}/{s.name}" if len(sources) > 1 else name) for s in sources
            ]
    else:
        texts = [str(one) for one in ([given] if isinstance(given, Given) else given)]
        live = [live_source(text) for text in texts]
        paths = [text for text, source in zip(texts, live, strict=True) if source is None]
        found = [*filter(None, live), *find_videos(paths, split="test", fps=fps)]
    if not found:
        raise FootageError("There is nothing to watch. Give a URL, a webcam or a file.")
    uses = Counter[str]()
    for place, source in enumerate(found):
        uses[source.name] += 1
        if uses[source.name] > 1:
            found[place] = replace(source, name=f"{source.name} ({uses[source.name]})")
    return found


def with_secrets(text: str) -> str:
    """With each ${NAME} and ${file:PATH} filled in."""
    return _PLACEHOLDER.sub(_secret, text)


def live_source(text: str) -> LiveSource | None:
    """None for a file or a folder."""
    if whole := _PLACEHOLDER.fullmatch(text):
        return _stream(text, _secret(whole))
    if is_url(text):
        url = _PLACEHOLDER.sub(lambda part: quote(_secret(part), safe=":"), text)
        return _stream(redacted(text), url)
    if _WEBCAM.fullmatch(text) and not (Path(text).is_file() or Path(text).is_dir()):
        return _webcam(text.removeprefix("webcam:"))
    if (resembles_url(text) or re.search(r"\?.*=", text)) and not Path(text).exists():
        raise FootageError(
            f"{redacted(text)} is not a file, and a URL must start with rtsp:// or http://."
        )
    return None


def _stream(name: str, url: str) -> LiveSource:
    scheme, _, rest = url.partition("://")
    if scheme.lower() not in _SCHEMES:
        raise FootageError(f"{name}: a URL must start with {', '.join(_SCHEMES)}.")
    return LiveSource(name, with_login_escaped(f"{scheme.lower()}://{rest}"))


def _secret(placeholder: re.Match[str]) -> str:
    """What ${NAME} or ${file:PATH} stands for. Unlike an argument, it doesn't show in `ps`."""
    if name := placeholder["variable"]:
        if name not in os.environ:
            raise FootageError(f"The variable {name} is not set.")
        return os.environ[name]
    path = Path(placeholder["file"]).expanduser()
    try:
        secret = path.read_text(encoding="utf-8-sig").rstrip()
    except OSError as error:
        raise FootageError(f"{path} can't be read: {error.strerror}.") from None
    except UnicodeError:
        raise FootageError(f"{path} is not UTF-8 text.") from None
    if not secret:
        raise FootageError(f"{path} is empty.")
    return secret


def _webcam(device: str) -> LiveSource:
    name = f"webcam {device}"
    if sys.platform == "darwin":
        return LiveSource(name, f"{device}:none", "avfoundation")
    if sys.platform == "win32":
        if device.isdecimal():
            raise FootageError('Windows knows webcams by name, as in "webcam:Integrated Camera".')
        return LiveSource(name, f"video={device}", "dshow")
    path = Path(f"/dev/video{device}" if device.isdecimal() else device)
    if not path.exists():
        raise FootageError(f"There is no webcam at {path}.")
    return LiveSource(name, str(path), "v4l2")
