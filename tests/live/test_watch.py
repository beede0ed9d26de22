import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

import pdiff
from commands import command, run_pdiff
from pdiff.bench import live
from pdiff.bench.live import Camera, Tape
from pdiff.demo.scene import Actor, film, record, walkers
from pdiff.live.channel import LoadShedder
from pdiff.live.readers import Arrival
from pdiff.video.reader import source_pictures
from pdiff_plugins.clips import Clip
from pdiff_plugins.sinks import Webhook
from servers import PATIENCE, process, read_until, receiver, wait_for
from videos import write_video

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
        assert (tally.scored, tally.unscored, tally.dropped, tally.error) == (95, 5, 0, None)
        ends = [notice for notice in of(notices, "anomaly", "end") if notice.video == name]
        for notice, event in zip(ends, events, strict=True):
            expected = asdict(event) | {"video": name, "peak": pytest.approx(event.peak, 1e-3)}
            del expected["id"]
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
    (lost,) = of(notices, "lost", "start")
    assert (lost.video, "1.00:1" in lost.reason) == (camera.url, True)
    assert (notices[-1].id, notices[-1].state) == (lost.id, "end")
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


def until_lost(detector, plays, settings=PATIENT, content_type="video/mp2t"):
    """Watch cameras that each send `play()` as quickly as they can, and give what came before."""
    with ExitStack() as stack:
        cameras = {
            name: stack.enter_context(Camera(once(play), None, content_type=content_type)).url
            for name, play in plays.items()
        }
        watcher, notices = stack.enter_context(watching(detector, cameras, settings=settings))
        wait_for(lambda: {notice.video for notice in of(notices, "lost", "start")} == set(plays))
    return notices, watcher.tallies


def once(play):
    chunks = play()
    return lambda: chunks


@pytest.mark.parametrize("skipped", [range(20, 35), range(46, 52), range(47, 54)])
def test_skipping_keeps_events_whole_raises_no_false_one_and_is_announced(
    detector, incident_video, events, monkeypatch, skipped
):
    take = LoadShedder.take

    def skipping(shedder, is_overloaded):
        return [
            item._replace(dropped=item.frame.index in skipped) if type(item) is Arrival else item
            for item in take(shedder, is_overloaded)
        ]

    monkeypatch.setattr(LoadShedder, "take", skipping)
    notices, tallies = until_lost(detector, {"gate": partial(Tape(incident_video).play, 100)})
    tally = tallies["gate"]
    assert (tally.scored, tally.unscored, tally.dropped) == (90 - len(skipped), 10, len(skipped))
    (overload,) = of(notices, "overloaded", "end")
    assert overload.end - overload.start == pytest.approx((len(skipped) + 1) / 10, abs=0.01)
    (anomaly,) = of(notices, "anomaly", "end")
    expected = events[0].first_frame, events[0].last_frame
    assert (anomaly.first_frame, anomaly.last_frame) == pytest.approx(expected, abs=4)


def test_a_scorer_that_cannot_keep_up_skips_and_says_so(detector, tmp_path, monkeypatch):
    tape = Tape(record(tmp_path / "normal.mp4", film(walkers(10, seed=5), 10)))
    # Any wait is too long, so it is overloaded however quick this machine is.
    hasty = PATIENT.model_copy(update={"max_lag": 1e-6, "unscored_after": 1})
    monkeypatch.setattr("pdiff.live.connection._WAITED", -1)  # The decoder never falls behind.
    with Camera(tape.play, None) as camera, watching(detector, camera.url, settings=hasty) as run:
        watcher, notices = run
        wait_for(lambda: any("skipped" in n.reason for n in of(notices, "unscored", "start")))
        before = watcher.tallies[camera.url].scored
        wait_for(lambda: watcher.tallies[camera.url].scored > before)
    assert of(notices, "overloaded", "end")


def test_footage_that_cannot_be_decoded_is_a_fault_with_its_span(detector, tmp_path):
    tape = Tape(record(tmp_path / "normal.mp4", film(walkers(14, seed=5), 14)))
    for index in range(40, 100):
        tape._packets[index] = b"\0\0\0\1\x41\x80\x00\x7f" + bytes([0xFF] * 50)
    notices, tallies = until_lost(detector, {"gate": partial(tape.play, 140)})
    (start,), (end,) = of(notices, "unscored", "start"), of(notices, "unscored", "end")
    assert "damaged" in start.reason
    assert end.end - end.start == pytest.approx(6.5, abs=0.3)
    assert tallies["gate"].unscored == pytest.approx(70, abs=2)
    assert tallies["gate"].scored == 140 - tallies["gate"].unscored


def test_a_gap_in_a_recording_is_a_fault_with_its_span(detector, tmp_path):
    times = [index / 10 + (20 if index >= 50 else 0) for index in range(100)]
    video = write_video(tmp_path / "gap.mp4", film(walkers(10, seed=5), 10), times=times)
    notices, tallies = watch(detector, video)
    (fault,) = of(notices, "unscored", "end")
    assert (fault.start, fault.end) == pytest.approx((4.9, 25.5), abs=0.11)
    assert (tallies["gap"].scored, tallies["gap"].unscored) == (90, 10)


