"""An event's id leads back to its footage."""

import json
from datetime import UTC, datetime, timedelta

import pytest

import pdiff
from pdiff.report.marked import find_events, read_marked
from pdiff.results import Event, event_id, read_events
from pdiff.video.reader import source_pictures
from videos import remux, write_video


@pytest.fixture(scope="module")
def pictures(incident_video):
    return [picture for *_, picture in source_pictures(pdiff.Video("", incident_video))]


def test_an_id_is_shown_survives_rescoring_and_finds_the_pieces(
    cli, fast_model, pictures, tmp_path, monkeypatch
):
    cuts = {0: 30, 3: 50, 5: 100}
    paths = [
        write_video(tmp_path / f"nvr/2024-05-01_12-00-0{second}.mp4", pictures[10 * second : stop])
        for second, stop in cuts.items()
    ]
    monkeypatch.chdir(tmp_path)
    printed = cli("score", fast_model, "nvr", "--out", "out", "--no-report")
    (event,) = read_events(tmp_path / "out/events.json")
    assert f"{event.id}  2024-05-01_12-00-03" in printed
    began = datetime(2024, 5, 1, 12, 0, 3) + timedelta(seconds=event.start)
    assert datetime.fromisoformat(event.began) == began

    write_video(tmp_path / "nvr/0-another.mp4", pictures)
    cli("score", fast_model, "nvr", "--out", "out", "--no-report")
    monkeypatch.chdir("/")
    (tmp_path / "normal.json").write_text(json.dumps({"events": [event.id, event.id]}))
    (found,) = find_events(tmp_path / "out", read_marked(tmp_path / "normal.json"))
    assert [video.path for video in (found.before, *found.videos)] == paths
    assert found.event.track == event.track

    with pytest.raises(pdiff.PdiffError, match="has no event 'nothing'"):
        find_events(tmp_path / "out", ["nothing"])
    paths[0].unlink()
    assert find_events(tmp_path / "out", [event.id])[0].before is None
    write_video(paths[2], pictures[:50])
    with pytest.raises(pdiff.FootageError, match="has changed since"):
        find_events(tmp_path / "out", [event.id])


def test_a_creation_time_gives_the_time_of_day(fast_model, incident_video, tmp_path):
    remux(
        incident_video, tmp_path / "phone.mp4", metadata={"creation_time": "2024-05-01T12:00:00Z"}
    )
    videos = pdiff.find_videos([tmp_path / "phone.mp4", incident_video], split="test")
    detector = pdiff.Detector.load(fast_model)
    outcome = pdiff.score_and_report(detector, videos, tmp_path / "out", report=False)
    events = {event.video: event for event in outcome.events}
    began = datetime(2024, 5, 1, 12, tzinfo=UTC) + timedelta(seconds=events["phone"].start)
    assert datetime.fromisoformat(events["phone"].began) == began
    assert events["incident"].began is None


def test_twin_events_get_different_ids():
    event = Event("gate", 0, 1, 0, 10, 1)
    first = event_id(event, ())
    assert event_id(event, {first}) != first


@pytest.mark.parametrize("text", ["", "[1]", '{"event": ["a"]}', '{"events": [1]}'])
def test_a_wrong_file_of_marks_is_named(tmp_path, text):
    (tmp_path / "normal.json").write_text(text)
    with pytest.raises(pdiff.PdiffError, match=r"normal\.json.*It should be"):
        read_marked(tmp_path / "normal.json")
