"""Every built-in meets the contract, and has no more rights than any other plugin."""

import ast
import socket
from pathlib import Path

import pytest
import safetensors.torch

import pdiff
import pdiff_plugins
from networks import TINY_AUTOENCODER, TINY_UNET
from pdiff.cli.api_reference import api_reference
from pdiff.cli.reference import DISTRIBUTION, reference
from pdiff.core.registry import registry
from pdiff.recipes import shipped_recipes
from pdiff.recipes.describe import describe_options
from pdiff.scaffold.kinds import extractor
from pdiff.testing import check

BUILT_INS = [entry.component for entry in registry().entries if entry.origin == DISTRIBUTION]
# Any component that isn't here, or in a tiny recipe, is checked with its defaults.
TINY_VIT = {"backbone": "test_vit", "pretrained": False, "stage": 0, "size": 64, "stride": 16}
SMALL = {
    "extractor/timm": TINY_VIT,
    "feature-residual": {"features": TINY_VIT, "memory": {"slots": 8}},
    "appearance-encoder": {"widths": [8, 16], "attention": [1]},
    "unet": {"widths": [8, 16], "attention": [1]},
    "timm": {"backbone": "resnet10t", "pretrained": False},
    "features": {"source": "example"},
    "side-data": {"path": "{stem}.npy"},
    "transformer": {"width": 16, "depth": 1, "heads": 2},
    "diffusers-unet": TINY_UNET,
    "autoencoder": TINY_AUTOENCODER,
    "latent": {"source": {"type": "autoencoder", **TINY_AUTOENCODER}},
    "clip": {"folder": "clips"},
    "snapshot": {"folder": "snapshots"},
    "mqtt": {"url": "mqtt://127.0.0.1"},
    "webhook": {"url": "http://127.0.0.1/events"},
}


@pytest.fixture(autouse=True)
def _no_downloads(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *given, **_: pytest.fail(f"asked {given}"))


def random_raft(folder):
    from torchvision.models.optical_flow import raft_small

    safetensors.torch.save_file(raft_small().state_dict(), folder / "raft.safetensors")
    return {"variant": "small", "iterations": 1, "weights": str(folder / "raft.safetensors")}


def tiny_models():
    """The options of each model in the tiny size of each family of recipes."""
    found = {}
    for name in ("accurate", "ma-pdm", "ts-memcvae"):
        for choice in pdiff.load_recipe(name, size="tiny").models.values():
            found.setdefault(choice.component, []).append(choice.options.model_dump(mode="json"))
    return found


@pytest.mark.parametrize("component", BUILT_INS, ids=lambda c: f"{c.kind}/{c.name}")
def test_contract(component, tmp_path, isolated_registry):
    pdiff.load_plugin(extractor.__file__)
    options = SMALL.get(f"{component.kind}/{component.name}", SMALL.get(component.name))
    if component.name == "raft-flow":
        options = random_raft(tmp_path)
    in_recipes = tiny_models().get(component) if issubclass(component, pdiff.Model) else None
    for each in in_recipes or [options]:
        check(component, each)


def test_the_built_ins_load_and_cover_every_interface():
    assert registry().problems() == []
    kinds = "condition cropper dataset denoiser error memory model postprocessor sampler scene"
    kinds += " schedule target"
    assert {component.kind for component in BUILT_INS} >= set(kinds.split())


def test_every_component_option_and_recipe_is_described(cli):
    assert [c.name for c in BUILT_INS if not c.summary()] == []
    for options in [pdiff.Recipe, *(component.Options for component in BUILT_INS)]:
        assert [o.key for o in describe_options(options) if not o.description] == [], options
    lines = cli("recipes").splitlines()
    assert [line.split()[0] for line in lines if " " in line.strip()] == [*shipped_recipes()]


def test_the_reference_is_current():
    page = Path(__file__).parents[2] / "docs/reference.md"
    assert page.read_text(encoding="utf-8") == reference(), "Run `make reference`."


def test_the_api_reference_is_current_and_has_every_public_name():
    page = (Path(__file__).parents[2] / "docs/api.md").read_text(encoding="utf-8")
    assert page == api_reference(), "Run `make reference`."
    assert [name for name in pdiff.__all__ if f"### pdiff.{name}\n" not in page] == []


def names_used(package):
    """Each file's imports, and what it takes from `pdiff.`, as dotted names."""
    for path in Path(package.__file__).parent.rglob("*.py*"):
        for node in (
            ast.walk(ast.parse(path.read_bytes())) if path.suffix in (".py", ".pyi") else ()
        ):
            match node:
                case ast.Import():
                    yield from ((path.name, alias.name) for alias in node.names)
                case ast.ImportFrom():
                    yield from ((path.name, f"{node.module}.{a.name}") for a in node.names)
                case ast.Attribute(value=ast.Name(id="pdiff")):
                    yield path.name, f"pdiff.{node.attr}"
                case ast.Call(args=[ast.Constant(value=str(name)), *_]):  # As in import_module.
                    yield from [(path.name, name)] if name.startswith("pdiff_plugins") else []


def test_the_engine_never_imports_the_built_ins():
    assert [use for use in names_used(pdiff) if use[1].startswith("pdiff_plugins")] == []


def test_built_ins_use_only_public_names():
    public = {f"pdiff.{name}" for name in pdiff.__all__}
    used = [use for use in names_used(pdiff_plugins) if use[1].startswith("pdiff.")]
    assert used
    assert [use for use in used if use[1] not in public] == []
