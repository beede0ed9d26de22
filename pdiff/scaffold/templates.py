"""The files of a new plugin, besides its component."""

from string import Template

PYPROJECT = Template("""\
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

# Install this beside pdiff, which is not on PyPI and so is not listed as a dependency.
[project]
name = "pdiff-$name"
version = "0.1.0"
description = "The $kind '$name' for pdiff"
readme = "README.md"
requires-python = ">=3.11"

# pdiff offers every component that this module defines.
[project.entry-points.pdiff]
$name = "$module"

[tool.hatch.build.targets.wheel]
only-include = ["$module.py"]

[tool.pytest.ini_options]
pythonpath = ["."]
""")

README = Template("""\
# pdiff-$name

The $kind `$name` for pdiff. Where pdiff is installed, and `normal` is some normal footage:

```sh
pip install -e . pytest
pytest
pdiff train recipe.yaml --data normal --out model
```
""")

TEST = Template("""\
from pdiff.testing import check
from $module import $title


def test_contract():
    check($title)
""")


def _changing(base: str, model: str, change: str) -> Template:
    return Template(f"extends: {base}\nmodels.{model}.{change}\n")


RECIPES = {
    "condition": _changing("fast", "pixels", "conditions.$name: $name"),
    "cropper": _changing("fast", "pixels", "score_cropper: $name"),
    "denoiser": _changing("fast", "pixels", "denoiser: $name"),
    "error": _changing("fast", "pixels", "errors.error: $name"),
    "extractor": _changing("fast", "pixels", "conditions.$name: {type: features, source: $name}"),
    "memory": _changing("ma-pdm", "main", "conditions.appearance.memory: $name"),
    "model": Template("models:\n  main: $name\ntrain: {steps: 500, learning_rate: 1e-2}\n"),
    "postprocessor": Template("extends: fast\nscore: $name\n"),
    "sampler": _changing("fast", "pixels", "sampler: $name"),
    "scene": Template("extends: fast\nscene: $name\n"),
    "schedule": _changing("fast", "pixels", "schedule: $name"),
    "target": _changing("fast", "pixels", "target: $name"),
}
"""For each kind, a recipe that puts the new component to use."""
