"""Awkward footage through a trained model."""

import json

import numpy as np
import pytest

from commands import run_pdiff
from pdiff import Detector
from pdiff.demo.scene import Actor, film, record, walkers
from pdiff.results import read_scores
from videos import write_video

pytestmark = pytest.mark.slow

VAN = Actor(4, x=0, y=90, speed=70, size=(44, 26), colour=(200, 30, 30), is_person=False, leaves=6)
SCENE = [*walkers(10, seed=9), VAN]


@pytest.mark.parametrize("fps", [12.5, 25, 30])
def test_one_scene_scores_about_the_same_at_any_frame_rate(fast_model, tmp_path, fps):
    detector = Detector.load(fast_model)
    usual, other = (
        detector.score(record(tmp_path / f"{rate}.mp4", film(SCENE, 10, rate), rate))
        for rate in (10, fps)
    )
    a, b = (np.interp(np.arange(1, 9.5, 0.1), s.time, s.score) for s in (usual, other))
    assert np.corrcoef(a, b)[0, 1] > 0.95
    assert b.max() == pytest.approx(a.max(), rel=0.25)
    expected, found = (max(s.events, key=lambda event: event.peak) for s in (usual, other))
    assert (found.start, found.end) == pytest.approx((expected.start, expected.end), abs=0.5)


def test_a_truncated_file_is_named_and_the_rest_is_still_evaluated(fast_model, tmp_path):
    data = write_video(
        tmp_path / "test/whole.mkv", film(SCENE, 10), options={"g": "10"}
    ).read_bytes()
    (tmp_path / "test/cut.mkv").write_bytes(data[: len(data) * 8 // 10])
    (tmp_path / "labels.csv").write_text("video,start,end\nwhole,4,6\ncut,4,6\n")
    arguments = ("--data", "test", "--labels", "labels.csv", "--out", "out")
    done = run_pdiff("eval", fast_model, *arguments, ok=False, cwd=tmp_path)
    assert "cut.mkv: is cut short" in done.stderr
    scores = read_scores(tmp_path / "out/scores.csv")
    assert len(scores["cut"]) == len(scores["whole"]) == 100
    assert np.isnan(scores["cut"].score[-1])
    np.testing.assert_allclose(scores["cut"].raw[:60], scores["whole"].raw[:60], atol=1e-3)
    assert json.loads((tmp_path / "out/metrics.json").read_text())["videos"] == 2
