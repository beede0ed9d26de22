"""Reading recipes: mistakes, layers, limits, and files as editors save them."""

import codecs
import re
from importlib.metadata import version
from pathlib import Path

import pytest

from commands import run_pdiff
from pdiff import RecipeError, load_recipe
from pdiff.recipes import shipped_recipes
from pdiff.recipes.document import parse_document

MINE = """\
extends: ma-pdm
description: Café at night
train:
  learning_rate: 3e-4
models:
  main:
    sampler: {steps: 7}
"""


@pytest.fixture
def write(tmp_path):
    def write_file(text, name="mine.yaml"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return write_file


def refusal(*arguments, **options):
    with pytest.raises(RecipeError) as caught:
        load_recipe(*arguments, **options)
    return str(caught.value)


def main_model(*arguments, **options):
    return load_recipe(*arguments, **options).models["main"].options


@pytest.mark.parametrize(
    ("right", "wrong", "expected"),
    [
        ("train:", "trian:", ":3: trian: unknown key 'trian'. Did you mean 'train'?"),
        ("extends", "extend", ":1: extend: unknown key 'extend'. Did you mean 'extends'?"),
        ("learning_rate", "learning-rate", ":4: train.learning-rate: unknown key"),
        (
            "{steps",
            "{step",
            ":7: models.main.sampler.step: unknown key 'step'. Did you mean 'steps'",
        ),
        (
            "{steps: 7}",
            "ddin",
            ":7: models.main.sampler: unknown sampler 'ddin'. Did you mean 'ddim'",
        ),
        ("{steps: 7}", "{type: unet}", ":7: models.main.sampler: unknown sampler 'unet'"),
        ("main:", "mian:", ":6: models.mian: give the name of a model, or a mapping with 'type:'"),
        ("3e-4", "-1", ":4: train.learning_rate: Input should be greater than 0, not -1"),
        ("3e-4", "0,0003", ":4: train.learning_rate: Input should be a valid number"),
        ("3e-4", "true", ":4: train.learning_rate: Input should be a number, not True"),
        (
            "ma-pdm",
            "ma-pmd",
            ":1: extends: There is no recipe or file named 'ma-pmd'. Did you mean",
        ),
        ("models:", "train:", ":5: the key 'train' is given twice"),
        ("  learning", "\tlearning", ":4: this is not valid YAML"),
    ],
)
def test_a_mistake_is_refused_with_its_place(right, wrong, expected, write):
    path = write(MINE.replace(right, wrong))
    assert f"{path}{expected}" in refusal(path)


def test_a_mistake_is_placed_in_the_file_or_override_that_made_it(write):
    write(MINE.replace("3e-4", "0"), "parts/base.yaml")
    write("extends: base.yaml", "parts/middle.yaml")
    message = refusal(write("extends: parts/middle.yaml"), ["footage.histroy=2"])
    assert "base.yaml:4: train.learning_rate" in message
    assert "--set footage.histroy: footage.histroy: unknown key" in message
    assert "write KEY=VALUE" in refusal("fast", ["train.steps"])
    assert "there is no model 'mian'" in refusal("ma-pdm", ["score.terms.prediction.model=mian"])
    assert "Did you mean 'fast'" in refusal("fsat")
    assert "Did you mean 'tiny'" in refusal("fast", size="tny")


def test_layers_apply_in_order_of_parents_size_file_and_overrides(write):
    write("train: {batch: 3, warmup: 5}", "first.yaml")
    write("train: {batch: 5, clip: 2}", "second.yaml")
    path = write("extends: [ma-pdm, first.yaml, second.yaml]\ntrain: {steps: 9, clip: 3}")
    recipe = load_recipe(path, ["train.clip=4", "train.clip=5"], "tiny")
    train = recipe.train
    assert (train.warmup, train.batch, train.steps, train.clip) == (5, 5, 9, 5)
    assert recipe.footage == load_recipe("ma-pdm", size="tiny").footage
    assert recipe.footage != load_recipe(path).footage


def test_a_dotted_key_is_short_for_nested_ones(write):
    head = "extends: ma-pdm\ndescription: Café at night\ntrain.learning_rate: 3e-4\n"
    path = write(f"{head}models.main.sampler:\n  steps: 7", "dotted.yaml")
    assert load_recipe(path) == load_recipe(write(MINE))
    path = write(f"{head}models.main.sampler:\n  step: 7")
    assert f"{path}:5: models.main.sampler.step: unknown key" in refusal(path)


def test_the_manuals_recipes_load(write):
    page = (Path(__file__).parents[2] / "docs/recipes.md").read_text(encoding="utf-8")
    recipes = [load_recipe(write(text)) for text in re.findall(r"(?s)```yaml\n(.*?)```", page)]
    assert [*recipes[0].models["main"].options.conditions] == ["motion", "place"]


def test_a_component_keeps_its_options_until_its_type_changes(write):
    path = write(MINE)
    assert main_model(path, ["models.main.sampler=ddim"]).sampler.options.steps == 7
    assert main_model(path, {"models.main.sampler.type": "denoise"}).sampler.options.sigma == 0.5
    assert [*main_model(path, ["models.main.conditions.motion=null"]).conditions] == ["appearance"]
    assert main_model(path, ["models.main.denoiser.widths=[8, 16]"]).denoiser.options.widths == (
        8,
        16,
    )


def test_an_option_can_be_set_on_a_component_that_the_recipe_left_to_its_default(write):
    path = write("models: {main: patch-diffusion}")
    changed = main_model(path, ["models.main.sampler.steps=3", "models.main.patch=32"])
    assert (changed.sampler.component.name, changed.sampler.options.steps) == ("ddim", 3)


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + MINE.encode(),
        MINE.encode("utf-16"),
        MINE.replace("\n", "\r\n"),
        MINE.replace("\n", "  \n\n").replace("\n  ", "\n    "),
        f"# A title\n---\n{MINE}...\n",
        MINE.replace("3e-4", "'0.0003'").replace("ma-pdm", '"ma-pdm" # base').rstrip(),
        MINE.replace("3e-4", "3E-04") + "score:\n  # median: 1\n",
    ],
)
def test_files_as_editors_save_them(saved, write):
    clean = load_recipe(write(MINE, "clean.yaml"))
    assert (clean.train.learning_rate, clean.description) == (0.0003, "Café at night")
    assert load_recipe(write(saved)) == clean


