"""How `watch` keeps up, how soon it speaks, and whether it grows. Cameras are on loopback."""

import multiprocessing
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from itertools import cycle, islice
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, Self

import av
import psutil

from pdiff.errors import FootageError
from pdiff.inference.detector import Detector
from pdiff.live.sinks import Notice
from pdiff.live.sources import WatchSettings
from pdiff.live.watcher import Watcher
from pdiff.video.datasets import find_videos
from pdiff.video.reader import source_pictures
from pdiff.video.source import NOMINAL_FPS
from pdiff.video.writer import snapshot


class Tape:
    """A video as a camera would encode it: H.264 with no B-frames. It is encoded only once."""

    def __init__(self, path: str | Path, crf: int = 18) -> None:
        video = find_videos(path, split="test")[0]
        self.fps = video.open().fps or NOMINAL_FPS
        self._rate = Fraction(self.fps).limit_denominator(1001)
        encoder = av.CodecContext.create("libx264", "w")
        encoder.options = {"preset": "veryfast", "tune": "zerolatency", "crf": str(crf), "g": "20"}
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
            stream.cctx.width, stream.cctx.height = self._size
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

    request_queue_size = 128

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
        self.sent_to: dict[str, list[float]] = {}
        """The same for each path's latest client."""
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
        camera.sent = camera.sent_to[self.path] = sent = []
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


_WARM_UP_SHARE = 0.1
_CAMERA_CRF = 23  # x264's default.


class Load(NamedTuple):
    sent: int
    """Frames that the cameras sent. The last few of each were still on their way at the end."""
    scored: int
    dropped: int
    cores: float
    """The watch's CPU time over wall time. The cameras run in another process."""
    delays: list[float]
    """For each camera with an event, the seconds from its first frame leaving to its notice."""


class Growth(NamedTuple):
    frames: int
    warm_mb: float
    """Resident memory after the first tenth of the frames."""
    final_mb: float


def watch_cameras(detector: Detector, videos: Sequence[Path], seconds: float) -> Load:
    """Watch a camera for each of the videos, which it loops in real time."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    server = context.Process(target=_serve, args=(set(videos), theirs), daemon=True)
    server.start()
    theirs.close()
    heard: dict[str, tuple[int, float]] = {}

    def hear(notice: Notice) -> None:
        if notice.kind == "anomaly" and notice.first_frame is not None:
            heard.setdefault(notice.video, (notice.first_frame, time.monotonic()))

    with ours:
        urls = ours.recv()
        sources = {str(place): f"{urls[video]}/{place}" for place, video in enumerate(videos)}
        watcher = Watcher(detector, sources, [hear])
        detector.warm_up()
        began, cpu = time.monotonic(), time.process_time()
        run_until(watcher, lambda: time.monotonic() - began > seconds)
        cores = (time.process_time() - cpu) / (time.monotonic() - began)
        ours.send("stop")
        sent = ours.recv()
    server.join()
    tallies = watcher.tallies.values()
    return Load(
        sum(map(len, sent.values())),
        sum(tally.scored for tally in tallies),
        sum(tally.dropped for tally in tallies),
        cores,
        [at - sent[name][frame] for name, (frame, at) in heard.items()],
    )


def _serve(videos: set[Path], pipe: Connection) -> None:
    """Send each video's address and then, when asked, the times at which frames left."""
    with ExitStack() as stack:
        tapes = {video: Tape(video, _CAMERA_CRF) for video in videos}
        cameras = {v: stack.enter_context(Camera(t.play, t.fps)) for v, t in tapes.items()}
        pipe.send({video: camera.url for video, camera in cameras.items()})
        pipe.recv()
    sent = (item for camera in cameras.values() for item in camera.sent_to.items())
    pipe.send({path.rpartition("/")[2]: times for path, times in sent})


def memory_growth(detector: Detector, video: str | Path, frames: int = 100_000) -> Growth:
    """Watch one camera that loops the video as quickly as it can be scored."""
    process, resident = psutil.Process(), {}
    with Camera(Tape(video).play, fps=None) as camera:
        patient = WatchSettings(max_lag=1e6)
        watcher = Watcher(detector, {"camera": camera.url}, [lambda _: None], settings=patient)

        def done() -> bool:
            seen = watcher.tallies["camera"].frames
            resident["final"] = process.memory_info().rss / 1e6
            if seen >= _WARM_UP_SHARE * frames:
                resident.setdefault("warm", resident["final"])
            return seen >= frames

        run_until(watcher, done)
    return Growth(watcher.tallies["camera"].frames, resident["warm"], resident["final"])


def run_until(watcher: Watcher, done: Callable[[], bool]) -> None:
    """Scoring stays on the calling thread, as it is in `pdiff watch`."""
    over = False

    def supervise() -> None:
        try:
            while not over and not done():
                time.sleep(0.05)
        finally:
            watcher.stop()

    with ThreadPoolExecutor(1) as pool:
        supervisor = pool.submit(supervise)
        try:
            tallies = watcher.run()
        finally:
            over = True
        supervisor.result()
    for tally in tallies.values():
        if tally.error:
            raise FootageError(tally.error)
