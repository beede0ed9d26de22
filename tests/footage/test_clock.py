"""The clock, on stamps that are disturbed in the ways that networks and recorders disturb them."""

import numpy as np
import pytest

from pdiff.video.clock import Clock

SEEDS = range(20)


def timed(stamps, fps=None):
    times, frames = zip(*Clock(fps).run((stamp, n) for n, stamp in enumerate(stamps)), strict=True)
    assert list(frames) == list(range(len(stamps)))
    return np.array(times)


def in_bursts(times, sizes, at):
    """Each burst's frames are stamped just after its first (`at` 0) or its last (-1)."""
    bursts = [burst for burst in np.split(times, np.cumsum(sizes)) if len(burst)]
    return np.concatenate([burst[at] + 0.002 * np.arange(len(burst)) for burst in bursts])


@pytest.mark.parametrize("stated", [None, 10, 7.3])
@pytest.mark.parametrize("fps", [0.2, 1, 4, 10, 30000 / 1001, 60])
def test_steady_stamps_are_kept_whatever_rate_is_stated(fps, stated):
    stamps = np.round(np.arange(200) / fps, 3)
    assert timed(100 + stamps, stated) == pytest.approx(stamps, abs=1e-6)


def test_steady_frames_are_not_held_once_the_rate_is_known():
    clock = Clock()
    released = [len(clock.push(n / 10, n)) for n in range(8)]
    assert released == [1, 0, 0, 3, 1, 1, 1, 1]


@pytest.mark.parametrize(
    "steps",
    [
        [0.1] * 30 + [0.3] * 30 + [0.1] * 30,
        [1] * 10 + [1 / 60] * 200 + [1] * 10,
        [0.1, 0.1, 0.3] * 30,
        [0.1] * 30 + [0.1, 0.2] * 30,
        [0.04] * 30 + [60] + [0.04] * 10 + [5] + [0.04] * 30,
    ],
    ids=["slows", "wakes", "two missing", "every third missing", "gaps"],
)
def test_changes_of_rate_missing_frames_and_gaps_are_believed(steps):
    stamps = np.cumsum([0, *steps])
    assert timed(stamps) == pytest.approx(stamps, abs=1e-5)


@pytest.mark.parametrize("at", [0, -1])
@pytest.mark.parametrize(
    ("fps", "size"), [(10, 2), (10, 5), (10, 10), (25, 4), (25, 25), (5, 3), (10, 30)]
)
def test_regular_bursts_are_evened_out(fps, size, at):
    times = np.arange(300) / fps
    assert timed(in_bursts(times, [size] * 300, at)) == pytest.approx(times, abs=0.1 / fps)


@pytest.mark.parametrize("seed", SEEDS)
def test_bursts_of_any_size_are_evened_out(seed):
    times = np.arange(300) / 10
    found = timed(in_bursts(times, np.random.default_rng(seed).integers(3, 6, 300), -1))
    assert np.diff(found) == pytest.approx(0.1, rel=0.1)
    assert found == pytest.approx(times, abs=0.1)


@pytest.mark.parametrize("seed", SEEDS)
def test_jitter_does_not_become_a_change_of_speed(seed):
    stamps = np.arange(200) / 10 + np.random.default_rng(seed).uniform(0, 0.06, 200)
    stamps[150:] += 3
    steps = np.diff(timed(stamps))
    assert steps[149] == pytest.approx(3.1, abs=0.1)
    assert np.delete(steps, 149) == pytest.approx(0.1, rel=0.15)


@pytest.mark.parametrize("seconds", [0.3, 1, 4])
def test_a_stall_that_loses_no_frame_is_no_gap(seconds):
    times = np.arange(300) / 25
    stamps = np.where(times < 3, times, np.maximum(times, 3 + seconds))
    assert timed(stamps) == pytest.approx(times, abs=0.01)


def test_a_stall_that_loses_frames_leaves_a_gap_before_those_that_it_kept():
    times = np.concatenate([np.arange(30), np.arange(60, 100)]) / 10
    assert timed(np.where(times < 3, times, np.maximum(times, 6.5))) == pytest.approx(times)


BAD_STAMPS = {
    "set back": lambda t: np.where(t < 5, t, t - 3600),
    "one tick apart": lambda t: np.where(t < 3, t, np.maximum(t - 15, 2.9 + t / 9000)),
    "one far ahead": lambda t: t + 1000 * (t == 5),
    "three far behind": lambda t: t - 1000 * ((t >= 5) & (t < 5.25)),
    "two swapped": lambda t: t + 0.1 * (t == 5) - 0.1 * (t == 5.1),
    "whole seconds": np.floor,
    "missing": lambda t: [None if 5 < time < 9 else time for time in t],
}


@pytest.mark.parametrize("disturb", BAD_STAMPS.values(), ids=BAD_STAMPS)
def test_bad_stamps_are_bridged(disturb):
    times = np.arange(300) / 10
    assert timed(disturb(times)) == pytest.approx(times, abs=0.01)


def test_stamps_that_say_nothing_give_way_to_the_stated_rate():
    assert timed([7.0] * 300, fps=10) == pytest.approx(np.arange(300) / 10)


@pytest.mark.parametrize("seed", SEEDS)
def test_time_rises_and_few_frames_are_held_whatever_the_stamps(seed):
    random = np.random.default_rng(seed)
    steps = random.choice([-50, -0.1, 0, 1e-4, 0.01, 0.04, 0.1, 1, 50], 400) * random.random(400)
    clock, times = Clock(), []
    for count, stamp in enumerate(np.cumsum(steps), 1):
        times += [time for time, _ in clock.push(stamp, None)]
        assert count - len(times) <= 120
    times += [time for time, _ in clock.flush()]
    assert len(times) == 400
    assert (np.diff(times) > 0).all()
