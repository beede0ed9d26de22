"""`/healthz`, and `/metrics` for Prometheus."""

import json
import re
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, get_args

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

from pdiff.errors import PdiffError
from pdiff.live.channel import Channel
from pdiff.live.sinks import Fault
from pdiff.live.watcher import WatchLoop

LOOPBACK = "127.0.0.1"
_BLINDING = ("lost", "unscored", "frozen", "covered", "unknown-view")
_ADDRESS = re.compile(r"(?:(?:\[(?P<ipv6>[^\]]+)\]|(?P<host>[^:/\s]*)):)?(?P<port>\d{1,5})")


def parse_address(text: str) -> tuple[str, int]:
    """PORT, HOST:PORT or [IPV6]:PORT. With no host, only this machine can connect."""
    found = _ADDRESS.fullmatch(text.strip())
    if not found or not 0 < int(found["port"]) < 2**16:
        raise ValueError("give a port such as 9464, or an address such as 0.0.0.0:9464")
    return found["ipv6"] or found["host"] or LOOPBACK, int(found["port"])


def trouble(channel: Channel) -> str | None:
    """Why a source isn't being watched, in a word or two, or None if it is."""
    if channel.error:
        return "given up"
    if channel.finished or not channel.is_live:
        return None
    kinds = {notice.kind for notice in channel.publisher.open.values()}
    if fault := next((kind for kind in _BLINDING if kind in kinds), None):
        return fault
    if channel.scored_at is None:
        return "starting"
    # Faults are found by the scoring thread, so none tells that this thread itself is stuck.
    settings = channel.camera.settings
    patience = settings.lost_after + settings.unscored_after + (channel.queue.max_lag or 0)
    return "stalled" if time.monotonic() - channel.scored_at > patience else None


class _Metrics(Collector):
    def __init__(self, loop: WatchLoop, is_current: Callable[[], bool] | None) -> None:
        self._loop, self._is_current = loop, is_current

    def collect(self) -> Iterator[Metric]:
        yield from self._cameras()
        yield from self._counts()
        if self._is_current:
            meaning = "Whether the last reload of the site's file succeeded."
            yield GaugeMetricFamily("pdiff_reload_succeeded", meaning, int(self._is_current()))

    def _cameras(self) -> Iterator[Metric]:
        gauges: dict[tuple[str, str], Callable[[Channel], float | None]] = {
            ("camera_healthy", "Whether it is being watched."): lambda c: trouble(c) is None,
            ("score", "The latest score."): lambda c: c.score,
            ("threshold", "Events start above it."): lambda c: c.camera.detector.threshold,
            ("lag_seconds", "How long its oldest frame has waited to be scored."): (
                lambda c: c.queue.lateness * (c.queue.max_lag or 0)
            ),
        }
        channels = self._loop.channels
        for (name, meaning), read in gauges.items():
            gauge = GaugeMetricFamily(f"pdiff_{name}", meaning, labels=["camera"])
            for channel in channels:
                if (value := read(channel)) is not None:
                    gauge.add_metric([channel.name], value)
            yield gauge
        meaning = "Anomalies and faults that have yet to end."
        events = GaugeMetricFamily("pdiff_open_events", meaning, labels=["camera", "kind"])
        for channel in channels:
            counts = Counter[str](notice.kind for notice in channel.publisher.open.values())
            for kind in ("anomaly", *get_args(Fault)):
                events.add_metric([channel.name, kind], counts[kind])
        yield events

    def _counts(self) -> Iterator[Metric]:
        frames = CounterMetricFamily("pdiff_frames", "Frames.", labels=["camera", "outcome"])
        anomalies = CounterMetricFamily("pdiff_anomalies", "Anomalies.", labels=["camera"])
        for name, tally in self._loop.tallies.items():
            for outcome in ("scored", "unscored", "dropped"):
                frames.add_metric([name, outcome], getattr(tally, outcome))
            anomalies.add_metric([name], tally.anomalies)
        waiting = GaugeMetricFamily("pdiff_notices_waiting", "Not yet taken.", labels=["sink"])
        missed = CounterMetricFamily("pdiff_notices_missed", "Never taken.", labels=["sink"])
        for name, worker in self._loop.workers.items():
            waiting.add_metric([name], worker.waiting)
            missed.add_metric([name], worker.missed)
        yield from (frames, anomalies, waiting, missed)


class _Server(ThreadingHTTPServer):
    def __init__(self, address: tuple[str, int], loop: WatchLoop, metrics: _Metrics) -> None:
        self.address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        self.loop, self.registry = loop, CollectorRegistry()
        self.registry.register(metrics)
        ProcessCollector(registry=self.registry)
        super().__init__(address, _Handler)


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self) -> None:
        status, content_type, body = self._answer(self.path.partition("?")[0])
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def _answer(self, path: str) -> tuple[HTTPStatus, str, bytes]:
        if path == "/metrics":
            encode, content_type = choose_encoder(self.headers.get("Accept", ""))
            return HTTPStatus.OK, content_type, encode(self.server.registry)
        if path != "/healthz":
            return HTTPStatus.NOT_FOUND, "text/plain", b"There are /healthz and /metrics.\n"
        cameras = {channel.name: trouble(channel) or "ok" for channel in self.server.loop.channels}
        is_healthy = set(cameras.values()) == {"ok"}
        body = json.dumps({"healthy": is_healthy, "cameras": cameras}) + "\n"
        status = HTTPStatus.OK if is_healthy else HTTPStatus.SERVICE_UNAVAILABLE
        return status, "application/json", body.encode()

    def log_message(self, format: str, *args: Any) -> None:
        pass


@contextmanager
def monitoring(
    loop: WatchLoop, address: str | None, is_current: Callable[[], bool] | None = None
) -> Iterator[None]:
    """Serve both at an address, if there is one. `is_current` tells how the last reload went."""
    if address is None:
        yield
        return
    try:
        server = _Server(parse_address(address), loop, _Metrics(loop, is_current))
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise PdiffError(f"Can't listen on '{address}': {reason}.") from None
    with server:
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
