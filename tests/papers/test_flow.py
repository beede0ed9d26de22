"""Flow conditions, and the untrained baselines."""

import shutil
import traceback

import av
import numpy as np
import pytest
import torch

import pdiff
from papers.helpers import build, clips_of, shipped_network, texture
from pdiff_plugins.flow import DISFlow
from videos import write_video


def median_flow(condition, before, after):
    pair = (
        pdiff.to_float(torch.from_numpy(f.copy()).permute(2, 0, 1)[None]) for f in (before, after)
    )
    return condition.flow(*pair)[0].flatten(1).median(1).values.tolist()


def raft(size=128, **options):
    return build(pdiff.Condition, {"type": "raft-flow", "variant": "small", **options}, size=size)


@pytest.fixture
def raft_file(test_data):
    return test_data / "raft/raft_small.safetensors"


def test_dis_recovers_a_known_shift():
    dis = build(pdiff.Condition, "dis-flow", size=64)
    assert median_flow(dis, texture(64), texture(64, (3, -2))) == pytest.approx([3, -2], abs=0.15)


@pytest.mark.slow
@pytest.mark.parametrize(("height", "width", "channels"), [(240, 360, 3), (100, 150, 1)])
def test_raft_recovers_a_known_shift_at_any_size(test_data, raft_file, height, width, channels):
    with av.open(str(test_data / "ped2/train/Train001.mp4")) as video:
        frame = next(video.decode(video=0)).to_ndarray(format="rgb24")[-height:, :width, :channels]
    condition = raft(weights=str(raft_file))
    condition.fit([])
    flow = median_flow(condition, frame, np.roll(frame, (3, -2), axis=(1, 0)))
    assert flow == pytest.approx([3, -2], abs=0.15)


@pytest.mark.slow
def test_raft_is_frozen_and_travels_with_the_model(raft_file, tmp_path):
    from safetensors.torch import load_file

    video = write_video(tmp_path / "v.mp4", [texture(32, (i, 0)) for i in range(9)])
    copy = shutil.copy(raft_file, tmp_path)
    motion = {"type": "raft-flow", "variant": "small", "weights": copy, "iterations": 2}
    changes = {"models.main.conditions.motion": motion}
    trained = pdiff.train("ma-pdm/raft", video, tmp_path / "m", size="tiny", overrides=changes)
    (tmp_path / raft_file.name).unlink()
    opened = pdiff.Detector.load(tmp_path / "m")
    saved = opened.ensemble.models["main"].conditions["motion"].raft.network.state_dict()
    assert all(torch.equal(saved[name], tensor) for name, tensor in load_file(raft_file).items())
    assert opened.score(video).score[-1] == trained.score(video).score[-1] > 0


@pytest.mark.parametrize("variant", ["small", "large"])
def test_raft_asks_torchvision_for_its_default_weights(variant, monkeypatch):
    condition, asked = raft(variant=variant), []
    published = {n: torch.ones_like(v) for n, v in condition.raft.network.state_dict().items()}
    monkeypatch.setattr(
        "torchvision.models._api.load_state_dict_from_url",
        lambda url, **_: asked.append(url) or published,
    )
    condition.fit([])
    assert f"raft_{variant}" in asked[0] and all((p == 1).all() for p in condition.parameters())


def test_raft_never_runs_on_random_weights(tmp_path, monkeypatch):
    def offline(*_, **__):
        raise OSError("no route")

    monkeypatch.setattr("torchvision.models._api.load_state_dict_from_url", offline)
    (tmp_path / "text.pth").write_text("weights")
    torch.save({"other": torch.ones(1)}, tmp_path / "other.pth")
    for file, message in [
        (None, "could not be downloaded: no route.*'weights'"),
        ("missing.pth", "missing.pth, do not exist"),
        ("text.pth", "text.pth is not"),
        ("other.pth", "not those of raft_small"),
    ]:
        condition = raft(weights=file and str(tmp_path / file))
        with pytest.raises(pdiff.ModelError, match=message):
            condition.fit([])
        with pytest.raises(pdiff.ModelError, match="no weights"):
            median_flow(condition, texture(128), texture(128))


@pytest.mark.slow
def test_training_works_out_each_pair_s_flow_once(tmp_path, monkeypatch):
    pairs, flow = [], DISFlow.flow
    monkeypatch.setenv("PDIFF_CACHE", str(tmp_path / "cache"))

    def counted(condition, before, after):
        is_timing_trial = any(frame.name == "_trial" for frame in traceback.extract_stack())
        pairs.append(0 if is_timing_trial else len(before))
        return flow(condition, before, after)

    monkeypatch.setattr(DISFlow, "flow", counted)

    def pairs_in_training(seed=0, **changes):
        video = write_video(tmp_path / "v.mp4", [texture(32, (i, 0), seed) for i in range(100)])
        changes = {"train.steps": 8, "models.main.flow": changes}
        pairs.clear()
        pdiff.train(
            "ts-memcvae", video, tmp_path / "m", size="tiny", overrides=changes, overwrite=True
        )
        return sum(pairs)

    # Calibration scores a few frames as any footage is scored, which is the same on every run.
    first, again = pairs_in_training(), pairs_in_training()
    assert first - again == 99 and again < 8 * 4 * 3
    assert pairs_in_training(stride=4) == pairs_in_training(seed=1) == first


def test_the_baselines_measure_change_and_speed():
    frames = np.stack([texture(64), texture(64, (3, -4))])

    def error(recipe):
        ensemble = shipped_network(recipe, {"footage.size": 64})
        assert ensemble.parameter_count() == 0
        return ensemble.models["main"].errors(clips_of(ensemble, frames), ["error"])["error"][0]

    expected = np.mean((frames[1] / 255 - frames[0] / 255) ** 2, axis=-1)
    assert np.allclose(error("frame-difference"), expected, atol=1e-6)
    assert error("flow-speed").median().item() == pytest.approx(5, abs=0.2)
    with pytest.raises(pdiff.RecipeError, match="not a flow condition"):
        shipped_network("flow-speed", {"models.main.flow": "raw-frames"})
