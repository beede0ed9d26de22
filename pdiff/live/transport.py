"""Opening a live source with FFmpeg: its options, certificates, untidy MJPEG, and HLS."""

import re
import socket
import ssl
from base64 import b64encode
from io import BytesIO
from pathlib import Path
from typing import NamedTuple
from urllib import request
from urllib.error import HTTPError, URLError
from urllib.parse import unquote, urljoin, urlsplit

import av
import certifi
from av.container import InputContainer

from pdiff.live.sources import LiveSource

_OPTIONS = {
    "rtsp_transport": "tcp",  # UDP loses packets, and a smeared picture looks like an anomaly.
    "allowed_media_types": "video",
    "protocol_whitelist": "http,https,httpproxy,rtsp,rtsps,rtp,tcp,tls",
    # By default FFmpeg studies five seconds of a stream before it gives a frame.
    "analyzeduration": "200000",
    "fpsprobesize": "0",
    "merge_pmt_versions": "1",  # An encoder that restarts may move its video to a new PID.
    "correct_ts_overflow": "0",  # It takes a clock that is set back for one that leaps a day ahead.
}
_HLS_OPTIONS = {"http_persistent": "0", "http_multiple": "0", "live_start_index": "-1"}
_TLS_PORTS = {"https": 443, "rtsps": 322}
_LARGEST_SEGMENT = 2**29
_VARIANT = re.compile(r"^#EXT-X-STREAM-INF:(?:.*,)?\s*BANDWIDTH=(\d+).*\s+(?:#.*\s+)*(\S+)", re.M)
_SEGMENT_SECONDS = re.compile(r"^#EXT-X-TARGETDURATION:\s*(\d+)", re.M)


class StreamError(Exception):
    """Why a stream is lost, in words that hold no secret."""


class Opened(NamedTuple):
    container: InputContainer
    pause: float = 0.0
    """The longest that a healthy stream may send nothing: HLS comes a segment at a time."""


class Trust(NamedTuple):
    """What a server's certificate is checked against."""

    authorities: str
    """A PEM file."""
    name: str | None = None
    """The name in a camera's own certificate, which stands in for its address."""


def open_source(
    source: LiveSource, trusted: Path | None, open_timeout: float, read_timeout: float
) -> Opened:
    """`trusted` is a PEM file of certificates to accept besides the system's."""
    timeout = open_timeout, read_timeout
    if source.driver:
        options = {"framerate": "30"} if source.driver == "avfoundation" else {}
        return Opened(_open(source.address, source.driver, options, timeout))

    trust = _trust(source.address, trusted, open_timeout)
    options = _OPTIONS | {"tls_verify": "1", "ca_file": trust.authorities}
    if trust.name:
        options["verifyhost"] = trust.name
    if source.address.startswith("rtsp"):
        return Opened(_open(source.address, None, options, timeout))

    all_but_hls = {"format_whitelist": ",".join(av.formats_available - {"hls"})}
    try:
        container = _open(source.address, None, options | all_but_hls, timeout)
    except av.ArgumentError:  # The format is not on that list.
        return _open_hls(source.address, trust, timeout)
    except av.InvalidDataError:
        pass
    else:
        if container.format.name != "mpjpeg" or container.streams.video[0].cctx.width:
            return Opened(container)
        container.close()
    # FFmpeg is strict about MJPEG's boundaries and part types, and firmware is not.
    # Its reader of bare JPEGs passes over whatever lies between them.
    return Opened(_open(source.address, "mjpeg", options, timeout))


def _open(
    address: str,
    format: str | None,
    options: dict[str, str],
    timeout: tuple[float, float],
    fetcher: "_Fetcher | None" = None,
) -> InputContainer:
    return av.open(
        address,
        "r",
        format=format,
        container_options=options,
        timeout=timeout,
        io_open=fetcher,
    )


def _trust(url: str, trusted: Path | None, timeout: float) -> Trust:
    """Choose what FFmpeg is to check against. It refuses a certificate without saying why."""
    system = Trust(ssl.get_default_verify_paths().cafile or certifi.where())
    if urlsplit(url).scheme not in _TLS_PORTS:
        return system
    choices = [Trust(str(trusted)), system] if trusted else [system]
    refusals = []
    for trust in choices:
        try:
            if trust is not system and (name := _own_certificate_name(url, trust, timeout)):
                return trust._replace(name=name)
            _handshake(url, _context(trust), timeout).close()
        except ssl.SSLCertVerificationError as error:
            refusals.append(error.verify_message.rstrip("."))
            continue
        except OSError:  # FFmpeg will say what is wrong, or find a way through a proxy.
            pass
        return trust
    raise StreamError(
        f"Its certificate was refused: {refusals[0]}. If it is the camera's own, use --trust."
    )


