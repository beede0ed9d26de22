"""A clip whose frame rate, stamps, delivery and splitting into pieces are disturbed at random.

A spot circles at a steady speed, and goes four times as fast in each incident. The model measures
its speed, so a wrong time raises a false alarm or hides an incident.
"""

from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
import pytest

import pdiff
from footage import speedometer
from pdiff.video.reader import FrameReader
from pdiff.video.recordings import group_recordings
from servers import serving
from videos import write_video

SECONDS = 30
SPEED = 20
HISTORY = 5
SEEDS = range(24)


class Clip(NamedTuple):
    taken: np.ndarray
    """When each frame's picture was really taken."""
    stamps: np.ndarray
    incidents: list[tuple[float, float]]

    def pictures(self, frames=slice(None)):
        times = self.taken[frames]
        hurried = sum(np.clip(times, start, end) - start for start, end in self.incidents)
        return map(speedometer.picture, SPEED * (times + 3 * hurried))


def disturbed(seed, may_step_back=True):
    random = np.random.default_rng(seed)
    incidents = [(start, start + 2) for start in np.array([4, 13, 22]) + random.uniform(0, 4, 3)]
    fps = random.choice([10, 12.5, 25])
    stamps = taken = np.arange(SECONDS * fps) / fps
    count = np.arange(len(taken))
    kept = np.ones(len(taken), bool)
    when = random.uniform(5, 20)
    kinds = ["slows", "wakes", "drops", "padded", "bursts", "stalls", "jitter", "set back"]
    match kinds[seed % (len(kinds) if may_step_back else len(kinds) - 1)]:
        case "slows":
            kept = (taken < when) | (count % 3 == 0)
        case "wakes":
            kept = (taken > when) | (count % round(fps / 2) == 0)
        case "drops":
            # Not where pieces are cut, since nothing would show that those frames are missing.
            kept = (random.random(len(taken)) > 0.2) | (abs(taken - taken.round()) < 0.11)
        case "padded":
            taken = np.floor(taken * 5 + 1e-6) / 5
        case "bursts":
            lasts = np.minimum(np.cumsum(random.integers(2, 7, len(taken))), len(taken) - 1)
            stamps = taken[lasts[np.searchsorted(lasts, count)]]
        case "stalls":
            for start in random.uniform(0, SECONDS, 8):
                resumes = start + random.uniform(0.2, 1.2)
                stamps = np.where(taken < start, stamps, np.maximum(stamps, resumes))
        case "jitter":
            stamps = taken + random.uniform(0, 0.6 / fps, len(taken))
        case "set back":
            stamps = np.where(taken < when, taken + 100, taken)
    if random.random() < 0.5:  # Nothing is recorded for a while, which may be a whole incident.
        start = random.uniform(3, 22)
        kept &= (taken < start) | (taken > start + random.uniform(3, 6))
    return Clip(taken[kept], stamps[kept], incidents)


def record(clip, path, frames=slice(None)):
    """Write frames with their stamps, which a file can hold only a millisecond or more apart."""
    stamps = clip.stamps[frames].copy()
    for index in range(1, len(stamps)):
        stamps[index] = max(stamps[index], stamps[index - 1] + 0.002)
    if path.suffix == ".mp4":
        stamps -= stamps[0]
    return write_video(path, clip.pictures(frames), times=stamps, options={"bf": "0"})


def record_whole(clip, folder):
    """One MPEG-TS file, whose stamps may step back."""
    cuts = [0, *np.flatnonzero(np.diff(clip.stamps) < -1) + 1, len(clip.stamps)]
    parts = [record(clip, folder / "part.ts", slice(*cut)).read_bytes() for cut in pairwise(cuts)]
    (folder / "whole.ts").write_bytes(b"".join(parts))
    return folder / "whole.ts"


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    folder = tmp_path_factory.mktemp("speedometer")
    times = np.arange(100) / 10
    distances = SPEED * (times + 0.25 * np.sin(times))
    write_video(folder / "normal.mp4", map(speedometer.picture, distances))
    pdiff.load_plugin(speedometer.__file__)
    changes = {
        "footage": {"size": speedometer.SIDE, "fps": 10, "history": HISTORY, "resize": "area"},
        "models": {"main": "speedometer"},
        "calibration": {"holdout": 0, "margin": 4},
    }
    recipe = pdiff.load_recipe("frame-difference", changes)
    detector = pdiff.train(recipe, folder / "normal.mp4", folder / "model")
    assert 2 < detector.threshold / (SPEED / 10) < 2.5
    return detector


