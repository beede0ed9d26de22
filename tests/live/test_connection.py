"""What cameras and servers really send, read with no model."""

import itertools
import re
import shutil
import socketserver
import ssl
import subprocess
from base64 import b64encode
from contextlib import closing, contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from types import SimpleNamespace

import av
import cv2
import numpy as np
import pytest

import pdiff
from pdiff.bench.live import Camera, Tape
from pdiff.live import connection as connections
from pdiff.live import transport
from pdiff.live.connection import Connection, explained
from pdiff.live.readers import Arrival, LiveReader
from pdiff.live.sources import find_sources
from pdiff.video.frames import Preprocessing
from pdiff.video.preprocess import to_rgb
from servers import PATIENCE, serving, wait_for
from videos import number_shown, numbered_frames, write_video

LOGIN = "admin:SECRET"


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    """Four seconds of numbered frames."""
    path = tmp_path_factory.mktemp("clip") / "clip.ts"
    return write_video(
        path, numbered_frames(40), options={"g": "10", "bf": "0", "sc_threshold": "0"}
    )


@pytest.fixture
def clock(monkeypatch):
    """The connection's own clock, which moves only when a test moves it."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now, sleep=lambda _: None)
    monkeypatch.setattr(connections, "time", clock)
    return clock


def settings(**options):
    return pdiff.WatchSettings(**{"max_lag": 1000, "lost_after": PATIENCE} | options)


def connect(url, **options):
    return closing(Connection(find_sources(url)[0], settings(**options), lambda: 0, PATIENCE))


def read(url, **options):
    """The frames that one connection gives, and the error that ended it."""
    frames = []
    try:
        with connect(url, **options) as connection:
            frames.extend(connection.pictures())
    except Exception as error:
        return frames, explained(error)
    return frames, None


def numbers(frames):
    return [number_shown(to_rgb(decoded.picture)) for _, decoded in frames if decoded.picture]


def until_first_break(url, **options):
    reader = LiveReader(
        find_sources(url)[0], Preprocessing(width=80, height=48), 0, settings(**options)
    )
    reader.start()
    items = []
    while not items or isinstance(items[-1], Arrival):
        wait_for(lambda: len(reader.queue))
        items += reader.queue.take(99)
    reader.queue.closed.set()
    return items[:-1], items[-1]


@contextmanager
def files(folder, certificate=None, login=None):
    """Serves a folder. `server.asked` has each request's path and login."""

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            server.asked.append((self.path, self.headers["Authorization"]))
            if not login or server.asked[-1][1] == f"Basic {b64encode(login.encode()).decode()}":
                return super().do_GET()
            self.send_response(401)
            self.send_header("WWW-Authenticate", 'Basic realm="camera"')
            self.send_header("Content-Length", "0")
            return self.end_headers()

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder))
    server.asked, server.host = [], f"127.0.0.1:{server.server_port}"
    if certificate:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate, certificate.with_suffix(".key"))
        server.socket = context.wrap_socket(server.socket, server_side=True)
    with serving(server):
        yield server


def remux(video, out, format, **options):
    with av.open(str(video)) as source, av.open(out, "w", format=format, **options) as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in source.demux(video=0):
            if packet.size:
                packet.stream = stream
                target.mux(packet)


def write_hls(video, playlist, **options):
    options = {"hls_time": "1", "hls_list_size": "0"} | options
    remux(video, str(playlist), "hls", container_options=options)


PART = b"Content-Type: %b\r\nContent-Length: %d\r\n\r\n%b\r\n"
MJPEG = {
    "tidy": lambda jpeg: b"--x\r\n" + PART % (b"image/jpeg", len(jpeg), jpeg),
    "no first boundary": lambda jpeg: PART % (b"image/jpeg", len(jpeg), jpeg) + b"--x\r\n",
    "odd type": lambda jpeg: b"--x\r\n" + PART % (b"image/jpg", len(jpeg), jpeg),
    "no headers": lambda jpeg: b"--x\r\n\r\n" + jpeg + b"\r\n",
    "text between": lambda jpeg: (
        MJPEG["tidy"](jpeg) + b"--x\r\n" + PART % (b"text/plain", 2, b"ok")
    ),
}


