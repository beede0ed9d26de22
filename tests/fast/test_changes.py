"""The unchanged recipes, while a real scene changes. An incident follows each change."""

from dataclasses import replace
from functools import cache
from itertools import chain

import numpy as np
import pytest

import pdiff
from fast import building_site as site
from fast.building_site import PATH, dissolving, film, from_second, runner
from fast.situations import MARGIN, SECONDS, START, anomalies, assert_caught, assert_quiet, thing
from pdiff.demo.scene import HEIGHT, WALKING, WIDTH, Actor, record

pytestmark = pytest.mark.slow

SETTLE = 20
VAN = Actor(2, -22, 126, 30, size=(40, 22), colour=(60, 70, 90), is_person=False, stops=6)


@pytest.fixture(scope="module")
def pictures(test_data):
    everything = site.read_pictures(test_data)
    return lambda numbers: [everything[number] for number in numbers]


@pytest.fixture(scope="module")
def models(pictures, tmp_path_factory):
    """The folder of each recipe's model, which has seen an afternoon and nothing else."""
    folder = tmp_path_factory.mktemp("site")
    normal = record(folder / "normal.mp4", film(dissolving(pictures(site.AFTERNOON), 90), 1))

    @cache
    def model(recipe):
        try:
            pdiff.train(recipe, normal, folder / recipe)
        except pdiff.ModelError as error:
            if "could not be downloaded" in str(error):
                pytest.skip(str(error))
            raise
        return folder / recipe

    return model


@pytest.fixture(scope="module")
def detector(models):
    return pdiff.Detector.load(models("fast"))


def assert_has_its_own_event(scores, threshold, actor):
    (event,) = [e for e in anomalies(scores) if actor.start - 1 <= e.start <= actor.start + 2]
    assert event.peak > MARGIN * threshold
    assert event.end <= actor.leaves + 1.5
    left, top, right, bottom = actor.box(min(scores.time[event.peak_frame], actor.leaves - 0.1))
    assert (np.array([left, top]) < event.box[2:]).all()
    assert (np.array([right, bottom]) > event.box[:2]).all()


def changes(pictures):
    """For each, the scenery, what then happens to the frames, and when a runner passes."""

    def still(number, seconds):
        return pictures([number]) * (seconds * site.FPS)

    later = list(dissolving(pictures(site.LATER), 20))
    return {
        "dusk": (chain(dissolving(pictures(site.DUSK), 80), still(site.DUSK[-1], 8)), None, 82),
        "infrared": (later, from_second(5, site.infrared), 14),
        "floodlights": (still(site.UNLIT, 5) + still(site.FLOODLIT, 15), None, 14),
        "spotlight": (still(site.UNLIT, 20), from_second(5, site.spotlit), 14),
        "exposure": (later, site.stopping_down, 14),
        "nudge": (later, from_second(5, site.nudged), 14),
    }


@pytest.mark.parametrize(
    "name", ["dusk", "infrared", "floodlights", "spotlight", "exposure", "nudge"]
)
@pytest.mark.parametrize("recipe", ["fast", "accurate"])
def test_only_the_incident_is_an_anomaly_after(models, pictures, tmp_path, recipe, name):
    detector = pdiff.Detector.load(models(recipe))
    scenery, change, start = changes(pictures)[name]
    frames = film(scenery, 2, runner(start))
    if change:
        frames = change(frames)
    scores = detector.score(record(tmp_path / "test.mp4", frames))
    assert_quiet(scores, detector.threshold, until=start - 1)
    assert len(anomalies(scores)) == 1
    assert_has_its_own_event(scores, detector.threshold, runner(start))
    assert ("moved" in [event.kind for event in scores.faults]) == (name == "nudge")


def test_a_van_parks_becomes_part_of_the_scene_and_leaves(models, pictures, tmp_path):
    detector = pdiff.Detector.load(models("fast"), overrides=[f"events.settle_seconds={SETTLE}"])
    parked = replace(VAN, leaves=42)
    leaving = replace(VAN, start=42, x=98, speed=-30, stops=np.inf)
    runners = [replace(runner(14), x=160, leaves=16), runner(34), runner(54)]
    frames = film(dissolving(pictures(site.LATER), 60), 3, parked, leaving, *runners)
    scores = detector.score(record(tmp_path / "test.mp4", frames))
    van = anomalies(scores)[0]
    assert van.start < VAN.stops
    assert SETTLE <= van.end <= VAN.stops + SETTLE + 2
    assert "part of the scene" in van.reason
    assert_quiet(scores, detector.threshold, since=VAN.stops + SETTLE + 3, until=33)
    assert_quiet(scores, detector.threshold, since=48, until=53)
    for each in runners:
        assert_has_its_own_event(scores, detector.threshold, each)


