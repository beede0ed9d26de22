"""The components that `fast` adds, each for what it does."""

import cv2
import numpy as np
import pytest
import torch

import pdiff
from pdiff.core.clips import TrainingRandom
from pdiff.demo.scene import HEIGHT, WIDTH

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