def mjpeg_camera(style, count=20):
    def play():
        for picture in numbered_frames(count):
            yield MJPEG[style](cv2.imencode(".jpg", picture)[1].tobytes())

    return Camera(play, None, content_type="multipart/x-mixed-replace;boundary=x")


@pytest.mark.parametrize("style", MJPEG)
def test_mjpeg_is_read_as_firmware_sends_it(style):
    with mjpeg_camera(style) as camera:
        frames, _ = read(camera.url)
    assert numbers(frames)[:19] == list(range(19))


@pytest.mark.parametrize("burst", [1, 3, 5])
def test_mjpeg_in_bursts_is_timed_evenly_by_its_arrival(clock, monkeypatch, burst):
    demux = Connection._demux

    def in_bursts(connection):
        for index, packet in enumerate(demux(connection)):
            clock.now = index // burst * burst / 10 + index % burst / 1000
            yield packet

    monkeypatch.setattr(Connection, "_demux", in_bursts)
    with mjpeg_camera("tidy", 60) as camera:
        frames, _ = read(camera.url)
    # FFmpeg's own stamps would say 25 fps.
    assert np.diff([time for time, _ in frames[5:55]]) == pytest.approx(0.1, abs=0.02)


def test_only_the_best_variant_of_hls_is_downloaded(clip, tmp_path):
    write_hls(clip, tmp_path / "best.m3u8")
    variants = [("low", 100), ("best", 900), ("middle", 300)]
    lines = [
        f"#EXT-X-STREAM-INF:AVERAGE-BANDWIDTH={1000 - rate},BANDWIDTH={rate}\r\n{name}.m3u8"
        for name, rate in variants
    ]
    (tmp_path / "all.m3u8").write_text("\r\n".join(["#EXTM3U", *lines]))
    with files(tmp_path, login=LOGIN) as server:
        frames, error = read(f"http://{LOGIN}@{server.host}/all.m3u8")
    assert (numbers(frames), error) == (list(range(40)), None)
    assert {re.match(r"/([a-z]+)", path)[1] for path, _ in server.asked} == {"all", "best"}


@pytest.mark.parametrize("options", [{"hls_segment_type": "fmp4"}, {"hls_key_info_file": "info"}])
def test_hls_may_be_fragmented_or_encrypted(clip, tmp_path, monkeypatch, options):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "key").write_bytes(bytes(range(16)))
    (tmp_path / "info").write_text("key\nkey\n")
    write_hls(clip, tmp_path / "a.m3u8", **options)
    with files(tmp_path) as server:
        assert numbers(read(f"http://{server.host}/a.m3u8")[0]) == list(range(40))


def test_live_hls_may_pause_for_a_segment(clip, tmp_path):
    write_hls(clip, tmp_path / "a.m3u8", hls_time="2", hls_flags="omit_endlist")
    with files(tmp_path) as server, connect(f"http://{server.host}/a.m3u8", max_lag=2) as live:
        assert (live.is_recording, live.max_lag) == (False, 5)
        assert numbers(itertools.islice(live.pictures(), 3)) == [20, 21, 22]


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    """Two cameras' own, and an authority with one for this address and one for another."""
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    folder = tmp_path_factory.mktemp("certificates")
    signed = "-CA authority.pem -CAkey authority.key -addext basicConstraints=CA:FALSE -addext"
    kinds = {
        "own": "",
        "impostor": "",
        "authority": "",
        "here": f"{signed} subjectAltName=IP:127.0.0.1",
        "elsewhere": f"{signed} subjectAltName=DNS:other.invalid",
    }
    for name, more in kinds.items():
        key = f"-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout {name}.key"
        subject = name if more or name == "authority" else "camera"
        line = f"openssl req -x509 {key} -out {name}.pem -subj /CN={subject} {more}"
        subprocess.run(line.split(), cwd=folder, check=True, capture_output=True)
    return {name: folder / f"{name}.pem" for name in kinds}


