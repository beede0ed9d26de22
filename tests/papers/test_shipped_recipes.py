"""Every shipped recipe, found by looking."""

import numpy as np
import pytest

import pdiff
from papers.helpers import shipped_network
from pdiff.demo.scene import film, record, walkers
from pdiff.recipes import shipped_recipes

RECIPES = list(shipped_recipes())
PAPERS = [name for name in RECIPES if name.startswith(("ma-pdm", "ts-memcvae"))]


@pytest.fixture(scope="module")
def short_video(tmp_path_factory):
    return record(tmp_path_factory.mktemp("short") / "walk.mp4", film(walkers(3, seed=1), 3))


@pytest.mark.parametrize("name", RECIPES)
def test_it_trains_saves_loads_and_scores(name, short_video, tmp_path):
    pdiff.load_recipe(name)
    changes = {"train.precision": "fp32", "score.precision": "fp32", "train.steps": 2}
    pdiff.train(name, short_video, tmp_path / "model", size="tiny", overrides=changes)
    detector = pdiff.Detector.load(tmp_path / "model")
    scores = detector.score(short_video).score[detector.recipe.footage.history :]
    assert np.isfinite(scores).all() and scores.std() > 0


@pytest.mark.parametrize("size", [pytest.param("full", marks=pytest.mark.slow), "reduced"])
def test_the_papers_rows_build_and_all_differ(size):
    rows = [name for name in PAPERS if name != "ma-pdm/ped2"]
    recipes = [shipped_network(name, size=size).recipe for name in rows]
    assert len({r.model_dump_json(exclude={"description"}) for r in recipes}) == len(rows)