def _own_certificate_name(url: str, trust: Trust, timeout: float) -> str | None:
    """If the server's certificate is itself in the file: a name in it. Few hold the address."""
    context = _context(trust)
    context.check_hostname = False
    with _handshake(url, context, timeout) as connection:
        encoded = b64encode(connection.getpeercert(binary_form=True) or b"")
        fields: dict = connection.getpeercert() or {}
    if encoded not in b"".join(Path(trust.authorities).read_bytes().split()):
        return None
    names = [
        name for kind, name in fields.get("subjectAltName", ()) if kind in ("DNS", "IP Address")
    ]
    names += [name for part in fields["subject"] for kind, name in part if kind == "commonName"]
    return names[0] if names else None


def _context(trust: Trust) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(trust.authorities)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    return context


def _handshake(url: str, context: ssl.SSLContext, timeout: float) -> ssl.SSLSocket:
    parts = urlsplit(url)
    address = parts.hostname, parts.port or _TLS_PORTS[parts.scheme]
    with socket.create_connection(address, timeout) as plain:
        return context.wrap_socket(plain, server_hostname=parts.hostname)


def _open_hls(url: str, trust: Trust, timeout: tuple[float, float]) -> Opened:
    """Open the variant of the highest bandwidth. FFmpeg would download them all."""
    fetcher = _Fetcher(url, trust, timeout[0])
    url, playlist = fetcher.playlist(fetcher.url)
    if variants := _VARIANT.findall(playlist):
        _, best = max(variants, key=lambda variant: int(variant[0]))
        url, playlist = fetcher.playlist(urljoin(url, best))
    stated = _SEGMENT_SECONDS.search(playlist)
    pause = 1.5 * int(stated[1]) if stated else 0.0  # What the standard allows a server.
    patient = timeout[0] + pause, timeout[1] + pause
    return Opened(_open(url, "hls", _OPTIONS | _HLS_OPTIONS, patient, fetcher), pause)


class _Fetcher:
    """Downloads HLS playlists and segments for FFmpeg, which would not check their certificates."""

    def __init__(self, url: str, trust: Trust, timeout: float) -> None:
        parts = urlsplit(url)
        host = parts.netloc.rpartition("@")[2]
        self.url = parts._replace(netloc=host).geturl()
        logins = request.HTTPPasswordMgrWithDefaultRealm()
        if parts.username:
            login = unquote(parts.username), unquote(parts.password or "")
            logins.add_password(None, f"{parts.scheme}://{host}/", *login)
        context = _context(trust)
        context.check_hostname = trust.name is None
        self._opener = request.build_opener(
            request.HTTPSHandler(context=context),
            request.HTTPCookieProcessor(),
            request.HTTPBasicAuthHandler(logins),
            request.HTTPDigestAuthHandler(logins),
        )
        self._timeout = timeout
        self._has_failed = False

    def playlist(self, url: str) -> tuple[str, str]:
        """Its address after any redirect, and its text."""
        url, data = self._get(url, {})
        return url, data.decode(errors="replace")

    def __call__(self, url: str, flags: int, options: dict[str, str]) -> BytesIO:
        if self._has_failed:  # PyAV holds one error until FFmpeg returns, and prints any other.
            return BytesIO()
        try:
            return BytesIO(self._segment(url, options))
        except Exception:
            self._has_failed = True
            raise

    def _segment(self, url: str, options: dict[str, str]) -> bytes:
        headers = {}
        if "end_offset" in options:
            headers["Range"] = f"bytes={options['offset']}-{int(options['end_offset']) - 1}"
        _, data = self._get(url.removeprefix("crypto+"), headers)
        if not url.startswith("crypto+"):
            return data
        cipher = {"key": options["key"], "iv": options["iv"]}
        inline = f"crypto+data:application/octet-stream;base64,{b64encode(data).decode()}"
        with av.open(inline, format="data", container_options=cipher) as plain:
            return b"".join(map(bytes, plain.demux()))

    def _get(self, url: str, headers: dict[str, str]) -> tuple[str, bytes]:
        if urlsplit(url).scheme not in ("http", "https"):
            raise StreamError("Its playlist names something other than an HTTP address.")
        wanted = request.Request(url, headers={"User-Agent": "pdiff"} | headers)
        try:
            with self._opener.open(wanted, timeout=self._timeout) as answer:
                return answer.url, answer.read(_LARGEST_SEGMENT)
        except HTTPError as error:
            raise StreamError(f"The server answered {error.code}.") from None
        except URLError as error:
            if isinstance(error.reason, OSError):
                raise error.reason from None
            raise