@pytest.mark.parametrize("scheme", ["https", "rtsps"])
@pytest.mark.parametrize(
    ("shown", "trusted"), [("own", None), ("impostor", "own"), ("elsewhere", "authority")]
)
def test_a_wrong_certificate_gets_no_login(clip, certificates, scheme, shown, trusted):
    with files(clip.parent, certificates[shown], LOGIN) as server:
        url = f"{scheme}://{LOGIN}@{server.host}/clip.ts"
        frames, error = read(url, trust=certificates.get(trusted))
    assert (frames, server.asked) == ([], [])
    assert "certificate was refused" in error


def test_a_file_of_no_certificates_is_refused_at_the_start(certificates):
    with pytest.raises(ValueError, match="no certificate"):
        settings(trust=certificates["own"].with_suffix(".key"))


def test_ffmpeg_checks_the_certificate_too(clip, certificates, monkeypatch):
    trust = transport.Trust(str(certificates["own"]), "camera")
    monkeypatch.setattr(transport, "_trust", lambda *_: trust)
    with files(clip.parent, certificates["impostor"], LOGIN) as server:
        frames, _ = read(f"https://{LOGIN}@{server.host}/clip.ts")
    assert (frames, server.asked) == ([], [])


@pytest.mark.parametrize("name", ["clip.ts", "clip.m3u8"])
@pytest.mark.parametrize(("shown", "trusted"), [("own", "own"), ("here", "authority")])
def test_a_certificate_can_be_trusted(clip, certificates, name, shown, trusted):
    write_hls(clip, clip.with_suffix(".m3u8"))
    with files(clip.parent, certificates[shown], LOGIN) as server:
        frames, _ = read(f"https://{LOGIN}@{server.host}/{name}", trust=certificates[trusted])
    assert numbers(frames) == list(range(40))


def test_the_certificates_of_hls_segments_are_checked(clip, certificates, tmp_path):
    impostor = files(tmp_path, certificates["impostor"])
    with files(tmp_path, certificates["own"]) as own, impostor as other:
        write_hls(clip, tmp_path / "a.m3u8", hls_base_url=f"https://{other.host}/")
        frames, error = read(f"https://{own.host}/a.m3u8", trust=certificates["own"])
    assert (frames, other.asked) == ([], [])
    assert "certificate was refused" in error


def test_sound_does_not_hide_that_the_picture_has_stopped(tmp_path, clock):
    def ticking():
        clock.now += 1
        return clock.now

    clock.monotonic = ticking
    stream = BytesIO()
    with av.open(stream, "w", format="mpegts") as container:
        video = container.add_stream("libx264", 10, width=80, height=48, options={"bf": "0"})
        sound = container.add_stream("mp2", 16000, layout="mono")
        for picture in numbered_frames(20):
            container.mux(video.encode(av.VideoFrame.from_ndarray(picture, "gray")))
        container.mux(video.encode())
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 16000 * 30), np.int16), "s16", "mono")
        silence.sample_rate, silence.pts = 16000, 0
        container.mux(sound.encode(silence))
    with Camera(lambda: [stream.getvalue()], None) as camera:
        frames, error = read(camera.url)
    assert numbers(frames)[:18] == list(range(18))
    assert error == "The picture stopped, but not the sound."


def scripted_reads(monkeypatch, clip, script):
    """Have connections read `script(packets)`, as they would read a device."""
    container = av.open(str(clip))
    packets = container.demux()
    device = SimpleNamespace(
        streams=container.streams,
        format=container.format,
        duration=None,
        size=None,
        close=container.close,
        demux=lambda: script(packets),
    )
    monkeypatch.setattr(connections, "open_source", lambda *_: transport.Opened(device))
    return "rtsp://127.0.0.1/never-opened"


