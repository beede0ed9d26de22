import json
import shutil

import numpy as np
import pytest
import torch

import pdiff
from commands import run_pdiff
from pdiff.model.io import save_model
from pdiff_plugins.conditions import Position

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def exported(fast_model, tmp_path_factory):
    out = tmp_path_factory.mktemp("export") / "model"
    assert "agrees with PyTorch" in run_pdiff("export", fast_model, "--out", out).stdout
    return out


def scores_without_torch_weights(folder, video, **options):
    """With PyTorch's copy of the weights ruined, only ONNX can give the right scores."""
    detector = pdiff.Detector.load(folder, **options)
    for stage in detector.ensemble.learned_stages():
        for parameter in stage.parameters():
            parameter.data.fill_(torch.nan)
    return detector.score(video, fps=10)


def test_fast_scores_the_same_from_its_export(fast_model, exported, incident_video):
    expected = pdiff.Detector.load(fast_model).score(incident_video)
    found = scores_without_torch_weights(exported, incident_video)
    np.testing.assert_allclose(found.score, expected.score, rtol=1e-3, atol=1e-2)
    lines = run_pdiff("watch", exported, incident_video).stdout.splitlines()
    assert json.loads(lines[0])["first_frame"] == expected.events[0].first_frame


def test_ma_pdm_scores_the_same_from_its_export(normal_footage, tmp_path):
    model, out = tmp_path / "model", tmp_path / "export"
    run_pdiff("train", "ma-pdm", "--size", "tiny", "--data", normal_footage, "--out", model)
    alpha = ["score.terms.reconstruction.weight=0.2", "score.precision=fp32"]
    assert set(pdiff.export(model, out, overrides=alpha)) == {
        "main.unet",
        "main.appearance-encoder",
    }
    frames = np.random.default_rng(0).integers(0, 256, (9, 32, 32, 3), np.uint8)
    expected = pdiff.Detector.load(model, overrides=alpha).score(frames)
    found = scores_without_torch_weights(out, frames)
    np.testing.assert_allclose(found.score, expected.score, rtol=1e-3)
    with pytest.raises(pdiff.ModelError, match="exported for other score terms"):
        pdiff.Detector.load(out, overrides=["score.terms.reconstruction.weight=0"]).score(frames)


def test_a_stage_that_differs_in_onnx_fails_the_export(fast_model, tmp_path, monkeypatch):
    def two_faced(stage, *arguments):
        output = forward(stage, *arguments)
        return output._replace(embedding=output.embedding + torch.compiler.is_exporting())

    forward = Position.forward
    monkeypatch.setattr(Position, "forward", two_faced)
    with pytest.raises(pdiff.ModelError, match="position' differs from PyTorch"):
        pdiff.export(fast_model, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_stale_or_damaged_export_is_refused(fast_model, exported, tmp_path):
    with pytest.raises(pdiff.ModelError, match="not empty"):
        pdiff.export(fast_model, exported)
    folder = shutil.copytree(exported, tmp_path / "copy")
    detector = pdiff.Detector.load(fast_model)
    for parameter in detector.ensemble.parameters():
        parameter.data += 1
    save_model(folder, detector.ensemble, detector.metadata)
    with pytest.raises(pdiff.ModelError, match="pdiff export"):
        pdiff.Detector.load(folder)
    shutil.copytree(exported, folder, dirs_exist_ok=True)
    next(folder.glob("onnx/*.onnx")).write_bytes(b"cut short")
    with pytest.raises(pdiff.ModelError, match="missing or damaged"):
        pdiff.Detector.load(folder)
