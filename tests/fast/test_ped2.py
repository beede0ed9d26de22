"""`fast` on the real UCSD Ped2, through the command line."""

import json
import shutil

import pytest

import pdiff
from commands import run_pdiff

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(test_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ped2") / "model"
    run_pdiff("train", "fast", "--data", test_data / "ped2/train", "--out", folder)
    return folder


def test_fast_beats_the_papers_auc_and_its_threshold_catches_the_events(test_data, model, tmp_path):
    ped2 = test_data / "ped2"
    truth = ("--labels", ped2 / "labels.csv", "--masks", ped2 / "masks")
    run_pdiff("eval", model, "--data", ped2 / "test", *truth, "--out", tmp_path / "results")
    metrics = json.loads((tmp_path / "results/metrics.json").read_text())
    assert metrics["micro_auc"] >= 0.986
    assert metrics["tbdc"] >= 0.93
    events = metrics["events"]
    assert events["caught_share"] >= 0.9
    assert events["anomalous_frames_inside"] >= 0.75
    assert events["normal_frames_inside"] <= 0.05


@pytest.fixture(scope="module")
def alarms(test_data, model, tmp_path_factory):
    """The seconds of alarm in three clips, before and after a cyclist is accepted."""

    def seconds_of_alarm(folder):
        detector = pdiff.Detector.load(folder)
        clips = {"accepted": "Test002", "cyclist": "Test001", "cart": "Test004"}
        scores = {k: detector.score(test_data / f"ped2/test/{v}.mp4") for k, v in clips.items()}
        return {name: (own.score > detector.threshold).sum() / 10 for name, own in scores.items()}

    told = shutil.copytree(model, tmp_path_factory.mktemp("told") / "model")
    run_pdiff("accept", told, test_data / "ped2/test/Test002.mp4")
    return seconds_of_alarm(model), seconds_of_alarm(told)


def test_accepting_a_cyclist_silences_him_and_keeps_the_cart(alarms):
    before, after = alarms
    assert after["accepted"] == 0 < before["accepted"]
    assert after["cart"] > 0.9 * before["cart"] > 0


def test_accepting_a_cyclist_silences_another(alarms):
    before, after = alarms
    assert after["cyclist"] == 0 < before["cyclist"]
