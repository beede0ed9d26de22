"""One process's run: its folder, its refusals, its forecast and its trackers."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import pdiff
from pdiff.model import io as folder
from pdiff.model.ensemble import Ensemble
from pdiff.training import cache, data, estimate
from pdiff.training import train as training
from pdiff.training.trainer import Trainer
from videos import numbered_frames, write_video

SLOW = {"models.pixels.conditions.slow": "slow", "train.steps": 8}
MODEL_FILES = ("model.json", "recipe.yaml", "weights.safetensors")


class Crash(Exception):
    pass


def crash(*_):
    raise Crash


def train(data, out, overrides=(), **options):
    return pdiff.train("fast", data, out, size="tiny", overrides=overrides, **options)


def model_in(out):
    return [(out / name).read_bytes() for name in MODEL_FILES]


@pytest.fixture
def slow_signal(isolated_registry, monkeypatch, tmp_path):
    """Offers the condition `slow`, and gives the file in which it counts its work."""
    pdiff.load_plugin(Path(__file__).with_name("mishaps.py"))
    monkeypatch.setenv("TALLY", str(tmp_path / "tally"))
    monkeypatch.setenv("PDIFF_CACHE", str(tmp_path / "cache"))
    return tmp_path / "tally"


@pytest.fixture
def unfinished(normal_footage, tmp_path, monkeypatch):
    """A copy of the footage, and a run on it that stopped just before calibration."""
    data, out = shutil.copytree(normal_footage, tmp_path / "data"), tmp_path / "model"
    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(Trainer, "finish", crash)
        train(data, out, ["train.checkpoint_seconds=0"])
    return data, out


def test_nothing_is_overwritten_unasked(normal_footage, tmp_path):
    train(normal_footage, tmp_path / "model")
    before = model_in(tmp_path / "model")
    with pytest.raises(pdiff.ModelError, match=r"model already exists.*--overwrite"):
        train(normal_footage, tmp_path / "model", seed=1)
    with pytest.raises(pdiff.ModelError, match="nothing to resume"):
        train(normal_footage, tmp_path / "model", resume=True)
    with pytest.raises(pdiff.ModelError, match="already exists"):
        train(normal_footage, tmp_path, resume=True)
    with pytest.raises(pdiff.PdiffError, match="is a file"):
        train(normal_footage, tmp_path / "model/model.json", overwrite=True)
    assert model_in(tmp_path / "model") == before


def test_overwrite_keeps_the_old_model_until_the_new_is_whole(
    normal_footage, tmp_path, monkeypatch
):
    train(normal_footage, tmp_path)
    before = model_in(tmp_path)
    for owner, stage in (
        (Trainer, "update"),
        (training, "fit_calibration"),
        (folder, "replacing"),
    ):
        with monkeypatch.context() as patch, pytest.raises(Crash):
            patch.setattr(owner, stage, crash)
            train(normal_footage, tmp_path, seed=1, overwrite=True)
        assert model_in(tmp_path) == before

    # A crash between two renames leaves no mixture that opens, and the run can be finished.
    rename = Path.replace
    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(
            Path, "replace", lambda a, b: (crash if b.name == "model.json" else rename)(a, b)
        )
        train(normal_footage, tmp_path, seed=1, resume=True)
    with pytest.raises(pdiff.ModelError, match="--resume"):
        pdiff.Detector.load(tmp_path)
    assert train(normal_footage, tmp_path, seed=1, resume=True).metadata.seed == 1


def test_resume_names_what_has_changed(unfinished, incident_video):
    data, out = unfinished

    def refusal(*overrides, **options):
        with pytest.raises(pdiff.TrainingError) as caught:
            train(data, out, overrides, resume=True, **options)
        return str(caught.value)

    with pytest.raises(pdiff.ModelError, match="Add --resume"):
        train(data, out)
    assert "train.batch was 4, and is now 6" in refusal("train.batch=6")
    assert "seed was 0, and is now 3" in refusal(seed=3)
    (data / "day0.mp4").rename(data / "night.mp4")
    shutil.copy(incident_video, data / "day1.mp4")
    message = refusal()
    assert all(part in message for part in ("day0 is gone", "night is new", "day1 has changed"))
    assert len(list(out.glob("checkpoints/*"))) == 2


@pytest.mark.parametrize("tail", [b"", bytes(100)], ids=["cut", "zeroed"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_serves(tail, unfinished, capsys):
    data, out = unfinished
    newest = max(out.glob("checkpoints/*"))
    newest.write_bytes(newest.read_bytes()[:-100] + tail)
    with pytest.raises(pdiff.ModelError, match=f"{newest.name} is damaged"):
        train(data, out, resume=True)
    newest.unlink()
    moved = data.rename(data.with_name("moved"))
    train(moved, out, ["train.log_every=1"], resume=True)
    assert "Resuming from step 3" in capsys.readouterr().err


def test_a_resumed_run_keeps_no_checkpoint_mapped(unfinished, monkeypatch):
    """Windows refuses to delete such a file."""
    data, out = unfinished
    mapped = []
    monkeypatch.setattr(
        Trainer, "finish", lambda _: mapped.extend(m.path for m in psutil.Process().memory_maps())
    )
    train(data, out, resume=True)
    assert mapped and not [path for path in mapped if path.startswith(str(out / "checkpoints"))]


def test_a_pass_is_sized_from_the_memory_that_other_jobs_leave(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (1000, 80_000))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 500)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 300)
    assert estimate.memory_budget(torch.device("cuda")) == 600


def test_a_pass_shrinks_if_another_job_takes_the_memory_first(
    normal_footage, tmp_path, monkeypatch
):
    forward = Ensemble.forward

    def with_room_for_three(ensemble, clips):
        if len(clips) > 3:
            raise torch.OutOfMemoryError
        return forward(ensemble, clips)

    monkeypatch.setattr(Ensemble, "forward", with_room_for_three)
    assert train(normal_footage, tmp_path, ["train.batch=8"]).metadata.steps == 4


@pytest.mark.parametrize("fault", ["missing", "unreadable", "short"])
def test_bad_footage_is_named_and_the_folder_stays_free(fault, normal_footage, tmp_path):
    bad, out = tmp_path / f"{fault}.mp4", tmp_path / "model"
    if fault == "unreadable":
        bad.write_bytes(b"not a video" * 100)
    elif fault == "short":
        write_video(bad, numbered_frames(3, 192, 128))
    with pytest.raises(pdiff.FootageError, match=re.escape(str(bad))):
        train(bad if fault == "short" else [normal_footage, bad], out)
    folder.require_vacant(out)


def test_a_long_run_says_so_before_its_cache_is_filled(
    slow_signal, normal_footage, tmp_path, monkeypatch, capsys
):
    fill = cache._fill
    monkeypatch.setattr(
        cache, "_fill", lambda s, *rest: (crash if s.name == "slow" else fill)(s, *rest)
    )
    with pytest.raises(Crash):
        train(normal_footage, tmp_path / "model", SLOW | {"train.steps": 10**10})
    warning = r"Warning: Training will take about [\d,.]+ days, after .* to fill its cache"
    assert re.search(warning, capsys.readouterr().err)
    assert not slow_signal.exists()


def test_a_long_run_says_so_before_much_footage_is_decoded(
    normal_footage, tmp_path, monkeypatch, capsys
):
    decode = data._decode
    monkeypatch.setattr(data, "_decode", lambda *given: (decode if given[3] else crash)(*given))
    monkeypatch.setattr(estimate, "_PIXELS_DECODED_QUICKLY", 1000)
    with pytest.raises(Crash):
        train(normal_footage, tmp_path, {"train.steps": None, "train.epochs": 1e9})
    said = capsys.readouterr().err
    assert "By its headers, 12 s of footage: 120 frames" in said
    assert re.search(r"Warning: Training will take about [\d,.]+ days", said)


def test_a_cache_serves_until_its_options_change(slow_signal, normal_footage, tmp_path):
    def frames_cached(name, overrides):
        slow_signal.write_text("")
        train(normal_footage, tmp_path / name, SLOW | overrides)
        return len(slow_signal.read_text())

    assert frames_cached("first", {}) == 120
    assert frames_cached("again", {}) == 0
    assert model_in(tmp_path / "again") == model_in(tmp_path / "first")
    assert frames_cached("other", {"models.pixels.conditions.slow.gain": 2}) == 120


def test_a_run_too_short_to_repay_a_cache_makes_none(slow_signal, normal_footage, tmp_path, capsys):
    train(normal_footage, tmp_path / "model", SLOW | {"train.steps": 2})
    assert not (tmp_path / "cache").exists()
    assert "cache" not in capsys.readouterr().err


def test_a_dry_run_tells_and_writes_nothing(normal_footage, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    said = cli(
        "train", "fast", "--size", "tiny", "--data", normal_footage, "--out", "m", "--dry-run"
    )
    assert pdiff.load_recipe("fast", size="tiny").to_yaml() in said
    assert re.search(r"120 frames at 64x.*\n[\d,]+ parameters, 4 steps.\nTraining will take", said)
    assert not list(tmp_path.iterdir())


def test_tensorboard_gets_losses_and_pictures_and_changes_nothing(normal_footage, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    tracked, plain = tmp_path / "tracked", tmp_path / "plain"
    train(normal_footage, tracked, ["train.trackers=[tensorboard]", "train.pictures_every=2"])
    train(normal_footage, plain)
    assert model_in(tracked)[-1] == model_in(plain)[-1]
    events = EventAccumulator(str(tracked / "trackers")).Reload()
    assert {"pixels/target", "pixels/estimate", "pixels/error"} <= set(events.Tags()["images"])
    assert [picture.step for picture in events.Images("pixels/error")] == [2, 4]
    logged = [json.loads(line)["loss"] for line in (tracked / "log.jsonl").read_text().splitlines()]
    np.testing.assert_allclose([event.value for event in events.Scalars("loss")], logged, 1e-6)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.trackers=[tensorbord]", "Did you mean 'tensorboard'"),
        ("train.trackers=[clearml]", "pip install clearml"),
        ("train.precision=fp16", "needs a GPU"),
    ],
)
def test_what_cannot_work_is_refused_before_any_work(override, message, normal_footage, tmp_path):
    with pytest.raises(pdiff.PdiffError, match=message):
        train(normal_footage, tmp_path / "model", [override], device="cpu")
    assert not list(tmp_path.iterdir())
