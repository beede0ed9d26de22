"""The file that docs/extending.md builds: state, a shared backbone, a fusion and a scene."""

import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import pdiff
from pdiff.core.registry import registry
from pdiff.demo.scene import Actor, film, record, walkers
from pdiff.testing import check

UNTRAINED = {"type": "backbone", "pretrained": False}
BRIEF = {
    "models.look.target.source": UNTRAINED,
    "models.look.conditions.before.source": UNTRAINED,
    "train.steps": 10,
    "inference.precision": "fp32",
}
VAN = Actor(1, x=0, y=90, speed=70, size=(44, 26), colour=(200, 30, 30), is_person=False)


def by_night(frames):
    return [frame // 4 for frame in frames]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("extending")
    page = (Path(__file__).parents[2] / "docs/extending.md").read_text(encoding="utf-8")
    for name, code in re.findall(r'(?s)```\w+ title="(.+?)"\n(.*?)```', page):
        with (folder / name).open("a") as file:
            file.write(code)
    registry.cache_clear()
    pdiff.load_plugin(folder / "adaptive.py")
    record(folder / "normal/day.mp4", film(walkers(4, 0), 4))
    record(folder / "normal/night.mp4", by_night(film(walkers(4, 1), 4)))
    yield folder
    registry.cache_clear()


@pytest.fixture(scope="module")
def detector(folder):
    recipe = folder / "adaptive.yaml"
    return pdiff.train(recipe, folder / "normal", folder / "model", overrides=BRIEF)


def component(name):
    return next(e.component for e in registry().entries if e.component.name == name)


def scores_of(results):
    return np.array([result.score for result in results], float)


@pytest.mark.parametrize("name", ["subtraction", "agreement", "day-and-night"])
def test_each_keeps_its_contract(folder, name):
    check(component(name))


def test_the_backbone_keeps_its_contract(folder):
    setup = pdiff.Setup(channels=1, height=48, width=64, history=2, patch=16)
    check(component("backbone-target"), {"source": UNTRAINED}, setup=setup)


def test_a_backbone_that_serves_two_parts_runs_once_at_its_own_size_and_rate(detector, folder):
    (backbone,) = detector.ensemble.parts(pdiff.Extractor)
    seen = []
    with backbone.register_forward_pre_hook(lambda _, given: seen.extend(given[0])):
        detector.score(list(film(walkers(4, 2), 4)), fps=10)
    assert [tuple(frame.shape) for frame in seen] == [(3, 126, 224)] * 20
    assert backbone.shape == (384, 9, 16)
    weights = safetensors.torch.load_file(folder / "model/weights.safetensors")
    assert sum(name.endswith("pos_embed") for name in weights) == 1


def test_the_backbone_takes_part_in_mixed_precision(detector, folder):
    halved = pdiff.Detector.load(folder / "model", overrides=["inference.precision=bf16"])
    (backbone,) = halved.ensemble.parts(pdiff.Extractor)
    layer = next(m for m in backbone.modules() if isinstance(m, torch.nn.Linear))
    types = set()
    layer.register_forward_hook(lambda *given: types.add(given[2].dtype))
    halved.score(list(film([], 0.3)), fps=10)
    assert types == {torch.bfloat16}


def test_two_streams_in_one_batch_give_what_each_gives_alone(detector):
    day, night = list(film([*walkers(3, 2), VAN], 3)), by_night(film(walkers(3, 3), 3))
    streams = [detector.stream(fps=10), detector.stream(fps=10)]
    results, batches = [[], []], []
    denoiser = detector.ensemble.models["look"].denoiser
    with denoiser.register_forward_pre_hook(lambda _, given: batches.append(len(given[0]))):
        for pictures in zip(day, night, strict=True):
            pushed = detector.push(dict(zip(streams, pictures, strict=True)))
            for own, stream in zip(results, streams, strict=True):
                own += pushed[stream]
    assert set(batches) == {2 * 9 * 16}

    for pictures, stream, own, camera in zip((day, night), streams, results, (0, 1), strict=True):
        alone = detector.score(pictures, fps=10)
        np.testing.assert_allclose(scores_of(own + stream.close()), alone.score, rtol=1e-4)
        assert [(e.start, e.end) for e in stream.events] == [(e.start, e.end) for e in alone.events]
        assert {result.camera for result in own} == {camera}
    assert {event.description for event in streams[0].events} == {"Every model finds it unusual."}


def test_the_running_background_takes_in_what_stays(detector):
    parked = Actor(0.5, x=128, y=90, speed=0, size=(44, 26), colour=(200, 30, 30), is_person=False)
    score = detector.score(list(film([parked], 9)), fps=10).score
    assert score[7] > 3 * max(score[3], score[-1])


@pytest.mark.slow
def test_the_backbone_is_exported(detector, folder):
    errors = pdiff.export(folder / "model", folder / "export")
    assert set(errors) == {"look.backbone", "look.mlp"}
    pictures = list(film([VAN], 2))
    exported = pdiff.Detector.load(folder / "export")
    (backbone,) = exported.ensemble.parts(pdiff.Extractor)
    backbone.network = None
    expected = detector.score(pictures, fps=10).score
    np.testing.assert_allclose(exported.score(pictures, fps=10).score, expected, rtol=1e-3)


@pytest.mark.slow
def test_it_trains_as_printed_with_the_pretrained_weights(folder, cli, monkeypatch):
    monkeypatch.chdir(folder)
    cli("train", "adaptive.yaml", "--plugin", "adaptive.py", "--data", "normal", "--out", "whole")
    scores = pdiff.Detector.load("whole").score(list(film([*walkers(3, 2), VAN], 3)), fps=10)
    assert [event.start for event in scores.events] == [pytest.approx(1, abs=0.3)]
