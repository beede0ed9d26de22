from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pdiff import FootageError
from pdiff.video.frames import Preprocessing
from pdiff.video.preprocess import Preprocessor
from pdiff.video.reader import FrameReader
from pdiff.video.source import Video
from videos import write_video

AT_TEN = Preprocessing(width=16, height=12, fps=10, aspect=4 / 3)
PICTURE = np.zeros((24, 32), np.uint8)


def working(times, indices=None, preprocessing=AT_TEN):
    preprocessor = Preprocessor(preprocessing, "gate")
    places = zip(indices or range(len(times)), times, strict=True)
    frames = [preprocessor.push(PICTURE, index, time) for index, time in places]
    return [frame for frame in frames if frame.pixels is not None]


@pytest.mark.parametrize(
    ("fps", "every", "elapsed"), [(5, 1, 2), (10, 1, 1), (12.5, 1, 0.8), (25, 2, 0.8), (30, 3, 1)]
)
def test_working_frames_follow_the_timestamps(fps, every, elapsed):
    frames = working(np.arange(60) / fps)
    assert [frame.index for frame in frames] == list(range(0, 60, every))
    assert [frame.elapsed for frame in frames[1:]] == pytest.approx([elapsed] * (len(frames) - 1))
    assert [frame.index for frame in frames if frame.discontinuity] == [0]


def test_without_a_working_rate_only_a_lost_frame_is_a_gap():
    frames = working([0, 9, 9.01, 9.02], [0, 1, 2, 4], Preprocessing(width=16, height=12))
    assert [(f.discontinuity, f.elapsed) for f in frames] == [
        (True, 1),
        (False, 1),
        (False, 1),
        (True, 1),
    ]


def test_another_shape_is_refused_unless_the_recipe_stretches():
    wide = np.zeros((18, 32, 3), np.uint8)
    assert Preprocessor(AT_TEN, "gate").push(np.zeros((97, 128), np.uint8), 0, 0).discontinuity
    with pytest.raises(FootageError, match=r"gate is 32x18.*1\.33:1"):
        Preprocessor(AT_TEN, "gate").push(wide, 0, 0)
    stretching = AT_TEN.model_copy(update={"stretch": True})
    assert Preprocessor(stretching, "gate").push(wide, 0, 0).pixels.shape == (12, 16, 3)


@pytest.mark.parametrize("array", [np.zeros((24, 32)), np.zeros((3, 24, 32), np.uint8)])
def test_arrays_that_are_not_pictures_are_refused(array):
    with pytest.raises(FootageError, match="HxW"):
        Preprocessor(AT_TEN, "gate").push(array, 0, 0)


def test_threads_can_share_a_resizer():
    pictures = np.random.default_rng(0).integers(0, 256, (64, 96, 128, 3), np.uint8)[..., ::-1]
    resize = Preprocessor(AT_TEN, "gate").resize
    with ThreadPoolExecutor(4) as pool:
        assert np.array_equal(list(pool.map(resize, pictures)), [resize(p) for p in pictures])


@pytest.mark.parametrize("fps", [10, 12.5, 25, 30])
def test_one_scene_moves_at_one_speed_at_any_rate(tmp_path, fps):
    def scene(time):  # A blob that crosses 30 pixels a second.
        blob = 255 * np.exp(-(((np.arange(128) - 20 - 30 * time) / 6) ** 2))
        return np.tile(blob.astype(np.uint8), (16, 1))

    path = write_video(tmp_path / "a.mp4", map(scene, np.arange(0, 2, 1 / fps)), fps)
    reader = FrameReader(Video("a", path), Preprocessing(width=128, height=16, channels=1, fps=10))
    frames = [frame for frame in reader if frame.pixels is not None]
    places = [np.average(np.arange(128), weights=f.pixels[8, :, 0] ** 2.0) for f in frames]
    assert np.diff(places) / [f.elapsed for f in frames[1:]] == pytest.approx(3, abs=0.15)
