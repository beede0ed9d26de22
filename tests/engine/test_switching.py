"""A stream that goes on under another version of its model, and events that are held back."""

import numpy as np
import pytest

import pdiff
from pdiff.inference.masks import Ignored, Outside, Polygon
from pdiff.video.reader import FrameReader


@pytest.fixture(scope="module")
def detector(fast_model):
    return pdiff.Detector.load(fast_model)


@pytest.fixture(scope="module")
def frames(detector, incident_video):
    return list(FrameReader(pdiff.Video("gate", incident_video), detector.preprocessing))


@pytest.fixture(scope="module")
def whole(detector, incident_video):
    return detector.score(incident_video)


def test_a_switch_in_the_middle_of_an_event_changes_nothing(detector, fast_model, frames, whole):
    stream, again = detector.stream(), pdiff.Detector.load(fast_model)
    results = stream.feed(frames[:55])
    assert stream.ongoing_events()
    assert again.can_take_over(stream)
    again.take_over(stream)
    results += stream.feed(frames[55:]) + stream.close()
    scores = np.array([result.score for result in results], float)
    np.testing.assert_allclose(scores, whole.score, atol=1e-3)
    assert [(e.start, e.end) for e in stream.events] == [(e.start, e.end) for e in whole.events]


def test_a_switch_brings_its_threshold_and_needs_the_same_recipe(detector, fast_model, frames):
    stream = detector.stream()
    stream.feed(frames[:20])
    detector.with_threshold(1000).take_over(stream)
    stream.feed(frames[20:])
    stream.close()
    assert (stream.events, detector.threshold < 1000) == ([], True)
    other = pdiff.Detector.load(fast_model, overrides=["score.smoothing=2"])
    assert not other.can_take_over(stream)


def test_a_gate_delays_an_event_or_withholds_it(detector, frames, whole):
    (event,) = whole.events
    for least, kinds in ((1, ["start", "end"]), (60, [])):
        stream = detector.stream(gate=lambda first, last, s=least: last.time - first.time >= s)
        results = stream.feed(frames) + stream.close()
        changes = [(result.time, change) for result in results for change in result.changes]
        assert [change.kind for _, change in changes] == kinds
        if changes:
            assert changes[0][0] == pytest.approx(event.start + 1, abs=0.11)
            assert [(e.start, e.end) for e in stream.events] == [(event.start, event.end)]


def test_polygons_in_pixels_and_in_shares_mask_alike(detector):
    def mask(region):
        return Ignored([region], detector.preprocessing).mask((512, 288))

    corner = Polygon("corner", [(0, 0), (512, 0), (0, 288)])
    assert mask(corner).mean() == pytest.approx(0.5, abs=0.01)
    assert (mask(corner)[5, 5], mask(corner)[-5, -5]) == (True, False)
    assert (mask(Outside([Polygon("", [(0, 0), (1, 0), (0, 1)])])) == ~mask(corner)).all()
    with pytest.raises(pdiff.FootageError, match="'far' reaches beyond the 512x288"):
        mask(Polygon("far", [(0, 0), (1920, 0), (0, 100)]))
