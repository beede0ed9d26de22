import numpy as np
import pytest

from pdiff import FrameScore
from pdiff.inference.events import EventTracker, find_regions
from pdiff.model.io import Calibration

HEAT = np.zeros((10, 20), np.float32)
HEAT[2:4, 5:8] = 1


def events(scores, fps=10):
    tracker = EventTracker("cam", Calibration(threshold=2, release=1), ["look", "motion"])
    results = (
        FrameScore(i, i / fps, s, s, np.array([0.1, 0.9]), HEAT) for i, s in enumerate(scores)
    )
    changes = [c for result in results for c in tracker.push(result, (200, 100))] + tracker.close()
    assert [kind for kind, _ in changes] == ["start", "end"] * (len(changes) // 2)
    return [event for kind, event in changes if kind == "end"]


def spans(scores, fps=10):
    return [(event.first_frame, event.last_frame) for event in events(scores, fps)]


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([0, 1.5, 2, 0], []),
        ([0, 3, *[1.5] * 30, 3, 0], [(1, 32)]),
        ([3, *[0] * 8, 3], [(0, 9)]),
        ([3, *[0] * 12, 3], [(0, 0), (13, 13)]),
        ([3, *[0] * 12, 1.5], [(0, 0)]),
        ([None, 3, *[None] * 12, 3], [(1, 1), (14, 14)]),
    ],
)
def test_one_incident_is_one_event(scores, expected):
    assert spans(scores) == expected


def test_a_very_slow_source_does_not_split_an_event():
    assert spans([3, 3, 3], fps=0.5) == [(0, 2)]


def test_an_event_is_described_at_its_peak():
    (event,) = events([0, 3, 5, 4, 0])
    assert (event.start, event.end, event.peak, event.peak_frame) == (0.1, 0.3, 5, 2)
    assert (event.box, event.model) == ((50, 10, 80, 50), "motion")


def test_regions_come_hottest_first_and_a_cold_map_has_none():
    heat = HEAT.copy()
    heat[7:9, 15:17] = 3
    found = find_regions(heat, (200, 100))
    assert [region.box for region in found] == [(140, 60, 180, 100), (50, 10, 80, 50)]
    assert find_regions(0 * heat, (200, 100)) == []
