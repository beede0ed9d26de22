import json
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from dataclasses import asdict
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice, pairwise
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

import pdiff
from commands import command, run_pdiff
from pdiff.bench import live
from pdiff.bench.live import Camera, Tape
from pdiff.demo.scene import film, record, walkers
from pdiff.inference.stream import Stream
from pdiff.live.connection import Connection
from pdiff.live.sources import find_sources
from pdiff.video.reader import source_pictures
from pdiff_plugins.sinks import Clip, Webhook
from servers import PATIENCE, receiver, wait_for

PATIENT = pdiff.WatchSettings(max_lag=1000, lost_after=PATIENCE)


@pytest.fixture(scope="module")
def detector(fast_model):
    return pdiff.Detector.load(fast_model)


@pytest.fixture(scope="module")
def events(detector, incident_video):
    found = detector.score(incident_video).events
    assert found
    return found


def watch(detector, sources, *sinks, **options):
    notices = []
    tallies = pdiff.Watcher(detector, sources, [notices.append, *sinks], **options).run()
    return notices, tallies


@contextmanager
def watching(detector, sources, *sinks, settings=PATIENT):
    notices = []
    watcher = pdiff.Watcher(detector, sources, [notices.append, *sinks], settings=settings)
    thread = threading.Thread(target=watcher.run)
    thread.start()
    try:
        yield watcher, notices
    finally:
        watcher.stop()
        thread.join()


def of(notices, kind, state):
    return [notice for notice in notices if (notice.kind, notice.state) == (kind, state)]


def test_files_give_the_events_that_score_gives(detector, incident_video, events):
    notices, tallies = watch(detector, dict.fromkeys("abcde", incident_video))
    assert [notice.id for notice in notices].count(notices[0].id) == 2
    assert len(notices) == 2 * 5 * len(events)
    for name, tally in tallies.items():
        assert (tally.frames, tally.dropped, tally.error) == (100, 0, None)
        ends = [notice for notice in of(notices, "anomaly", "end") if notice.video == name]
        for notice, event in zip(ends, events, strict=True):
            expected = asdict(event) | {"video": name, "peak": pytest.approx(event.peak, 1e-3)}
            assert {field: getattr(notice, field) for field in expected} == expected


def test_one_source_can_ignore_what_another_reports(detector, incident_video):
    sources = dict.fromkeys(("masked", "open"), incident_video)
    notices, _ = watch(detector, sources, ignore={"masked": [(0, 40, 256, 144)]})
    assert {notice.video for notice in notices} == {"open"}
    with pytest.raises(pdiff.PdiffError, match="Did you mean 'masked'"):
        watch(detector, sources, ignore={"maskd": [(0, 0, 9, 9)]})


def test_a_source_that_does_not_suit_the_model_stops_no_other(detector, incident_video, tmp_path):
    square = record(tmp_path / "square.mp4", [np.zeros((64, 64, 3), np.uint8)] * 30)
    with Camera(Tape(square).play, None) as camera:
        notices, tallies = watch(detector, [camera.url, square, incident_video])
    assert "1.00:1" in tallies[camera.url].error
    assert "1.00:1" in tallies["square"].error
    assert of(notices, "anomaly", "end")


def test_frozen_and_covered_cameras_are_events_of_their_own(detector, tmp_path):
    frames = list(film(walkers(12, seed=3), 12))
    frames[20:50] = [frames[20]] * 30
    frames[70:100] = np.random.default_rng(0).integers(8, 20, (30, *frames[0].shape), np.uint8)
    video = record(tmp_path / "faulty.mp4", frames, crf="0")
    notices, _ = watch(detector, video, settings=pdiff.WatchSettings(frozen_after=2))
    faults = [(n.kind, n.start, n.end) for n in notices if n.reason is None and n.kind != "anomaly"]
    assert faults == [("frozen", 2, 5), ("covered", 7, pytest.approx(11, abs=0.11))]


def test_a_file_on_a_server_is_watched_once_and_whole(detector, incident_video, events, tmp_path):
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    record(tmp_path / "clip.mkv", (p for *_, p in source_pictures(pdiff.Video("", incident_video))))
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/clip.mkv"
        notices, tallies = watch(detector, url, settings=pdiff.WatchSettings(max_lag=1e-6))
        server.shutdown()
    assert (tallies[url].frames, tallies[url].dropped) == (100, 0)
    assert of(notices, "anomaly", "end")[0].start == pytest.approx(events[0].start, abs=0.5)


