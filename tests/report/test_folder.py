"""A mistake costs nothing that was in the results folder."""

import os
import shutil
import signal
import subprocess
import time

import pytest

import pdiff
from commands import command, run_pdiff
from pdiff.demo.scene import film, record
from pdiff.inference.recorders import Recorder
from pdiff.report.marked import find_events
from pdiff.results import read_events, read_scores
from pdiff.scoring import score_videos
from videos import write_frames

RESULTS = {"scores.csv", "regions.csv", "events.json", "coverage.json", ".manifest.json"}


def is_content(path):
    return path.is_file() and path.name != ".lock"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if is_content(path)}


@pytest.fixture(scope="module")
def detector(fast_model):
    return pdiff.Detector.load(fast_model)


@pytest.fixture(scope="module")
def labels(tmp_path_factory):
    path = tmp_path_factory.mktemp("labels") / "labels.csv"
    path.write_text("video,start,end\nincident,4,6\n")
    return path


@pytest.fixture(scope="module")
def earlier(detector, incident_video, labels, tmp_path_factory):
    """An evaluated run, made twice over to show that it may replace its own files."""
    out = tmp_path_factory.mktemp("earlier")
    for _ in range(2):
        pdiff.score_and_report(detector, pdiff.find_videos(incident_video, split="test"), out)
        for _ in range(2):
            pdiff.evaluate(out / "scores.csv", labels, out=out)
    return out