def test_a_runner_who_starts_close_to_a_parked_van_is_another_event(detector, pictures, tmp_path):
    scenery = list(dissolving(pictures(site.LATER), 60))[: 20 * site.FPS]
    scores = detector.score(record(tmp_path / "test.mp4", film(scenery, 3, VAN, runner(14))))
    assert_has_its_own_event(scores, detector.threshold, runner(14))


def test_a_van_that_was_already_there_raises_nothing_that_lasts(detector, pictures, tmp_path):
    parked = replace(VAN, start=0, x=98, speed=0, leaves=10)
    leaving = replace(VAN, start=10, x=98, speed=-30, stops=np.inf)
    frames = film(dissolving(pictures(site.LATER), 27), 4, parked, leaving, runner(21))
    scores = detector.score(record(tmp_path / "test.mp4", frames))
    assert_quiet(scores, detector.threshold, until=9)
    assert_quiet(scores, detector.threshold, since=16, until=20)
    assert_has_its_own_event(scores, detector.threshold, runner(21))


def test_a_small_figure_that_falls_is_an_alarm_for_a_minute(detector, pictures, tmp_path):
    walking = Actor(0, 60, PATH, size=(6, 15), leaves=5)
    lying = Actor(5, 140, PATH + 4, speed=0, size=(15, 8))
    frames = film(dissolving(pictures(site.LATER), 66), 5, walking, lying, runner(30))
    scores = detector.score(record(tmp_path / "test.mp4", frames))
    assert np.mean(scores.score[scores.time > 8] > detector.threshold) > 0.9
    fall = anomalies(scores)[0]
    assert 4 <= fall.start <= 8
    assert fall.end > 65
    assert fall.peak > MARGIN * detector.threshold
    assert any(29 <= event.start <= 32 for event in anomalies(scores))


INCIDENTS = {
    "too fast": runner(START),
    "wrong way": thing(200, PATH, is_person=True, speed=-WALKING),
    "unfamiliar look": thing(60, PATH, size=(16, 18), colour=(200, 40, 40)),
    "stops and stays": thing(68, PATH, size=(16, 14), colour=(60, 90, 220), stops=START + 0.5),
}


@pytest.fixture(scope="module")
def day_and_night(pictures, tmp_path_factory):
    folder = tmp_path_factory.mktemp("day-and-night")
    for seed, numbers in enumerate([site.AFTERNOON, site.NIGHT]):
        record(folder / f"normal/{seed}.mp4", film(dissolving(pictures(numbers), 60), seed))
    return pdiff.train("fast", folder / "normal", folder / "model")


@pytest.mark.parametrize("later", [site.LATER, site.LATER_AT_NIGHT], ids=["day", "night"])
class TestDayAndNightTrainedTogether:
    def test_it_is_quiet(self, day_and_night, pictures, tmp_path, later):
        video = record(tmp_path / "test.mp4", film(dissolving(pictures(later), 20), 6))
        assert_quiet(day_and_night.score(video), day_and_night.threshold)

    @pytest.mark.parametrize("name", INCIDENTS)
    def test_it_catches(self, day_and_night, pictures, tmp_path, later, name, request):
        scenery = list(dissolving(pictures(later), 20))[: SECONDS * site.FPS]
        video = record(tmp_path / "test.mp4", film(scenery, 7, INCIDENTS[name]))
        since = START + (2 if name == "stops and stays" else 1)
        scores, threshold = day_and_night.score(video), day_and_night.threshold
        assert any(event.start <= since and event.end >= since + 1 for event in scores.events)
        if (name, later) == ("too fast", site.LATER_AT_NIGHT):
            reason = "the runner's score dips under the threshold for most of a second"
            request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError))
        assert_caught(scores, threshold, INCIDENTS[name], (WIDTH, HEIGHT), since=since)
