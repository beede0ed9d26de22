import os
from pathlib import Path

import pytest
from typer.testing import CliRunner

import pdiff
from pdiff.cli import app
from pdiff.console import show_messages
from pdiff.core.registry import registry
from pdiff.demo.scene import Actor, film, record, walkers


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["PDIFF_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def _messages():
    show_messages()


@pytest.fixture(scope="session")
def test_data():
    if not os.environ.get("PDIFF_TEST_DATA"):
        pytest.skip("PDIFF_TEST_DATA does not name the folder of real footage")
    return Path(os.environ["PDIFF_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def normal_footage(tmp_path_factory):
    """A folder of three normal videos, of four seconds each."""
    folder = tmp_path_factory.mktemp("normal")
    for seed in range(3):
        record(folder / f"day{seed}.mp4", film(walkers(4, seed), 4))
    return folder


@pytest.fixture(scope="session")
def incident_video(tmp_path_factory):
    """Ten seconds, in which a van speeds through from 4 s to 6 s."""
    van = Actor(
        4, x=0, y=90, speed=70, size=(44, 26), colour=(200, 30, 30), is_person=False, leaves=6
    )
    path = tmp_path_factory.mktemp("incident") / "incident.mp4"
    return record(path, film([*walkers(10, seed=9), van], 10))


@pytest.fixture(scope="session")
def fast_model(tmp_path_factory):
    """A briefly trained `fast`, good enough to raise one event in `incident_video`. Read only."""
    folder = tmp_path_factory.mktemp("fast")
    record(folder / "normal.mp4", film(walkers(60, seed=5), 60))
    pdiff.train("fast", folder / "normal.mp4", folder / "model", overrides=["train.steps=150"])
    return folder / "model"


@pytest.fixture
def isolated_registry():
    """The plugins that a test loads are forgotten after it."""
    registry.cache_clear()
    yield registry()
    registry.cache_clear()


@pytest.fixture
def cli():
    """Run a command in this process, and give its stdout. A PdiffError is raised as it is."""

    def run(*arguments):
        done = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return done.stdout

    return run
