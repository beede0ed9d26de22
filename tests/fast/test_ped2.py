"""`fast` on the real UCSD Ped2, through the command line."""

import json

import pytest

from commands import run_pdiff


@pytest.mark.slow
def test_fast_beats_the_papers_auc_and_its_threshold_catches_the_events(test_data, tmp_path):
    ped2, model = test_data / "ped2", tmp_path / "model"
    run_pdiff("train", "fast", "--data", ped2 / "train", "--out", model)
    truth = ("--labels", ped2 / "labels.csv", "--masks", ped2 / "masks")
    run_pdiff("eval", model, "--data", ped2 / "test", *truth, "--out", tmp_path / "results")
    metrics = json.loads((tmp_path / "results/metrics.json").read_text())
    assert metrics["micro_auc"] >= 0.986
    assert metrics["tbdc"] >= 0.93
    events = metrics["events"]
    assert events["caught_share"] >= 0.9
    assert events["anomalous_frames_inside"] >= 0.75
    assert events["normal_frames_inside"] <= 0.05
