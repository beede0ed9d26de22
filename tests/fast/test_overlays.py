"""The behaviours of the unchanged recipe `fast`, with things drawn over real colour footage."""

from functools import cache

import cv2
import pytest

import pdiff
from fast.situations import (
    NUISANCES,
    SECONDS,
    START,
    assert_caught,
    assert_quiet,
    thing,
    with_actor,
    with_clock,
)
from pdiff.demo.scene import WALKING, Actor, record
from pdiff.video.datasets import find_videos
from pdiff.video.reader import source_pictures

pytestmark = pytest.mark.slow

SIZE = (512, 288)
GREEN, STOPS = (40, 190, 60), START + 0.5
ANOMALIES = {
    "too fast": thing(0, 112, is_person=True, speed=3.5 * WALKING),
    "wrong way": thing(110, 112, is_person=True, speed=-WALKING),
    "where nothing goes": thing(8, 24, is_person=True, speed=5),
    "unfamiliar look": thing(10, 112, size=(16, 18), colour=GREEN),
    "ten pixels wide": thing(10, 112, size=(10, 10), colour=GREEN),
    "stops and stays": thing(40, 112, size=(16, 14), colour=(60, 90, 220), stops=STOPS),
}
STAGES = ["car park", "room"]
MISSED_IN_THE_ROOM = {
    "too fast": "the room's visitors, ten times the figures' size, move as fast",
    "wrong way": "the room's visitors go every way",
    "ten pixels wide": "a colour term that caught it would alarm at people's clothes",
}


def read(path):
    (video,) = find_videos(path, split="test")
    return [cv2.resize(picture, SIZE) for _, _, picture in source_pictures(video)]


@pytest.fixture(scope="module")
def stages(test_data, tmp_path_factory):
    """For each stage, a detector and some later footage. Figures cross from left to right."""

    @cache
    def stage(name):
        if name == "room":
            frames = read(test_data / "colour/one-by-one-person-detection.mp4")
        else:
            # Between cars, while the exposure recovers. It is played to and fro.
            empty = read(test_data / "colour/car-detection.mp4")[110:170]
            frames = [frame.copy() for frame in (empty + empty[::-1]) * 10]
        for index, start in enumerate(range(-15, 120, 5)):
            figure = Actor(start, -5, 106 + index * 5 % 13, WALKING * (0.9 + index % 3 / 10))
            for number, frame in enumerate(frames):
                figure.draw(frame, number / 10)
        folder = tmp_path_factory.mktemp("stage")
        normal = record(folder / "normal.mp4", with_clock(frames[:1000], "2026-03-14", 36_000))
        return pdiff.train("fast", normal, folder / "model"), frames[1050:][: 10 * SECONDS]

    return stage


def on_another_day(frames):
    return with_clock(list(frames), "2027-11-28", 82_795)


def case(stage, name):
    reason = MISSED_IN_THE_ROOM.get(name) if stage == "room" else None
    marks = [pytest.mark.xfail(reason=reason, strict=False)] if reason else []
    return pytest.param(stage, name, marks=marks)


@pytest.mark.parametrize(("stage", "name"), [case(s, n) for s in STAGES for n in ANOMALIES])
def test_it_catches(stages, tmp_path, stage, name):
    (detector, later), actor = stages(stage), ANOMALIES[name]
    scores = detector.score(record(tmp_path / "t.mp4", on_another_day(with_actor(later, actor))))
    since = START + (2 if name == "stops and stays" else 1)
    assert_caught(scores, detector.threshold, actor, SIZE, since=since)


@pytest.mark.parametrize("name", NUISANCES)
@pytest.mark.parametrize("stage", STAGES)
def test_it_is_not_alarmed_by_the_clock_and(stages, tmp_path, stage, name):
    (detector, later), (change, x264) = stages(stage), NUISANCES[name]
    video = record(tmp_path / "t.mp4", on_another_day(change(later)), **x264)
    scores = detector.score(video)
    assert scores.events == []
    assert_quiet(scores, detector.threshold)
