import json
import shutil

import numpy as np
import pytest
import torch

import pdiff
from pdiff import Detector
from pdiff.demo.scene import film, record, walkers
from pdiff.results import read_scores
from pdiff.scoring import score_videos
from pdiff.video.datasets import find_videos
from pdiff.video.reader import source_pictures


@pytest.fixture(scope="module")
def paper_model(normal_footage, tmp_path_factory):
    out = tmp_path_factory.mktemp("paper") / "model"
    pdiff.train("ma-pdm", normal_footage, out, size="tiny", overrides=["score.precision=fp32"])
    return out


@pytest.fixture(params=["fast_model", "paper_model"])
def model(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def pictures(incident_video):
    (video,) = find_videos(incident_video, split="test")
    return np.stack([picture for _, _, picture in source_pictures(video)])


def assert_same(first, second):
    assert np.nanstd(first) > 0
    np.testing.assert_allclose(first, second, atol=2e-3 * np.nanstd(first), rtol=1e-4)


@pytest.mark.parametrize("batch", [1, 7])
def test_scores_do_not_depend_on_the_batch_size(model, incident_video, batch):
    changed = Detector.load(model, overrides={"score.batch": batch})
    assert_same(
        Detector.load(model).score(incident_video).score, changed.score(incident_video).score
    )


def test_scores_do_not_depend_on_other_videos_or_the_name(
    model, incident_video, normal_footage, tmp_path
):
    detector, renamed = Detector.load(model), shutil.copy(incident_video, tmp_path / "other.mp4")
    alone = detector.score(incident_video).score
    assert score_videos(detector, find_videos([normal_footage, renamed], split="test"), tmp_path).ok
    assert_same(alone, read_scores(tmp_path / "scores.csv")["other"].score)


@pytest.mark.parametrize("batch", [1, 24])
def test_pushed_frames_score_as_an_array_does(model, pictures, batch):
    detector = Detector.load(model)
    whole, stream = detector.score(pictures, fps=10), detector.stream(10, "array", batch)
    results = [result for picture in pictures for result in stream.push(picture)] + stream.close()
    assert [result.frame for result in results] == list(range(len(pictures)))
    assert_same(whole.score, np.array([result.score for result in results], float))
    assert [(e.start, e.end) for e in stream.events] == [(e.start, e.end) for e in whole.events]


def test_patches_that_do_not_overlap_score_the_same_when_sampled_apart(paper_model, pictures):
    apart = Detector.load(paper_model, overrides=["models.main.merge=errors"])
    expected = Detector.load(paper_model).score(pictures[:12]).score
    np.testing.assert_allclose(apart.score(pictures[:12]).score, expected, rtol=1e-4)


def test_only_frames_with_no_history_lack_a_score(model, incident_video):
    detector = Detector.load(model)
    missing = np.flatnonzero(np.isnan(detector.score(incident_video).score))
    assert missing.tolist() == list(range(detector.recipe.footage.history))


def test_fast_looks_less_than_a_second_ahead(fast_model, pictures):
    detector = Detector.load(fast_model)
    whole, cut = (detector.score(part, fps=10).score for part in (pictures, pictures[:45]))
    assert_same(whole[: 45 - 9], cut[: 45 - 9])
    assert abs(whole[36:45] - cut[36:]).max() > 0.01


def test_frames_between_working_frames_repeat_the_earlier_score(fast_model):
    score = Detector.load(fast_model).score(list(film(walkers(3, 1), 3, 30)), fps=30).score
    thirds = score[30:].reshape(-1, 3)
    assert (thirds == thirds[:, :1]).all()
    assert len(set(thirds[:, 0])) == len(thirds)


def test_the_van_is_one_event_with_a_box_on_it(fast_model, incident_video):
    (event,) = Detector.load(fast_model).score(incident_video).events
    assert (event.start, event.end) == pytest.approx((4, 6), abs=1)
    left, top, right, bottom = event.box
    assert left - 22 < 70 * (event.peak_frame / 10 - 4) < right + 22
    assert top - 13 < 90 < bottom + 13


def test_a_clip_shorter_than_the_history_is_named_and_the_rest_is_scored(
    fast_model, incident_video, tmp_path, capsys
):
    short, detector = record(tmp_path / "blink.mp4", film([], 0.3)), Detector.load(fast_model)
    with pytest.raises(pdiff.FootageError, match=r"blink\.mp4 is too short"):
        detector.score(short)
    outcome = score_videos(detector, find_videos([short, incident_video], split="test"), tmp_path)
    assert (outcome.failed, len(outcome.events)) == (["blink"], 1)
    assert "blink.mp4 is too short" in capsys.readouterr().err


@pytest.mark.parametrize(
    "change",
    ["train.steps=5", "footage.size=128", "models.motion.conditions.position.columns=true"],
)
def test_a_change_that_needs_training_is_refused(fast_model, change):
    with pytest.raises(pdiff.RecipeError, match="Train again"):
        Detector.load(fast_model, overrides=[change])


def test_an_array_needs_its_frame_rate(fast_model, pictures):
    with pytest.raises(pdiff.FootageError, match="fps"):
        Detector.load(fast_model).score(pictures)


def test_the_tuned_path_ranks_frames_as_the_plain_one_does(paper_model, incident_video):
    plain, tuned = (Detector.load(paper_model, plain=flag) for flag in (True, False))
    assert_same(plain.score(incident_video).score, tuned.score(incident_video).score)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("weights.safetensors", "junk", "weights.safetensors is damaged"),
        ("model.json", "{", "model.json is damaged"),
        ("model.json", json.dumps({"format": 99}), "format 99.*Upgrade pdiff"),
    ],
)
def test_a_model_that_cannot_be_opened_says_why(paper_model, tmp_path, name, content, message):
    (shutil.copytree(paper_model, tmp_path / "model") / name).write_text(content)
    with pytest.raises(pdiff.ModelError, match=message):
        Detector.load(tmp_path / "model")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_gives_the_scores_of_a_cpu(model, pictures):
    cpu, gpu = (Detector.load(model, device=d).score(pictures, 10).score for d in ("cpu", "cuda"))
    np.testing.assert_allclose(gpu, cpu, atol=0.05 * np.nanstd(cpu))


@pytest.mark.slow
def test_a_compiled_model_gives_the_same_scores(paper_model, pictures):
    eager, compiled = (
        Detector.load(paper_model, overrides={"score.compile": flag}).score(pictures[:16]).score
        for flag in (False, True)
    )
    assert_same(eager, compiled)
