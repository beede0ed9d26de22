"""A mistake costs nothing that was in the results folder."""

import pytest

import pdiff
from pdiff.demo.scene import film, record
from pdiff.inference.recorders import Recorder
from pdiff.scoring import score_videos
from videos import write_frames


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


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
    "under half of": lambda to: record(to / "slow.mp4", film([], 8, fps=4.5), fps=4.5),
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


@pytest.mark.parametrize("name", ["scores.csv", "regions.csv", "events.json", "report.html"])
def test_scoring_overwrites_nobody_else_s_file(detector, incident_video, tmp_path, name):
    (tmp_path / name).write_text("mine")
    videos = pdiff.find_videos(incident_video, split="test")
    with pytest.raises(pdiff.PdiffError, match="not as pdiff wrote it"):
        pdiff.score_and_report(detector, videos, tmp_path)
    with pytest.raises(pdiff.PdiffError, match="is a file"):
        pdiff.score_and_report(detector, videos, tmp_path / name)
    assert contents(tmp_path) == {tmp_path / name: b"mine"}


def test_evaluation_keeps_out_of_other_results(earlier, labels, tmp_path):
    (tmp_path / "metrics.json").write_text('{"loss": 1}')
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
    assert "Stopped after 40 frames" in capsys.readouterr().err
