"""From what a user types to named streams, webcams and recordings, with no secret shown."""

import re
import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import quote, unquote

from pdiff.errors import FootageError
from pdiff.video.datasets import find_videos
from pdiff.video.source import Video

_URL = re.compile(r"(?P<scheme>[A-Za-z][\w+.-]*://)?(?:(?P<login>.*)@)?(?P<rest>.*)", re.DOTALL)
_HOST_THEN_PATH = re.compile(r"(\[[^\]]*\]|[^:/@]*)(:\d+)?[/?]")
_AT_IN_SETTING = re.compile(r"(?:.*@)?([\w.-]+)(?::\d+)?[/?].*=")
# Cameras put passwords under any name, in the query and in the path. Only these names are shown.
_HARMLESS = {"action", "camera", "channel", "profile", "resolution", "src", "stream", "subtype"}
_SETTING = re.compile(r"([^/?&;=]*)=([^&]*)")
_SCHEMES = ("rtsp", "rtsps", "http", "https")
_WEBCAM = re.compile(r"\d{1,2}|webcam:.+|/dev/video\d+|/dev/v4l/.+")

Given = str | Path | int
"""A URL, a webcam's number or device, a video file, or a folder."""


def is_url(text: str) -> bool:
    return re.match(r"[A-Za-z][\w+.-]*://", text) is not None


def redacted(text: str) -> str:
    """Without its login, and with the values of its settings hidden."""
    parts = _URL.fullmatch(text)
    assert parts

    def hidden(setting: re.Match[str]) -> str:
        shown = setting[1].lower() in _HARMLESS and setting[2].isalnum()
        return setting[0] if shown else f"{setting[1]}=***"

    if in_setting := _AT_IN_SETTING.match(parts["login"] or ""):
        return f"{parts['scheme'] or ''}{in_setting[1]}/***"  # What follows the @ is secret too.
    return (parts["scheme"] or "") + _SETTING.sub(hidden, parts["rest"])


def with_login_escaped(url: str) -> str:
    """People paste passwords that hold @, / or #, which would be taken for a part of the host."""
    parts = _URL.fullmatch(url)
    assert parts
    login = parts["login"]
    if login is None or _HOST_THEN_PATH.match(login) or _AT_IN_SETTING.match(login):
        return url
    return f"{parts['scheme']}{quote(unquote(login), safe=':')}@{parts['rest']}"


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
        live = [_live_source(text) for text in texts]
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


def _live_source(text: str) -> LiveSource | None:
    if is_url(text):
        scheme, _, rest = text.partition("://")
        if scheme.lower() not in _SCHEMES:
            raise FootageError(f"{redacted(text)}: a URL must start with {', '.join(_SCHEMES)}.")
        return LiveSource(redacted(text), with_login_escaped(f"{scheme.lower()}://{rest}"))
    if _WEBCAM.fullmatch(text) and not (Path(text).is_file() or Path(text).is_dir()):
        return _webcam(text.removeprefix("webcam:"))
    if not Path(text).exists() and redacted(text) != text:
        raise FootageError(f"{redacted(text)} is no file, and a URL needs rtsp:// or http://.")
    return None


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