@pytest.mark.parametrize("seed", range(3))
def test_disturbed_stamps_give_live_what_they_give_in_a_file(
    detector, incident_video, events, tmp_path, seed
):
    random = np.random.default_rng(seed)
    pictures = [picture for *_, picture in source_pictures(pdiff.Video("", incident_video))]
    if seed == 0:  # Two frames are missing each half second.
        kept = [index for index in range(100) if index % 5 < 3]
        pictures, times = [pictures[index] for index in kept], [index / 10 for index in kept]
    else:  # They are stamped as they arrive, in bursts of three to five.
        ends = np.cumsum(random.integers(3, 6, 40))
        times = [ends[ends > index][0] / 10 + index / 1000 for index in range(100)]
    video = write_video(tmp_path / "uneven.ts", pictures, times=times, options={"bf": "0"})
    from_file = detector.score(video)
    notices, tallies = until_lost(detector, {"gate": lambda: iter([video.read_bytes()])})
    assert tallies["gate"].scored == np.isfinite(from_file.score).sum() > 0.85 * len(pictures)
    spans = [(notice.first_frame, notice.last_frame) for notice in of(notices, "anomaly", "end")]
    assert spans == [(event.first_frame, event.last_frame) for event in from_file.events]
    assert any(e.start < events[0].end and e.end > events[0].start for e in from_file.events)


def test_a_recorders_pieces_give_one_event_and_one_clip(detector, incident_video, tmp_path):
    pictures = [picture for *_, picture in source_pictures(pdiff.Video("", incident_video))]
    write_video(tmp_path / "nvr/2024-05-01_12-00-00.mp4", pictures[:50])
    write_video(tmp_path / "nvr/2024-05-01_12-00-05.mp4", pictures[50:])
    clips = Clip(Clip.Options(folder=tmp_path / "clips", before=0, after=1))
    notices, tallies = watch(detector, tmp_path / "nvr", clips)
    (end,) = of(notices, "anomaly", "end")
    assert (end.video, end.start < 5 < end.end) == ("2024-05-01_12-00-00", True)
    assert [tally.scored for tally in tallies.values()] == [45, 50]
    frames = pdiff.Video("", tmp_path / "clips" / f"{end.id}.mp4").probe().frames
    assert frames == pytest.approx(10 * (end.end - end.start + 1), abs=3)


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


@pytest.mark.slow
def test_watching_recovers_when_the_server_is_killed(fast_model, incident_video, tmp_path):
    serve, lines = [sys.executable, "-c", SERVE, incident_video], []

    with process([*serve, "0"]) as first, receiver() as hook:
        port = first.stdout.readline().strip()
        url = f"http://admin:SEC/RET@127.0.0.1:{port}/live?token=SECRET"
        sinks = "--webhook", f"http://{hook.host}/SECRET", "--clips", tmp_path
        arguments = command("watch", fast_model, url, *sinks, "--max-lag=99", "--lost-after=99")
        with process(arguments, stderr=subprocess.PIPE) as watcher:
            read_until(watcher, lines, "anomaly", "start")
            first.kill()
            read_until(watcher, lines, "lost", "start")
            with process([*serve, port]):
                read_until(watcher, lines, "lost", "end")
                read_until(watcher, lines, "anomaly", "start")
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
def test_a_terminal_that_hangs_up_ends_events_and_clips(fast_model, incident_video, tmp_path):
    tape, log = Tape(incident_video), tmp_path / "events.jsonl"

    def play():
        yield from tape.play(60)  # The event is still open.
        camera.closing.wait()

    terminal, its_other_end = os.openpty()
    with Camera(play, None) as camera:
        sinks = "--clips", tmp_path, "--sink", f"{{type: json-lines, path: {log}}}"
        patience = "--max-lag=999", "--lost-after=999"
        arguments = command("watch", fast_model, camera.url, *sinks, *patience)
        with process(arguments, stdout=its_other_end, stderr=its_other_end) as watcher:
            wait_for(lambda: list(tmp_path.glob("*.partial")))
            os.close(terminal)
            os.close(its_other_end)
            watcher.send_signal(signal.SIGHUP)
            assert watcher.wait() == 0
    start, end = map(json.loads, log.read_text().splitlines())
    assert (end["state"], end["id"]) == ("end", start["id"])
    assert pdiff.Video("", tmp_path / f"{end['id']}.mp4").probe().frames > 10


@pytest.mark.slow
def test_other_sinks_outlast_stdout_and_a_missed_notice_fails(fast_model, incident_video):
    with receiver([404]) as hook:
        arguments = command("watch", fast_model, incident_video, "--webhook", f"http://{hook.host}")
        with process(arguments, stderr=subprocess.PIPE) as watcher:
            watcher.stdout.close()
            errors = watcher.stderr.read()
            assert watcher.wait() == 1
    assert [body["state"] for *_, body in hook.posts] == ["start", "end"]
    assert "standard output has closed" in errors
    assert "'webhook' missed 1 notice" in errors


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
def test_a_live_camera_that_has_gone_idle_still_raises_its_alarm(detector, tmp_path):
    van = Actor(5, x=0, y=90, speed=70, size=(44, 26), colour=(200, 30, 30), is_person=False)
    tape, heard = Tape(record(tmp_path / "quiet.mp4", film([van], 8))), []
    with Camera(lambda: tape.play(len(tape)), tape.fps) as camera:
        watcher = pdiff.Watcher(detector, {"yard": camera.url}, [heard.append], settings=PATIENT)
        live.run_until(watcher, lambda: any(notice.kind == "lost" for notice in heard))
    (alarm,) = (n for n in heard if (n.kind, n.state) == ("anomaly", "start"))
    assert 50 <= alarm.first_frame <= 60
    assert watcher.tallies["yard"].scored >= 70


@pytest.mark.slow
def test_the_benchmarks_give_numbers(detector, incident_video):
    load = live.watch_cameras(detector, [incident_video] * 2, seconds=12)
    assert len(load.delays) == 2
    assert min(load.delays) > 0
    assert 0 < load.scored + load.dropped <= load.sent
    assert live.memory_growth(detector, incident_video, frames=200).frames >= 200
