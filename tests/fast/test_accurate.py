"""The recipe `accurate` at its tiny size, with no download."""

import shutil
import socket

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file

import pdiff

FEATURES = "models.look.target.features"


@pytest.fixture(autouse=True)
def _no_downloads(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *given, **_: pytest.fail(f"asked {given}"))


def train_from(file, normal_footage, out):
    overrides = [f"{FEATURES}.pretrained=true", f"{FEATURES}.weights={file}"]
    return pdiff.train("accurate", normal_footage, out, size="tiny", overrides=overrides)


def test_the_backbone_is_saved_in_the_model(normal_footage, incident_video, tmp_path):
    (tmp_path / "weights").mkdir()
    given = timm.create_model("test_vit").state_dict()
    save_file(given, tmp_path / "weights/vit.safetensors")
    trained = train_from(tmp_path / "weights/vit.safetensors", normal_footage, tmp_path / "model")
    shutil.rmtree(tmp_path / "weights")

    opened = pdiff.Detector.load(tmp_path / "model")
    backbone = opened.ensemble.models["look"].target.features.backbone.network
    assert len(backbone.blocks) == 1
    assert torch.equal(backbone.blocks[0].attn.qkv.weight, given["blocks.0.attn.qkv.weight"])
    assert "look" in opened.terms
    np.testing.assert_allclose(
        opened.score(incident_video).score, trained.score(incident_video).score, atol=1e-4
    )


def test_weights_that_are_missing_or_another_networks_are_refused(normal_footage, tmp_path):
    with pytest.raises(pdiff.ModelError, match="do not exist"):
        train_from(tmp_path / "none.safetensors", normal_footage, tmp_path / "first")
    save_file({"weight": torch.zeros(2)}, tmp_path / "other.safetensors")
    with pytest.raises(pdiff.ModelError, match="not those of test_vit"):
        train_from(tmp_path / "other.safetensors", normal_footage, tmp_path / "second")
