"""Finding plugins, and what is said when one is missing or broken."""

import json
import re
import sys

import pytest

import pdiff
from pdiff.core.registry import registry

pytestmark = pytest.mark.usefixtures("isolated_registry")

GLOW = '''
import pdiff

class Glow(pdiff.Condition):
    """The history, brighter."""

    class Options(pdiff.Options):
        gain: float = 2
        """How much brighter."""

    def prepare(self, window):
        return window.frames[:, -1] * self.options.gain
'''
USE_GLOW = ["models.pixels.conditions.glow=glow"]


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lay a package out as pip would, in a folder that only this test imports from."""
    site, modules = tmp_path / "site", []

    def lay_out(name, source):
        (info := site / f"{name}-1.0.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[pdiff]\nmain = {name}\n")
        (site / f"{name}.py").write_text(source)
        modules.append(name)
        monkeypatch.syspath_prepend(site)
        registry.cache_clear()

    yield lay_out
    for name in modules:
        sys.modules.pop(name, None)


def written(folder, source, name="glow.py"):
    (folder / name).write_text(source)
    return folder / name


def test_the_listing_gives_origin_description_and_options(install, cli, tmp_path):
    install("lamps", GLOW)
    listed = cli("plugins", "list", "lamps")
    assert re.match(r"condition glow +\(lamps\)\n +The history, brighter.\n +gain: 2 +How", listed)
    local = written(tmp_path, GLOW.replace("Glow", "Shine"), "shine.py")
    everything = cli("plugins", "--plugin", local)
    assert all(x in everything for x in (listed, "shine  (shine.py)", "sampler ddim  (pdiff-vad)"))
    with pytest.raises(pdiff.PluginError, match="Did you mean 'sampler'"):
        cli("plugins", "list", "samplers")


def test_a_broken_package_is_named_and_stops_only_its_own_recipes(install):
    install("lamps", "import a_missing_module" + GLOW)
    pdiff.load_recipe("fast")
    blame = r"plugin lamps failed to load: ModuleNotFoundError.*lamps.py, line 1"
    with pytest.raises(pdiff.RecipeError, match=blame):
        pdiff.load_recipe("fast", USE_GLOW)
    assert re.search(blame, *registry().problems())


def test_a_name_registered_twice_blames_both_and_stops_only_its_own_recipes(install, tmp_path):
    install("lamps", GLOW)
    pdiff.load_plugin(written(tmp_path, GLOW))
    pdiff.load_recipe("fast")
    with pytest.raises(pdiff.RecipeError, match=r"'glow' is registered by lamps and by glow\.py"):
        pdiff.load_recipe("fast", USE_GLOW)
    assert "lamps and by glow.py" in registry().problems()[0]


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("def (", "SyntaxError"),
        ("import sys; sys.exit(3)", "SystemExit"),
        ("x = 1", "defines no component"),
        ("import pdiff\nclass Half(pdiff.Sampler): ...", "Half does not implement sample"),
        (GLOW.replace("(pdiff.Options)", ""), "must subclass pdiff.Options"),
        ("import pdiff\n@pdiff.hookimpl\ndef pdiff_component(): ...", "unknown hook"),
    ],
)
def test_a_broken_file_is_named_with_the_reason(source, reason, tmp_path):
    with pytest.raises(pdiff.PluginError, match=rf"(?s)glow\.py failed to load: .*{reason}"):
        pdiff.load_plugin(written(tmp_path, source))


def test_a_hook_chooses_what_is_offered_and_a_file_loads_once(tmp_path):
    source = (
        GLOW + "class Dim(Glow): ...\n@pdiff.hookimpl\ndef pdiff_components():\n    return [Dim]"
    )
    for _ in range(2):
        pdiff.load_plugin(written(tmp_path, source))
    assert [e.component.name for e in registry().entries if e.origin == "glow.py"] == ["dim"]


PLACES = {
    "Condition": ("fast", "models.pixels.conditions.bad"),
    "Target": ("fast", "models.pixels.target"),
    "Denoiser": ("fast", "models.pixels.denoiser"),
    "Sampler": ("fast", "models.pixels.sampler"),
    "Cropper": ("fast", "models.pixels.train_cropper"),
    "ErrorMap": ("fast", "models.pixels.errors.error"),
    "Model": ("fast", "models.pixels"),
    "Memory": ("ma-pdm", "models.main.conditions.appearance.memory"),
}


@pytest.mark.parametrize(
    ("interface", "method"),
    [
        ("Condition", "prepare(self, window): return window.frames[:1, -1]"),
        ("Condition", "forward(self, patches): return pdiff.Guidance(patches.values[:2, 0])"),
        ("Condition", "forward(self, patches): return patches.values"),
        ("Condition", "__init__(self): ..."),
        ("Target", "prepare(self, window): return window.frames"),
        ("Denoiser", "forward(self, noisy, *_): return noisy[:, 0]"),
        ("Sampler", "sample(self, _, observed, __): return observed[:1]"),
        ("Cropper", "corners(self, rows, *_): return pdiff.Corners(*[rows[:, 0].long()] * 3)"),
        ("ErrorMap", "forward(self, estimate, observed): return estimate - observed"),
        ("Model", "errors(self, clips, _): return {'error': clips.frames()}"),
        ("Memory", "forward(self, features, _): return pdiff.Recall(features[:, :1])"),
    ],
)
def test_a_tensor_that_breaks_its_declaration_names_the_plugin(
    interface, method, normal_footage, tmp_path
):
    source = f"import pdiff\nclass Bad(pdiff.{interface}):\n    def {method}"
    pdiff.load_plugin(written(tmp_path, source, "mine.py"))
    recipe, key = PLACES[interface]
    with pytest.raises(pdiff.PluginError, match=r"'bad' from mine\.py"):
        pdiff.train(recipe, normal_footage, tmp_path / "model", size="tiny", overrides={key: "bad"})


def test_a_model_says_which_plugin_is_missing_and_never_runs_one(
    normal_footage, tmp_path, monkeypatch
):
    model, ran = tmp_path / "model", tmp_path / "ran"
    plugin = written(tmp_path, GLOW + f"\nopen({str(ran)!r}, 'w').close()")
    pdiff.load_plugin(plugin)
    pdiff.train("fast", normal_footage, model, size="tiny", overrides=USE_GLOW)
    assert json.loads((model / "model.json").read_text())["plugins"]["glow.py"] == [
        "condition/glow"
    ]

    # The file lies inside the model, in the working folder and on the import path.
    registry.cache_clear()
    ran.unlink()
    plugin = plugin.rename(model / plugin.name)
    monkeypatch.chdir(model)
    monkeypatch.syspath_prepend(model)
    with pytest.raises(pdiff.PluginError, match=r"needs condition/glow.*--plugin glow\.py"):
        pdiff.Detector.load(model)
    for naming in ("glow.py", "glow.Glow", "glow:Glow", "!!python/name:glow.Glow x"):
        with pytest.raises(pdiff.RecipeError, match="unknown condition"):
            pdiff.load_recipe("fast", [f"models.pixels.conditions.glow={naming}"])
    assert not ran.exists()
    pdiff.load_plugin(plugin)
    pdiff.Detector.load(model)
