"""The components that `fast` adds, each for what it does."""

from dataclasses import replace
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch

import pdiff
from pdiff.core.clips import TrainingRandom
from pdiff.demo.scene import HEIGHT, WIDTH
from pdiff_plugins.background import DWELL, PRESENCE, TINT

SETUP = pdiff.Setup(3, HEIGHT, WIDTH, history=1, cameras=2, patch=32)


def build(interface, **given):
    return pdiff.Choice.of(interface, given).build(SETUP)


@pytest.mark.parametrize(("shift", "elapsed"), [((0.5, 0), 1), ((3, -2), 1), ((2, 2), 2)])
def test_lucas_kanade_recovers_a_shift_for_each_working_period(shift, elapsed):
    texture = cv2.GaussianBlur(np.random.default_rng(0).normal(0, 400, (HEIGHT, WIDTH)), (0, 0), 3)
    before = np.dstack([np.clip(128 + texture, 0, 255).astype(np.uint8)] * 3)
    after = cv2.warpAffine(before, np.c_[np.eye(2), shift], (WIDTH, HEIGHT))
    pixels = torch.from_numpy(np.stack([before, after])).permute(0, 3, 1, 2)
    runs, camera = torch.tensor([[0, 1]]), torch.zeros(1).long()
    window = pdiff.Window(pixels, runs, torch.full((1, 2), elapsed), camera, pixels)
    flow = build(pdiff.Condition, type="lk-flow").prepare(window)[0]
    found = flow.flatten(1).median(1).values * elapsed
    assert found.tolist() == pytest.approx(shift, rel=0.2, abs=0.1)


def test_the_gate_keeps_only_active_patches():
    activity = torch.zeros(2, HEIGHT, WIDTH)
    activity[1, 134:, 70:80] = 1
    corners = build(pdiff.Cropper, type="motion-gated").corners(activity, 32, None)
    assert torch.stack(corners).T.tolist() == [[1, HEIGHT - 32, 64]]


def test_training_crops_favour_what_moves():
    activity = torch.zeros(1, HEIGHT, WIDTH)
    activity[0, 60:80, 100:120] = 1
    cropper = build(pdiff.Cropper, type="motion-weighted", count=400)
    corners = cropper.corners(activity, 32, TrainingRandom(0, 0, [0], activity.device))
    moving = pdiff.crop(activity[:, None], corners, 32).flatten(1).any(1)
    assert 0.7 < moving.float().mean() < 1


@pytest.mark.parametrize("columns", [True, False])
def test_position_tells_rows_and_cameras_apart_and_columns_if_asked(columns):
    position = build(pdiff.Condition, type="position", columns=columns)
    torch.nn.init.normal_(position.vectors)
    places = pdiff.Places(*torch.tensor([[0, 0, 0], [1, 0, 0], [0, 50, 0], [0, 0, 50]]).T)
    origin, *others = position(pdiff.Patches(None, None, places)).embedding
    assert [not torch.equal(origin, other) for other in others] == [True, True, columns]


def textured(seed=0):
    texture = cv2.GaussianBlur(
        np.random.default_rng(seed).normal(0, 60, (HEIGHT, WIDTH)), (0, 0), 2
    )
    return np.dstack([np.clip(128 + texture, 0, 255).astype(np.uint8)] * 3)


def with_box(picture, left=96, colour=(200, 40, 40)):
    return cv2.rectangle(picture.copy(), (left, 64), (left + 23, 87), colour, -1)


def flow_between(before, after, **options):
    pixels = torch.from_numpy(np.stack([before, after])).permute(0, 3, 1, 2)
    window = pdiff.Window(pixels, torch.tensor([[0, 1]]), torch.ones(1, 2), torch.zeros(1), pixels)
    return build(pdiff.Condition, type="lk-flow", **options).prepare(window)[0]


def test_lucas_kanade_can_follow_a_fast_thing():
    before, after = (with_box(textured(), left, (20, 20, 20)) for left in (96, 107))
    assert flow_between(before, after)[0].max() < 8
    assert 9 < flow_between(before, after, fast_things=True)[0].max() < 15


def test_lucas_kanade_can_tell_fading_light_from_movement():
    before, after = textured(), (textured() * 0.9).astype(np.uint8)
    assert flow_between(before, after).abs().max() > 0.5
    assert not flow_between(before, after, least_change=0.08).any()


