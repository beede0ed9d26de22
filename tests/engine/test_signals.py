"""Whole-frame stages: state, rates, strides, sharing, and errors in a plugin's own code."""

import numpy as np
import pytest
import torch

import pdiff
from pdiff.demo.scene import film, walkers
from pdiff.model.ensemble import Ensemble, preprocessing_for
from pdiff.testing import ContractError, check
from pdiff.training.prepare import prepare

PLUGIN = """
import torch
import pdiff

CALLS = []


class Counter(pdiff.Target):
    '''How many frames its stream has shown.'''

    def initial_state(self):
        return [0]

    def prepare(self, window):
        counts = window.state[0] + torch.arange(len(window.times))
        window.state[0] += len(counts)
        return counts.float().view(-1, 1, 1, 1).expand(-1, 1, 4, 4)


class Stamp(pdiff.Target):
    '''The time at which it last ran.'''

    fps = 2

    def prepare(self, window):
        return torch.tensor(window.times).float().view(-1, 1, 1, 1).expand(-1, 1, 4, 4)


class Shown(pdiff.Model):
    '''Its target's value is its error.'''

    class Options(pdiff.Options):
        target: pdiff.Choice[pdiff.Target] = pdiff.choose("counter")

    def __init__(self, options, setup):
        super().__init__(options, setup)
        self.target = options.target.build(setup)

    def errors(self, clips, wanted):
        return {"error": self.target.observe(clips).mean((1, 2, 3))}


class Logged(pdiff.Target):
    def prepare(self, window):
        CALLS.extend(window.times)
        return window.frames[:, -1]


class Coarse(pdiff.Target):
    '''Its stride of 14 doesn't divide the frame.'''

    def prepare(self, window):
        return torch.nn.functional.avg_pool2d(window.frames[:, -1], 14)


class CoarseHistory(pdiff.Condition):
    prepare = Coarse.prepare


class Huge(pdiff.Target):
    def prepare(self, window):
        return window.frames[:, -1].repeat(1, 1, 2, 2)


class Typo(pdiff.Condition):
    def prepare(self, window):
        return window.frame[:, -1]


class Normalised(pdiff.Condition):
    cached = True

    def __init__(self, options, setup):
        super().__init__(options, setup)
        self.norm = torch.nn.BatchNorm2d(setup.channels).requires_grad_(False)

    def prepare(self, window):
        return self.norm(window.frames[:, -1])


class Forgetful(pdiff.Extractor):
    '''Keeps its background in itself, where every stream shares it.'''

    background = 0

    def prepare(self, window):
        self.background = window.frames[-1, -1] + self.background
        return window.frames[:, -1] - self.background


class Hasty(pdiff.Extractor):
    '''Updates its state once a batch, and not once a frame.'''

    def initial_state(self):
        return {}

    def prepare(self, window):
        background = window.state.get("background", window.frames[0, -1])
        window.state["background"] = window.frames[-1, -1]
        return window.frames[:, -1] - background


class Muddled(pdiff.Model):
    '''Gives every clip the first one's state.'''

    def initial_state(self):
        return {}

    def errors(self, clips, wanted):
        state, frames = clips.states(self)[0], clips.frames()[:, -1]
        return {"error": (frames - state.setdefault("first", frames[0])).abs().mean(1)}


class Peeking(pdiff.PostProcessor):
    def pool(self, errors, watched):
        return errors.with_values({"a": pdiff.to_grid(errors.maps["main.error"], (4, 4), watched)})

    def fuse(self, scaled):
        maps = scaled.maps["a"].roll(-1, 0)
        return pdiff.Fused(maps.amax((1, 2))[:, None], maps)


class Unmasked(Peeking):
    def pool(self, errors, watched):
        return super().pool(errors, None)


class Lost(pdiff.Scene):
    def estimate(self, camera, segments):
        pass

    def locate(self, pixels, times, state):
        return pdiff.Views(pixels, [7] * len(pixels))
"""


@pytest.fixture(autouse=True)
def plugin(isolated_registry, tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN)
    pdiff.load_plugin(tmp_path / "mine.py")
    return {entry.component.name: entry.component for entry in isolated_registry.entries}


def showing(target, **changes):
    base = {"footage": {"fps": 10, "size": 32, "history": 3}, "score.terms.main.window": None}
    model = {"models.main": {"type": "shown", "target": target}}
    return pdiff.load_recipe("frame-difference", base | model | changes)


def built(changes):
    recipe = pdiff.load_recipe("ma-pdm", changes, "tiny")
    return Ensemble(recipe, preprocessing_for(recipe.footage))


