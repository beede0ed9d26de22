"""A camera that is nudged, shakes, or shows another view."""

import cv2
import numpy as np
import pytest

import pdiff
from pdiff.demo.scene import HEIGHT, WIDTH, Actor, film, record, walkers

FLASH = Actor(
    6, x=100, y=90, speed=80, size=(44, 26), colour=(250, 250, 0), is_person=False, leaves=7
)


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    """Frame difference, which any movement of the camera would set off."""
    folder = tmp_path_factory.mktemp("scene")
    normal = record(folder / "normal.mp4", film(walkers(20, 0), 20))
    changes = {
        "footage": {"stretch": False, "resize": "area", "fps": 10},
        "scene": "aligned-camera",
        "calibration.margin": 1,
    }
    return pdiff.train("frame-difference", normal, folder / "model", overrides=changes)


def street(*extra, camera=0):
    return list(film([*walkers(8, 1), *extra], 8, street=camera))


def moved(frame, right, down, degrees=0):
    warp = cv2.getRotationMatrix2D((WIDTH / 2, HEIGHT / 2), degrees, 1)
    warp[:, 2] += right, down
    return cv2.warpAffine(frame, warp, (WIDTH, HEIGHT), borderMode=cv2.BORDER_REFLECT)


@pytest.mark.parametrize(
    ("move", "first", "words"),
    [
        ((5, 0), 20, "5 right"),
        ((-12.3, 6.2), 20, "12 left and 6 down"),
        ((3, -4, 1), 20, "3 right and 4 up"),
        ((0, 16), 0, "16 down"),
    ],
)
def test_a_nudge_is_followed_and_announced(detector, move, first, words):
    frames = street(FLASH)
    (unmoved,) = detector.score(frames, fps=10).events
    scores = detector.score(frames[:first] + [moved(f, *move) for f in frames[first:]], fps=10)
    (fault,), (event,) = scores.faults, scores.events
    assert (fault.kind, fault.first_frame) == ("moved", first)
    assert words in fault.description
    assert (event.start, event.peak) == (unmoved.start, pytest.approx(unmoved.peak, rel=0.2))
    expected = np.add(unmoved.track[0][1:], move[:2] * 2)
    assert event.track[0][1:] == pytest.approx(expected, abs=4.5)


def test_a_camera_that_shakes_has_not_moved(detector):
    jolts = np.random.default_rng(0).uniform(-4, 4, (80, 2))
    frames = [moved(frame, *jolt) for frame, jolt in zip(street(), jolts, strict=True)]
    assert detector.score(frames, fps=10).faults == []


def test_another_view_is_said_to_be_one_and_raises_no_anomaly(detector):
    scores = detector.score([frame[::-1, ::-1] for frame in street(FLASH)], fps=10)
    assert [(f.kind, f.first_frame, f.last_frame) for f in scores.faults] == [
        ("unknown-view", 0, 79)
    ]
    assert scores.events == []


def test_a_shift_of_a_third_of_the_picture_is_no_nudge(detector):
    scores = detector.score([np.roll(frame, WIDTH // 3, axis=1) for frame in street()], fps=10)
    assert "moved" not in [fault.kind for fault in scores.faults]


def test_a_view_that_becomes_unknown_is_still_watched(detector):
    frames = street(FLASH)
    scores = detector.score(frames[:10] + [frame[::-1, ::-1] for frame in frames[10:]], fps=10)
    assert [fault.kind for fault in scores.faults] == ["unknown-view"]
    assert scores.events[-1].start == pytest.approx(6)


def test_a_stream_that_starts_in_the_dark_is_watched(detector):
    scores = detector.score(list(with_flash(np.full((HEIGHT, WIDTH, 3), 20, np.uint8))), fps=10)
    assert (scores.faults, [event.start for event in scores.events]) == ([], [6])


def with_flash(dark):
    noise = np.random.default_rng(0)
    for index in range(80):
        frame = dark + noise.integers(0, 8, dark.shape, np.uint8)
        FLASH.draw(frame, index / 10)
        yield frame


def test_watch_announces_a_nudge(detector, tmp_path):
    frames = street()
    video = record(tmp_path / "nudged.mp4", frames[:20] + [moved(f, 6, 0) for f in frames[20:]])
    notices = []
    pdiff.Watcher(detector, video, [notices.append]).run()
    assert [(n.kind, n.state, n.start) for n in notices] == [
        ("moved", "start", 2),
        ("moved", "end", 2),
    ]
