"""The behaviours of the unchanged recipe `fast`, on a generated street."""

from dataclasses import replace

import pytest

import pdiff
from fast.situations import (
    END,
    NUISANCES,
    SECONDS,
    START,
    assert_caught,
    assert_quiet,
    shaking,
    thing,
    with_clock,
)
from pdiff.demo.scene import HEIGHT, WALKING, WIDTH, film, record, walkers

pytestmark = pytest.mark.slow

RED = (200, 40, 40)
ANOMALIES = {
    "too fast": thing(20, 90, is_person=True, speed=3 * WALKING),
    "wrong way": thing(200, 90, is_person=True, speed=-WALKING),
    "where nothing goes": thing(60, 22, is_person=True),
    "unfamiliar look": thing(60, 90, size=(16, 18), colour=RED),
    "ten pixels wide": thing(60, 90, size=(10, 10), colour=RED),
    "stops and stays": thing(100, 90, size=(16, 14), colour=(230, 190, 40), stops=START + 0.5),
}


def street(seconds, seed, *extra, every=3.0, camera=0):
    return list(film([*walkers(seconds, seed, every), *extra], seconds, street=camera))


def score(detector, folder, frames, **x264):
    return detector.score(record(folder / "test.mp4", frames, **x264))


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    folder = tmp_path_factory.mktemp("street")
    return pdiff.train("fast", record(folder / "normal.mp4", street(150, 1)), folder / "model")


class TestOneCamera:
    @pytest.mark.parametrize("name", ANOMALIES)
    def test_it_catches(self, detector, tmp_path, name):
        scores = score(detector, tmp_path, street(SECONDS, 2, ANOMALIES[name]))
        since = START + (2 if name == "stops and stays" else 1)
        assert_caught(scores, detector.threshold, ANOMALIES[name], (WIDTH, HEIGHT), since=since)
        assert [event.end <= END + 1.5 for event in scores.events] == [True]

    @pytest.mark.parametrize("name", NUISANCES)
    def test_it_is_not_alarmed_by(self, detector, tmp_path, name):
        change, x264 = NUISANCES[name]
        scores = score(detector, tmp_path, change(street(20, 3)), **x264)
        assert scores.events == []
        assert_quiet(scores, detector.threshold)

    @pytest.mark.parametrize("step", [2, 3, 10])
    def test_a_camera_that_slows_down_raises_nothing(self, detector, step):
        assert detector.score(street(20, 3)[::step], fps=10 / step).events == []

    @pytest.mark.parametrize("name", ["too fast", "unfamiliar look", "stops and stays"])
    def test_at_half_the_rate_it_still_catches(self, detector, name):
        (event,) = detector.score(street(SECONDS, 2, ANOMALIES[name])[::2], fps=5).events
        assert START - 1 <= event.start <= START + 2

    def test_false_alarms_on_new_footage_stay_within_the_promise(self, detector, tmp_path):
        scores = score(detector, tmp_path, street(300, 4))
        assert len(scores.events) * 3600 / 300 <= detector.metadata.calibration.alarms_per_hour


def test_four_cameras_of_which_one_has_a_clock_and_one_shakes(tmp_path):
    def view(camera, seconds, seed, *extra, date="2026-03-14", time=36_000):
        frames = street(seconds, seed, *extra, camera=camera)
        if camera == 3:
            return shaking(frames, seed)
        return with_clock(frames, date, time) if camera == 1 else frames

    for camera in range(4):
        record(tmp_path / f"normal/{camera}.mp4", view(camera, 60, camera))
    detector = pdiff.train("fast", tmp_path / "normal", tmp_path / "model")
    assert detector.metadata.cameras == 4
    ignored = (~detector.ensemble.scene.watched).float().mean((1, 2))
    assert ignored[0] == ignored[2] == ignored[3] == 0
    assert 0 < ignored[1] < 0.08
    later = {"date": "2027-11-28", "time": 86_390 - 3600}
    incidents = ["stops and stays", "wrong way", "where nothing goes", "unfamiliar look"]
    for camera, name in enumerate(incidents):
        assert score(detector, tmp_path, view(camera, 20, 7, **later)).events == []
        scores = score(detector, tmp_path, view(camera, SECONDS, 8, ANOMALIES[name], **later))
        assert_caught(scores, detector.threshold, ANOMALIES[name], (WIDTH, HEIGHT), since=START + 2)


def test_a_scene_that_is_nearly_always_empty(tmp_path):
    rare = [replace(w, start=20 + 130 * i) for i, w in enumerate(walkers(1, seed=1)[:4])]
    record(tmp_path / "normal.mp4", film(rare, 600))
    detector = pdiff.train("fast", tmp_path / "normal.mp4", tmp_path / "model")
    usual = replace(rare[1], start=1, speed=WALKING, y=(rare[0].y + rare[1].y) / 2)
    assert score(detector, tmp_path, film([usual], 20)).events == []
    for name in ("too fast", "wrong way", "unfamiliar look"):
        scores = score(detector, tmp_path, film([ANOMALIES[name]], SECONDS))
        assert_caught(scores, detector.threshold, ANOMALIES[name], (WIDTH, HEIGHT))


def test_an_incident_in_the_training_footage_is_named_and_still_caught(tmp_path):
    box = replace(ANOMALIES["stops and stays"], colour=(70, 70, 80))
    record(tmp_path / "normal/day.mp4", street(120, 1))
    record(tmp_path / "normal/oops.mp4", street(14, 5, replace(box, leaves=13)))
    detector = pdiff.train("fast", tmp_path / "normal", tmp_path / "model")
    assert [outlier.video for outlier in detector.metadata.calibration.left_out] == ["oops"]
    scores = score(detector, tmp_path, street(SECONDS, 2, box))
    # It has the road's colour, so only its staying tells.
    assert_caught(scores, detector.threshold, box, (WIDTH, HEIGHT), since=START + 2.5)
