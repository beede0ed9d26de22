"""The files that docs/parts.md prints work as printed."""

import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import pdiff
from pdiff.testing import check
from videos import numbered_frames, write_video


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    page = (Path(__file__).parents[2] / "docs/parts.md").read_text(encoding="utf-8")
    for name, code in re.findall(r'(?s)```\w+ title="(.+?)"\n(.*?)```', page):
        (folder / name).write_text(code)
    write_video(folder / "normal/gate.mp4", numbered_frames(8))
    np.save(folder / "normal/gate.masks.npy", np.ones((8, 48, 80), bool))
    (folder / "poses").mkdir()
    np.savez(folder / "poses/gate.npz", np.full((8, 2, 17, 3), 20.0))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("name", ["side", "transformer", "unet"])
def test_a_recipe_trains_and_scores(name, folder, tmp_path):
    detector = pdiff.train(folder / f"{name}.yaml", folder / "normal", tmp_path, size="tiny")
    assert np.isfinite(detector.score(folder / "normal/gate.mp4").score[6:]).all()


@pytest.mark.slow
def test_the_frozen_backbone_takes_a_file_and_stays_as_it_is(folder, isolated_registry):
    import timm

    published = timm.create_model("resnet18").state_dict()
    safetensors.torch.save_file(published, file := folder / "resnet.safetensors")
    pdiff.load_plugin(folder / "resnet.py")
    component = isolated_registry.find(pdiff.Extractor, "resnet")
    check(component, {"weights": str(file)})
    extractor = component(component.Options(weights=str(file)), pdiff.Setup(3, 32, 32, 1))
    extractor.fit([])
    extractor.train()(torch.rand(2, 3, 32, 32))
    own = extractor.backbone.network.state_dict()
    torch.testing.assert_close(own, {name: published[name] for name in own})
