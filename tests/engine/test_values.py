"""The values that fusion, calibration and event tracking compute from known error maps."""

import math

import numpy as np
import pytest

import pdiff
from engine.scripted import frames, save, series, train

pytestmark = pytest.mark.usefixtures("isolated_registry")

RED = {"red": {"window": 16}}
BOTH = {"red": {"window": 16}, "green": {"window": 16}}
QUIET = frames(*series([10] * 20))


def scores(detector, *blobs):
    return detector.score(frames(*blobs), fps=10).score[1:].tolist()


def gaussian(sigma, reach):
    taps = np.exp(-0.5 * (np.arange(-reach, reach + 1) / sigma) ** 2)
    return taps / taps.sum()


class TestFusion:
    @pytest.mark.parametrize(("window", "expected"), [(8, 80), (16, 80), (32, 20), (None, 5)])
    def test_a_term_is_its_worst_window_or_the_mean(self, tmp_path, window, expected):
        detector = train(tmp_path, QUIET, {"terms": {"red": {"window": window}}})
        assert scores(detector, *series([80])) == pytest.approx([expected])

    def test_windowed_terms_add_only_where_they_agree(self, tmp_path):
        terms = {"red": {"window": 16}, "green": {"window": 16, "weight": 2}}
        detector = train(tmp_path, QUIET, {"terms": terms})
        assert scores(detector, *series([30]), *series([20], 1)) == pytest.approx([70])
        apart = series([20], 1, left=40, top=40)
        assert scores(detector, *series([30]), *apart) == pytest.approx([40])

    def test_a_mean_term_adds_wherever_it_lies(self, tmp_path):
        detector = train(tmp_path, QUIET, {"terms": RED | {"green": {"window": None}}})
        apart = series([160], 1, left=40, top=40)
        assert scores(detector, *series([30]), *apart) == pytest.approx([40])

    @pytest.mark.parametrize(
        ("term", "expected"),
        [
            ({"transform": "sqrt"}, 8),
            ({"transform": "log"}, math.log(64)),
            ({"onset": 50, "weight": 3}, 42),
            ({"onset": 70}, 0),
        ],
    )
    def test_transform_onset_and_weight(self, tmp_path, term, expected):
        detector = train(tmp_path, QUIET, {"terms": {"red": {"window": 16, **term}}})
        assert scores(detector, *series([64])) == pytest.approx([expected], abs=1e-4)

    def test_above_the_knee_the_sum_grows_as_a_logarithm(self, tmp_path):
        detector = train(tmp_path, QUIET, {"terms": BOTH, "knee": 20})
        found = scores(detector, *series([5, 60]), *series([10, 40], 1))
        assert found == pytest.approx([15, 20 * (1 + math.log(5))])

    def test_despike_is_a_median_of_three(self, tmp_path):
        detector = train(tmp_path, QUIET, {"terms": RED, "despike": True})
        found = scores(detector, *series([10, 90, 10, 20, 50, 50, 10]))
        assert found == pytest.approx([10, 10, 20, 20, 50, 50, 10])

    @pytest.mark.parametrize(
        ("score", "reach"),
        [({"smoothing": 1}, 3), ({"map_smoothing": 1}, 2), ({"smoothing": 1, "lookahead": 1}, 1)],
    )
    def test_smoothing_is_a_gaussian_that_repeats_the_ends(self, tmp_path, score, reach):
        values = [50, 0, 0, 0, 100, 0, 0, 0, 0, 20]
        detector = train(tmp_path, QUIET, {"terms": RED, **score})
        result = detector.score(frames(*series(values)), fps=10)
        expected = np.convolve(np.pad(values, reach, "edge"), gaussian(1, reach), "valid")
        assert result.score[1:] == pytest.approx(expected, abs=1e-4)
        assert result.raw[1:] == pytest.approx(values)


class TestCalibration:
    NORMAL = frames(*series([20 + 7 * step % 101 for step in range(101)]))  # 20 to 120, shuffled.

    @pytest.mark.parametrize(
        ("scale", "centre", "spread"), [("quantile", 70, 45), ("range", 20, 100), ("peak", 0, 119)]
    )
    def test_scales(self, tmp_path, scale, centre, spread):
        detector = train(tmp_path, self.NORMAL, {"terms": {"red": {"window": 16, "scale": scale}}})
        assert scores(detector, *series([200])) == pytest.approx([(200 - centre) / spread])

    @pytest.mark.parametrize(("least", "spread"), [(1, 3), (8, 8)])
    def test_regular_footage_does_not_magnify_small_changes(self, tmp_path, least, spread):
        term = {"window": 16, "scale": "quantile", "least_spread": least}
        detector = train(tmp_path, QUIET, {"terms": {"red": term}})
        assert scores(detector, *series([34])) == pytest.approx([24 / spread])

    def test_the_threshold_lies_a_margin_above_the_highest_normal_score(self, tmp_path):
        calibration = train(tmp_path, self.NORMAL, {"terms": RED}, margin=0.2).metadata.calibration
        assert (calibration.highest, calibration.threshold) == pytest.approx((120, 130))
        assert calibration.release == pytest.approx(70 + 0.6 * 60)

    def test_a_quantile_term_sets_the_least_threshold(self, tmp_path):
        term = {"window": 16, "scale": "quantile", "weight": 2}
        assert train(tmp_path, QUIET, {"terms": {"red": term}}, margin=0.5).threshold == 3

    def test_a_rate_takes_the_lowest_threshold_whose_poisson_bound_keeps_to_it(self, tmp_path):
        train(tmp_path, QUIET, {"terms": RED})
        values = np.full(601, 10)
        values[[100, 200, 300, 400, 500]] = 17, 13, 16, 14, 15
        footage = save(tmp_path / "more", frames(*series(values)))
        # In a minute, 2 events bound the rate at 6.296 a minute, and 3 at 7.754.
        found = pdiff.calibrate(tmp_path / "model", footage, false_alarms_per_hour=400, fps=10)
        assert (found.threshold, found.unseen_seconds) == pytest.approx((15, 60))
        assert found.alarms_per_hour == pytest.approx(6.296 * 60, rel=1e-3)


class TestEvents:
    @pytest.fixture
    def detector(self, tmp_path):
        """Events start above 130, and go on above 106."""
        return train(tmp_path, TestCalibration.NORMAL, {"terms": BOTH}, margin=0.2)

    @pytest.mark.parametrize(
        ("values", "expected"),
        [
            ([0, 129, 129, 0], []),
            ([0, 110, 131, 110, 107, 105, 0], [(3, 5)]),
            ([200, *[0] * 9, 110], [(1, 11)]),
            ([200, *[0] * 10, 110], [(1, 1)]),
            ([200, *[0] * 10, 200], [(1, 1), (12, 12)]),
        ],
    )
    def test_hysteresis_and_a_second_of_patience(self, detector, values, expected):
        events = detector.score(frames(*series(values)), fps=10).events
        assert [(event.first_frame, event.last_frame) for event in events] == expected

    def test_an_event_names_its_peak_its_model_and_its_place(self, detector):
        blobs = *series([0, 40, 50, 40], left=32), *series([0, 100, 150, 100], 1, left=32)
        (event,) = detector.score(frames(*blobs), fps=10).events
        assert (event.start, event.end, event.peak, event.peak_frame) == (0.2, 0.4, 200, 3)
        assert event.model == "green"
        assert event.box == pytest.approx((32, 16, 48, 32), abs=8)
