"""Training straight from a live camera."""

from functools import partial
from itertools import islice

import numpy as np
import pytest

import pdiff
from launching import free_port
from pdiff.bench.live import Camera, Tape
from pdiff.demo.scene import film, record, walkers
from pdiff.live.recorder import footage_for_training
from pdiff.video.reader import FrameReader


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return record(tmp_path_factory.mktemp("live") / "a.mp4", film(walkers(4, 1), 4, fps=25), 25)


@pytest.mark.slow
def test_a_camera_that_drops_out_is_recorded_for_the_whole_time(cli, video, tmp_path, capsys):
    tape, lengths = Tape(video), iter([100, 20, None])  # The second is too short to keep.
    with Camera(lambda: tape.play(next(lengths)), None) as camera:
        url = camera.url.replace("//", "//me:SECRET@")
        options = "--data", url, "--minutes", 0.125, "--out", tmp_path / "model"
        cli("train", "fast", "--size", "tiny", *options)
        with pytest.raises(pdiff.ModelError, match="already exists"):
            cli("train", "fast", "--size", "tiny", *options)
    (folder,) = (tmp_path / "model-footage").iterdir()
    videos = pdiff.find_videos(folder, split="train")
    assert [v.probe().fps for v in videos] == pytest.approx([25, 25], rel=0.05)
    assert sum(v.probe().frames for v in videos) == pytest.approx(7.5 * 25, abs=4)
    detector = pdiff.Detector.load(tmp_path / "model")
    assert set(detector.metadata.trained_on) == {v.name for v in videos}
    assert "SECRET" not in capsys.readouterr().err + (tmp_path / "model/model.json").read_text()

    def working(video):
        frames = (f.pixels for f in FrameReader(video, detector.preprocessing))
        return np.array(list(islice((p for p in frames if p is not None), 20)), int)

    assert abs(working(videos[0]) - working(pdiff.Video("", video))).mean() < 1
    resumed = footage_for_training([url], 1, tmp_path / "model", None, resume=True)
    assert resumed == [folder]


def test_mistakes_are_refused_before_anything_is_recorded(cli, video, tmp_path):
    train = partial(cli, "train", "fast", "--out", tmp_path / "model", "--data")
    url = f"http://127.0.0.1:{free_port()}/live"
    mistakes = {
        "with --minutes": [url],
        "such as 10": [url, "--minutes", "nan"],
        "names none": [video, "--minutes", 1],
        "recorded footage": [url, "--minutes", 1, "--dry-run"],
        "does not exist": [url, "--data", tmp_path / "typo", "--minutes", 1],
        "can't be recorded: Connection refused": [url, "--minutes", 1],
    }
    for words, arguments in mistakes.items():
        with pytest.raises(pdiff.PdiffError, match=words):
            train(*arguments)
    assert not list(tmp_path.iterdir())
