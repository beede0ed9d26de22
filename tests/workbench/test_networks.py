"""The transformer, diffusers' U-Nets and the latent target."""

import shutil

import numpy as np
import pytest
import safetensors.torch
import torch

import pdiff
from networks import TINY_AUTOENCODER, TINY_CONDITIONAL_UNET, TINY_UNET
from pdiff.core.registry import Choice
from pdiff.testing import check

SETUP = pdiff.Setup(channels=3, height=32, width=32, history=2, patch=8)
DECLARED = (pdiff.Declaration(channels=2), pdiff.Declaration(skips=((5, 4, 4),), embedding=7))
DENOISERS = {
    "transformer": {"type": "transformer", "width": 16, "depth": 1, "heads": 2, "fold": 2},
    "plain": {"type": "diffusers-unet", **TINY_UNET},
    "conditional": {"type": "diffusers-unet", **TINY_CONDITIONAL_UNET},
}


def build(options):
    torch.manual_seed(0)
    return Choice.of(pdiff.Denoiser, options).build(SETUP, pdiff.Wiring(3, (8, 8), DECLARED))


def inputs():
    shapes = {"noisy": (3, 8, 8), "channels": (2, 8, 8), "skip": (5, 4, 4), "embedding": (7,)}
    return {name: torch.randn(4, *shape) for name, shape in shapes.items()}


def run(denoiser, noisy, channels, skip, embedding):
    guidance = (pdiff.Guidance(channels), pdiff.Guidance(skips=(skip,), embedding=embedding))
    return denoiser(noisy, torch.full((4,), 500.0), guidance)


@pytest.mark.parametrize("kind", ["channels", "skip", "embedding"])
@pytest.mark.parametrize("name", DENOISERS)
def test_every_kind_of_guidance_reaches_the_output(name, kind):
    denoiser, given = build(DENOISERS[name]), inputs()
    with torch.no_grad():
        for weight in denoiser.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.05)
        changed = run(denoiser, **given | {kind: -given[kind]})
        assert (changed - run(denoiser, **given)).abs().max() > 1e-3


def test_the_transformer_learns_to_copy_its_condition():
    denoiser = build(DENOISERS["transformer"] | {"width": 32})
    optimiser = torch.optim.Adam(denoiser.parameters(), 1e-2)
    for _ in range(80):
        given = inputs()
        loss = (run(denoiser, **given)[:, :2] - given["channels"]).square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    assert loss < 0.2  # Knowing nothing gives 1.


def test_a_u_net_with_cross_attention_keeps_the_contract():
    component = Choice.of(pdiff.Denoiser, DENOISERS["conditional"]).component
    check(component, TINY_CONDITIONAL_UNET, setup=SETUP)


def test_a_pretrained_u_net_starts_out_giving_what_it_gave(tmp_path):
    from diffusers import UNet2DModel

    published = UNet2DModel(**TINY_UNET["config"])
    published.save_pretrained(tmp_path / "unet")
    denoiser = build({"type": "diffusers-unet", "pretrained": str(tmp_path), "subfolder": "unet"})
    given = inputs()
    with torch.no_grad():
        denoiser.fit([])
        torch.testing.assert_close(run(denoiser, **given), published(given["noisy"], 500).sample)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"network": "UNet2dModel"}, "Did you mean 'UNet2DModel'"),
        ({"config": {"layers_per_blok": 1}}, "Did you mean 'layers_per_block'"),
        ({"config": {"block_out_channels": [8]}}, "can't run as set"),
    ],
)
def test_a_mistake_in_a_network_is_named(options, message):
    with pytest.raises(pdiff.RecipeError, match=message):
        build({"type": "diffusers-unet", **options})


def test_latents_are_judged_in_pixels_and_the_model_needs_no_file_afterwards(
    normal_footage, tmp_path
):
    from diffusers import AutoencoderKL

    published = AutoencoderKL(**TINY_AUTOENCODER["config"]).eval()
    published.save_pretrained(tmp_path / "vae")
    source = {"type": "autoencoder", "pretrained": str(tmp_path / "vae")}
    changes = {
        "models.main.target": {"type": "latent", "source": source},
        "models.main.conditions.motion": {"type": "features", "source": source, "last": 2},
        "models.main.denoiser": DENOISERS["transformer"],
        "inference.precision": "fp32",
    }
    video = normal_footage / "day0.mp4"
    pdiff.train("ma-pdm", video, tmp_path / "model", size="tiny", overrides=changes)
    shutil.rmtree(tmp_path / "vae")

    detector = pdiff.Detector.load(tmp_path / "model")
    (extractor,) = detector.ensemble.parts(pdiff.Extractor)
    arrays = pdiff.inspect(detector, video, 20).arrays
    frame = torch.from_numpy(arrays["frames"][-1:]) / 127.5 - 1
    with torch.no_grad():
        expected = published.decode(published.encode(frame).latent_dist.mode()).sample
        torch.testing.assert_close(extractor.decode(extractor(frame)), expected, atol=1e-3, rtol=0)
        assert float(extractor(frame).std()) == pytest.approx(1, abs=0.2)
    assert arrays["main.steps.input"].shape == (5, 4, 16, 16)
    error = np.square(arrays["main.estimate"] - arrays["frames"][-1] / 255).mean(0)
    np.testing.assert_allclose(arrays["main.errors.error"], error, atol=1e-5)

    # The frozen weights come from the model, both to fine-tune it and to extend that run.
    recipe, out = tmp_path / "model/recipe.yaml", tmp_path / "tuned"
    pdiff.train(recipe, video, out, overrides=["train.steps=1"], init=tmp_path / "model")
    tuned = pdiff.train(recipe, video, out, overrides=["train.steps=2"], resume=True)
    (own,) = tuned.ensemble.parts(pdiff.Extractor)
    torch.testing.assert_close(own.state_dict(), extractor.state_dict())
    kept = safetensors.torch.load_file(out / "optimiser.safetensors")
    assert not [name for name in kept if "autoencoder.network" in name]


@pytest.mark.parametrize("compare", ["decoded", "latents"])
def test_other_comparisons_and_a_gate_keep_the_contract(compare):
    source = {"type": "autoencoder", **TINY_AUTOENCODER}
    options = {
        "patch": 8,
        "target": {"type": "latent", "source": source, "compare": compare},
        "denoiser": "mlp",
        "schedule": "log-normal",
        "sampler": "denoise",
        "score_cropper": {"type": "motion-gated", "threshold": 1},
    }
    check(Choice.of(pdiff.Model, "patch-diffusion").component, options, setup=SETUP)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["transformer", "plain"])
def test_they_export(name, normal_footage, tmp_path):
    changes = {"models.main.denoiser": DENOISERS[name], "models.main.conditions.appearance": None}
    changes |= {"score.terms.reconstruction": None, "models.main.conditions.place": "position"}
    video = normal_footage / "day0.mp4"
    pdiff.train("ma-pdm", video, tmp_path / "model", size="tiny", overrides=changes)
    errors = pdiff.export(tmp_path / "model", tmp_path / "exported")
    assert errors[f"main.{DENOISERS[name]['type']}"] < 1e-3
