"""The appearance condition on timm's backbones."""

import pytest
import timm
import torch
from safetensors.torch import save_file

import pdiff
from papers.helpers import build


def condition(backbone, patch=32, **options):
    choice = {"type": "timm", "backbone": backbone, **options}
    return build(pdiff.Condition, choice, size=2 * patch, patch=patch)


def guidance(part, images):
    origin = torch.zeros(len(images)).long()
    places = pdiff.Places(origin, origin, origin)
    return part(pdiff.Patches(images[:, None], torch.ones(len(images), 1), places))


@pytest.mark.parametrize(
    "backbone", ["test_resnet", "test_convnext", "test_efficientnet", "test_vit"]
)
def test_a_local_file_fills_the_backbone_and_training_leaves_it(backbone, tmp_path):
    whole = timm.create_model(backbone).state_dict()
    save_file({n: torch.full_like(v, 2) for n, v in whole.items()}, tmp_path / "w.safetensors")
    patch = 160 if backbone == "test_vit" else 32
    part = condition(backbone, patch, weights=str(tmp_path / "w.safetensors"))
    part.fit([])
    guidance(part.train(), torch.rand(2, 3, patch, patch))
    assert all((tensor == 2).all() for tensor in part.backbone.state_dict().values())
    assert not any(p.requires_grad for p in part.backbone.parameters())


def test_a_transformer_is_sized_to_the_patch_and_takes_grey():
    given = guidance(condition("test_vit", pretrained=False), torch.rand(2, 1, 32, 32))
    assert [skip.shape[2:] for skip in given.skips] == [(2, 2)] * 3


@pytest.mark.parametrize(
    ("backbone", "options", "message"),
    [("resnet_18", {}, "Did you mean 'resnet18'"), ("test_resnet", {"stages": [9]}, "stages")],
)
def test_mistakes_are_named(backbone, options, message):
    with pytest.raises(pdiff.RecipeError, match=message):
        condition(backbone, **options)


@pytest.mark.slow
def test_the_features_are_those_of_the_published_resnet():
    part, images = condition("resnet18.a1_in1k"), torch.rand(2, 3, 32, 32)
    part.fit([])
    published = timm.create_model("resnet18.a1_in1k", pretrained=True, features_only=True).eval()
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    expected = published((images - mean) / std)[2]
    assert torch.allclose(guidance(part, 2 * images - 1).skips[2], expected, atol=1e-4)
