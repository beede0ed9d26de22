"""What MA-PDM's parts and their alternatives do."""

import numpy as np
import pytest
import torch

import pdiff
from papers.helpers import build, clips_of, noise_frames, shipped_network


def tiny(name, overrides=()):
    ensemble = shipped_network(name, overrides, "tiny")
    return ensemble, ensemble.models["main"]


def places(*corners):
    top, left = torch.tensor(corners).T
    return pdiff.Places(torch.zeros_like(top), top, left)


@torch.no_grad()
def estimate(ensemble, frames):
    return ensemble.models["main"].pictures(clips_of(ensemble, frames))["estimate"]


CONDITIONS = [
    ("ma-pdm", "motion"),
    ("ma-pdm", "appearance"),
    ("ma-pdm/no-motion", "motion"),
    ("ma-pdm/dis-flow", "motion"),
    ("ma-pdm/timm", "appearance"),
    ("ma-pdm/decoder-skips", "appearance"),
    ("ma-pdm/no-diffusion", "motion"),
    ("ma-pdm/no-diffusion", "appearance"),
]


@pytest.mark.parametrize(("recipe", "name"), CONDITIONS)
def test_a_condition_changes_the_output_and_gets_gradients(recipe, name):
    ensemble, model = tiny(recipe)
    frames, condition, inputs = noise_frames(ensemble), model.conditions[name], []
    before = estimate(ensemble, frames)

    def changed(_, arguments):
        inputs.append(arguments[0].values.flip(-1).requires_grad_())
        return (arguments[0]._replace(values=inputs[-1]),)

    condition.register_forward_pre_hook(changed)
    assert (estimate(ensemble, frames) - before).abs().max() > 1e-3
    losses = model.train().losses(clips_of(ensemble, frames))
    losses["diffusion"].backward(retain_graph=True)
    assert inputs[-1].grad.abs().sum() > 0
    sum(losses.values()).backward()
    for name, weight in model.named_parameters():
        # Softmax ignores a shift of every key, so a key's bias has no gradient.
        assert not weight.requires_grad or name.endswith("k.bias") or weight.grad.any(), name


@pytest.mark.parametrize("recipe", sorted({recipe for recipe, _ in CONDITIONS}))
def test_the_estimate_never_sees_the_target_frame(recipe):
    ensemble, _ = tiny(recipe)
    frames = noise_frames(ensemble, clips=1)
    other = np.concatenate([frames[:-1], 255 - frames[-1:]])
    assert torch.equal(estimate(ensemble, frames), estimate(ensemble, other))


def test_frames_and_differences_are_given_oldest_first():
    frames = (
        np.array([0, 10, 30, 60, 100, 150, 255]).reshape(7, 1, 1, 1) + np.zeros((32, 32, 3))
    ).astype("u1")
    for recipe, expected in [
        ("ma-pdm", np.array([10, 20, 30, 40, 50]) / 127.5),
        ("ma-pdm/no-motion", np.array([0, 10, 30, 60, 100, 150]) / 127.5 - 1),
    ]:
        ensemble, model = tiny(recipe)
        corner = pdiff.Corners(*torch.zeros(3, 1).long())
        given = model.conditions["motion"].guide(clips_of(ensemble, frames), corner).channels
        assert given[0, :, 0, 0].tolist() == pytest.approx(np.repeat(expected, 3), abs=1e-6)


@pytest.mark.parametrize(
    ("corner", "bank"),
    [((0, 0), 0), ((58, 58), 5), ((0, 192), 3), ((192, 31), 12), ((32, 96), 2), ((160, 33), 9)],
)
def test_a_patch_reads_only_its_own_bank(corner, bank):
    memory = build(pdiff.Memory, "patch", 8, size=256, patch=64)
    memory(torch.randn(1, 8, 2, 2), places(corner)).features.sum().backward()
    assert memory.banks.grad.flatten(1).any(1).nonzero().flatten().tolist() == [bank]


def test_memories_match_cross_attention_worked_by_hand():
    features, corners = torch.randn(2, 8, 3, 3), places((0, 64), (128, 0))
    for name, banks in [("patch", (1, 8)), ("global", (0, 0))]:
        memory = build(pdiff.Memory, name, 8, size=256, patch=64)
        assert memory.banks.shape[0] * memory.banks.shape[1] == 1024
        for patch, read, bank in zip(
            features, memory(features, corners).features, banks, strict=True
        ):
            slots = memory.banks[bank]
            weights = (memory.k(slots) @ memory.q(patch[:, 1, 2]) / 8**0.5).softmax(0)
            assert torch.allclose(read[:, 1, 2], weights @ memory.v(slots), atol=1e-5)
    assert build(pdiff.Memory, "none", 8)(features, corners).features is features


def test_uniform_crops_tile_the_frame_and_random_ones_do_not():
    def corners(recipe):
        ensemble, model = tiny(recipe)
        clips = clips_of(ensemble, noise_frames(ensemble, clips=1))
        _, top, left = model.train_cropper.corners(torch.zeros(1, 32, 32), 8, clips.random)
        return sorted(zip(top.tolist(), left.tolist(), strict=True))

    grid = [(top, left) for top in range(0, 32, 8) for left in range(0, 32, 8)]
    assert corners("ma-pdm/uniform-64") == grid
    assert len(corners("ma-pdm")) == len(grid) and corners("ma-pdm") != grid


