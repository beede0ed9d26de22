import numpy as np

from pdiff.live.connection import ArrivalClock, StampedClock
from pdiff.live.readers import Arrival, Break, FrameQueue
from pdiff.video.frames import Frame


def test_stamps_outrank_arrivals_and_time_never_runs_back():
    clock = StampedClock()
    arrivals, stamps = [5, 5, 5, 5.9, 6.0, 6.1], [70, 70.1, 70.2, 70.9, 0, 0.1]
    times, gaps = zip(*map(clock.tick, arrivals, stamps), strict=True)
    assert np.allclose(times, [5, 5.1, 5.2, 5.9, 6.0, 6.1])
    assert gaps == (True, False, False, True, True, False)


def test_jitter_in_arrivals_does_not_become_a_change_of_speed():
    clock = ArrivalClock()
    arrivals = np.arange(200) / 10 + np.random.default_rng(0).uniform(0, 0.06, 200)
    arrivals[150:] += 3
    times, gaps = zip(*(clock.tick(arrival, None) for arrival in arrivals), strict=True)
    assert abs(np.diff(times)[20:149] - 0.1).max() < 0.01
    assert not any(gaps[4:150])
    assert gaps[150]


def test_stale_frames_are_counted_and_the_next_starts_afresh(monkeypatch):
    queue, now = FrameQueue(), [0.0]
    monkeypatch.setattr("pdiff.live.readers.time", type("", (), {"monotonic": lambda: now[0]}))
    queue.max_lag = 2
    for index in range(6):
        now[0] = index
        queue.put(Arrival(Frame(index, index, np.zeros((1, 1, 1))), (1, 1)))
        if index == 1:
            queue.put(Break(1, "kept"))
    lost, *arrivals = queue.take(10)
    assert (lost.reason, queue.dropped) == ("kept", 3)
    assert [(a.frame.index, a.frame.discontinuity) for a in arrivals] == [
        (3, True),
        (4, False),
        (5, False),
    ]
