from itertools import groupby
from types import SimpleNamespace

import numpy as np
import pytest

from pdiff.live.channel import LoadShedder
from pdiff.live.delivery import SinkWorker, drain
from pdiff.live.health import IntermittentFault
from pdiff.live.publisher import EventPublisher
from pdiff.live.readers import Arrival, Break, FrameQueue
from pdiff.live.watcher import FunctionSink
from pdiff.video.frames import Frame
from servers import PATIENCE

HISTORY = 5


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr("pdiff.live.readers.time", clock)
    return clock


def arrival(index):
    return Arrival(Frame(index, index / 10, np.zeros((1, 1, 1), np.uint8)))


def simulate(clock, cameras, cost):
    """Two minutes of cameras at 10 fps, whose frames each take `cost(time)` seconds to score.

    Gives for each camera whether each of its frames was kept.
    """
    queues = [FrameQueue() for _ in range(cameras)]
    shedders = {LoadShedder(queue, HISTORY): [] for queue in queues}
    sent = 0
    while (began := clock.now) < 120:
        frames = 0
        for shedder, kept in shedders.items():
            taken = [not item.dropped for item in shedder.take(not all(kept[-100:]))]
            kept += taken
            frames += sum(taken)
        end = began + max(frames * cost(began), 0.15)
        while sent / 10 <= end:
            clock.now = sent / 10
            for queue in queues:
                queue.max_lag = 2
                queue.put(arrival(sent))
            sent += 1
        clock.now = end
    return list(shedders.values())


@pytest.mark.parametrize("load", [1.2, 2, 4])
def test_overload_costs_every_camera_alike_and_no_more_than_it_must(clock, load):
    first, *others = simulate(clock, 4, lambda _: load / 40)
    assert all(other == first for other in others)
    assert np.mean(first) == pytest.approx(1 / load, rel=0.1)
    runs = [(is_kept, len(list(run))) for is_kept, run in groupby(first)][3:-1]
    assert min(length for is_kept, length in runs if is_kept) >= 2 * HISTORY
    assert max(length for is_kept, length in runs if not is_kept) <= max(10 * load, 20)


def test_every_frame_is_scored_again_when_the_capacity_returns(clock):
    kept, _ = simulate(clock, 2, lambda time: 0.15 if time < 20 else 0.01)
    assert not all(kept[:200])
    assert all(kept[250:])


def test_one_slow_round_drops_nothing(clock):
    (kept,) = simulate(clock, 1, lambda time: 3 if 10 <= time < 10.2 else 0.01)
    assert all(kept)


def test_frames_on_either_side_of_a_break_are_not_taken_together():
    queue = FrameQueue()
    for item in (arrival(0), Break(0, "lost"), arrival(1)):
        queue.put(item)
    assert [len(queue.take(9)), queue.backlog, len(queue.take(9))] == [2, 1, 1]


@pytest.mark.parametrize(
    ("troubled", "expected"),
    [
        (range(20, 40), []),
        (range(20, 60), [(1.9, 6)]),
        (range(20, 120, 2), [(1.9, 11.9)]),
        ([*range(20, 60), *range(100, 140)], [(1.9, 6), (9.9, 14)]),
    ],
)
def test_trouble_that_comes_and_goes_is_one_fault(troubled, expected):
    notices = []
    worker = SinkWorker(FunctionSink(notices.append))
    publisher = EventPublisher("gate", lambda *_: None)
    publisher.connect([worker], ["gate"], 0)
    fault = IntermittentFault("unscored", 3, 3, publisher)
    for index in range(200):
        fault.note(index / 10, "Why." if index in troubled else None)
    drain([worker], lambda: PATIENCE)
    assert [(n.start, n.end) for n in notices if n.state == "end"] == expected
    assert [n.reason for n in notices] == ["Why.", None] * len(expected)
