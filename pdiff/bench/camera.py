"""A camera to measure against: a video, served on loopback as a live HTTP stream."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from itertools import cycle, islice
from pathlib import Path
from typing import Any, Self

import av

from pdiff.footage import find_videos, source_pictures
from pdiff.footage.recording import snapshot
from pdiff.footage.source import NOMINAL_FPS


class Tape:
    """A video as a camera would encode it: H.264 with no B-frames. It is encoded only once."""

    def __init__(self, path: str | Path) -> None:
        video = find_videos(path, split="test")[0]
        self.fps = video.open().fps or NOMINAL_FPS
        self._rate = Fraction(self.fps).limit_denominator(1001)
        encoder = av.CodecContext.create("libx264", "w")
        encoder.options = {"preset": "veryfast", "tune": "zerolatency", "crf": "18", "g": "20"}
        encoder.time_base, encoder.pix_fmt, encoder.thread_count = 1 / self._rate, "yuv420p", 1
        self._packets: list[bytes] = []
        for index, _, pixels in source_pictures(video):
            if pixels is not None:
                frame = snapshot(pixels, max(pixels.shape))
                if not self._packets:
                    encoder.width, encoder.height = self._size = frame.width, frame.height
                frame.pts = index
                self._packets += map(bytes, encoder.encode(frame))

    def __len__(self) -> int:
        return len(self._packets)

    def play(self, frames: int | None = None) -> Iterator[bytes]:
        """MPEG-TS, a frame at a time. It loops for so many frames, or for ever."""
        buffer = BytesIO()
        options = {"flush_packets": "1"}
        with av.open(buffer, "w", format="mpegts", container_options=options) as container:
            stream = container.add_stream("libx264", self._rate)
            stream.width, stream.height = self._size
            for index, data in enumerate(islice(cycle(self._packets), frames)):
                packet = av.Packet(data)
                packet.stream, packet.time_base = stream, 1 / self._rate
                packet.pts = packet.dts = index
                container.mux(packet)
                yield buffer.getvalue()
                buffer.seek(0)
                buffer.truncate()


class Camera(ThreadingHTTPServer):
    """Sends each client the chunks of `play()`, `fps` a second or as quickly as it takes them."""

    def __init__(
        self,
        play: Callable[[], Iterable[bytes]],
        fps: float | None,
        port: int = 0,
        content_type: str = "video/mp2t",
    ) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.play, self.fps, self.content_type = play, fps, content_type
        self.url = f"http://127.0.0.1:{self.server_port}/live"
        self.sent: list[float] = []
        """With `fps`, when each chunk left for the latest client, on the monotonic clock."""
        self.closing = threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.1,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: Camera
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        camera, began = self.server, time.monotonic()
        camera.sent = sent = []
        with suppress(ConnectionError):
            self.send_response(200)
            self.send_header("Content-Type", camera.content_type)
            self.end_headers()
            for index, chunk in enumerate(camera.play()):
                due = began + index / camera.fps if camera.fps else began
                if camera.closing.wait(max(due - time.monotonic(), 0)):
                    return
                if camera.fps:
                    sent.append(time.monotonic())
                self.wfile.write(chunk)

    def log_message(self, format: str, *args: Any) -> None:
        pass
