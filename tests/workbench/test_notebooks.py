"""What a notebook needs: classes from cells, reloading, frames in memory, and the example."""

import importlib
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import pdiff
from pdiff.demo.scene import film, walkers
from videos import write_frames

pytestmark = pytest.mark.usefixtures("isolated_registry")

CODE = """
import pdiff

class Level(pdiff.Target):
    cached = True

    def prepare(self, window):
        return window.frames[:, -1] * GAIN
GAIN = {}
"""
SMALL = {
    "models.main": {"conditions": {"appearance": None}, "denoiser": "mlp"},
    "models.main.schedule": "log-normal",
    "models.main.sampler": "denoise",
    "score.terms.reconstruction": None,
}


@pytest.fixture(scope="module")
def frames():
    return np.stack([frame[::2, ::2] for frame in film(walkers(2, 0), 2)])


def train(data, out, changes=None):
    overrides = SMALL | (changes or {})
    return pdiff.train("ma-pdm", data, out, size="tiny", overrides=overrides, overwrite=True)


@pytest.mark.parametrize("home", ["cell", "file", "module"])
def test_edited_code_takes_effect_even_where_its_values_are_cached(
    home, frames, tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", home == "module")
    file, losses = tmp_path / "my_level.py", []
    for gain in (1, 9):
        file.write_text(CODE.format(gain))
        if home == "cell":
            exec(file.read_text(), cell := {"__name__": "a_cell"})
            pdiff.register(cell["Level"])
        else:
            pdiff.load_plugin(file if home == "file" else importlib.import_module("my_level"))
        train(frames, tmp_path / "model", {"models.main.target": "level"})
        losses.append(pdiff.read_log(tmp_path / "model")[0]["loss"])
    sys.modules.pop("my_level", None)
    assert losses[1] > 1.3 * losses[0]


def test_a_bad_class_or_a_bad_edit_leaves_what_was_there(tmp_path, isolated_registry):
    class Unet(pdiff.Denoiser): ...

    with pytest.raises(pdiff.PluginError, match="does not implement forward"):
        pdiff.register(Unet)
    with pytest.raises(pdiff.PluginError, match="already supplied by pdiff-vad"):
        pdiff.register(type("Unet", (Unet,), {"forward": None}))
    (file := tmp_path / "level.py").write_text(CODE.format(1))
    pdiff.load_plugin(file)
    before = isolated_registry.find(pdiff.Target, "level")
    file.write_text(CODE.format("("))
    with pytest.raises(pdiff.PluginError, match="SyntaxError"):
        pdiff.load_plugin(file)
    assert isolated_registry.find(pdiff.Target, "level") is before


def test_frames_in_memory_train_and_score_as_they_do_on_disk(frames, tmp_path):
    folder = write_frames(tmp_path / "frames", frames)
    detector = train(folder, tmp_path / "disk")
    expected = (tmp_path / "disk/weights.safetensors").read_bytes()
    tensor = torch.from_numpy(frames).permute(0, 3, 1, 2) / 255
    videos = (pdiff.Video.from_frames(iter(frames), "mine"), pdiff.Video("mine", folder))
    for data in (frames, list(frames), [tensor], *videos):
        train(data, tmp_path / "memory")
        assert (tmp_path / "memory/weights.safetensors").read_bytes() == expected
    for data in (tensor, videos[0]):
        np.testing.assert_array_equal(detector.score(data).score, detector.score(folder).score)
    grey = frames[..., 0]
    assert [*train([grey, grey[::-1]], tmp_path / "two").metadata.trained_on] == [
        "array0",
        "array1",
    ]


def test_frames_that_would_be_misread_are_refused(frames, tmp_path):
    twins = [pdiff.Video.from_frames(own) for own in (frames, frames[::-1])]
    for data, message in [
        (frames / 127.5 - 1, r"must lie in \[0, 1\]"),
        (frames.astype(np.int64), "uint8 or uint16"),
        (twins, "Two videos are called 'array'"),
        ([frames[:0]], "has no frames"),
        ([], "no footage"),
        (frames[0], "single picture"),
        (np.moveaxis(frames, 3, 0), "a frame must be"),
    ]:
        with pytest.raises(pdiff.FootageError, match=message):
            train(data, tmp_path)


@pytest.mark.slow
def test_the_example_notebook_runs_and_draws(tmp_path):
    import nbformat
    from nbclient import NotebookClient

    notebook = nbformat.read(Path(__file__).parents[2] / "examples/workbench.ipynb", 4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 3
    assert any("text/markdown" in output.get("data", {}) for output in outputs)
    assert pdiff.read_log(tmp_path / "runs/edges")[-1]["validation/micro_auc"] > 0.9
