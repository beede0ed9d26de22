"""Every shipped recipe, found by looking."""

from types import SimpleNamespace

import numpy as np
import pytest

import pdiff
from papers.helpers import shipped_network
from pdiff.demo.scene import film, record, walkers
from pdiff.model import upgrade
from pdiff.recipes import shipped_recipes
from pdiff.training.data import Split, calibration_runs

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
    rows = [name for name in PAPERS if name not in ("ma-pdm/ped2", "ma-pdm/v1")]
    recipes = [shipped_network(name, size=size).recipe for name in rows]
    assert len({r.model_dump_json(exclude={"description"}) for r in recipes}) == len(rows)


@pytest.mark.parametrize(
    ("name", "size"), [("ma-pdm/no-motion", "reduced"), ("ts-memcvae/no-flow", "full")]
)
def test_a_row_as_version_0_1_had_it_is_kept_for_resuming(name, size):
    earlier = pdiff.load_recipe(name, size=size, replacing=upgrade.RECIPES)
    options = earlier.models["main"].options
    if name.startswith("ma-pdm"):
        assert (options.target.component.name, earlier.train.steps) == ("next-frame", 1250)
    else:
        assert (options.cvae_widths, options.kl_weight) == (None, 1)


def test_a_slow_model_is_calibrated_on_excerpts_from_all_over_the_footage():
    store = SimpleNamespace(cameras=np.zeros(1000, int), rows={"activity": np.arange(1000.0)})
    split = Split([range(800), range(800, 1000)], [])
    runs = sorted((run for run, _ in calibration_runs(split, store, 100, 20)), key=min)
    assert runs == [range(start, start + 20) for start in (100, 300, 500, 700, 900)]
    assert calibration_runs(split, store, 100) == [(range(800, 900), False)]