@pytest.mark.parametrize("batch", [1, 4, 16])
@pytest.mark.parametrize(
    ("target", "expected"), [("counter", np.arange(3, 20)), ("stamp", np.arange(3, 20) // 5 / 2)]
)
def test_state_and_rate_hold_in_any_batch(normal_footage, tmp_path, target, expected, batch):
    recipe = showing(target, **{"inference.batch": batch})
    detector = pdiff.train(recipe, normal_footage, tmp_path / "model")
    for _ in range(2):
        assert detector.score(list(film([], 2)), fps=10).score[3:] == pytest.approx(expected)


def test_state_outlives_a_gap(normal_footage, tmp_path):
    stream = pdiff.train(showing("counter"), normal_footage, tmp_path / "model").stream()
    results = []
    for index, picture in enumerate(film([], 2)):
        results += stream.push(picture, index / 10 + (100 if index >= 10 else 0))
    scores = [result.score for result in results + stream.close()]
    assert scores[8:] == [8, 9, None, None, None, *range(13, 20)]


@pytest.mark.parametrize("target", ["counter", "stamp"])
def test_training_clips_get_the_values_that_a_stream_would(normal_footage, tmp_path, target):
    videos = {
        video: video.fingerprint() for video in pdiff.find_videos(normal_footage, split="train")
    }
    prepared = prepare(showing(target), videos, 0, tmp_path / "store", torch.device("cpu"))
    clips = prepared.source.sample(32)
    numbers = (clips.times * 10).round()
    found = prepared.ensemble.models["main"].errors(clips, ["error"])["error"]
    assert len(set(numbers)) > 10
    assert found.tolist() == pytest.approx(numbers if target == "counter" else numbers // 5 / 2)


def test_equal_stages_run_once_and_so_does_calibration(normal_footage, tmp_path, plugin):
    calls = plugin["logged"].prepare.__globals__["CALLS"]
    twin = {"models.twin": {"type": "shown", "target": "logged"}, "score.terms.twin.scale": "range"}
    pdiff.train(showing("logged", **twin), normal_footage, tmp_path / "model")
    calls.clear()
    pdiff.calibrate(tmp_path / "model", normal_footage / "day0.mp4", afresh=True)
    assert [time for time in calls if time] == pytest.approx(np.arange(3, 40) / 10)


def test_a_stride_that_does_not_divide_the_frame_works(normal_footage, tmp_path):
    model = {
        "patch": 32,
        "target": "coarse",
        "conditions": {"appearance": None, "past": "coarse-history"},
        "denoiser": "mlp",
    }
    changes = {"footage.size": 96, "models.main": model, "score.terms.reconstruction": None}
    detector = pdiff.train("ma-pdm", normal_footage, tmp_path / "m", size="tiny", overrides=changes)
    assert detector.ensemble.models["main"].target.shape == (3, 6, 6)
    assert np.isfinite(detector.score(list(film(walkers(1, 0), 1))).score[6:]).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"models.main.target": "huge"}, "64x64, which is larger than the 32x32 frame"),
        ({"models.main.train_cropper": "motion-gated"}, "'motion-gated' is for scoring"),
        ({"models.main.score_cropper": "motion-weighted"}, "'motion-weighted' is for training"),
        ({"score.terms.prediction": {"transform": "log", "scale": "peak"}}, "counts from zero"),
    ],
)
def test_parts_that_cannot_work_are_refused_when_built(changes, message):
    with pytest.raises(pdiff.RecipeError, match=message):
        built(changes)


def test_a_typo_in_prepare_is_reported_with_its_line():
    line = PLUGIN.splitlines().index("        return window.frame[:, -1]") + 1
    message = rf"'typo' from mine\.py .* no attribute 'frame' \(.*mine\.py, line {line}\)"
    with pytest.raises(pdiff.PluginError, match=message):
        built({"models.main.conditions.extra": "typo"})


@pytest.mark.parametrize("steps", [1, 30])
def test_prepare_never_changes_batch_statistics(normal_footage, tmp_path, steps):
    changes = {"models.main.conditions.extra": "normalised", "train.steps": steps}
    detector = pdiff.train("ma-pdm", normal_footage, tmp_path / "m", size="tiny", overrides=changes)
    norm = detector.ensemble.models["main"].conditions["extra"].norm
    assert (norm.running_mean.tolist(), norm.running_var.tolist()) == ([0] * 3, [1] * 3)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("forgetful", "another result when run again"),
        ("hasty", "for a clip alone than in a batch"),
        ("muddled", "for a stream alone than in a batch with another"),
        ("peeking", "looks further ahead"),
        ("unmasked", "not `watched`"),
        ("lost", "a camera that doesn't exist"),
    ],
)
def test_the_contracts_catch(plugin, name, message):
    with pytest.raises(ContractError, match=message):
        check(plugin[name])


def test_a_typo_in_a_property_is_not_hidden():
    class Careless(pdiff.Model):
        maps = property(lambda self: self.setup.hieght)
        errors = None

    with pytest.raises(AttributeError, match="hieght"):
        Careless(None, pdiff.Setup(1, 32, 32, 1)).maps  # noqa: B018
