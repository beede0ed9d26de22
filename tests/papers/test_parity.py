"""`ma-pdm` against the outputs of its authors' network, through `pdiff import`."""

import json
import zlib

import numpy as np
import pytest
import torch

import pdiff
from papers.helpers import authors_checkpoint, clips_of, shipped_network
from pdiff.model.io import load_model

TOLERANCE = 1e-4
NOISE = torch.from_numpy(np.random.RandomState(0).standard_normal((3, 256, 256))).float()


class TheNoiseImage:
    def normal(self, *shape):
        return NOISE[None]


def known_weight(name, shape):
    values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    if len(shape) == 1:
        values = 1 + 0.1 * values if name.endswith("weight") else 0.1 * values
    elif not name.endswith("memMatrix"):
        values = values / np.sqrt(np.prod(shape[1:]))
    return torch.from_numpy(values).float()


def relative_error(ours, theirs):
    ours = ours.numpy().reshape(theirs.shape)
    return float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))


@pytest.fixture(scope="module")
def case(test_data):
    return dict(np.load(test_data / "ma-pdm-parity/case.npz"))


@pytest.fixture(scope="module")
def imported(test_data, tmp_path_factory):
    shapes = json.loads((test_data / "ma-pdm-parity/shapes.json").read_text())
    folder = tmp_path_factory.mktemp("parity")
    averaged = {name: known_weight(name, shape) for name, shape in shapes.items()}
    torch.save(authors_checkpoint(averaged), folder / "ped2.pth.tar")
    pdiff.import_checkpoint(folder / "ped2.pth.tar", folder / "model")
    return folder / "model"


def test_the_recipe_has_the_papers_parameter_count():
    assert shipped_network("ma-pdm").parameter_count() == 15_522_054


@pytest.mark.slow
def test_the_imported_network_is_the_shipped_recipe(imported):
    ensemble = load_model(imported)[0]
    recipe = ensemble.recipe.model_dump()
    main = recipe["models"]["main"]
    main["denoiser"]["groups"] = main["conditions"]["appearance"]["groups"] = None
    shipped = shipped_network("ma-pdm")
    assert recipe | {"description": ""} == shipped.recipe.model_dump() | {"description": ""}
    for built in (ensemble, shipped):
        norms = [m for m in built.modules() if isinstance(m, torch.nn.GroupNorm)]
        assert {norm.num_groups for norm in norms} == {32}


@pytest.mark.slow
@torch.no_grad()
def test_every_stage_matches_on_three_patches(imported, case):
    ensemble = load_model(imported)[0]
    model, seen = ensemble.models["main"], {}
    appearance = model.conditions["appearance"]
    for name, module, pick in [
        ("encoder_output", appearance.encoder, lambda features: features[-1]),
        ("memory_output", appearance.memory, lambda recall: recall.features),
        ("reconstruction", appearance.head, lambda image: image),
        ("semantic", appearance, lambda guidance: guidance.embedding),
        ("time_embedding", model.denoiser.embed, lambda vector: vector),
        ("predicted_noise", model.denoiser, lambda noise: noise),
    ]:
        module.register_forward_hook(lambda _, __, out, n=name, p=pick: seen.update({n: p(out)}))

    clips = clips_of(ensemble, case["frames"])
    corners = pdiff.Corners(torch.zeros(3).long(), *torch.from_numpy(case["corners"]).long().T)
    guidance = [c.guide(clips, corners, scored=True) for c in model.conditions.values()]
    noisy = pdiff.crop(NOISE[None], corners, 64)
    model.denoiser(noisy, torch.from_numpy(case["timesteps"]).float(), guidance)

    inputs = {"frames", "corners", "timesteps", "sample_stride_64", "sample_stride_48"}
    errors = {name: relative_error(seen[name], case[name]) for name in case.keys() - inputs}
    print(errors)
    assert len(errors) == 6 and max(errors.values()) < TOLERANCE, errors


@pytest.mark.slow
@pytest.mark.parametrize("stride", [64, 48])
@torch.no_grad()
def test_five_ddim_steps_match(imported, case, stride):
    ensemble = load_model(imported, {"models.main.score_cropper.stride": stride})[0]
    model, samples = ensemble.models["main"], []
    # The case holds the sample before it is clamped, which is what the target is handed last.
    clamp = model.target.comparable
    model.target.comparable = lambda values: samples.append(values) or clamp(values)
    model.errors(clips_of(ensemble, case["frames"], TheNoiseImage()), ["error"])
    error = relative_error(samples[-1][0, :, ::4, ::4], case[f"sample_stride_{stride}"])
    print(error)
    assert error < TOLERANCE
