"""A still picture runs few networks, and nothing that happens in it is missed."""

import cv2
import numpy as np
import pytest

import pdiff
from pdiff.demo.scene import Actor, film
from pdiff.inference.runtime import Runtime

FPS = 10


def van(enters, **changes):
    fields = {"x": 0, "y": 90, "speed": 70, "size": (44, 26), "leaves": enters + 2} | changes
    return Actor(enters, colour=(200, 30, 30), is_person=False, **fields)


@pytest.fixture(scope="module")
def quiet_street():
    """Forty seconds in which nothing happens but a van, from 20 s to 22 s."""
    return list(film([van(20)], 40, noise=3))


@pytest.fixture(scope="module")
def detector(fast_model):
    return pdiff.Detector.load(fast_model)


@pytest.fixture(scope="module")
def sleepless(fast_model):
    return pdiff.Detector.load(fast_model, overrides=["inference.idle=null"])


@pytest.fixture
def clips_scored(monkeypatch):
    """The numbers of the frames that reach the models."""
    numbers, pool = [], Runtime.pool

    def spy(self, buffer, frames, watched):
        numbers.extend(frames)
        return pool(self, buffer, frames, watched)

    monkeypatch.setattr(Runtime, "pool", spy)
    return numbers


def test_a_still_picture_is_checked_every_two_seconds(detector, quiet_street, clips_scored):
    scores = detector.score(quiet_street[:200], FPS)
    assert np.isfinite(scores.score[5:]).all()
    assert set(np.diff(clips_scored[2:])) <= {20, 21}
    assert len(clips_scored) < 15


def test_what_breaks_the_stillness_is_scored_from_its_first_frame(
    detector, sleepless, quiet_street, clips_scored
):
    scores = detector.score(quiet_street, FPS)
    assert set(range(200, 245)) <= set(clips_scored)
    reference = sleepless.score(quiet_street, FPS)
    (event,), (expected,) = scores.events, reference.events
    assert (event.start, event.end) == pytest.approx((expected.start, expected.end), abs=0.25)
    assert event.peak == pytest.approx(expected.peak, rel=0.05)


def test_a_thing_that_stays_keeps_its_alarm_while_the_picture_is_still(detector, sleepless):
    parked = list(film([van(5, x=100, speed=0, leaves=45)], 50, noise=3))
    (event,), (expected,) = (d.score(parked, FPS).events for d in (detector, sleepless))
    assert expected.end - expected.start > 35
    assert (event.start, event.end) == pytest.approx((expected.start, expected.end), abs=0.5)


def test_a_faint_small_thing_wakes_a_dark_camera_within_half_a_second(
    detector, quiet_street, clips_scored
):
    pictures = [picture // 6 for picture in quiet_street[:100]]
    for step, picture in enumerate(pictures[70:]):
        picture[90:102, 100 + step : 108 + step] += 6
    detector.score(pictures, FPS)
    assert len(set(range(20, 70)) & set(clips_scored)) <= 3
    assert {70, *range(75, 100)} <= set(clips_scored)


def test_a_flicker_costs_one_frame(detector, quiet_street, clips_scored):
    pictures = [quiet_street[0].copy() for _ in range(100)]
    for picture in pictures[55:]:
        picture[96:112, 96:112] += 7
    assert not detector.score(pictures, FPS).events
    assert 55 in clips_scored
    assert 56 not in clips_scored


def test_light_that_fades_slowly_leaves_it_idle(detector, quiet_street, clips_scored):
    fading = [cv2.convertScaleAbs(p, alpha=1 - i / 4000) for i, p in enumerate(quiet_street[:200])]
    assert not detector.score(fading, FPS).events
    assert len(clips_scored) < 15


@pytest.mark.parametrize("batch", [1, 7])
def test_batching_changes_nothing(detector, quiet_street, batch):
    pictures = quiet_street[150:300]
    stream = detector.stream(FPS, batch=batch)
    results = [result for picture in pictures for result in stream.push(picture)] + stream.close()
    assert [result.frame for result in results] == list(range(len(pictures)))
    pushed = np.array([result.score for result in results], float)
    np.testing.assert_allclose(pushed, detector.score(pictures, FPS).score, atol=1e-4)


def test_an_idle_frame_has_its_result_at_once(detector, quiet_street):
    stream = detector.stream(FPS)
    results = [stream.push(picture) for picture in quiet_street[:60]]
    assert stream.is_idle
    assert [[result.frame for result in own] for own in results[20:]] == [
        [n] for n in range(20, 60)
    ]
