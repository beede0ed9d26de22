"""`pdiff plugins new`, and the tutorial."""

import os
import re
import runpy
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

import pdiff
from pdiff.scaffold.templates import RECIPES

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("kind", RECIPES)
def test_a_new_plugin_passes_its_test_and_trains(
    kind, cli, isolated_registry, normal_footage, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    cli("plugins", "new", f"my-{kind}", "--kind", kind)
    folder, module = tmp_path / f"my-{kind}", f"pdiff_my_{kind}"
    monkeypatch.syspath_prepend(folder)
    runpy.run_path(str(folder / f"tests/test_{module}.py"))["test_contract"]()
    del sys.modules[module]
    pdiff.load_plugin(folder / f"{module}.py")
    brief = {"overrides": ["train.steps=2"], "size": None if kind == "model" else "tiny"}
    detector = pdiff.train(folder / "recipe.yaml", normal_footage, "model", **brief)
    assert detector.metadata.plugins[f"{module}.py"] == [f"{kind}/my-{kind}"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["../Up"], "lower-case words"),
        (["position"], "has a condition 'position' already"),
        (["plugins"], "pdiff-plugins exists already"),
        (["mine", "--kind", "denoizer"], "Did you mean 'denoiser'"),
        (["mine", "--out", "."], "not empty"),
    ],
)
def test_a_bad_name_or_place_writes_nothing(arguments, message, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("README.md").write_text("mine")
    with pytest.raises(pdiff.PluginError, match=message):
        cli("plugins", "new", *arguments)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def borrowed_environment(folder):
    """A virtual environment that sees this one's packages, and keeps what is installed in it."""
    venv.create(folder, symlinks=True)
    lines = [f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages()]
    (next(folder.glob("lib/*/site-packages")) / "borrowed.pth").write_text("".join(lines))
    for tool in ("pdiff", "pip", "pytest"):
        script = folder / "bin" / tool
        script.write_text(f'#!/bin/sh\nexec "{folder}/bin/python" -P -m {tool} "$@"\n')
        script.chmod(0o755)
    # pip reads "0" here as "no isolation", so that it builds with the hatchling at hand.
    offline = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0"}
    return os.environ | offline | {"PATH": f"{folder}/bin{os.pathsep}{os.environ['PATH']}"}


def sources(folder):
    files = [p for pattern in ("*.*", "tests/*.py") for p in folder.glob(pattern) if p.is_file()]
    return {file.relative_to(folder): file.read_text() for file in files}


@pytest.mark.slow
def test_the_tutorial_runs_as_printed_and_ends_in_the_example(normal_footage, tmp_path):
    page = (ROOT / "docs/plugins.md").read_text(encoding="utf-8")
    tutorial = page.partition("\n## Tutorial\n")[2].partition("\n## ")[0]
    env, work = borrowed_environment(tmp_path / "env"), tmp_path / "work"
    work.mkdir()
    (work / "normal").symlink_to(normal_footage)
    printed = ""
    for language, file, code in re.findall(r'(?s)```(\w+)(?: title="(.+?)")?\n(.*?)```', tutorial):
        if file:
            (work / file).write_text(code)
        elif language == "sh":
            shell = ["bash", "-e", "-c", code]
            done = subprocess.run(shell, cwd=work, env=env, capture_output=True, text=True)
            assert done.returncode == 0, done.stdout + done.stderr
            printed += done.stdout
        else:
            assert language == "text"
            assert code in printed
    assert "1 passed" in printed
    assert (work / "edges-results/scores.csv").exists()
    assert "pdiff-edges" in (work / "edges-model/model.json").read_text()
    assert sources(work / "edges") == sources(ROOT / "plugins/example")