@pytest.mark.parametrize(
    ("skips", "through_decoder", "around_memory"),
    [
        ("encoder", False, True),
        ("decoder", True, False),
        ("both", True, True),
        ("none", False, False),
    ],
)
def test_skips_come_from_where_the_recipe_says(skips, through_decoder, around_memory):
    ensemble, model = tiny("ma-pdm", {"models.main.conditions.appearance.skips": skips})
    appearance = model.conditions["appearance"]
    appearance.memory.register_forward_pre_hook(lambda _, given: (given[0].detach(), given[1]))
    model.train().losses(clips_of(ensemble, noise_frames(ensemble)))["diffusion"].backward()
    assert (appearance.decoder.blocks[-1].conv2.weight.grad is not None) == through_decoder
    assert (appearance.encoder.stem.weight.grad is not None) == around_memory


def test_the_losses_are_those_of_equations_2_6_9_and_11():
    ensemble, model = tiny("ma-pdm/uniform-64")
    frames, seen = noise_frames(ensemble, clips=1), {}
    for name, module in [("denoiser", model.denoiser), ("decoder", model.guides[1].head)]:
        module.register_forward_hook(lambda _, i, out, n=name: seen.update({n: (i, out.detach())}))
    losses = model.train().losses(clips_of(ensemble, frames))

    tiles = (frames / 127.5 - 1).reshape(7, 4, 8, 4, 8, 3).transpose(0, 1, 3, 5, 2, 4)
    first, target = tiles[0].reshape(16, 3, 8, 8), tiles[6].reshape(16, 3, 8, 8)
    (noisy, level, _), predicted = seen["denoiser"]
    assert (level[:8] + level[8:] == 999).all()
    share = np.cumprod(1 - np.linspace(1e-4, 0.02, 1000))[level.long()].reshape(-1, 1, 1, 1)
    noise = (noisy.numpy() - share**0.5 * target) / (1 - share) ** 0.5
    assert noise.std() == pytest.approx(1, abs=0.05)
    expected = {
        "diffusion": np.mean((predicted.numpy() - noise) ** 2),
        "appearance": 0.1 * np.mean((seen["decoder"][1].numpy() - first) ** 2),
    }
    assert {name: loss.item() for name, loss in losses.items()} == pytest.approx(expected, rel=1e-4)


def test_the_score_is_that_of_equation_16(tmp_path, normal_footage):
    changes = {
        "score.precision": "fp32",
        "train.steps": 0,
        "models.main.schedule.prediction": "sample",
    }
    video = normal_footage / "day0.mp4"
    detector = pdiff.train("ma-pdm/avenue", video, tmp_path / "m", size="tiny", overrides=changes)
    model = detector.ensemble.models["main"]
    model.denoiser.register_forward_hook(lambda _, __, out: torch.full_like(out, 3))
    model.guides[1].head.register_forward_hook(lambda _, __, out: torch.full_like(out, -0.5))
    frames = noise_frames(detector.ensemble, clips=1)
    expected = np.mean((1 - frames[6] / 255) ** 2) + 0.2 * np.mean((0.25 - frames[0] / 255) ** 2)
    assert detector.score(frames).score[-1] == pytest.approx(expected, rel=1e-4)


def test_the_one_pass_predictor_has_no_noise_and_no_patches():
    ensemble, model = tiny("ma-pdm/no-diffusion")
    frames, calls = noise_frames(ensemble, clips=1), []
    model.denoiser.register_forward_hook(lambda _, given, out: calls.append((given[0], out)))
    estimate(ensemble, frames)
    loss = model.losses(clips_of(ensemble, frames))["diffusion"]
    (scored_input, scored), (trained_input, trained) = calls
    assert scored_input.shape == (1, 3, 32, 32) and not (scored_input.any() or trained_input.any())
    assert torch.allclose(scored, trained, atol=1e-5)
    target = torch.from_numpy(frames[6] / 127.5 - 1).permute(2, 0, 1)
    assert loss.item() == pytest.approx((trained - target).square().mean().item(), rel=1e-5)


def test_the_reduced_size_scores_in_the_units_of_equation_16():
    """Otherwise the paper's α would weigh the reconstruction against something else."""
    ensemble = shipped_network("ma-pdm/avenue", {"footage.size": 32}, "reduced")
    model, frames = ensemble.models["main"], noise_frames(ensemble, clips=1)
    model.denoiser.register_forward_hook(lambda _, __, out: torch.zeros_like(out))
    error = model.errors(clips_of(ensemble, frames), ["error"])["error"].mean().item()
    weight = ensemble.recipe.score.options.terms["prediction"].weight
    assert weight * error == pytest.approx(np.mean((frames[6] / 255 - frames[5] / 255) ** 2), 1e-4)
