"""Watching RTSP from a real server, which listens on loopback alone."""

import hashlib
import json
import os
import shutil
import signal
import subprocess
import threading
from base64 import b64encode
from contextlib import contextmanager
from types import SimpleNamespace

import av
import psutil
import pytest

from commands import command
from launching import free_port
from pdiff.bench.live import Camera, Tape
from servers import PATIENCE, process, read_until, wait_for

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("mediamtx"), reason="mediamtx is not on the PATH"),
]

PASSWORD = "SEC%40RET/#"
OTHER_LISTENERS = ("api", "metrics", "pprof", "playback", "rtmp", "hls", "webrtc", "srt")


@pytest.fixture
def server(tmp_path):
    """Its host and port. Anyone on this machine may publish, and reading needs the password."""
    port = free_port()
    digest = b64encode(hashlib.sha256(PASSWORD.encode()).digest()).decode()
    configuration = dict.fromkeys(OTHER_LISTENERS, False) | {
        "rtspAddress": f"127.0.0.1:{port}",
        "rtspTransports": ["tcp"],
        "rtspEncryption": "no",
        "readTimeout": "600s",
        "writeTimeout": "600s",
        "logLevel": "error",
        "authInternalUsers": [
            {"user": "any", "permissions": [{"action": "publish"}]},
            {"user": "admin", "pass": f"sha256:{digest}", "permissions": [{"action": "read"}]},
        ],
        "paths": {"gate": {}},
    }
    (tmp_path / "mediamtx.yml").write_text(json.dumps(configuration))
    with process(["mediamtx", "mediamtx.yml"], cwd=tmp_path) as running:
        sockets = psutil.Process(running.pid).net_connections
        wait_for(lambda: running.poll() is not None or sockets())
        assert running.poll() is None, running.stdout.read()
        assert [tuple(socket.laddr) for socket in sockets()] == [("127.0.0.1", port)]
        yield f"127.0.0.1:{port}"


@contextmanager
def publishing(tape, url):
    """Loops the tape at twice its speed. Clearing `flowing` stalls it, with the connection open."""
    camera = SimpleNamespace(flowing=threading.Event(), ready=threading.Event())
    camera.flowing.set()
    over = threading.Event()

    def publish(source):
        options = {"rtsp_transport": "tcp"}
        with av.open(source) as looped, av.open(url, "w", "rtsp", options) as out:
            stream = out.add_stream_from_template(looped.streams.video[0])
            for packet in looped.demux(video=0):
                camera.flowing.wait()
                if over.wait(0.05):
                    return
                packet.stream = stream
                out.mux(packet)
                camera.ready.set()

    with Camera(tape.play, None) as source:
        thread = threading.Thread(target=publish, args=[source.url], daemon=True)
        thread.start()
        try:
            assert camera.ready.wait(PATIENCE)
            yield camera
        finally:
            over.set()
            camera.flowing.set()
            thread.join()


def test_a_camera_alarms_stalls_goes_away_and_comes_back(server, fast_model, incident_video):
    tape, lines = Tape(incident_video), []
    source = f"rtsp://admin:${{CAMERA_PASSWORD}}@{server}/gate"
    arguments = command("watch", fast_model, source, "--max-lag=999", "--lost-after=6")
    variables = os.environ | {"CAMERA_PASSWORD": PASSWORD}
    with process(arguments, stderr=subprocess.PIPE, env=variables) as watcher:
        absent = read_until(watcher, lines, "lost", "start")
        with publishing(tape, f"rtsp://{server}/gate") as camera:
            read_until(watcher, lines, "anomaly", "end")
            assert "RET" not in " ".join(psutil.Process(watcher.pid).cmdline())
            camera.flowing.clear()
            stalled = read_until(watcher, lines, "lost", "start")
            camera.flowing.set()
            read_until(watcher, lines, "anomaly", "start")
        read_until(watcher, lines, "lost", "start")
        watcher.send_signal(signal.SIGTERM)
        lines += map(json.loads, watcher.stdout)
        errors = watcher.stderr.read()
        assert watcher.wait() == 0, errors
    assert "404" in absent["reason"]
    assert stalled["reason"] == "The stream went silent."
    starts, ends = ([n["id"] for n in lines if n["state"] == state] for state in ("start", "end"))
    assert sorted(starts) == sorted(ends)
    assert "RET" not in json.dumps(lines) + errors


def test_a_wrong_password_is_named_as_the_cause(server, fast_model):
    arguments = command("watch", fast_model, f"rtsp://admin:WRONG@{server}/gate", "--lost-after=99")
    with process(arguments, stderr=subprocess.PIPE) as watcher:
        lost = read_until(watcher, [], "lost", "start")
    assert "401" in lost["reason"]
    assert "WRONG" not in json.dumps(lost)