def test_falling_behind_drops_frames_and_raises_no_false_motion(detector, tmp_path, monkeypatch):
    tape = Tape(record(tmp_path / "normal.mp4", film(walkers(20, seed=5), 20)))
    fed, feed = [], Stream.feed
    resume, go_on = threading.Event(), threading.Event()

    def stalling(scorer, frames):
        fed.extend(frames)
        if len(fed) > 10 and not resume.is_set():
            go_on.set()
            resume.wait(PATIENCE)
        return feed(scorer, frames)

    def play():
        chunks = tape.play(len(tape))
        yield from islice(chunks, 30)
        go_on.wait(PATIENCE)
        yield from islice(chunks, 100)
        time.sleep(3)  # Long enough for those to go stale.
        resume.set()
        yield from chunks

    monkeypatch.setattr("pdiff.inference.stream.Stream.feed", stalling)
    hasty = PATIENT.model_copy(update={"max_lag": 1})
    with Camera(play, None) as camera, watching(detector, camera.url, settings=hasty) as running:
        watcher, notices = running
        wait_for(lambda: of(notices, "lost", "start"))
    assert watcher.tallies[camera.url].dropped > 0
    jumps = [after for before, after in pairwise(fed) if after.index != before.index + 1]
    assert jumps
    assert all(frame.discontinuity for frame in jumps)
    assert not of(notices, "anomaly", "start")


def test_a_decoder_that_falls_behind_skips_to_a_key_frame(incident_video, monkeypatch):
    tape, now, shots = Tape(incident_video), [0.0], []
    monkeypatch.setattr("pdiff.live.connection.time", SimpleNamespace(monotonic=lambda: now[0]))
    with Camera(lambda: tape.play(100), None) as camera:
        (source,) = find_sources(camera.url)
        with closing(Connection(source, lambda: now[0], PATIENCE, max_lag=2)) as connection:
            for shot in islice(connection.pictures(), 90):
                shots.append(shot)
                now[0] += 0 if shot.dropped else 0.3
    resumed = [after for before, after in pairwise(shots) if before.dropped > after.dropped]
    assert resumed
    assert all(shot.after_gap and shot.picture.key_frame for shot in resumed)


def test_mjpeg_is_timed_by_arrival(detector):
    def play():
        for picture in film(walkers(600, seed=5), 600):
            jpeg = cv2.imencode(".jpg", picture[..., ::-1])[1].tobytes()
            head = f"--x\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n"
            yield head.encode() + jpeg + b"\r\n"

    class Times(pdiff.Sink):
        picture_side, seen = 160, []

        def send(self, notice):
            pass

        def see(self, video, seconds, picture):
            self.seen.append(seconds)

    camera = Camera(play, 10, content_type="multipart/x-mixed-replace;boundary=x")
    with camera, watching(detector, camera.url, Times()):
        wait_for(lambda: len(Times.seen) >= 15)
    # FFmpeg's own stamps would say 25 fps, and make a working frame every 0.08 s.
    assert np.median(np.diff(Times.seen)) > 0.09


def test_a_silent_stream_is_lost(detector, incident_video):
    tape = Tape(incident_video)

    def play():
        yield from tape.play(20)
        camera.closing.wait()

    quick = pdiff.WatchSettings(lost_after=1)
    with Camera(play, None) as camera, watching(detector, camera.url, settings=quick) as running:
        wait_for(lambda: of(running[1], "lost", "start"))
    assert of(running[1], "lost", "start")[0].reason == "The stream went silent."


def test_a_clip_spans_its_event_and_plays(detector, incident_video, tmp_path):
    notices, _ = watch(
        detector, incident_video, Clip(Clip.Options(folder=tmp_path, before=1, after=1))
    )
    ends = of(notices, "anomaly", "end")
    assert {path.name for path in tmp_path.iterdir()} == {f"{end.id}.mp4" for end in ends}
    frames = pdiff.Video("", tmp_path / f"{ends[0].id}.mp4").probe().frames
    assert frames == pytest.approx(10 * (ends[0].end - ends[0].start + 2), abs=3)


