"""Validating as a run goes, scoring its checkpoints, extending it, and fine-tuning from it."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch

import pdiff
from pdiff.demo.scene import Actor, film, record, walkers
from pdiff.training.trainer import Trainer

VAN = Actor(1, x=0, y=90, speed=70, size=(44, 26), colour=(200, 30, 30), is_person=False, leaves=2)
# It has scales to calibrate, batch statistics, and a learning rate that doesn't depend on length.
RECIPE = "ts-memcvae"


def train(data, out, steps, *overrides, recipe=RECIPE, **options):
    overrides = [f"train.steps={steps}", "train.batch=2", "train.log_every=1", *overrides]
    return pdiff.train(recipe, data, out, size="tiny", overrides=overrides, **options)


def weights_in(model):
    return (model / "weights.safetensors").read_bytes()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Footage, and plain runs of two and four steps."""
    folder = tmp_path_factory.mktemp("workbench")
    for seed, name in enumerate(("day", "eve")):
        record(folder / f"normal/{name}.mp4", film(walkers(3, seed), 3))
    record(folder / "test/van.mp4", film([*walkers(3, 9), VAN], 3))
    (folder / "labels.csv").write_text("video,first_frame,last_frame\nvan,10,19\n")
    for steps in (2, 4):
        train(folder / "normal", folder / f"plain-{steps}", steps)
    return folder


@pytest.fixture(scope="module")
def watched(folder):
    options = {"validate": folder / "test", "labels": folder / "labels.csv", "validate_every": 2}
    tracked = "train.trackers=[tensorboard]"
    train(folder / "normal", folder / "watched", 4, tracked, keep_every=2, **options)
    return folder / "watched"


def test_validation_logs_what_eval_would_give_and_changes_nothing(folder, watched):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    assert weights_in(watched) == weights_in(folder / "plain-4")
    key = "validation/micro_auc"
    logged = {line["step"]: line[key] for line in pdiff.read_log(watched) if key in line}
    expected = {}
    for steps in (2, 4):
        scores = pdiff.Detector.load(folder / f"plain-{steps}").score(folder / "test").score
        expected[steps] = pdiff.micro_auc({"van": scores}, folder / "labels.csv")
    assert logged == pytest.approx(expected)
    events = EventAccumulator(str(watched / "trackers")).Reload().Scalars(key)
    assert {event.step: event.value for event in events} == pytest.approx(expected)
    curve = pdiff.plot_training(watched).axes[1].lines[0]
    assert dict(curve.get_xydata().tolist()) == logged


