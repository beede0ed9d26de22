import math
import shutil

import pytest

import pdiff
from pdiff.demo.scene import film, record, walkers
from pdiff.inference.calibration import describe
from pdiff.training.data import split_footage
from videos import write_frames, write_video


@pytest.fixture
def model(normal_footage, tmp_path):
    pdiff.train("fast", normal_footage, tmp_path / "model", size="tiny")
    return tmp_path / "model"


def scales(model):
    state = pdiff.Detector.load(model).ensemble.postprocessor.state_dict()
    return {name: values.tolist() for name, values in state.items()}


def usual(path, seconds, seed):
    return record(path, (frame[::2, ::2].copy() for frame in film(walkers(seconds, seed), seconds)))


def test_held_back_stretches_share_no_frame_with_a_training_clip():
    segments = [range(1000), range(1000, 1300), range(1300, 1900)]
    split = split_footage(segments, [0, 0, 1], 0.2, history=5)
    held = {row for run in split.held_back for row in run}
    assert len(held) / 1900 == pytest.approx(0.2, abs=0.05)
    assert min(map(len, split.held_back)) >= 24
    assert min(held) < 1300 < max(held)
    assert not held & {end - back for end in split.clip_ends(5) for back in range(6)}


def test_the_promise_is_the_poisson_bound_for_the_unseen_footage(model, tmp_path):
    weights = (model / "weights.safetensors").read_bytes()
    calibration = pdiff.calibrate(model, usual(tmp_path / "new.mp4", 30, 20))
    assert calibration.unseen_seconds == pytest.approx(29.4)
    assert calibration.alarms_per_hour == pytest.approx(-math.log(0.05) * 3600 / 29.4)
    assert "on at least 3.0 h of normal video" in describe(calibration)
    assert "too little to show" in describe(calibration)
    assert "not exceed 367 an hour" in describe(calibration, wanted=400)
    assert "asked for is not guaranteed" in describe(calibration, wanted=300)
    assert pdiff.Detector.load(model).threshold == calibration.threshold
    assert (model / "weights.safetensors").read_bytes() == weights


def test_training_footage_and_copies_back_no_promise(model, normal_footage, tmp_path):
    assert "can't show how often false alarms" in describe(pdiff.calibrate(model, normal_footage))
    first = usual(tmp_path / "new.mp4", 10, 20)
    both = [first, shutil.copy(first, tmp_path / "copy.mp4")]
    assert pdiff.calibrate(model, both).unseen_seconds == pytest.approx(9.4)


def test_allowing_more_alarms_lowers_the_threshold_and_the_rate_holds(model, tmp_path):
    footage = usual(tmp_path / "new.mp4", 120, 20)
    strict = pdiff.calibrate(model, footage, false_alarms_per_hour=1)
    lenient = pdiff.calibrate(model, footage, false_alarms_per_hour=400)
    assert lenient.threshold < strict.threshold
    assert strict.alarms_per_hour < lenient.alarms_per_hour <= 400
    raised = pdiff.Detector.load(model).score(usual(tmp_path / "later.mp4", 120, 21)).events
    assert len(raised) * 30 <= 400


def test_bad_footage_leaves_the_model_as_it_was(model, tmp_path):
    metadata = (model / "model.json").read_text()
    with pytest.raises(pdiff.FootageError, match=r"blink\.mp4 is too short"):
        pdiff.calibrate(model, usual(tmp_path / "blink.mp4", 0.3, 0))
    assert (model / "model.json").read_text() == metadata


def test_a_gap_in_the_footage_is_told_once(model, tmp_path, capsys):
    folder = write_frames(tmp_path / "frames", film(walkers(3, 0), 3))
    sorted(folder.iterdir())[15].unlink()
    capsys.readouterr()
    pdiff.calibrate(model, folder, fps=10)
    assert capsys.readouterr().err.count("a gap between") == 1


@pytest.mark.parametrize("rate", [None, 200])
def test_quiet_footage_does_not_turn_ordinary_traffic_into_alarms(fast_model, tmp_path, rate):
    model = shutil.copytree(fast_model, tmp_path / "model")
    ordinary, before = list(film(walkers(30, seed=5), 30)), scales(model)
    quiet = record(tmp_path / "night.mp4", film([], 60))
    after = pdiff.calibrate(model, quiet, false_alarms_per_hour=rate)
    assert scales(model) == before
    assert after.alarms_per_hour <= 200
    assert len(pdiff.Detector.load(model).score(ordinary, fps=10).events) <= (3 if rate else 0)
    pdiff.calibrate(model, quiet, afresh=True)
    assert scales(model) != before


def test_calibrating_again_undoes_an_incident_in_the_footage(fast_model, incident_video, tmp_path):
    model = shutil.copytree(fast_model, tmp_path / "model")
    before = pdiff.Detector.load(model).threshold
    assert pdiff.calibrate(model, incident_video, keep_outliers=True).threshold > before
    assert pdiff.calibrate(model, record(tmp_path / "night.mp4", film([], 3))).threshold == before


def test_a_recorder_s_pieces_count_as_one_video_however_short_the_last_is(model, tmp_path):
    frames = [frame[::2, ::2].copy() for frame in film(walkers(7, 20), 7)]
    for second, piece in ((0, frames[:30]), (3, frames[30:60]), (6, frames[60:63])):
        write_video(tmp_path / f"day/gate_2024-05-01_13-05-0{second}.mp4", piece)
    # Only the first piece waits for its history, and the two seams are not counted.
    assert pdiff.calibrate(model, tmp_path / "day").unseen_seconds == pytest.approx(5.5)
    with pytest.raises(pdiff.FootageError, match="no footage"):
        pdiff.calibrate(model, [])


def test_a_threshold_is_never_dropped_in_silence(model, capsys):
    capsys.readouterr()
    assert pdiff.Detector.load(model, overrides=["inference.batch=2"]).threshold
    assert not capsys.readouterr().err
    assert pdiff.Detector.load(model, overrides=["score.terms.pixels.window=8"]).threshold is None
    assert "raises no events" in capsys.readouterr().err