def test_a_webcam_that_says_try_again_is_not_lost(monkeypatch, clip):
    def script(packets):
        if packet := next(packets, None):
            yield packet
            raise av.BlockingIOError(35, "Resource temporarily unavailable")

    frames, error = read(scripted_reads(monkeypatch, clip, script))
    assert (numbers(frames), error) == (list(range(40)), None)


def test_a_packet_that_a_timeout_flushes_does_not_start_a_second_wait(monkeypatch, clip, clock):
    def script(packets):
        yield from itertools.islice(packets, 20)
        clock.now += 5
        yield next(packets)
        clock.now += 5
        raise av.ExitError(1, "Immediate exit requested")

    _, error = read(scripted_reads(monkeypatch, clip, script), lost_after=5)
    assert (error, clock.now) == ("The stream went silent.", 5)


def test_a_decoder_that_falls_behind_skips_to_a_key_frame(incident_video, clock):
    tape, frames = Tape(incident_video), []
    with Camera(lambda: tape.play(100), None) as camera, connect(camera.url, max_lag=2) as live:
        for _, decoded in itertools.islice(live.pictures(), 90):
            frames.append(decoded)
            clock.now += 0 if decoded.dropped else 0.3
    resumed = [b for a, b in itertools.pairwise(frames) if a.dropped and not b.dropped]
    assert resumed
    assert all(decoded.picture.key_frame for decoded in resumed)


@contextmanager
def rtsp_playback(video, stated, closes):
    """An RTSP server that plays a video to each client, as a recorder does."""
    packets = []
    remux(video, SimpleNamespace(write=packets.append), "rtp", buffer_size=1400)
    description = (
        f"v=0\r\ns=x\r\na=range:npt=0-{stated}\r\nm=video 0 RTP/AVP 96\r\n"
        "a=rtpmap:96 H264/90000\r\na=fmtp:96 packetization-mode=1\r\na=control:track\r\n"
    )

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            with suppress(ConnectionError):
                while request := b"".join(itertools.takewhile(bytes.strip, self.rfile)).decode():
                    self.answer(request)
                    if request.startswith("PLAY"):
                        self.play()
                        if closes:
                            return

        def answer(self, request):
            body = description if request.startswith("DESCRIBE") else ""
            number = re.search(r"CSeq: \d+", request)[0]
            self.wfile.write(
                f"RTSP/1.0 200 OK\r\n{number}\r\nSession: 1\r\nContent-Length: {len(body)}\r\n"
                f"Transport: RTP/AVP/TCP;unicast;interleaved=0-1\r\n\r\n{body}".encode()
            )

        def play(self):
            for packet in packets:
                if packet[1] & 0x7F == 96:
                    self.wfile.write(b"$\0" + len(packet).to_bytes(2) + packet)

    server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler)
    server.daemon_threads = True
    with serving(server):
        yield f"rtsp://127.0.0.1:{server.server_address[1]}/playback"


@pytest.mark.parametrize("closes", [True, False])
def test_an_rtsp_recording_ends(clip, closes):
    with rtsp_playback(clip, 4, closes) as url:
        arrivals, stop = until_first_break(url, lost_after=PATIENCE if closes else 4)
    assert len(arrivals) in (39, 40)
    assert (stop.final, stop.reason) == (True, None)


@pytest.mark.parametrize("stated", ["", 2, 86400])
def test_a_camera_that_closes_is_lost_whatever_length_it_stated(clip, stated):
    with rtsp_playback(clip, stated, closes=True) as url:
        arrivals, stop = until_first_break(url)
    assert arrivals
    assert not stop.final


def test_a_transport_stream_on_a_plain_server_is_read_once(clip):
    with files(clip.parent) as server:
        arrivals, stop = until_first_break(f"http://{server.host}/clip.ts")
    assert (len(arrivals), stop.final, stop.reason) == (40, True, None)
