"""Cameras' URLs, and how to speak of them without giving a secret away."""

import re
from urllib.parse import quote, unquote

_URL = re.compile(r"(?P<scheme>[A-Za-z][\w+.-]*://)?(?:(?P<login>.*)@)?(?P<rest>.*)", re.DOTALL)
_HOST_THEN_PATH = re.compile(r"(\[[^\]]*\]|[^:/@]*)(:\d+)?[/?]")
_AT_IN_SETTING = re.compile(r"(?:.*@)?([\w.-]+)(?::\d+)?[/?].*=")
# Cameras put passwords under any name, in the query and in the path. Only these names are shown.
_HARMLESS = {"action", "camera", "channel", "profile", "resolution", "src", "stream", "subtype"}
_SETTING = re.compile(r"([^/?&;=]*)=([^&]*)")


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