def laughs():
    lines = [f"a{i}: &a{i} [{', '.join([f'*a{i - 1}'] * 9)}]" for i in range(1, 12)]
    return "\n".join(["a0: &a0 x", *lines])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("#" * 300_000, "limit of 256 KiB"),
        ("a: " + "[" * 100_000, "limit of 32 levels"),
        ("a: &a [*a]", "limit of 32 levels"),
        (laughs(), "limit of 20,000 values"),
        ("extends: mine.yaml", "extends itself"),
        (f"extends: {['ma-pdm'] * 40}", "at most 32 files"),
        (MINE.encode("cp1252"), "Save it as UTF-8"),
        ("", "must hold a mapping"),
        ("- fast", "must hold a mapping"),
        (MINE.replace("extends: ", "extends:\xa0"), "Line 1 holds a non-breaking space"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_limits_and_files_that_are_no_recipe(text, expected, write):
    assert expected in refusal(write(text))


@pytest.mark.parametrize("name", shipped_recipes())
def test_a_shipped_recipe_survives_being_shown_and_copied(name, cli, write, tmp_path):
    recipe = load_recipe(name)
    assert load_recipe(write(cli("recipes", "show", name))) == recipe
    cli("recipes", "copy", name, tmp_path / "copy.yaml")
    assert load_recipe(tmp_path / "copy.yaml") == recipe


@pytest.mark.parametrize(
    "text",
    ["01_0014", "1_000", "007", "0x1f", "2026-01-01", "12:30", "no", "on", ".nan", "9" * 5000],
)
def test_a_name_stays_text(text):
    assert parse_document(text, "text").value == text


def test_numbers_and_words_follow_yaml_1_2():
    found = parse_document("[2e-4, -3, 0, .5, 1.0e-09, true, False, null, ~, '1']", "text").value
    assert repr(found) == repr([2e-4, -3, 0, 0.5, 1e-9, True, False, None, None, "1"])


def test_nesting_may_reach_the_limit():
    assert parse_document("[" * 32 + "1" + "]" * 32, "text").value
    with pytest.raises(RecipeError, match="limit of 32 levels"):
        parse_document("[" * 33 + "1" + "]" * 33, "text")


def test_text_that_looks_like_a_number_survives_being_saved(write):
    recipe = load_recipe("fast", {"description": "1e3"})
    assert load_recipe(write(recipe.to_yaml())) == recipe


def test_copy_never_overwrites_unasked(cli, write, tmp_path):
    path = write(MINE, "fast.yaml")
    with pytest.raises(RecipeError, match="--overwrite"):
        cli("recipes", "copy", "fast", tmp_path)
    assert path.read_text() == MINE
    cli("recipes", "copy", "fast", tmp_path, "--overwrite")
    assert load_recipe(path) == load_recipe("fast")


def test_validate_builds_the_parts(cli):
    assert (
        cli("recipes", "validate", "ma-pdm", "--quick")
        == "ma-pdm is valid: 15,522,054 parameters\n"
    )
    with pytest.raises(RecipeError, match=r"models\.main: a patch of 512 is larger"):
        cli("recipes", "validate", "ma-pdm", "--set", "models.main.patch=512")


def test_training_refuses_a_mistake_before_it_looks_at_footage(write, tmp_path):
    path = write(MINE.replace("{steps: 7}", "ddin"))
    done = run_pdiff("train", path, "--data", "nowhere", "--out", tmp_path / "model", ok=False)
    assert done.stderr.startswith(f"Error: {path}:7: models.main.sampler")
    assert not (tmp_path / "model").exists()


def test_the_version_is_the_installed_one(cli):
    assert cli("--version") == f"pdiff {version('pdiff-vad')}\n"
