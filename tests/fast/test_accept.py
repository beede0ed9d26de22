"""Telling a model that something is normal, and taking that back."""

import json
import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch

import pdiff
from pdiff.demo.scene import WALKING, Actor, film, record, walkers
from pdiff.results import read_events
from pdiff.video.writer import snapshot
from pdiff_plugins.clips import Clip
from pdiff_plugins.positive_sum import PositiveSum
from pdiff_plugins.signatures import TRAITS, signatures, unlikeness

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

    assert cli("accept", model, video).startswith(f"Accepted 1: {video.name}")
    assert caught(model, later) == {"wrong way", "box"}
    assert cli("accept", model, "--list").startswith(f"1: {video.name}")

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


@pytest.mark.parametrize("by_id", [True, False])
def test_a_watchs_clip_accepts_its_own_event_alone(cli, model, later, tmp_path, by_id):
    # The source is larger than its clips, and they start after it does.
    above = replace(WRONG_WAY, start=5, y=40, leaves=8)
    frames = film([*walkers(10, seed=4), replace(VAN, start=5, leaves=8), above], 10)
    video = record(tmp_path / "Gate.mp4", (cv2.resize(frame, (512, 288)) for frame in frames))
    clips, site = tmp_path / "clips", tmp_path / "site.yaml"
    cameras = {"Gate": {"source": str(video), "model": str(model)}}
    sink = {"type": "clip", "folder": str(clips), "side": 320}
    site.write_text(json.dumps({"cameras": cameras, "sinks": [sink]}))
    notices = map(json.loads, cli("watch", "--config", site).splitlines())
    van = max((n for n in notices if n["kind"] == "anomaly"), key=lambda n: n["box"][3])

    if by_id:
        cli("accept", model, "--clips", clips, "--event", van["id"])
    else:
        cli("accept", model, shutil.move(van["clip"], tmp_path / "kept.mp4"))
    assert [each.event for each in pdiff.accepted(model)] == [van["id"]]
    assert caught(model, later) == {"wrong way", "box"}
    (left,) = pdiff.Detector.load(model).score(video).events
    assert left.box[3] < van["box"][3]


def clip_of(folder, frames):
    notice = pdiff.Notice("anomaly", "start", "a", "", "gate", 1, first_frame=10)
    sink = Clip(Clip.Options(folder=folder))
    sink.send(replace(notice, box=(0, 0, 256, 144), size=(256, 144)))
    for number, frame in enumerate(frames):
        sink.see("gate", number / 10, snapshot(frame, 256))
    return sink


def test_a_clip_that_is_unfinished_missing_or_another_cameras_is_refused(model, tmp_path):
    other = np.random.default_rng(0).integers(0, 255, (144, 256, 3), np.uint8)
    sink = clip_of(tmp_path / "clips", [other] * 30)
    with pytest.raises(pdiff.PdiffError, match="not whole yet"):
        pdiff.accept(model, results=tmp_path / "clips", events=["a"])
    sink.close()
    with pytest.raises(pdiff.PdiffError, match="no clip of an event 'b'"):
        pdiff.accept(model, results=tmp_path / "clips", events=["b"])
    with pytest.raises(pdiff.FootageError, match="model of the camera that it came from"):
        pdiff.accept(model, results=tmp_path / "clips", events=["a"])
    assert not pdiff.accepted(model)


def test_an_event_of_which_nothing_is_kept_is_warned_of(model, tmp_path, capsys):
    clip_of(tmp_path / "clips", film([], 3)).close()
    pdiff.accept(model, tmp_path / "clips/a.mp4")
    assert "will still alarm" in " ".join(capsys.readouterr().err.split())


def test_a_fainter_thing_is_like_an_accepted_one_but_not_a_stronger_or_a_larger():
    def signature(strength, side=3, heading=1):
        parts = torch.zeros(1, 1, 9, 9)
        parts[..., 4 - side // 2 : 5 + side // 2, 4 - side // 2 : 5 + side // 2] = strength
        middle = torch.arange(81).view(1, 9, 9) == 40
        return signatures(parts, [torch.full((1, TRAITS, 9, 9), heading)], middle)

    near, far = PositiveSum.Options().likeness
    accepted = signature(10)
    assert unlikeness(torch.cat([signature(3), signature(14)]), accepted).max() < near
    others = [
        signature(30),
        signature(10, side=7),
        signature(10, side=1),
        signature(10, heading=-1),
    ]
    assert unlikeness(torch.cat(others), accepted).min() > far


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
    assert "nothing in it raised an alarm" in cli("accept", model, empty)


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


def test_an_edited_recipe_does_not_cost_the_model_its_threshold(model, later):
    recipe = model / "recipe.yaml"
    original = recipe.read_text()
    recipe.write_text(original.replace("weight: 1.5", "weight: 2.5"))
    with pytest.raises(pdiff.PdiffError, match="has been edited"):
        pdiff.accept(model, later)
    recipe.write_text(original)
    assert pdiff.Detector.load(model).threshold is not None


def test_a_model_with_no_memory_is_refused(normal_footage, later, tmp_path):
    pdiff.train("frame-difference", normal_footage, tmp_path / "model")
    with pytest.raises(pdiff.ModelError, match="no memory"):
        pdiff.accept(tmp_path / "model", later)