def test_a_stuck_webhook_and_a_broken_sink_do_not_stall_scoring(detector, incident_video, capsys):
    hold = threading.Event()
    with receiver(hold=hold) as server:
        webhook = Webhook(Webhook.Options(url=f"http://{server.host}/", timeout=PATIENCE))
        with watching(detector, incident_video, webhook, lambda _: 1 / 0) as (watcher, notices):
            wait_for(lambda: watcher.tallies["incident"].frames == 100 and server.posts)
            assert len(server.posts) == 1
            hold.set()
    assert [body["state"] for *_, body in server.posts] == [notice.state for notice in notices]
    assert "ZeroDivisionError" in capsys.readouterr().err


def test_a_broken_pipe_in_one_sink_stops_nothing(detector, incident_video, events, capsys):
    def broken(_):
        raise BrokenPipeError(32, "Broken pipe")

    notices = []
    watcher = pdiff.Watcher(detector, dict.fromkeys("ab", incident_video), [broken, notices.append])
    assert [tally.frames for tally in watcher.run().values()] == [100, 100]
    assert len(notices) == watcher.undelivered == 4 * len(events)
    assert "Broken pipe" in capsys.readouterr().err


SERVE = """
import sys
from pdiff.bench.live import Camera, Tape
tape = Tape(sys.argv[1])
def play():
    yield from tape.play(len(tape))
    camera.closing.wait()
with Camera(play, 30, int(sys.argv[2])) as camera:
    print(camera.server_port, flush=True)
    sys.stdin.read()
"""


@contextmanager
def process(arguments, **options):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(arguments, **pipes, **options) as running:
        limit = threading.Timer(2 * PATIENCE, running.kill)
        limit.start()
        try:
            yield running
        finally:
            limit.cancel()
            running.kill()


@pytest.mark.slow
def test_watching_recovers_when_the_server_is_killed(fast_model, incident_video, tmp_path):
    serve, lines = [sys.executable, "-c", SERVE, incident_video], []

    def read_until(kind, state):
        for line in map(json.loads, watcher.stdout):
            lines.append(line)
            if (line["kind"], line["state"]) == (kind, state):
                return
        pytest.fail(watcher.stderr.read())

    with process([*serve, "0"]) as first, receiver() as hook:
        port = first.stdout.readline().strip()
        url = f"http://admin:SEC/RET@127.0.0.1:{port}/live?token=SECRET"
        sinks = "--webhook", f"http://{hook.host}/SECRET", "--clips", tmp_path
        arguments = command("watch", fast_model, url, *sinks, "--max-lag=99", "--lost-after=99")
        with process(arguments, stderr=subprocess.PIPE) as watcher:
            read_until("anomaly", "start")
            first.kill()
            read_until("lost", "start")
            with process([*serve, port]):
                read_until("lost", "end")
                read_until("anomaly", "start")
                watcher.send_signal(signal.SIGINT)
                lines += map(json.loads, watcher.stdout)
                errors = watcher.stderr.read()
                assert watcher.wait() == 0, errors
    starts, ends = ([n for n in lines if n["state"] == state] for state in ("start", "end"))
    assert sorted(n["id"] for n in starts) == sorted(n["id"] for n in ends)
    assert [n["start"] for n in starts] == sorted(n["start"] for n in starts)
    assert [body for *_, body in hook.posts] == lines
    anomalies = {f"{n['id']}.mp4" for n in ends if n["kind"] == "anomaly"}
    assert {path.name for path in tmp_path.iterdir()} == anomalies
    assert "RET" not in json.dumps(lines) + errors


@pytest.mark.slow
def test_a_plugin_file_supplies_a_sink(fast_model, incident_video, tmp_path):
    (tmp_path / "siren.py").write_text(
        "import pathlib, pdiff\n"
        "class Siren(pdiff.Sink):\n"
        "    class Options(pdiff.Options):\n"
        "        path: pathlib.Path\n"
        "    def send(self, notice):\n"
        "        self.options.path.write_text(notice.video)\n"
    )
    options = "--plugin", "siren.py", "--sink", "{type: siren, path: heard}", "--name", "gate"
    run_pdiff("watch", fast_model, incident_video, *options, cwd=tmp_path)
    assert (tmp_path / "heard").read_text() == "gate"


@pytest.mark.slow
def test_the_benchmarks_give_numbers(detector, incident_video):
    assert min(live.announcement_delays(detector, incident_video)) > 0
    load = live.frames_dropped(detector, incident_video, cameras=2, seconds=4)
    assert 0 < load.scored + load.dropped <= load.sent
    assert live.memory_growth(detector, incident_video, frames=200).frames >= 200
