"""Every released format must go on opening. Never remake these files: add the next format's."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import pdiff

SAVED = Path(__file__).parent / "saved"


def named(model):
    return f"{model.parent.name}/{model.name}"


@pytest.mark.parametrize(
    "model", sorted(metadata.parent for metadata in SAVED.glob("*/*/model.json")), ids=named
)
def test_a_saved_model_gives_the_scores_that_it_gave(model):
    detector = pdiff.Detector.load(model, device="cpu", overrides=["score.precision=fp32"])
    expected = np.array(json.loads(model.with_suffix(".json").read_text()), float)
    scores = detector.score(model.parent / "clip.mp4").score
    np.testing.assert_allclose(scores, expected, atol=0.01 * np.nanstd(expected))


@pytest.mark.parametrize("run", sorted(SAVED.glob("*/unfinished")), ids=named)
def test_a_saved_checkpoint_resumes(run, tmp_path):
    out = shutil.copytree(run, tmp_path / "run")
    pdiff.train(run.parent / "ma-pdm/recipe.yaml", run.parent / "clip.mp4", out, resume=True)
    steps = [json.loads(line)["step"] for line in (out / "log.jsonl").read_text().splitlines()]
    assert steps == [4]


def test_a_run_of_a_recipe_that_has_changed_since_resumes_with_the_same_command(cli, tmp_path):
    out = shutil.copytree(SAVED / "format-1/unfinished-fast", tmp_path / "run")
    narrow = ["models.pixels.denoiser.widths=[4, 4]"]
    narrow += [f"models.{name}.denoiser.width=4" for name in ("motion", "scene", "stays")]
    sets = [word for change in narrow for word in ("--set", change)]
    clip = SAVED / "format-1/clip.mp4"
    cli("train", "fast", "--size", "tiny", *sets, "--data", clip, "--out", out, "--resume")
    assert [json.loads(line)["step"] for line in (out / "log.jsonl").read_text().splitlines()] == [
        4
    ]
    expected = np.array(json.loads((SAVED / "format-1/unfinished-fast.json").read_text()), float)
    scores = pdiff.Detector.load(out).score(clip).score
    np.testing.assert_allclose(scores, expected, atol=0.01 * np.nanstd(expected))
