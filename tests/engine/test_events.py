"""Event tracking, on anomaly maps that are drawn by hand."""

import numpy as np
import pytest
import torch

from pdiff import TermInfo
from pdiff.inference.events import (
    ENDED,
    GONE,
    INTERRUPTED,
    SETTLED,
    EventTracker,
    Evidence,
    Moment,
    find_regions,
)

SIZE = (640, 360)  # Ten pixels a cell.
TERMS = [TermInfo("look", "It looks odd."), TermInfo("motion", "It moves oddly.")]


def evidence(*blobs, score=None):
    """A blob is (height, column, row, term), and four cells a side."""
    maps = np.zeros((2, 36, 64), np.float32)
    for height, column, row, term in blobs:
        maps[term, row : row + 4, column : column + 4] = height
    summed = maps.sum(0)
    terms = maps.reshape(2, -1)[:, summed.argmax()]
    return Evidence(summed.max() if score is None else score, terms, summed, torch.tensor(maps))


def events(frames, fps=10, settle=120, **options):
    tracker = EventTracker(2, 1, TERMS, settle, **options)
    changes = []
    for index, shown in enumerate(frames):
        changes += tracker.push(Moment("cam", index, index / fps, index, index / fps), shown, SIZE)
    changes += tracker.close()
    starts, ends = ([c for c in changes if c.kind == kind] for kind in ("start", "end"))
    assert sorted(c.key for c in starts) == sorted({c.key for c in ends})
    return sorted((change.event for change in ends), key=lambda event: event.first_frame)


def in_one_place(scores):
    return [None if score is None else evidence((score, 10, 10, 1)) for score in scores]


def spans(found):
    return [(event.first_frame, event.last_frame) for event in found]


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([0, 1.5, 2, 0], []),
        ([0, 3, *[1.5] * 30, 3, 0], [(1, 32)]),
        ([3, *[0] * 8, 3], [(0, 9)]),
        ([3, *[0] * 12, 3], [(0, 0), (13, 13)]),
        ([3, *[0] * 12, 1.5], [(0, 0)]),
        ([None, 3, *[None] * 12, 3], [(1, 14)]),
        ([None, 3, *[None] * 120, 3], [(1, 1), (122, 122)]),
    ],
)
def test_one_incident_is_one_event(scores, expected):
    assert spans(events(in_one_place(scores))) == expected


def test_a_very_slow_source_does_not_split_an_event():
    assert spans(events(in_one_place([3, 3, 3]), fps=0.5)) == [(0, 2)]


def test_an_event_is_described_at_its_peak():
    (event,) = events(in_one_place([0, 3, 5, 4, 0]))
    assert (event.start, event.end, event.peak, event.peak_frame) == (0.1, 0.3, 5, 2)
    assert (event.box, event.model) == ((100, 100, 140, 140), "motion")
    assert event.description == "It moves oddly."


@pytest.mark.parametrize(
    ("after", "reason"), [([0] * 10, GONE), ([None] * 110, INTERRUPTED), ([], ENDED)]
)
def test_an_event_says_why_it_ended(after, reason):
    assert [event.reason for event in events(in_one_place([3, *after]))] == [reason]


def test_a_box_follows_its_thing():
    (event,) = events([evidence((3, column, 10, 0)) for column in range(5, 55)])
    assert event.track == tuple((n, 10 * n + 50, 100, 10 * n + 90, 140) for n in range(50))


def test_a_long_track_is_thinned_and_still_spans_the_event():
    (event,) = events([evidence((3, abs(n % 100 - 50), 10, 0)) for n in range(1000)])
    assert 100 < len(event.track) <= 256
    assert (event.track[0][0], event.track[-1][0]) == pytest.approx((0, 999), abs=8)


def test_incidents_in_two_places_are_two_events_each_with_its_own_cause():
    van = (9, 50, 4, 0)
    frames = [evidence(van, *[(3, n - 20, 25, 1)] * (20 <= n < 50)) for n in range(80)]
    parked, runner = events(frames)
    assert spans([parked, runner]) == [(0, 79), (20, 49)]
    assert (parked.model, parked.peak, runner.model, runner.peak) == ("look", 9, "motion", 3)
    assert (parked.box, runner.box[1]) == ((500, 40, 540, 80), 250)


def test_what_passes_close_to_a_thing_that_stands_is_another_event():
    parked, passing = (4, 10, 10, 0), (3, 10, 19, 1)
    frames = [evidence(parked)] * 40 + [evidence(parked, passing)] * 20 + [evidence(parked)] * 20
    assert spans(events(frames)) == [(0, 79), (40, 59)]


def test_a_flicker_elsewhere_during_an_event_raises_none():
    frames = [evidence((9, 50, 4, 0), *[(3, 5, 25, 1)] * (20 <= n < 23)) for n in range(40)]
    assert spans(events(frames)) == [(0, 39)]


def test_things_that_cross_keep_their_own_events():
    frames = [evidence((5, 30, 10, 0), *[(4, n - 10, 10, 1)] * (10 <= n < 70)) for n in range(90)]
    found = events(frames)
    assert spans(found) == [(0, 89), (10, 69)]
    assert (found[1].peak, found[1].model) == (4, "motion")


def test_an_incident_elsewhere_right_after_another_is_a_new_event():
    frames = [evidence((3, 2, 2, 0) if n < 20 else (3, 55, 30, 0)) for n in range(50)]
    assert spans(events(frames)) == [(0, 19), (20, 49)]


def test_a_score_that_rises_before_the_map_gives_one_event_on_the_thing():
    early = [evidence((0.5, 2, 2, 0), score=2.5)] * 4
    (event,) = events(early + [evidence((4, 50, 30, 1))] * 20)
    assert (event.first_frame, event.box) == (0, (500, 300, 540, 340))


def test_a_lasting_change_settles_once_and_hides_nothing_later():
    frames = [evidence((9, 50, 4, 0), *[(3, 5, 25, 1)] * (80 <= n < 100)) for n in range(150)]
    found = events(frames, settle=5)
    assert spans(found) == [(0, 50), (80, 99)]
    assert [event.reason for event in found] == [SETTLED, GONE]


def test_what_keeps_moving_never_settles():
    frames = [evidence((3, abs(n % 100 - 50), 10, 0)) for n in range(300)]
    assert spans(events(frames, settle=5)) == [(0, 299)]


def test_a_whole_frame_score_is_one_event_wherever_its_map_peaks():
    frames = [evidence((0.2, 55 * (n % 2), 10, 0), score=3) for n in range(30)]
    assert spans(events(frames, by_place=False)) == [(0, 29)]


def test_regions_come_highest_first_and_an_empty_map_has_none():
    found = find_regions(evidence((1, 5, 2, 0), (3, 40, 20, 0)).anomaly_map, SIZE)
    assert [region.box for region in found] == [(400, 200, 440, 240), (50, 20, 90, 60)]
    assert find_regions(evidence().anomaly_map, SIZE) == []
