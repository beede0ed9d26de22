import json

import numpy as np
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

import pdiff
from pdiff import LabelError
from pdiff.evaluation.metrics import FrameMetrics, event_metrics
from pdiff.evaluation.protocols import PROTOCOLS
from pdiff.evaluation.truth import GroundTruth
from pdiff.results import Event, VideoScores

NAN = np.nan


@pytest.fixture
def labels(tmp_path):
    """Of four frames, a's last two are anomalous, and all of b's."""
    (tmp_path / "labels.csv").write_text("video,first_frame,last_frame\na,2,3\nb,0,3\n")
    return tmp_path / "labels.csv"


@pytest.mark.parametrize("seed", range(5))
def test_weighted_metrics_match_scikit_learn_with_ties(seed):
    random = np.random.default_rng(seed)
    labels = {name: random.random(50) < 0.3 for name in "abcd"}
    scores = {name: (flags + random.normal(size=50)).round(1) for name, flags in labels.items()}
    weights = np.array([2, 0, 1, 3])
    frames = FrameMetrics(scores, labels)
    found = frames.measure_weighted(frames.video_aucs(), weights)
    drawn = np.repeat(list("abcd"), weights)
    y, x = (np.concatenate([column[name] for name in drawn]) for column in (labels, scores))
    assert found["micro_auc"] == pytest.approx(roc_auc_score(y, x))
    assert found["ap"] == pytest.approx(average_precision_score(y, x))
    macro = np.mean([roc_auc_score(labels[name], scores[name]) for name in drawn])
    assert found["macro_auc"] == pytest.approx(macro)
    once = frames.measure_weighted(frames.video_aucs(), np.ones(4))
    assert once == pytest.approx(frames.measure(frames.video_aucs()))


def test_a_small_case_worked_by_hand(labels, tmp_path):
    scores = {"a": [1, 5, 3, 8], "b": [NAN, 9, 7, NAN], "c": [NAN, 2, 0]}
    metrics = pdiff.evaluate(scores, labels, out=tmp_path / "out", allow_gaps=True)
    # Anomalous: 9 8 7 3. Normal: 5 2 1 0. Only the pair (3, 5) is in the wrong order.
    expected = {
        "micro_auc": 15 / 16,
        "macro_auc": 3 / 4,
        "ap": (1 + 1 + 1 + 4 / 5) / 4,
        "eer": 1 / 4,
        "frames": 8,
        "frames_left_out": 3,
        "videos_left_out_of_macro": 2,
        "videos_without_labels": 1,
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)
    assert metrics["constant"] == {"micro_auc": 0.5, "macro_auc": 0.5, "ap": 0.5, "eer": 0.5}
    assert json.loads((tmp_path / "out/metrics.json").read_text()) == metrics
    assert {file.name for file in tmp_path.glob("out/*.png")} == {"roc.png", "timelines.png"}
    assert pdiff.micro_auc(scores, labels, allow_gaps=True) == 15 / 16


def test_the_interval_resamples_videos_and_not_frames(tmp_path):
    (tmp_path / "l.csv").write_text("video,first_frame,last_frame\na,500,999\nb,500,999\n")
    right = np.arange(1000) >= 500
    metrics = pdiff.evaluate({"a": right, "b": ~right}, tmp_path / "l.csv")
    assert (metrics["micro_auc"], metrics["intervals"]["micro_auc"]) == (0.5, [0, 1])


@pytest.mark.parametrize(
    ("scores", "message"),
    [
        ({"a": [1, 2, 3, 4]}, "'b' is not among"),
        ({"a": [1, 2, 3], "b": [1, 2, 3, 4]}, "'a' is labelled up to frame 3"),
        ({"a": [1, NAN, 3, 4], "b": [1, 2, 3, 4]}, "missing.*'a', from frame 1"),
        ({"a": [1, 2, 3, 4], "b": [NAN] * 4}, "'b' has no scores"),
        ({"a": [NAN, NAN, 3, 4], "b": [1, 2, 3, 4]}, "needs both"),
    ],
)
def test_what_does_not_fit_is_an_error_and_never_a_number(labels, scores, message):
    with pytest.raises(LabelError, match=message):
        pdiff.evaluate(scores, labels)


@pytest.mark.parametrize(
    ("frames", "message"), [((0, 1, 3), "no row for frame 2"), ((1, 2, 3, 4), "count from 0")]
)
def test_missing_rows_and_one_based_frames_are_refused(labels, tmp_path, frames, message):
    rows = [f"{video},{frame},{frame}" for video in "ab" for frame in frames]
    (tmp_path / "s.csv").write_text("\n".join(["video,frame,score", *rows]))
    with pytest.raises(LabelError, match=message):
        pdiff.evaluate(tmp_path / "s.csv", labels, allow_gaps=True)


