"""Telling a model that something is normal, and taking that back."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import pdiff
from pdiff.demo.scene import WALKING, Actor, film, record, walkers
from pdiff.results import read_events

VAN = Actor(2, 0, 90, 70, size=(44, 26), colour=(200, 30, 30), is_person=False, leaves=5)
WRONG_WAY = Actor(8, 200, 90, -3 * WALKING, leaves=11)
BOX = Actor(14, 100, 90, size=(16, 14), colour=(40, 60, 230), is_person=False, stops=14.5)


@pytest.fixture
def model(fast_model, tmp_path):
    return shutil.copytree(fast_model, tmp_path / "model")


@pytest.fixture(scope="module")
def later(tmp_path_factory):
    """The van again, a little lower and faster, and then two incidents of other kinds."""
    actors = [*walkers(19, seed=3), replace(VAN, y=96, speed=76), WRONG_WAY, BOX]
    return record(tmp_path_factory.mktemp("later") / "later.mp4", film(actors, 19))


def caught(model, video):
    events = pdiff.Detector.load(model).score(video).events
    actors = {"van": VAN, "wrong way": WRONG_WAY, "box": BOX}
    return {
        name
        for name, actor in actors.items()
        if any(actor.start - 1 <= event.start <= actor.start + 3 for event in events)
    }


def test_the_like_of_a_video_stops_alarming_until_it_is_undone(cli, model, later, tmp_path):
    before = pdiff.Detector.load(model).score(later).score
    assert caught(model, later) == {"van", "wrong way", "box"}
    video = record(tmp_path / "van.mp4", film([*walkers(7, seed=4), VAN], 7))

    assert cli("accept", model, video).startswith(f"Accepted 1: {video}")
    assert caught(model, later) == {"wrong way", "box"}
    assert cli("accept", model, "--list").startswith(f"1: {video}")

    cli("accept", model, "--undo", 1)
    assert cli("accept", model, "--list") == "Nothing is accepted.\n"
    np.testing.assert_array_equal(pdiff.Detector.load(model).score(later).score, before)


def test_only_the_marked_event_of_a_video_is_accepted(cli, model, later, tmp_path):
    # The two cross at the same time, so only the event's box can tell them apart.
    above = replace(WRONG_WAY, start=2, y=40, leaves=5)
    video = record(tmp_path / "both.mp4", film([*walkers(7, seed=4), VAN, above], 7))
    cli("score", model, video, "--out", tmp_path / "results", "--no-report")
    events = read_events(tmp_path / "results/events.json")
    van = max(events, key=lambda event: event.box[3])
    marked = tmp_path / "normal.json"
    marked.write_text(json.dumps({"events": [van.id]}))

    cli("accept", model, "--results", tmp_path / "results", "--marked", marked)
    assert [each.event for each in pdiff.accepted(model)] == [van.id]
    assert caught(model, later) == {"wrong way", "box"}
    (left,) = pdiff.Detector.load(model).score(video).events
    assert left.box[3] < van.box[3]


def test_it_outlasts_calibrating_and_turning_a_term_off(model, later, normal_footage, tmp_path):
    pdiff.accept(model, record(tmp_path / "van.mp4", film([VAN], 7)))
    pdiff.calibrate(model, normal_footage, overrides=["score.terms.scene.weight=0"])
    assert [each.number for each in pdiff.accepted(model)] == [1]
    assert len(pdiff.Detector.load(model).ensemble.postprocessor.accepted.keys) > 0
    with pytest.raises(pdiff.RecipeError, match="accept --undo"):
        pdiff.Detector.load(model, overrides=["score.terms.colour=null"])


def test_a_stream_that_is_running_takes_it_up(model, tmp_path):
    stream = pdiff.Detector.load(model).stream(fps=10)
    frames = list(film([VAN], 7))
    for frame in frames:
        stream.push(frame)
    pdiff.accept(model, record(tmp_path / "van.mp4", frames))
    told = pdiff.Detector.load(model)
    assert told.can_take_over(stream)
    told.take_over(stream)
    for frame in frames:
        stream.push(frame)
    stream.close()
    assert [event.start < 7 for event in stream.events] == [True]


def test_footage_with_nothing_unusual_says_so(cli, model, tmp_path):
    empty = record(tmp_path / "empty.mp4", film([], 3))
    assert "nothing in it was unusual" in cli("accept", model, empty)


def test_a_refusal_leaves_the_model_as_it_was(model, later, tmp_path):
    before = {path.name: path.read_bytes() for path in model.glob("*.*") if path.stem}
    (tmp_path / "not.mp4").write_text("no video")
    with pytest.raises(pdiff.FootageError, match=r"not\.mp4"):
        pdiff.accept(model, [later, tmp_path / "not.mp4"])
    with pytest.raises(pdiff.PdiffError, match="under the number 3"):
        pdiff.undo_accept(model, [3])
    with pytest.raises(pdiff.PdiffError, match="folder of results"):
        pdiff.accept(model, events=["abc"])
    assert {name: (model / name).read_bytes() for name in before} == before


def test_a_model_with_no_memory_is_refused(normal_footage, later, tmp_path):
    pdiff.train("frame-difference", normal_footage, tmp_path / "model")
    with pytest.raises(pdiff.ModelError, match="no memory"):
        pdiff.accept(tmp_path / "model", later)