def scored(detector, path):
    """Every frame's result, every event's frames and every unscored span, over all the pieces."""
    results, events, unscored = [], [], []
    for pieces in group_recordings(pdiff.find_videos(path, split="test")):
        readers = FrameReader.for_pieces(pieces, detector.preprocessing, history=HISTORY)
        stream = detector.stream()
        results += stream.run(chain(*readers))
        stream.end_events()
        assert not any(reader.damaged for reader in readers)
        events += stream.events
        unscored += chain(*(reader.unscored for reader in readers))
    firsts = {result.video: place for place, result in enumerate(results) if result.frame == 0}
    runs = [(firsts[e.video] + e.first_frame, firsts[e.video] + e.last_frame) for e in events]
    return results, runs, unscored


def assert_accounted_for(clip, results, events, unscored):
    assert len(results) == len(clip.taken)
    reported = {
        (span.video, frame)
        for span in unscored
        if span.cause != "gap"
        for frame in range(span.first_frame, span.last_frame + 1)
    }
    assert {(r.video, r.frame) for r in results if r.score is None} == reported
    assert len(reported) < len(results) / 5

    alarms = [(clip.taken[first], clip.taken[last]) for first, last in events]
    has_score = np.array([result.score is not None for result in results])
    for start, end in clip.incidents:
        own = [alarm for alarm in alarms if alarm[0] <= end + 0.5 and start <= alarm[1]]
        seen = has_score & (start + 0.5 < clip.taken) & (clip.taken < end)
        assert len(own) == 1 if seen.any() else len(own) <= 1
    for first, last in alarms:
        assert any(first <= end + 0.5 and start <= last for start, end in clip.incidents)


@pytest.mark.parametrize("seed", SEEDS)
def test_each_incident_is_caught_or_its_span_is_reported(detector, tmp_path, seed):
    clip = disturbed(seed)
    results, events, unscored = scored(detector, record_whole(clip, tmp_path))
    assert_accounted_for(clip, results, events, unscored)
    gaps = [span.end - span.start for span in unscored if span.cause == "gap"]
    holes = [step for step in np.diff(clip.taken) if step > 1]
    if (np.diff(clip.stamps) > -1).all():  # A clock that is set back can hide a gap.
        assert sum(gaps) == pytest.approx(sum(holes), abs=1)
        assert [r.time for r in results] == pytest.approx(clip.taken - clip.taken[0], abs=1)
    assert results[-1].time < SECONDS + 1


@pytest.mark.parametrize("seed", SEEDS)
def test_pieces_raise_each_incident_once(detector, tmp_path, seed):
    clip = disturbed(seed, may_step_back=False)
    length = np.random.default_rng(seed).integers(4, 8)
    cuts = {*np.searchsorted(clip.taken, range(0, SECONDS, length)), len(clip.taken)}
    for first, stop in pairwise(sorted(cuts)):
        name = f"gate_2024-05-01_13-05-{int(clip.taken[first]):02}.mp4"
        record(clip, tmp_path / name, slice(first, stop))
    assert_accounted_for(clip, *scored(detector, tmp_path))


def watched(detector, data, seed):
    """The frames of each event, when a camera sends these bytes in uneven parts and hangs up."""
    cuts = np.sort(np.random.default_rng(seed).integers(0, len(data), 40))

    class Camera(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            for start, stop in pairwise([0, *cuts, len(data)]):
                self.wfile.write(data[start:stop])

        def log_message(self, *_):
            pass

    notices = []

    def take(notice):
        notices.append(notice)
        if notice.kind == "lost":
            watcher.stop()

    server = ThreadingHTTPServer(("127.0.0.1", 0), Camera)
    with serving(server):
        patient = pdiff.WatchSettings(max_lag=600, lost_after=120)
        url = f"http://127.0.0.1:{server.server_port}/"
        watcher = pdiff.Watcher(detector, url, [take], settings=patient)
        watcher.run()
    until_lost = notices[: [notice.kind for notice in notices].index("lost")]
    ends = [notice for notice in until_lost if (notice.kind, notice.state) == ("anomaly", "end")]
    return [(notice.first_frame, notice.last_frame) for notice in ends]


@pytest.mark.parametrize("seed", SEEDS[:16])
def test_a_live_stream_raises_the_events_of_its_file(detector, tmp_path, seed):
    path = record_whole(disturbed(seed), tmp_path)
    _, events, _ = scored(detector, path)
    assert events
    assert watched(detector, path.read_bytes(), seed) == events
