"""`pdiff recipes validate` refuses whatever `check` would, and nothing that works."""

import pytest
import torch

import pdiff
from pdiff.testing import ContractError, check

pytestmark = pytest.mark.usefixtures("isolated_registry")


class Leaky(pdiff.Condition):
    def forward(self, patches):
        return pdiff.Guidance(patches.values[:, 0] - patches.values[:, 0].mean(0))


class Idle(pdiff.Condition):
    def __init__(self, options, setup):
        super().__init__(options, setup)
        self.gain = torch.nn.Parameter(torch.ones(()))


class ColourOnly(pdiff.ErrorMap):
    def forward(self, estimate, observed):
        return (estimate - observed)[:, 2].abs()


class Roomy(pdiff.ErrorMap):
    def forward(self, estimate, observed):
        assert observed.shape[3] > 64
        return (estimate - observed).abs().mean(1)


@pytest.fixture
def validate(cli, tmp_path):
    model = (
        "{type: patch-diffusion, patch: 16, denoiser: mlp, schedule: log-normal, sampler: denoise}"
    )
    (tmp_path / "recipe.yaml").write_text(f"footage: {{size: 80}}\nmodels: {{main: {model}}}")

    def run(component, key, *more):
        change = f"models.main.{key}={pdiff.register(component).name}"
        return cli("recipes", "validate", tmp_path / "recipe.yaml", "--set", change, *more)

    return run


@pytest.mark.parametrize(
    ("component", "key", "message"),
    [
        (Leaky, "conditions.mine", "'leaky'.*a clip alone than in a batch"),
        (Idle, "conditions.mine", "'idle'.*gets no gradient"),
        (ColourOnly, "errors.error", "'colour-only'.*IndexError"),
    ],
)
def test_it_refuses_what_check_refuses(component, key, message, validate):
    with pytest.raises(ContractError, match=message):
        check(component)
    with pytest.raises(ContractError, match=message):
        validate(component, key)
    assert "is valid" in validate(component, key, "--quick")


def test_a_part_need_only_suit_the_recipe_s_own_frames(validate):
    assert "is valid" in validate(Roomy, "errors.error")
    assert "is valid" in validate(ColourOnly, "errors.error", "--set", "footage.colour=rgb")


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["accurate", "ma-pdm", "ts-memcvae"])
def test_the_shipped_families_pass(recipe, cli):
    assert "is valid" in cli("recipes", "validate", recipe, "--size", "tiny")
