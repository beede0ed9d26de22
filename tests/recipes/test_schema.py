"""The JSON schema agrees with the loader."""

import json

import pytest
from jsonschema import Draft7Validator

from pdiff import load_recipe
from pdiff.recipes import shipped_recipes
from pdiff.recipes.describe import recipe_schema
from pdiff.recipes.document import parse_document, read_document

PLUGIN = """
import pdiff

class Glow(pdiff.Condition):
    class Options(pdiff.Options):
        gain: float = 2
        memory: pdiff.Choice[pdiff.Memory] | None = None
"""


@pytest.fixture(scope="module")
def validator():
    Draft7Validator.check_schema(schema := recipe_schema())
    return Draft7Validator(schema)


def test_every_shipped_recipe_fits_as_written_and_as_resolved(validator):
    for name, path in shipped_recipes().items():
        validator.validate(read_document(path).value)
        validator.validate(load_recipe(name).model_dump(mode="json"))


@pytest.mark.parametrize(
    "text",
    [
        "trian: {}",
        "train: {batch: 0}",
        "sizes: {tiny: {train: {stpes: 1}}}",
        "score: {terms: {a: {wieght: 1}}}",
        "models: {main: unet}",
        "models: {main: {type: patch-difusion}}",
        "models: {main: {type: patch-diffusion, sampler: {type: ddim, sigma: 1}}}",
    ],
)
def test_mistakes_do_not_fit(text, validator):
    assert not validator.is_valid(parse_document(text, "text").value)


def test_a_plugins_options_are_included(cli, isolated_registry, tmp_path):
    (tmp_path / "glow.py").write_text(PLUGIN)
    schema = json.loads(cli("recipes", "schema", "--plugin", tmp_path / "glow.py"))

    def fits(**options):
        conditions = {"mine": {"type": "glow", **options}, "removed": None}
        recipe = {"models": {"main": {"type": "patch-diffusion", "conditions": conditions}}}
        return Draft7Validator(schema).is_valid(recipe)

    assert fits(gain=3, memory={"type": "global", "slots": 4})
    assert not fits(gain="high")
    assert not fits(memory={"type": "global", "slot": 4})
