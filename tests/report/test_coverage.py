"""Every second is scored, or reported with its cause, and a recorder's pieces are one recording."""

import json
import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

import pdiff
from pdiff.cli import app
from pdiff.results import read_events, read_scores
from pdiff.video.reader import source_pictures
from videos import write_frames, write_video

PIECES = [f"gate_2024-05-01_13-05-{second:02}" for second in (0, 5)]


@pytest.fixture(scope="module")
def pictures(incident_video):
    return [picture for *_, picture in source_pictures(pdiff.Video("", incident_video))]


@pytest.fixture(scope="module")
def pieces(pictures, tmp_path_factory):
    """The incident's video, cut in two as the van passes."""
    folder = tmp_path_factory.mktemp("pieces")
    for name, first in zip(PIECES, (0, 50), strict=True):
        write_video(folder / f"{name}.mp4", pictures[first : first + 50])
    return folder


def page_data(out):
    line = next(x for x in (out / "report.html").read_text().splitlines() if "const report" in x)
    return json.loads(line.removeprefix("const report = ").removesuffix(";"))


def test_what_is_not_scored_is_in_the_summary_the_file_and_the_page(fast_model, pictures, tmp_path):
    footage, out, calm = tmp_path / "footage", tmp_path / "out", pictures[:30]
    (write_frames(footage / "damaged", calm) / "015.png").write_text("junk")
    write_video(
        footage / "paused.mp4", calm, times=[*np.arange(15) / 10, *np.arange(115, 130) / 10]
    )
    write_video(footage / "square.mp4", [picture[:, :144] for picture in calm])
    (footage / "junk.mp4").write_text("junk")
    (footage / "notes.txt").touch()
    arguments = ["score", fast_model, footage, "--out", out, "--fps", 10, "--ignore", "0,0,128,72"]
    done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == 1

    coverage = json.loads((out / "coverage.json").read_text())
    videos = {video["video"]: video for video in coverage["videos"]}
    spans = {
        name: [
            (s["cause"], s["start"], s["end"]) for s in video["unscored"] if s["cause"] != "warm-up"
        ]
        for name, video in videos.items()
    }
    assert spans == {
        "damaged": [("lost", 1.5, 1.6)],
        "paused": [("gap", 1.5, 11.5)],
        "square": [("failed", 0, 3)],
        "junk": [("failed", 0, 0)],
    }
    scored = 0
    for name, scores in read_scores(out / "scores.csv").items():
        video, count = videos[name], int(np.isfinite(scores.score).sum())
        unscored = sum(span["end"] - span["start"] for span in video["unscored"])
        assert video["scored_frames"] == count
        assert count / 10 + unscored == pytest.approx(video["seconds"])
        assert video["ignored_share"] == 0.25
        scored += count
    assert [file["path"] for file in coverage["passed_over"]] == [str(footage / "notes.txt")]
    for fact in (
        f"in {scored} frames",
        f"Scored {scored / 10:.1f} s of 19.0 s",
        "paused, 1.5 s to 11.5 s: nothing was recorded",
        "1 video of unknown length",
        "Ignored 25.0% of the picture",
        "notes.txt",
    ):
        assert fact in done.stdout
    shown = {video["name"]: len(video["unscored"]) for video in page_data(out)["videos"]}
    assert shown == {name: len(video["unscored"]) for name, video in videos.items()}


def test_an_incident_across_two_pieces_is_one_event(fast_model, pieces, tmp_path, cli):
    labels, out = tmp_path / "labels.csv", tmp_path / "out"
    labels.write_text(f"video,start,end\n{PIECES[0]},4,5\n{PIECES[1]},0,1\n")
    shown = cli("eval", fast_model, "--data", pieces, "--labels", labels, "--out", out)
    (event,) = read_events(out / "events.json")
    assert [piece[0] for piece in event.pieces] == PIECES
    assert np.isfinite(read_scores(out / "scores.csv")[PIECES[1]].score).all()
    assert "2 of 2 caught" in shown
    assert "0 false" in shown

    page = page_data(out)
    (listed,) = page["events"]
    before, after = listed["parts"]
    assert (before["end"], after["start"], page["videos"][0]["next"]) == (5, 0, 1)
    assert after["track"][0][0] == 0
    assert before["track"][-1][1] <= after["track"][0][1] < after["track"][-1][1], "it drives right"


def test_a_broken_piece_costs_only_itself(fast_model, pieces, tmp_path, monkeypatch):
    videos = pdiff.find_videos(shutil.copytree(pieces, tmp_path / "pieces"), split="test")
    (tmp_path / "junk.mp4").write_text("junk")
    videos.insert(1, pdiff.Video("junk", tmp_path / "junk.mp4"))
    monkeypatch.setattr("pdiff.scoring.group_recordings", lambda videos: [videos])
    outcome = pdiff.score_and_report(pdiff.Detector.load(fast_model), videos, tmp_path / "out")
    assert outcome.failed == ["junk"]
    assert [video.frames for video in outcome.videos] == [50, 0, 50]


def test_a_camera_fault_is_told_apart_from_anomalies(fast_model, pictures, tmp_path, cli):
    video = write_video(tmp_path / "other.mp4", [picture[::-1, ::-1] for picture in pictures[:40]])
    shown = cli("score", fast_model, video, "--out", tmp_path / "out")
    assert shown.startswith("0 events")
    assert "Camera fault in other" in shown
    assert "not a view that the model knows" in shown
    assert [event["kind"] for event in page_data(tmp_path / "out")["events"]] == ["unknown-view"]


def test_the_pages_labels_follow_the_frames_real_times(fast_model, pictures, tmp_path, cli):
    times = [*np.arange(20) / 10, *np.arange(20, 120, 5) / 10]
    video = write_video(tmp_path / "a.mp4", pictures[:40], times=times)
    labels, out = tmp_path / "labels.csv", tmp_path / "out"
    labels.write_text("video,start,end\na,1,1.5\n")
    cli("eval", fast_model, "--data", video, "--labels", labels, "--out", out)
    assert page_data(out)["videos"][0]["labels"] == [{"start": 1, "end": 1.6}]
