"""A model's files are tied together, and checked when it is opened."""

import json
import resource
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import pdiff
from pdiff import calibrating
from pdiff.training.trainer import Trainer

RELEASED = Path(__file__).parent / "saved/format-1/fast"
FILES = ("model.json", "recipe.yaml", "weights.safetensors")


def train(footage, out, **options):
    return pdiff.train("fast", footage, out, size="tiny", **options)


def contents(model):
    return [(model / name).read_bytes() for name in FILES]


def elsewhere(function, *arguments, **options):
    """The lock keeps out another thread as it does another process."""
    with ThreadPoolExecutor() as pool:
        return pool.submit(function, *arguments, **options).result()


@pytest.fixture(scope="module")
def trained(normal_footage, tmp_path_factory):
    train(normal_footage, folder := tmp_path_factory.mktemp("trained"))
    return folder


@pytest.fixture
def model(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "model")


@pytest.fixture(params=["current", "released"])
def either_format(request, trained, tmp_path):
    return shutil.copytree(trained if request.param == "current" else RELEASED, tmp_path / "either")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda c: c.update(treshold=c.pop("threshold")), "calibration.treshold: unknown key"),
        (lambda c: c.pop("threshold"), "lacks the key 'threshold'"),
        (lambda c: c.update(threshold=None), "both be numbers"),
        (lambda c: c.update(threshold=float("nan")), "finite"),
        (lambda c: c.update(threshold="high"), "model.json is damaged"),
        (lambda c: c.clear(), "lacks the key 'threshold'"),
    ],
)
def test_a_threshold_is_never_lost_in_silence(damage, message, either_format):
    fields = json.loads((either_format / "model.json").read_text())
    damage(fields["calibration"])
    (either_format / "model.json").write_text(json.dumps(fields))
    with pytest.raises(pdiff.ModelError, match=message):
        pdiff.Detector.load(either_format)


def test_a_threshold_may_be_edited(either_format):
    fields = json.loads((either_format / "model.json").read_text())
    fields["calibration"]["threshold"] = 50
    (either_format / "model.json").write_text(json.dumps(fields), encoding="utf-8-sig")
    assert pdiff.Detector.load(either_format).threshold == 50


def test_weights_with_a_zeroed_tail_are_refused(either_format):
    whole = (either_format / "weights.safetensors").read_bytes()
    kept = len(whole) * 3 // 4
    (either_format / "weights.safetensors").write_bytes(whole[:kept].ljust(len(whole), b"\0"))
    with pytest.raises(pdiff.ModelError, match=r"weights\.safetensors is damaged"):
        pdiff.Detector.load(either_format)


def test_another_model_s_weights_are_refused(either_format, normal_footage, tmp_path):
    train(normal_footage, tmp_path / "other", seed=1)
    shutil.copy(tmp_path / "other/weights.safetensors", either_format)
    with pytest.raises(pdiff.ModelError, match="does not belong with"):
        pdiff.Detector.load(either_format)


def test_calibrating_and_training_keep_each_other_out(model, normal_footage, monkeypatch):
    def meanwhile(owner, name, rival):
        original = getattr(owner, name)

        def patched(*arguments, **options):
            with pytest.raises(pdiff.PdiffError, match="Another run is writing"):
                elsewhere(rival)
            refused.append(name)
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, patched)

    refused = []
    meanwhile(Trainer, "finish", lambda: pdiff.calibrate(model, normal_footage))
    train(normal_footage, model, seed=1, overwrite=True)
    meanwhile(calibrating, "whole_videos", lambda: train(normal_footage, model, overwrite=True))
    pdiff.calibrate(model, normal_footage)
    assert refused == ["finish", "whole_videos"]
    assert pdiff.Detector.load(model).metadata.seed == 1


def test_calibrating_keeps_the_recipe_as_it_was_edited(model, normal_footage):
    edited = "# The gate, at night.\n" + (model / "recipe.yaml").read_text()
    (model / "recipe.yaml").write_text(edited)
    threshold = pdiff.calibrate(model, normal_footage).threshold
    assert (model / "recipe.yaml").read_text() == edited
    assert pdiff.Detector.load(model).threshold == threshold


@pytest.mark.parametrize(("room", "name"), [(100, "model.json"), (20_000, "weights.safetensors")])
def test_a_full_disk_names_the_file_and_leaves_the_model(room, name, model, incident_video):
    before = contents(model)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    save = calibrating.save_model

    def save_with_no_room(*arguments, **options):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            save(*arguments, **options)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match=f"{model / name}"):
        patch.setattr(calibrating, "save_model", save_with_no_room)
        pdiff.calibrate(model, incident_video, afresh=True)
    assert contents(model) == before
    assert not list(model.glob(".*.partial"))
