"""Accepting on part of the real CUHK Avenue, whose incidents are of several kinds."""

import shutil

import pytest

import pdiff

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def avenue(test_data):
    return test_data / "scenes/avenue"


@pytest.fixture(scope="module")
def model(avenue, tmp_path_factory):
    folder = tmp_path_factory.mktemp("avenue") / "model"
    pdiff.train("fast", avenue / "train", folder)
    return folder


@pytest.mark.parametrize(
    ("accepted", "silenced", "kept"),
    [("17", ["17", "18"], ["08", "19", "20", "21"]), ("04", ["04"], ["17"])],
    ids=["the dancer", "a runner"],
)
def test_its_like_is_silenced_and_other_kinds_are_caught(
    avenue, model, tmp_path, accepted, silenced, kept
):
    def seconds_of_alarm(folder, name):
        events = pdiff.Detector.load(folder).score(avenue / f"test/{name}.mp4").events
        return max((event.end - event.start for event in events), default=0)

    told = shutil.copytree(model, tmp_path / "model")
    pdiff.accept(told, avenue / f"test/{accepted}.mp4")
    for name in silenced:
        assert seconds_of_alarm(told, name) == 0 < seconds_of_alarm(model, name), name
    for name in kept:
        assert seconds_of_alarm(told, name) > 0.7 * seconds_of_alarm(model, name) > 0, name
