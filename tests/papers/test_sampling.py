"""Samplers and error maps."""

import numpy as np
import pytest
import torch

import pdiff
from papers.helpers import build, texture
from pdiff.core.clips import ScoringRandom

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")

SCHEDULERS = [
    "DDIMScheduler",
    "DDPMScheduler",
    "DPMSolverMultistepScheduler",
    "EulerAncestralDiscreteScheduler",
    "EulerDiscreteScheduler",
    "UniPCMultistepScheduler",
]


def sampler(choice, prediction="epsilon"):
    schedule = build(pdiff.Schedule, {"type": "linear", "prediction": prediction})
    return build(pdiff.Sampler, choice, schedule)


def sample(chosen, predict, frames=(0, 1)):
    random = ScoringRandom(0, torch.tensor(frames))
    return chosen.sample(predict, torch.zeros(len(frames), 1, 8, 8), random)


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction"])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_perfect_denoiser_leads_to_its_picture(name, prediction):
    chosen = sampler({"type": "diffusers", "scheduler": name, "steps": 10}, prediction)
    picture, inputs = torch.linspace(-1.5, 1.5, 64).view(8, 8), []

    def predict(noisy, level):
        inputs.append(noisy)
        share = chosen.schedule.signal_share(torch.tensor(level))
        noise = (noisy - share.sqrt() * picture) / (1 - share).sqrt()
        return chosen.schedule.goal(picture, noise, torch.tensor([level]))

    assert (sample(chosen, predict) - picture).abs().max() < 0.02
    assert len(inputs) == 10 and inputs[0].std() == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("prediction", ["sample", "v_prediction"])
@pytest.mark.parametrize(
    "choice", [{"type": "ddim"}, {"type": "diffusers", "scheduler": "EulerDiscreteScheduler"}]
)
def test_one_step_tells_the_denoiser_that_its_input_is_all_noise(choice, prediction):
    chosen, levels = sampler(choice | {"steps": 1}, prediction), []

    def predict(noisy, level):
        """What is best for data that is 0.5, give or take 0.2."""
        levels.append(level)
        share = chosen.schedule.signal_share(torch.tensor(level))
        gain = 0.04 * share.sqrt() / (0.04 * share + 1 - share)
        clean = 0.5 + gain * (noisy - 0.5 * share.sqrt())
        noise = (noisy - share.sqrt() * clean) / (1 - share).sqrt()
        return chosen.schedule.goal(clean, noise, torch.tensor([level]))

    assert (sample(chosen, predict) - 0.5).abs().max() < 0.01
    assert levels == [999]


@pytest.mark.parametrize("name", ["DDPMScheduler", "EulerAncestralDiscreteScheduler"])
def test_a_scheduler_s_own_noise_belongs_to_the_frame(name):
    chosen = sampler({"type": "diffusers", "scheduler": name})
    together, alone = (sample(chosen, lambda x, _: x / 2, frames) for frames in ((3, 4), (4,)))
    assert torch.allclose(together[1], alone[0]) and not torch.allclose(together[0], alone[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheduler": "DDIMSchedular"}, "Did you mean 'DDIMScheduler'"),
        ({"scheduler": "FlowMatchEulerDiscreteScheduler"}, "can't follow the schedule"),
        ({"settings": {"solver_ordr": 3}}, "Did you mean 'solver_order'"),
        ({"settings": {"algorithm_type": "guess"}}, "can't run as set"),
        ({"scheduler": "DDIMInverseScheduler"}, "does not lead from noise"),
        ({"scheduler": "DPMSolverMultistepInverseScheduler"}, "does not lead from noise"),
        ({"scheduler": "CogVideoXDDIMScheduler"}, "does not lead from noise"),
        ({"steps": 1}, "2 or more steps"),
        ({"type": "ddim", "steps": 1}, "2 or more steps"),
        ({"type": "direct"}, "predicts noise"),
    ],
)
def test_a_sampler_that_cannot_work_is_refused_when_built(options, message):
    with pytest.raises(pdiff.RecipeError, match=message):
        sampler({"type": "diffusers"} | options)


def picture():
    return torch.from_numpy(texture(32) / 255).float().permute(2, 0, 1)[None]


def test_ssim_matches_its_formula_at_a_pixel():
    a, b = picture()[:, :1], picture()[:, 1:2]
    taps = np.exp(-0.5 * (np.arange(-5, 6) / 1.5) ** 2)
    window = np.outer(taps, taps) / taps.sum() ** 2
    x, y = (image[0, 0, 11:22, 11:22].double().numpy() for image in (a, b))
    mx, my = (window * x).sum(), (window * y).sum()
    vx, vy, cov = ((window * p).sum() for p in ((x - mx) ** 2, (y - my) ** 2, (x - mx) * (y - my)))
    ssim = (2 * mx * my + 1e-4) * (2 * cov + 9e-4) / (mx**2 + my**2 + 1e-4) / (vx + vy + 9e-4)
    error = build(pdiff.ErrorMap, "ssim")
    assert error(a, b)[0, 16, 16].item() == pytest.approx((1 - ssim) / 2, abs=1e-4)
    assert error(a, a).max() < 1e-4


def test_the_gradient_error_sees_slopes_and_not_brightness():
    error, ramp = build(pdiff.ErrorMap, "gradient"), 0.1 * torch.arange(32)
    assert error(picture(), picture() + 0.3).max() < 1e-10
    assert error(picture(), picture() + ramp)[0, 16, 16].item() == pytest.approx(0.01, rel=1e-3)