def test_bad_validation_is_refused_before_training(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(Trainer, "update", None)
    (tmp_path / "day.csv").write_text("video,first_frame,last_frame\nday,10,19\n")
    test, labels = folder / "test", folder / "labels.csv"
    for options, message in [
        ({"validate": test}, "Give --labels"),
        ({"labels": labels}, "go with --validate"),
        ({"validate": test, "labels": tmp_path / "day.csv"}, "'day' is not among"),
        ({"validate": test, "labels": labels, "protocol": "minmax"}, "Did you mean 'min-max'"),
        ({"validate": folder / "normal", "labels": tmp_path / "day.csv"}, "both trained and"),
    ]:
        with pytest.raises(pdiff.PdiffError, match=message):
            train(folder / "normal", tmp_path / "model", 2, **options)


def test_a_checkpoint_scores_as_the_run_would_have_if_it_had_ended_there(
    folder, watched, cli, tmp_path
):
    checkpoint = watched / "kept/step-000000002.safetensors"
    for name, model in (("kept", checkpoint), ("whole", folder / "plain-2")):
        arguments = ("--data", folder / "test", "--labels", folder / "labels.csv", "--no-report")
        cli("eval", model, *arguments, "--out", tmp_path / name)
    assert (tmp_path / "kept/scores.csv").read_text() == (tmp_path / "whole/scores.csv").read_text()
    kept = pdiff.Detector.load(checkpoint)
    assert kept.threshold == pdiff.Detector.load(folder / "plain-2").threshold
    assert kept.metadata.steps == 2


def test_an_unfinished_run_is_scored_and_says_when_its_footage_is_gone(
    folder, tmp_path, monkeypatch, cli
):
    data, out = shutil.copytree(folder / "normal", tmp_path / "data"), tmp_path / "model"
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(Trainer, "finish", None)
        train(data, out, 2)
    (checkpoint,) = out.glob("checkpoints/*")
    assert "in 26 frames" in cli("score", checkpoint, folder / "test", "--out", tmp_path / "out")
    moved = data.rename(tmp_path / "moved")
    with pytest.raises(pdiff.ModelError, match=r"\.mp4 has moved or changed.*--init"):
        pdiff.Detector.load(checkpoint)
    made = train(moved, tmp_path / "made", 0, init=checkpoint)
    whole = pdiff.Detector.load(folder / "plain-2")
    np.testing.assert_array_equal(*(d.score(folder / "test").score for d in (made, whole)))
    with pytest.raises(pdiff.ModelError, match="not one of pdiff's checkpoints"):
        pdiff.Detector.load(folder / "plain-2/weights.safetensors")


def test_an_extended_run_equals_one_that_was_that_long_from_the_start(folder, tmp_path):
    out, data = shutil.copytree(folder / "plain-2", tmp_path / "model"), folder / "normal"
    assert str(folder).encode() not in b"".join(file.read_bytes() for file in out.iterdir())
    pdiff.calibrate(out, folder / "test", afresh=True)
    before = weights_in(out)
    for steps, changes, message in [
        (2, [], "set train.steps above 2"),
        (1, [], "set train.steps above 2"),
        (4, ["train.batch=3"], "train.batch was 2, and is now 3"),
    ]:
        with pytest.raises(pdiff.PdiffError, match=message):
            train(data, out, steps, *changes, resume=True)
    assert weights_in(out) == before
    train(data, out, 4, resume=True)
    assert weights_in(out) == weights_in(folder / "plain-4")
    assert [line["step"] for line in pdiff.read_log(out)] == [1, 2, 3, 4]

    shutil.copy(folder / "plain-2/optimiser.safetensors", out)
    with pytest.raises(pdiff.ModelError, match="does not belong"):
        train(data, out, 6, resume=True)
    (out / "optimiser.safetensors").unlink()
    with pytest.raises(pdiff.ModelError, match="--init"):
        train(data, out, 6, resume=True)


def test_init_takes_what_fits_by_name_and_says_what_does_not(folder, tmp_path, capsys):
    data = folder / "normal"
    source = train(data, tmp_path / "source", 2, recipe="ma-pdm").ensemble.models["main"]
    # The appearance encoder moves from second place to first, and the denoiser's input narrows.
    changes = ("models.main.conditions.motion=null", "models.main.conditions.place=position")
    options = {"recipe": "ma-pdm", "init": tmp_path / "source", "seed": 5}
    tuned = train(data, tmp_path / "tuned", 0, *changes, **options)
    said = capsys.readouterr().err
    assert "main.conditions.appearance: loaded" in said
    assert "main.conditions.appearance.memory: loaded" in said
    assert "main.conditions.place: starts from scratch" in said
    assert "% loaded. These don't fit, and start from scratch: down.stem.weight" in said
    model = tuned.ensemble.models["main"]
    for part in (lambda m: m.conditions["appearance"], lambda m: m.denoiser.up):
        torch.testing.assert_close(part(model).state_dict(), part(source).state_dict())
    assert tuned.metadata.started_from == "source"
    with pytest.raises(pdiff.ModelError, match=r"(?s)No part.*'ts-memcvae' and was 'patch-diff"):
        train(data, tmp_path / "other", 2, init=tmp_path / "source")


def test_a_fine_tuning_run_goes_on_without_its_first_model(folder, tmp_path):
    first = shutil.copytree(folder / "plain-2", tmp_path / "first")
    data, holdout = folder / "normal", "calibration.holdout=0.5"
    for steps in (1, 2):
        train(data, tmp_path / f"tuned-{steps}", steps, holdout, init=first)
    shutil.rmtree(first)
    extended = train(data, tmp_path / "tuned-1", 2, holdout, init=first, resume=True)
    for name in ("weights.safetensors", "model.json"):
        assert len({(tmp_path / f"tuned-{n}" / name).read_bytes() for n in (1, 2)}) == 1
    # The first model saw the footage that this one held back, so that bounds no false alarms.
    assert extended.metadata.calibration.alarms_per_hour is None
    assert train(data, tmp_path / "own", 1, holdout).metadata.calibration.alarms_per_hour


def test_the_command_line_has_all_of_it(folder, tmp_path, cli):
    out = tmp_path / "model"
    arguments = ["--data", folder / "normal", "--out", out, "--init", folder / "plain-2"]
    arguments += ["--validate", folder / "test", "--labels", folder / "labels.csv"]
    arguments += ["--protocol", "min-max", "--validate-every", 3, "--keep-every", 3]
    cli("train", RECIPE, "--size", "tiny", *arguments)
    assert [line["step"] for line in pdiff.read_log(out) if "validation/ap" in line] == [3, 4]
    assert json.loads((out / "model.json").read_text())["started_from"] == "plain-2"
    (kept,) = out.glob("kept/*")
    assert {name.split("/")[0] for name in safetensors.torch.load_file(kept)} == {"network"}


def test_a_file_that_is_only_part_of_a_run_s_state_is_refused(folder, watched, tmp_path):
    shutil.copytree(watched / "kept", tmp_path / "checkpoints")
    with pytest.raises(pdiff.ModelError, match=r"from --keep-every.*--init"):
        train(folder / "normal", tmp_path, 4, resume=True)
    optimiser = watched / "optimiser.safetensors"
    with pytest.raises(pdiff.ModelError, match="only what extending its run needs"):
        pdiff.Detector.load(optimiser)
    with pytest.raises(pdiff.ModelError, match="only what extending its run needs"):
        train(folder / "normal", tmp_path / "tuned", 2, init=optimiser)


def test_init_is_not_ignored_by_a_run_that_began_without_it(folder, tmp_path):
    out = shutil.copytree(folder / "plain-2", tmp_path / "model")
    with pytest.raises(pdiff.TrainingError, match="began without --init"):
        train(folder / "normal", out, 4, resume=True, init=folder / "plain-4")


def test_a_validation_that_fails_does_not_cost_the_run(folder, tmp_path, monkeypatch, capsys):
    test, update = shutil.copytree(folder / "test", tmp_path / "test"), Trainer.update

    def spoiling(self, step):
        if step == 1:
            (test / "van.mp4").write_bytes(b"")
        update(self, step)

    monkeypatch.setattr(Trainer, "update", spoiling)
    out = tmp_path / "model"
    train(folder / "normal", out, 2, validate=test, labels=folder / "labels.csv")
    assert "Step 2 is not validated" in capsys.readouterr().err
    assert [line["step"] for line in pdiff.read_log(out) if "validation/ap" in line] == [1]
    assert weights_in(out) == weights_in(folder / "plain-2")


@pytest.mark.parametrize("option", ["--init", "--validate"])
def test_a_mistyped_path_is_refused_before_a_camera_is_recorded(option, tmp_path, cli, monkeypatch):
    monkeypatch.setattr("pdiff.live.recorder.record_cameras", None)
    camera = ("--data", "rtsp://127.0.0.1/main", "--minutes", 10)
    with pytest.raises(pdiff.PdiffError, match="nowhere does not exist"):
        cli("train", RECIPE, *camera, "--out", tmp_path / "model", option, tmp_path / "nowhere")


def test_a_checkpoint_is_calibrated_once_for_each_way_of_scoring(folder, watched, monkeypatch):
    checkpoint = watched / "kept/step-000000004.safetensors"
    first = pdiff.Detector.load(checkpoint)
    monkeypatch.setattr("pdiff.inference.checkpoints.fit_calibration", None)
    again = pdiff.Detector.load(checkpoint)
    assert again.metadata == first.metadata
    np.testing.assert_array_equal(*(d.score(folder / "test").score for d in (first, again)))
    with pytest.raises(TypeError, match="not callable"):
        pdiff.Detector.load(checkpoint, overrides=["score.smoothing=3"])
