"""The behaviours of the unchanged recipe `fast`, with things drawn over real colour footage."""

import cv2
import pytest

import pdiff
from fast.situations import (
    NUISANCES,
    SECONDS,
    START,
    assert_caught,
    thing,
    with_actor,
    with_clock,
)
from pdiff.demo.scene import WALKING, Actor, record
from pdiff.footage import find_videos, source_pictures

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("overlays")]

SIZE = (512, 288)
COAT = (40, 52, 96)
# Besides the room's real visitors, figures cross its floor from left to right.
ANOMALIES = {
    "too fast": thing(0, 112, is_person=True, colour=COAT, speed=3.5 * WALKING),
    "wrong way": thing(110, 112, is_person=True, colour=COAT, speed=-WALKING),
    "where nothing goes": thing(10, 20, is_person=True, colour=COAT),
    "unfamiliar look": thing(10, 112, size=(16, 18), colour=(40, 190, 60)),
    "ten pixels wide": thing(10, 112, size=(10, 10), colour=(40, 190, 60)),
    "stops and stays": thing(40, 112, size=(16, 14), colour=(60, 90, 220), stops=START + 0.5),
}


@pytest.fixture(scope="module")
def room(test_data):
    (video,) = find_videos(test_data / "colour/one-by-one-person-detection.mp4", split="test")
    frames = [cv2.resize(picture, SIZE) for _, _, picture in source_pictures(video)]
    for index, start in enumerate(range(-15, 140, 5)):
        figure = Actor(start, -5, 106 + index * 5 % 13, WALKING * (0.9 + index % 3 / 10))
        for number, frame in enumerate(frames):
            figure.draw(frame, number / 10)
    return frames


@pytest.fixture(scope="module")
def later(room):
    """Footage that training never sees."""
    return room[1050 : 1050 + 10 * SECONDS]


@pytest.fixture(scope="module")
def detector(room, tmp_path_factory):
    folder = tmp_path_factory.mktemp("room")
    normal = record(folder / "normal.mp4", with_clock(room[:1000], "2026-03-14", 36_000))
    return pdiff.train("fast", normal, folder / "model")


def stamped(frames):
    return with_clock(list(frames), "2027-11-28", 82_795)


@pytest.mark.parametrize("name", ANOMALIES)
def test_it_catches(detector, later, tmp_path, name):
    video = record(tmp_path / "test.mp4", stamped(with_actor(later, ANOMALIES[name])))
    since = START + (2 if name == "stops and stays" else 1)
    assert_caught(detector.score(video), detector.threshold, ANOMALIES[name], SIZE, since=since)


@pytest.mark.parametrize("name", NUISANCES)
def test_it_is_not_alarmed_by_another_date_on_the_clock_and(detector, later, tmp_path, name):
    change, x264 = NUISANCES[name]
    assert detector.score(record(tmp_path / "t.mp4", stamped(change(later)), **x264)).events == []
