"""`pdiff inspect` shows what scoring really computed."""

import numpy as np
import pytest
import torch

import pdiff
from pdiff.demo.scene import Actor, film, record, walkers
from pdiff.inference.runtime import Runtime

VAN = Actor(1, x=0, y=90, speed=70, size=(44, 26), colour=(200, 30, 30), is_person=False)
EXACT = ["inference.precision=fp32"]


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    path = tmp_path_factory.mktemp("inspect") / "van $x$.mp4"
    return record(path, film([*walkers(4, 9), VAN], 4, fps=20), fps=20)


@pytest.fixture(scope="module")
def models(normal_footage, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for recipe in ("fast", "ma-pdm", "ts-memcvae"):
        data = normal_footage / "day0.mp4"
        pdiff.train(recipe, data, folder / recipe, size="tiny", overrides=EXACT)
    return folder


@pytest.mark.parametrize("recipe", ["fast", "ma-pdm", "ts-memcvae"])
def test_the_score_is_that_of_the_whole_video_and_the_detector_is_unchanged(recipe, models, video):
    detector = pdiff.Detector.load(models / recipe)
    scores = detector.score(video).score
    for frame in (41, 79):
        inspection = pdiff.inspect(detector, video, frame)
        assert inspection.score == pytest.approx(scores[frame], rel=1e-3, abs=1e-5)
        assert sum(inspection.terms.values()) == pytest.approx(inspection.score)
    assert inspection.frame == (78 if recipe == "fast" else 79)
    assert inspection._repr_png_().startswith(b"\x89PNG")
    assert not any(part.is_inspected for part in detector.ensemble.parts(pdiff.Part))


def test_the_arrays_agree_with_each_other_and_only_that_frame_is_run(models, video, monkeypatch):
    errors, clips = Runtime.errors, []
    monkeypatch.setattr(Runtime, "errors", lambda *a: clips.extend(a[2]) or errors(*a))
    inspection = pdiff.inspect(models / "ma-pdm", video, 50)
    arrays = inspection.arrays
    assert clips == [50] and arrays["frame_numbers"].tolist() == [*range(44, 51)]

    def same(found, expected):
        np.testing.assert_allclose(found, expected, atol=1e-4)

    frames = arrays["frames"] / 255
    same(arrays["main.target"], frames[-1])
    differences = 2 * np.diff(frames[:-1], axis=0).reshape(15, 32, 32)
    same(arrays["main.conditions.motion.channels"], differences)
    same(arrays["main.errors.error"], np.square(arrays["main.estimate"] - frames[-1]).mean(0))
    same(arrays["main.errors.error"].mean(), inspection.score)
    assert arrays["main.errors.appearance"].any()  # Though its weight in the score is 0.
    assert arrays["main.steps.level"].tolist() == [800, 600, 400, 200, 0]
    same(arrays["main.steps.estimate"][-1], arrays["main.estimate"])
    weights = arrays["main.conditions.appearance.memory.weights"]
    assert weights.shape == (len(arrays["main.corners"]), 64, 4, 4) and weights.std() > 0
    same(weights.sum(1), 1)


def test_the_command_writes_arrays_and_a_labelled_figure(models, video, cli, tmp_path):
    model = models / "ma-pdm"
    said = cli("inspect", model, video, "--frame", 50, "--out", tmp_path)
    assert "main.steps.estimate" in said
    inspection = pdiff.inspect(model, video, 50)
    with np.load(tmp_path / "arrays.npz") as saved:
        np.testing.assert_array_equal(saved["main.estimate"], inspection.arrays["main.estimate"])
    assert b"/Type3" not in (tmp_path / "figure.pdf").read_bytes()
    titles = [axes.get_title() for axes in inspection.figure(["main.e*", "main.target"]).axes]
    labels = ["estimate", "error map: error", "error map: appearance", "target"]
    assert titles == [f"main\n{label}" for label in labels]
    with pytest.raises(pdiff.PdiffError, match=r"Did you mean 'main\.estimate'"):
        inspection.figure(["main.estimat"])
    (tmp_path / "figure.png").write_text("Mine.")
    with pytest.raises(pdiff.PdiffError, match="not as pdiff wrote it"):
        cli("inspect", model, video, "--frame", 51, "--out", tmp_path)


@pytest.mark.parametrize(("frame", "message"), [(5, "lacks the 6"), (80, "has 80 frames")])
def test_a_frame_with_no_score_is_refused(frame, message, models, video):
    with pytest.raises(pdiff.FootageError, match=message):
        pdiff.inspect(models / "ma-pdm", video, frame)


def test_a_model_with_state_sees_every_frame_and_can_record(video, tmp_path, isolated_registry):
    @pdiff.register
    class Counter(pdiff.Model):
        def initial_state(self):
            return []

        def errors(self, clips, wanted):
            error = clips.frames()[:, -1, 0].abs()
            for row, seen in zip(error, clips.states(self), strict=True):
                seen.append(None)
                row.fill_(len(seen))
            self.record("mine", error[0] / 2)
            return {"error": error}

    changes = {"models.main": "counter", "footage.history": 1}
    detector = pdiff.train("frame-difference", video, tmp_path, size="tiny", overrides=changes)
    inspection = pdiff.inspect(detector, video, 30)
    assert inspection.arrays["main.mine"].max() == 15
    assert "main\nmine" in [axes.get_title() for axes in inspection.figure().axes]


def test_earlier_frames_go_in_batches_and_a_slow_signal_still_shows(
    video, tmp_path, isolated_registry
):
    sizes = []

    @pdiff.register
    class Slow(pdiff.Condition):
        fps = 0.5

        def prepare(self, window):
            self.record("time", torch.tensor(window.times))
            return window.frames[:, -1]

    @pdiff.register
    class Steady(pdiff.Condition):
        fps = 100

        def prepare(self, window):
            sizes.append(len(window.times))
            return window.frames[:, -1]

    changes = {"models.pixels.conditions": {"slow": "slow", "steady": "steady"}}
    detector = pdiff.train("fast", video, tmp_path, size="tiny", overrides=changes)
    sizes.clear()
    arrays = pdiff.inspect(detector, video, 78).arrays
    assert arrays["pixels.conditions.slow.time"].tolist() == [2] and max(sizes) > 10
