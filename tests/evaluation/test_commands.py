"""`pdiff eval` and `pdiff data check`."""

import json

import pytest
from typer.testing import CliRunner

from pdiff import LabelError, PdiffError
from pdiff.cli import app
from pdiff.report.summary import Outcome, VideoSummary
from pdiff.results import Event, ScoresWriter, write_events
from videos import numbered_frames, write_frames, write_video


def run(command):
    return CliRunner().invoke(app, command.split(), catch_exceptions=False)


@pytest.fixture(autouse=True)
def footage(tmp_path, monkeypatch):
    """Two videos of 30 frames, of which the gate's last ten are anomalous."""
    monkeypatch.chdir(tmp_path)
    write_video("test/gate.mp4", numbered_frames(30))
    write_frames("test/yard", numbered_frames(30))
    (tmp_path / "labels.csv").write_text("video,first_frame,last_frame\ngate.mp4,20,29\n")


def write_scores(path, lengths, empty=()):
    with ScoresWriter(path) as writer:
        for video, length in lengths.items():
            for frame in range(length):
                score = None if frame in empty else float(video == "gate" and frame >= 20)
                writer.write(video, frame, frame / 10, score)


def test_eval_judges_scores_and_the_events_beside_them(tmp_path):
    write_scores(tmp_path / "run/scores.csv", {"gate": 30, "yard": 30}, empty=(0, 1))
    write_events(tmp_path / "run/events.json", [Event("gate", 2.2, 2.9, 22, 29, 1)])
    shown = run("eval --scores run/scores.csv --labels labels.csv --out out").stdout
    metrics = json.loads((tmp_path / "out/metrics.json").read_text())
    assert (metrics["micro_auc"], metrics["frames"], metrics["protocol"]) == (1, 56, "default")
    assert "Micro AUC  1.0000" in shown
    assert "1 without labels" in shown
    assert "1 of 1 caught, median delay 0.2 s" in shown
    assert metrics["labels"]["sha256"][:12] in shown


@pytest.mark.parametrize(
    ("lengths", "message"),
    [({"gate": 30}, "no scores for 'yard'"), ({"gate": 30, "yard": 25}, "'yard' has 30 frames")],
)
def test_scores_are_checked_against_the_footage(tmp_path, lengths, message):
    write_scores(tmp_path / "s.csv", lengths)
    with pytest.raises(LabelError, match=message):
        run("eval --scores s.csv --data test --labels labels.csv --out out")
    assert not (tmp_path / "out").exists()


def test_labels_and_protocol_are_checked_before_the_model_is_loaded(tmp_path):
    with pytest.raises(PdiffError, match="Did you mean 'ma-pdm'"):
        run("eval absent --data test --labels labels.csv --protocol mapdm --out out")
    (tmp_path / "labels.csv").write_text("video,first_frame,last_frame\ngate,20,30\n")
    with pytest.raises(LabelError, match="last frame is 29"):
        run("eval absent --data test --labels labels.csv --out out")


def test_damaged_footage_is_evaluated_and_still_fails_the_run(tmp_path, monkeypatch):
    def score_into(model, videos, out, **_):
        write_scores(out / "scores.csv", {video.name: 30 for video in videos}, empty=(9,))
        return Outcome(videos=[VideoSummary(video, failed=True) for video in videos])

    monkeypatch.setattr("pdiff.cli.score.score_into", score_into)
    assert run("eval model --data test --labels labels.csv --out out").exit_code == 1
    assert json.loads((tmp_path / "out/metrics.json").read_text())["frames_left_out"] == 2


def test_check_describes_sound_data():
    result = run("data check test --labels labels.csv")
    assert result.exit_code == 0
    for fact in (
        "2 videos, 60 frames",
        "80x48, grey, 10 fps",
        "--fps",
        "10 of 60",
        "Problems   none",
    ):
        assert fact in result.stdout


def test_check_lists_every_problem(tmp_path):
    (tmp_path / "test/broken.avi").write_text("junk")
    (tmp_path / "test/yard/004.png").write_text("junk")
    (tmp_path / "test/yard/008.png").unlink()
    (tmp_path / "labels.csv").write_text("video,first_frame,last_frame\ngates,20,29\n")
    result = run("data check test --labels labels.csv")
    assert result.exit_code == 1
    for problem in ("broken.avi", "004.png", "007.png and 009.png", "Did you mean 'gate'"):
        assert problem in result.stdout