def things_in(frames, empty, fps=10, settle_seconds=120):
    """The running background's channels for each frame."""
    setup = replace(SETUP, settle_seconds=settle_seconds, extractors={})
    extractor = pdiff.Choice.of(pdiff.Extractor, "running-background").build(setup)
    pixels = torch.from_numpy(np.stack([empty, *frames])).permute(0, 3, 1, 2)
    rows = torch.arange(len(frames))
    window = pdiff.Window(pixels[1:], rows[:, None], torch.ones(len(rows), 1), rows * 0, pixels[:1])
    window.times, window.state = (rows / fps).tolist(), extractor.initial_state()
    return extractor.prepare(window)


class TestRunningBackground:
    @pytest.mark.parametrize("fps", [2, 10])
    def test_a_thing_stays_until_it_has_settled_and_leaves_no_ghost(self, fps):
        ground = textured()
        frames = [ground] * fps + [with_box(ground)] * (8 * fps) + [ground] * fps
        things = things_in(frames, ground, fps, settle_seconds=5)
        presence, dwell = things[:, PRESENCE][:, 0], things[:, DWELL][:, 0]
        assert presence[fps].nonzero().tolist() == [
            [y, x] for y in (8, 9, 10) for x in (12, 13, 14)
        ]
        assert dwell[[fps, 5 * fps], 9, 13].tolist() == [0, 1]
        assert things[5 * fps, TINT][0, 9, 13] > 0.5
        assert not presence[7 * fps :].any()

    @pytest.mark.parametrize("in_training", [True, False])
    def test_what_was_already_there_is_nothing_and_so_is_its_absence(self, in_training):
        ground = textured()
        frames = [with_box(ground)] * 20 + [ground] * 30
        assert not things_in(frames, frames[0] if in_training else ground).any()

    def test_what_was_already_there_is_a_thing_once_it_stirs(self):
        ground = textured()
        frames = [with_box(ground, 96)] * 5 + [with_box(ground, 100)] * 5
        presence = things_in(frames, ground)[:, PRESENCE][:, 0, 9, 13]
        assert presence[[4, 9]].tolist() == [0, 1]

    def test_a_passer_by_does_not_stir_what_is_parked(self):
        ground = textured()
        parked = with_box(ground)
        walker = [(x, 60, 8, 30) for x in range(60, 150, 3)]
        frames = [parked] + [cv2.rectangle(parked.copy(), box, (20,) * 3, -1) for box in walker]
        assert not things_in(frames, ground)[-1, PRESENCE][0, 8:11, 12:15].any()

    def test_what_sways_is_slower_to_stay_but_does(self):
        ground = textured()
        steady = [ground] + [with_box(ground)] * 80
        swaying = [ground] + [
            with_box(ground, colour=(200, 40 + 9 * (n % 2), 40)) for n in range(80)
        ]
        dwell = [things_in(f, ground)[:, DWELL][:, 0, 9, 13] for f in (steady, swaying)]
        assert dwell[0][20] == 1
        assert dwell[1][20] < 0.2
        assert dwell[1][80] == 1

    def test_light_is_nothing_and_does_not_hide_what_lies_there(self):
        ground = textured()
        light = np.linspace(0.4, 0.9, WIDTH)[:, None] * [1, 0.9, 0.6]
        frames = [ground] + [with_box(ground)] * 30 + [np.uint8(with_box(ground) * light)] * 30
        dwell = things_in(frames, ground)[-1, DWELL][0]
        assert dwell[9, 13] > 0.9
        assert dwell.sum() == pytest.approx(dwell[7:12, 11:16].sum())


def fitted_tolerance(rows):
    """Of `presence`, down one column, after walkers cross along each of these rows of cells."""
    target = build(pdiff.Target, type="presence")

    def crossing(row):
        things = torch.zeros(1, 1, *target.background.shape)
        things[:, :, PRESENCE, row] = 1
        watched = torch.ones(2, HEIGHT, WIDTH, dtype=torch.bool)
        return SimpleNamespace(latest=lambda _: things, cameras=torch.tensor([1]), watched=watched)

    target.fit([crossing(row) for row in rows])
    return target.tolerance[1, 0, :, 5]


def test_the_tolerance_reaches_as_far_as_normal_footage_strays():
    assert fitted_tolerance([3] * 8)[11] == pytest.approx(0.1)
    assert fitted_tolerance([3] * 7 + [7])[11] > 1
    assert fitted_tolerance([3] * 7 + [7])[17] == pytest.approx(0.1)


def test_prototypes_recall_the_nearest_normal_pattern():
    memory = pdiff.Choice.of(pdiff.Memory, {"type": "prototypes", "slots": 2}).build(SETUP, 2)
    memory.remember(torch.tensor([[0, 0], [0, 0.2], [4, 4], [4, 4.2]]))
    recalled = memory(torch.tensor([[1.0, 1], [9, 3]])[..., None, None], None).features
    assert recalled.flatten().tolist() == pytest.approx([0, 0.1, 4, 4.1])