def test_rows_may_be_absent_while_history_fills_if_every_video_agrees(tmp_path):
    (tmp_path / "l.csv").write_text("video,first_frame,last_frame\na,3,3\n")
    rows = "video,frame,score\na,2,0\na,3,1\nb,2,0\n"
    (tmp_path / "s.csv").write_text(rows)
    assert pdiff.evaluate(tmp_path / "s.csv", tmp_path / "l.csv")["frames_left_out"] == 4
    (tmp_path / "s.csv").write_text(rows + "Total,7,1\n")
    with pytest.raises(LabelError, match="no row for frame 2 of 'Total'"):
        pdiff.evaluate(tmp_path / "s.csv", tmp_path / "l.csv")


def test_ma_pdm_smooths_the_raw_score_as_released():
    raw = np.random.default_rng(0).random(60)
    treated = PROTOCOLS["ma-pdm"].treat(VideoScores(np.zeros(60), raw=raw))
    padded = [0] * 18 + list(raw[6:]) + [0] * 18
    taps = [np.exp(-((tap - 17) ** 2) / 242) for tap in range(37)]
    expected = [sum(padded[i + t] * taps[t] for t in range(37)) / sum(taps) for i in range(54)]
    np.testing.assert_allclose(treated, [NAN] * 6 + expected)


def test_min_max_forgets_each_videos_level(labels):
    scores = {"a": [10, 11, 12, 13], "b": [2, 3, 3, 3]}
    assert pdiff.micro_auc(scores, labels) == pytest.approx(4 / 12)
    assert pdiff.micro_auc(scores, labels, protocol="min-max") == pytest.approx(10.5 / 12)


@pytest.mark.slow
def test_what_knowing_nothing_gets_on_ped2(test_data):
    videos = pdiff.find_videos(test_data / "ped2/test", split="test")
    constant = {video.name: np.ones(video.probe().frames) for video in videos}
    labels = test_data / "ped2/labels.csv"
    assert pdiff.micro_auc(constant, labels) == 0.5
    assert pdiff.micro_auc(constant, labels, protocol="ma-pdm") == pytest.approx(0.604, abs=5e-4)
    random = np.random.default_rng(0)
    noise = {name: random.random(len(scores)) for name, scores in constant.items()}
    beside = pdiff.evaluate(noise, labels, protocol="ma-pdm")["constant"]
    assert beside["micro_auc"] == pytest.approx(0.604, abs=5e-4)
    padded = pdiff.evaluate(noise, labels, protocol="padded-macro")["constant"]
    # Real pairs tie, and every pair with a made-up frame is won.
    fitted = GroundTruth(labels, test_data / "ped2/test").fit_footage().anomalous.values()
    p, n = np.array([(flags.sum(), (~flags).sum()) for flags in fitted]).T
    assert padded["macro_auc"] == pytest.approx(np.mean(1 - p * n / 2 / ((p + 1) * (n + 1))))


def test_events_worked_by_hand():
    anomalous = np.zeros(200, bool)
    anomalous[50:70] = anomalous[150:160] = True
    # One is 0.4 s late and outlasts its label by 1.5 s. The other is false.
    events = [Event("a", 5.4, 8.4, 54, 84, 1), Event("a", 10, 10.9, 100, 109, 1)]
    found = event_metrics({"a": events}, {"a": anomalous}, {"a": np.arange(200) / 10})
    assert found == pytest.approx(
        {
            "raised": 2,
            "labelled": 2,
            "caught": 1,
            "caught_share": 0.5,
            "false_alarms": 1,
            "normal_hours": 17 / 3600,
            "false_alarms_per_hour": 3600 / 17,
            "median_delay": 0.4,
            "max_delay": 0.4,
            "anomalous_frames_inside": 16 / 30,
            "normal_frames_inside": (5 + 10) / (170 - 40),
        }
    )


def judged(*spans, kind="anomaly"):
    """Events from and to these seconds, against incidents at 10-12, 15-17, 30-32 and 35-37 s."""
    anomalous = np.zeros(600, bool)
    for start in (100, 150, 300, 350):
        anomalous[start : start + 20] = True
    events = [Event("a", a, b, round(10 * a), round(10 * b), 1, kind=kind) for a, b in spans]
    return event_metrics({"a": events}, {"a": anomalous}, {"a": np.arange(600) / 10})


@pytest.mark.parametrize(
    ("spans", "caught", "false"),
    [
        ([(5, 11)], 1, 0),
        ([(4.9, 11)], 0, 1),
        ([(11, 16)], 2, 0),
        ([(1, 59.9)], 0, 1),
        ([(10, 59.9)], 2, 0),
        ([(1, 59.9), (30.5, 31), (31, 36)], 2, 1),
    ],
)
def test_an_event_that_has_long_run_on_normal_footage_catches_nothing(spans, caught, false):
    found = judged(*spans)
    assert (found["caught"], found["false_alarms"]) == (caught, false)


def test_overlapping_events_count_each_incident_and_frame_once():
    found = judged((11, 11.5), (10.5, 11.9), (1, 59.9), (20, 25))
    assert (found["raised"], found["caught"], found["false_alarms"]) == (4, 1, 2)
    assert (found["max_delay"], found["normal_frames_inside"]) == pytest.approx((0.5, 430 / 440))


def test_a_camera_fault_is_no_alarm():
    assert judged((10, 11), (20, 25), kind="moved") == judged()
