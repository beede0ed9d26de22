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


class TestScalars:
    @pytest.mark.parametrize("filters", [{"despike": True}, {"map_smoothing": 1.5}])
    def test_a_mean_survives_filtering_while_its_blob_moves(self, tmp_path, filters):
        detector = train(tmp_path, QUIET, {"terms": {"red": {"window": None}}, **filters})
        moving = [(n, 0, 160, 24 * (n % 3), 16, 16) for n in range(9)]
        assert scores(detector, *moving) == pytest.approx([10] * 9)


class TestChangedSettings:
    """One rule decides what a change does to the calibration, however the change is made."""

    TERMS = {name: {"window": 16, "scale": "range"} for name in ("red", "green")}

    @pytest.fixture
    def model(self, tmp_path):
        train(tmp_path, TestCalibration.NORMAL, {"terms": self.TERMS})
        return tmp_path / "model"

    @pytest.mark.parametrize(
        "change", ["score.smoothing=2", "score.terms.green.weight=0", "score.batch=3"]
    )
    def test_filters_and_dropped_terms_keep_it(self, model, change):
        detector = pdiff.Detector.load(model, overrides=[change])
        assert detector.threshold == pytest.approx(0.5 + 0.5 * 1.25)
        assert scores(detector, *series([220] * 3)) == pytest.approx([2] * 3)

    @pytest.mark.parametrize("change", ["score.terms.red.weight=2", "score.knee=100"])
    def test_another_sum_keeps_the_scales_and_loses_the_threshold(self, model, change):
        detector = pdiff.Detector.load(model, overrides=[change])
        assert detector.threshold is None
        assert scores(detector, *series([20])) == pytest.approx([0])

    @pytest.mark.parametrize(
        "change",
        ["score.terms.red.window=4", "score.terms.red.transform=sqrt", "models.red.index=2"],
    )
    def test_another_error_is_refused(self, model, change):
        with pytest.raises(pdiff.ModelError, match="pdiff calibrate"):
            pdiff.Detector.load(model, overrides=[change]).score(QUIET, fps=10)

    def test_an_edited_recipe_is_refused_until_it_is_calibrated(self, model):
        recipe = model / "recipe.yaml"
        recipe.write_text(recipe.read_text().replace("window: 16", "window: 32"))
        with pytest.raises(pdiff.ModelError, match="pdiff calibrate"):
            pdiff.Detector.load(model).score(QUIET, fps=10)
        pdiff.calibrate(model, model.parent / "normal", fps=10)
        assert scores(pdiff.Detector.load(model), *series([220])) == pytest.approx([2])

    def test_calibrating_with_a_change_saves_it(self, model):
        change = ["score.terms.red.transform=sqrt"]
        pdiff.calibrate(model, model.parent / "normal", overrides=change, fps=10)
        expected = (15 - 20**0.5) / (120**0.5 - 20**0.5)
        assert scores(pdiff.Detector.load(model), *series([225])) == pytest.approx([expected])

    def test_a_threshold_of_ones_own(self, model):
        detector = pdiff.Detector.load(model, threshold=2)  # Events go on above 1.4.
        events = detector.score(frames(*series([210, 230, 170, 150])), fps=10).events
        assert [(event.first_frame, event.last_frame) for event in events] == [(2, 3)]


class TestOutliers:
    def footage(self, *spans, count=600):
        values = 20 + 7 * np.arange(count) % 21  # 20, 27 and 34.
        for first, last, value in spans:
            values[first - 1 : last] = value
        return frames(*series(values))

    def left_out(self, calibration):
        return [(span.video, span.start, span.end) for span in calibration.left_out]

    @pytest.mark.parametrize("scale", ["none", "quantile", "peak"])
    def test_an_incident_in_training_is_named_and_changes_nothing(self, tmp_path, capsys, scale):
        score = {"terms": {"red": {"window": 16, "scale": scale}}}
        clean = train(tmp_path / "clean", self.footage(), score)
        spoilt = train(tmp_path / "spoilt", self.footage((200, 280, 200)), score)
        assert self.left_out(spoilt.metadata.calibration) == [("normal", 20, 28)]
        assert "normal looks anomalous from 20.0 s to 28.0 s" in capsys.readouterr().err
        assert spoilt.threshold == pytest.approx(clean.threshold)
        assert scores(spoilt, *series([90])) == pytest.approx(scores(clean, *series([90])))

    def test_what_recurs_is_normal(self, tmp_path):
        visits = [(first, first + 10, 200) for first in range(100, 600, 100)]
        calibration = train(tmp_path, self.footage(*visits), {"terms": RED}).metadata.calibration
        assert (calibration.left_out, calibration.highest) == ([], 200)

    def test_what_is_only_a_little_higher_is_normal(self, tmp_path):
        detector = train(tmp_path, self.footage((200, 210, 37)), {"terms": RED})
        assert detector.metadata.calibration.highest == 37

    def test_calibrate_leaves_out_even_a_whole_video_unless_told(self, tmp_path):
        before = train(tmp_path, self.footage(), {"terms": RED}).threshold
        odd = save(tmp_path / "odd", self.footage((1, 200, 150), count=200))
        found = pdiff.calibrate(tmp_path / "model", odd, fps=10)
        assert (found.threshold, self.left_out(found)) == (before, [("odd", 0.1, 20)])
        # It still counts as an alarm in the bound.
        assert found.alarms_per_hour == pytest.approx(4.744 * 3600 / 19.9, rel=1e-3)
        assert pdiff.calibrate(tmp_path / "model", odd, keep_outliers=True, fps=10).highest == 150


def test_each_camera_has_its_own_scales_and_threshold(tmp_path):
    def view(camera, values):
        pictures = frames(*series(values))
        blocks = np.random.default_rng(camera).integers(0, 256, (8, 8))
        pictures[..., 1:] = blocks.repeat(8, 0).repeat(8, 1)[..., None]
        return pictures

    save(tmp_path / "normal/busy", view(1, [50, 100, 150] * 20))
    calm = view(0, [10, 12, 14] * 20)
    detector = train(tmp_path, calm, {"terms": RED}, scene={"cameras": 2}, name="normal/calm")
    thresholds = [camera.threshold for camera in detector.metadata.calibration.cameras]
    assert sorted(thresholds) == pytest.approx([14.5, 162.5])
    assert len(detector.score(view(0, [12, 20, 12]), fps=10).events) == 1
    assert detector.score(view(1, [100, 160, 100]), fps=10).events == []


def test_boxes_and_ignored_regions_keep_their_place_when_the_resolution_changes(tmp_path):
    detector = train(tmp_path, QUIET, {"terms": RED}).ignoring((0, 0, 32, 32))
    blobs = frames(*series([200] * 3, left=8, top=8), *series([100] * 3, left=40, top=40))
    doubled = blobs.repeat(2, axis=1).repeat(2, axis=2)
    (event,) = detector.score([*QUIET, *doubled], fps=10).events
    assert event.peak == 100
    assert event.box == pytest.approx((40, 40, 56, 56), abs=8)


def test_a_device_that_is_not_supported_is_refused_at_the_start(tmp_path):
    train(tmp_path, QUIET, {"terms": RED})
    with pytest.raises(pdiff.PdiffError, match="runs on cpu and cuda"):
        pdiff.Detector.load(tmp_path / "model", device="mps")