class TestPositiveSum:
    TERMS = {"a": {"window": 8}, "b": {"window": 8}, "c": {"window": 8, "onset": 1, "weight": 2}}

    def build(self, fps=10, **options):
        choice = pdiff.Choice.of(
            pdiff.PostProcessor, {"type": "positive-sum", "terms": self.TERMS} | options
        )
        return choice.build(replace(SETUP, fps=fps), dict.fromkeys(self.TERMS, ("error",)))

    def fuse(self, maps, **options):
        """`maps` is (frames, terms, h, w)."""
        count, fusion = len(maps), self.build(**options)
        named = dict(zip(self.TERMS, maps.unbind(1), strict=True))
        cameras, elapsed = torch.zeros(count).long(), torch.ones(count, 1)
        pooled = pdiff.Errors(named, {}, cameras, np.arange(count) / 10, elapsed)
        return fusion.fuse(fusion.scale(pooled, None))

    def test_terms_add_up_in_one_place_and_none_cancels_one_with_an_onset(self):
        maps = torch.zeros(2, 3, 18, 32)
        maps[0, :, 4, 4] = torch.tensor([1, 2, 2.0])
        maps[1, :, 4, 4] = torch.tensor([-5, -5, 2.0])
        assert self.fuse(maps).terms.flatten().tolist() == pytest.approx(
            [1, 2, 2, 0, 0, 2], abs=0.01
        )

    def pool(self, error, watched=None):
        errors = dict.fromkeys((f"{name}.error" for name in self.TERMS), error)
        frames = pdiff.Errors(errors, {}, torch.zeros(1).long(), np.zeros(1), torch.ones(1, 1))
        return self.build().pool(frames, watched).maps["a"][0]

    def test_noise_counts_no_more_in_a_zone_and_a_thing_that_fills_it_no_less(self):
        zone = torch.zeros(1, 1, 144, 256)
        zone[..., 32:64, 32:64] = 1
        assert self.pool(torch.ones(1, 144, 256), zone).max() == 0
        assert self.pool(zone[0], zone).max() == 1

    @pytest.mark.parametrize("size", [(18, 32), (144, 256)])
    @pytest.mark.parametrize("value", [torch.nan, torch.inf])
    def test_an_error_that_is_not_finite_does_not_pass_for_normal(self, size, value):
        error = torch.zeros(1, *size)
        error[0, 8, 8] = value
        assert not self.pool(error).isfinite().all()

    def test_any_rows_are_fused_as_they_are_among_all(self):
        fusion = self.build(despike=True, smoothing=2, map_smoothing=1, knee=1)
        terms = torch.randn(20, 3, 18, 32, generator=torch.Generator().manual_seed(0))
        times, elapsed = np.arange(20) / 10, torch.ones(20, 1)
        scaled = pdiff.Errors({"terms": terms}, {}, torch.zeros(20).long(), times, elapsed)
        for some, every in zip(
            fusion.fuse_rows(scaled, slice(9, 11)), fusion.fuse(scaled), strict=True
        ):
            torch.testing.assert_close(some, every[9:11])

    def test_smoothing_follows_a_thing_and_the_score_is_the_maps_peak(self):
        maps = torch.zeros(9, 3, 18, 32)
        maps[range(9), 0, 4, range(9)] = 3
        fused = self.fuse(maps, smoothing=1)
        assert fused.terms.sum(1).tolist() == pytest.approx([3] * 9, abs=1e-5)
        assert fused.anomaly_map.amax((1, 2)).tolist() == pytest.approx([3] * 9, abs=1e-5)
        assert (fused.anomaly_map[4] > 1.5).sum() == 4

    @pytest.mark.parametrize("fps", [2, 4, 10])
    def test_it_looks_at_most_a_second_ahead(self, fps):
        score = pdiff.load_recipe("fast").score.options
        filters = score.model_dump(exclude={"terms"})
        assert 0 < self.build(fps, **filters).lookahead <= fps

    def test_the_threshold_rises_with_the_footage_but_not_for_one_oddity_in_minutes(self):
        def threshold(peaks, seconds):
            return self.build().levels(pdiff.NormalScores(0, peaks, seconds), 0)[1]

        assert threshold([0], 60) == 1 < threshold([1, 1], 60) < threshold([3, 1], 60)
        assert threshold([3, 1], 130) == threshold([1, 1], 130)