MISTAKES = {
    "the model's footage is": lambda to: record(to / "a.mp4", (f[:, :144] for f in film([], 2))),
    "--fps": lambda to: write_frames(to / "frames", film([], 1)),
    "too short": lambda to: record(to / "blink.mp4", film([], 0.3)),
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_footage_that_is_all_refused_leaves_the_earlier_results(detector, earlier, tmp_path, cause):
    before, videos = contents(earlier), pdiff.find_videos(MISTAKES[cause](tmp_path), split="test")
    with pytest.raises(pdiff.FootageError, match=cause):
        pdiff.score_and_report(detector, videos, earlier)
    assert contents(earlier) == before


def test_ignoring_everything_leaves_the_earlier_results(detector, earlier, incident_video):
    before, videos = contents(earlier), pdiff.find_videos(incident_video, split="test")
    with pytest.raises(pdiff.FootageError, match="whole picture"):
        pdiff.score_and_report(detector.ignoring((0, 0, 999, 999)), videos, earlier)
    assert contents(earlier) == before


@pytest.mark.parametrize(
    "name", ["scores.csv", "regions.csv", "events.json", "report.html", "maps/incident.npz"]
)
def test_scoring_overwrites_nobody_else_s_file(detector, incident_video, tmp_path, name):
    (tmp_path / "maps").mkdir()
    (tmp_path / name).write_text("mine")
    videos = pdiff.find_videos(incident_video, split="test")
    with pytest.raises(pdiff.PdiffError, match="not as pdiff wrote it"):
        pdiff.score_and_report(detector, videos, tmp_path, maps=True)
    with pytest.raises(pdiff.PdiffError, match="is a file"):
        pdiff.score_and_report(detector, videos, tmp_path / name)
    assert contents(tmp_path) == {tmp_path / name: b"mine"}


@pytest.mark.parametrize("name", ["metrics.json", "roc.png", "timelines.png"])
def test_evaluation_keeps_out_of_other_results(earlier, labels, tmp_path, name):
    (tmp_path / name).write_text('{"loss": 1}')
    with pytest.raises(pdiff.PdiffError, match="not as pdiff wrote it"):
        pdiff.evaluate(earlier / "scores.csv", labels, out=tmp_path)
    with pytest.raises(pdiff.PdiffError, match="other scores"):
        pdiff.evaluate({"incident": range(100)}, labels, fps=10, out=earlier)


def test_a_stopped_job_says_that_it_is_incomplete(detector, incident_video, tmp_path, capsys):
    class Impatient(Recorder):
        def add(self, result):
            if result.frame == 40:
                raise KeyboardInterrupt

    videos = pdiff.find_videos(incident_video, split="test")
    with pytest.raises(KeyboardInterrupt):
        score_videos(detector, videos, tmp_path, [lambda _: Impatient()])
    assert f"Stopped after {40 - detector.recipe.footage.history} frames" in capsys.readouterr().err


@pytest.mark.parametrize("has_manifest", [True, False], ids=["today's", "the first release's"])
def test_scoring_again_replaces_only_what_pdiff_wrote(
    detector, earlier, incident_video, tmp_path, has_manifest
):
    out = shutil.copytree(earlier, tmp_path / "out")
    mine = {out / "timelines-2026.png": b"mine", out / "report_files/notes.txt": b"mine"}
    if has_manifest:
        mine[out / "roc.png"] = b"with my notes on it"
    else:
        (out / ".manifest.json").unlink()
        (out / "coverage.json").unlink()
    for path, content in mine.items():
        path.write_bytes(content)
    pdiff.score_and_report(detector, [pdiff.Video("other", incident_video)], out, report=False)
    assert list(read_scores(out / "scores.csv")) == ["other"]
    assert {p: content for p, content in contents(out).items() if p.name not in RESULTS} == mine


@pytest.mark.parametrize(
    ("file", "name"),
    [(b"caf\xe9", r"caf\xe9"), (("門" * 83).encode(), "門" * 83), (b"%" * 200, "%" * 200)],
    ids=["Latin-1", "Chinese", "long"],
)
def test_any_file_name_is_scored_and_is_the_same_in_every_result(
    detector, incident_video, tmp_path, file, name
):
    video = shutil.copy(incident_video, tmp_path / os.fsdecode(file + b".mp4"))
    out = tmp_path / "out"
    pdiff.score_and_report(detector, pdiff.find_videos(video, split="test"), out, maps=True)
    assert list(read_scores(out / "scores.csv")) == [name]
    assert {event.video for event in read_events(out / "events.json")} == {name}
    (found,) = find_events(out, [read_events(out / "events.json")[0].id])
    assert found.videos[0].path == video
    assert len(list(out.glob("maps/*.npz"))) == 1
    (tmp_path / "labels.csv").write_text(f"video,start,end\n{name}.mp4,4,6\n")
    metrics = pdiff.evaluate(out / "scores.csv", tmp_path / "labels.csv", data=video, out=out)
    assert list(metrics["video_auc"]) == [name]


@pytest.mark.slow
def test_a_running_job_keeps_others_out_and_its_death_costs_nothing(
    detector, fast_model, earlier, incident_video, tmp_path
):
    out = shutil.copytree(earlier, tmp_path / "out")
    before, videos = contents(out), pdiff.find_videos(incident_video, split="test")
    (tmp_path / "many").mkdir()
    for number in range(200):
        (tmp_path / f"many/copy-{number}.mp4").symlink_to(incident_video)
    with subprocess.Popen(command("score", fast_model, tmp_path / "many", "--out", out)) as job:
        try:
            while not (out / "pdiff-unfinished/scores.csv").exists():
                assert job.poll() is None
                time.sleep(0.05)
            with pytest.raises(pdiff.PdiffError, match="Another run is writing"):
                pdiff.score_and_report(detector, videos, out)
        finally:
            job.send_signal(signal.SIGTERM)
    assert {p: c for p, c in contents(out).items() if "pdiff-unfinished" not in p.parts} == before
    pdiff.score_and_report(detector, videos, out)
    assert not (out / "pdiff-unfinished").exists()


@pytest.mark.slow
def test_a_full_disk_is_named_and_costs_nothing(fast_model, earlier, incident_video, tmp_path):
    resource = pytest.importorskip("resource")
    out = shutil.copytree(earlier, tmp_path / "out")
    before = contents(out)

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    arguments = "score", fast_model, incident_video, "--out", out
    assert str(out) in run_pdiff(*arguments, ok=False, preexec_fn=limit_files).stderr
    assert {p: c for p, c in contents(out).items() if "pdiff-unfinished" not in p.parts} == before
