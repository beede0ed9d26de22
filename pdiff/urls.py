"""Addresses that may hold a password or a token: telling them from paths, and showing them."""

import re
from urllib.parse import quote, unquote

_URL = re.compile(r"(?P<scheme>[A-Za-z][\w+.-]*://?)?(?:(?P<login>.*)@)?(?P<rest>.*)", re.DOTALL)
# A URL that `Path` has taken a slash from, or a login with no scheme. C:/ is neither.
_ADDRESS = re.compile(r"[A-Za-z][\w+.-]+:/|[^/\\:]+:[^\\]*@")
_HOST_THEN_PATH = re.compile(r"(\[[^\]]*\]|[^:/@]*)(:\d+)?[/?]")
_AT_IN_SETTING = re.compile(r"(?:.*@)?([\w.-]+)(?::\d+)?[/?].*=")
_SETTING = re.compile(r"([^/?&;=]*)=([^&]*)")
# Cameras put passwords under any name, in the query and in the path. Only these names are shown.
_HARMLESS = {"action", "camera", "channel", "profile", "resolution", "src", "stream", "subtype"}


def is_url(text: str) -> bool:
    return re.match(r"[A-Za-z][\w+.-]*://", text) is not None


def resembles_url(text: str) -> bool:
    """Whether this was meant as a URL, though it may be mistyped or have been read as a path."""
    return _ADDRESS.match(text) is not None


def redacted(text: str) -> str:
    """Without its login, and with the values of its settings hidden."""
    scheme, login, rest = _split(text)
    if scheme:
        scheme = scheme.rstrip("/") + "//"
    if in_setting := _AT_IN_SETTING.match(login):
        return f"{scheme}{in_setting[1]}/***"  # What follows the @ is secret too.
    return scheme + _SETTING.sub(_hidden, rest)


def with_login_escaped(url: str) -> str:
    """People paste passwords that hold @, / or #, which would be taken for a part of the host."""
    scheme, login, rest = _split(url)
    if not login or _HOST_THEN_PATH.match(login) or _AT_IN_SETTING.match(login):
        return url
    if _is_escaped(login):
        login = unquote(login)
    return f"{scheme}{quote(login, safe=':')}@{rest}"


def _split(url: str) -> tuple[str, str, str]:
    parts = _URL.fullmatch(url)
    assert parts
    return parts["scheme"] or "", parts["login"] or "", parts["rest"]


def _hidden(setting: re.Match[str]) -> str:
    name, value = setting.groups()
    return setting[0] if name.lower() in _HARMLESS and value.isalnum() else f"{name}=***"


def _is_escaped(login: str) -> bool:
    """Whether every % begins the code of a character that needs one. In pa%41ss it does not."""
    if re.search(r"%(?![0-9A-Fa-f]{2})", login):
        return False
    decoded = unquote("".join(re.findall(r"%..", login)))
    return decoded.isprintable() and not re.search(r"[A-Za-z0-9\ufffd]", decoded)
