"""`pdiff import`. The parity test checks that the imported network is the same one."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import pdiff
from papers.helpers import authors_checkpoint, noise_frames

SMALL = {"ch": 32, "image_size": 32, "patch_size": 8, "m_size": 2, "beta_start": 2e-4}


@pytest.fixture(scope="module")
def weights(test_data):
    """The authors' tensors at half their width, with four slots a bank."""
    shapes = json.loads((test_data / "ma-pdm-parity/shapes.json").read_text())
    torch.manual_seed(0)
    return {
        name: 0.05 * torch.randn([n // 2 if n >= 64 else 2 if n == 8 else n for n in shape])
        for name, shape in shapes.items()
    }


def imported(checkpoint, folder):
    torch.save(checkpoint, folder / "theirs.pth")
    pdiff.import_checkpoint(folder / "theirs.pth", folder / "model")
    return pdiff.Detector.load(folder / "model")


def test_sizes_come_from_the_config_and_the_model_scores(weights, tmp_path, cli):
    torch.save(authors_checkpoint(weights, **SMALL), tmp_path / "theirs.pth")
    cli("import", tmp_path / "theirs.pth", "--out", tmp_path / "model")
    detector = pdiff.Detector.load(tmp_path / "model")
    model = detector.ensemble.models["main"]
    assert (model.options.patch, model.schedule.options.beta_start) == (8, 2e-4)
    assert model.guides[1].memory.banks.shape == (16, 4, 128) and detector.metadata.steps == 480
    assert {m.num_groups for m in model.modules() if isinstance(m, torch.nn.GroupNorm)} == {32}
    assert np.isfinite(detector.score(noise_frames(detector.ensemble)).score[6:]).all()


@pytest.mark.parametrize("source", ["ema_helper", "state_dict"])
def test_the_averaged_weights_are_taken_where_there_are_any(weights, tmp_path, source):
    checkpoint = authors_checkpoint(weights, **SMALL) | {"ema_helper": None}
    checkpoint[source] = {f"module.{name}": tensor for name, tensor in weights.items()}
    stem = imported(checkpoint, tmp_path).ensemble.models["main"].denoiser.down.stem
    assert torch.equal(stem.weight, weights["diffUNet.conv_in.weight"])


def test_a_model_folder_is_replaced_only_when_asked(weights, tmp_path, cli):
    imported(authors_checkpoint(weights, **SMALL), tmp_path)
    torch.save(authors_checkpoint(weights, **SMALL) | {"step": 7}, tmp_path / "later.pth")
    arguments = ("import", tmp_path / "later.pth", "--out", tmp_path / "model")
    with pytest.raises(pdiff.ModelError, match="already exists"):
        cli(*arguments)
    assert pdiff.Detector.load(tmp_path / "model").metadata.steps == 480
    cli(*arguments, "--overwrite")
    assert pdiff.Detector.load(tmp_path / "model").metadata.steps == 7


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ch": 64}, "don't fit its settings"),
        ({"beta_schedule": "quad"}, "beta_schedule is 'quad'"),
        ({"patch_size": 16}, "memory banks"),
        ({"m_size": "8"}, "not a number"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(weights, tmp_path, changes, message):
    with pytest.raises(pdiff.ModelError, match=rf"theirs\.pth.*{message}"):
        imported(authors_checkpoint(weights, **SMALL | changes), tmp_path)
    assert not (tmp_path / "model").exists()


def test_objects_in_a_checkpoint_are_never_built(tmp_path):
    class Touches:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    with pytest.raises(pdiff.ModelError, match="won't unpickle"):
        imported({"config": Touches()}, tmp_path)
    assert not (tmp_path / "touched").exists()


def test_other_files_are_refused_by_name(tmp_path):
    torch.save({"state_dict": {"fc.weight": torch.ones(99)}}, tmp_path / "other.pth")
    torch.save({"state_dict": {"diffUNet.x": torch.ones(1)}}, tmp_path / "bare.pth")
    (tmp_path / "cut.pth").write_bytes((tmp_path / "other.pth").read_bytes()[:500])
    (tmp_path / "empty.pth").touch()
    for name, message in [
        ("missing", "does not exist"),
        ("other", "imports: ma-pdm"),
        ("bare", "has no config"),
        ("cut", "damaged"),
        ("empty", "damaged"),
    ]:
        with pytest.raises(pdiff.ModelError, match=rf"{name}\.pth.*{message}"):
            pdiff.import_checkpoint(tmp_path / f"{name}.pth", tmp_path / "model")
