"""Cameras from 1 to 60 fps, with repeated frames or a rate that changes."""

import cv2
import numpy as np
import pytest

from pdiff.video.frames import Preprocessing
from pdiff.video.preprocess import Preprocessor
from pdiff.video.reader import FrameReader, working_rate
from pdiff.video.sampling import RateSampler
from pdiff.video.source import Video
from videos import write_frames, write_video

AT_TEN = Preprocessing(width=160, height=48, channels=1, fps=10)
BACKGROUND = cv2.blur(np.random.default_rng(0).integers(0, 90, (48, 160), np.uint8), (3, 3))
SPEED = 16


def scene(time):
    """A bright box that crosses 16 pixels a second."""
    cover = np.zeros(BACKGROUND.shape)
    cover[14:34] = np.clip(6 - abs(np.arange(160) - 10 - SPEED * time), 0, 1)
    return (BACKGROUND + cover * (230 - BACKGROUND)).astype(np.uint8)


def padded(rate, fps, seconds=8):
    """The times at which the pictures of a video at `fps` were taken, at `rate`."""
    return np.floor(np.arange(seconds * fps) * rate / fps + 1e-6) / rate


def working(path, fps=None):
    return [f for f in FrameReader(Video("a", path, fps), AT_TEN) if f.pixels is not None]


def ticks(times):
    sampler = RateSampler(10)
    return [sampler.take(index, time) for index, time in enumerate(times)]


def restarts(times):
    return [index for index, tick in enumerate(ticks(times)) if tick and tick.discontinuity]


@pytest.mark.parametrize("fps", [1, 2, 4])
def test_slow_footage_passes_with_the_time_that_elapsed(fps):
    assert ticks(np.arange(20) / fps)[1:] == [(pytest.approx(10 / fps), False)] * 19


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([0.1] * 10 + [0.3] * 10, [0]),
        ([0.1, 0.1, 0.3] * 10, [0]),
        ([1] * 10 + [0.1] * 10, [0]),
        ([0.1] * 10 + [1] * 10, [0, 11]),
        ([0.1] * 10 + [1] + [0.1] * 10 + [1] + [0.1] * 10, [0, 11, 22]),
        ([0.1] * 10 + [60, 0.1, 0.1, 60, 0.1], [0, 11, 14]),
        ([1] * 10 + [2, 1, 5, 1], [0, 13]),
        ([0.1] * 3 + [-0.3, 0.1], [0, 4]),
    ],
)
def test_a_gap_is_judged_by_the_sources_recent_rate(steps, expected):
    assert restarts(np.cumsum([0, *steps])) == expected


@pytest.mark.parametrize(("rate", "fps"), [(5, 25), (10, 15), (10, 25), (2, 30), (1, 10)])
@pytest.mark.parametrize("crf", ["16", "30"])
def test_repeated_frames_are_not_new_frames(tmp_path, rate, fps, crf):
    taken = padded(rate, fps)
    path = write_video(tmp_path / "a.mp4", map(scene, taken), fps, options={"crf": crf, "g": "17"})
    frames = [frame for frame in working(path) if frame.time >= 3]
    assert [taken[frame.index] for frame in frames] == pytest.approx(np.arange(3, 8, 1 / rate))
    assert [frame.elapsed for frame in frames[1:]] == pytest.approx(
        [10 / rate] * (len(frames) - 1), rel=0.1
    )


def test_repeated_frames_are_found_in_a_folder_too(tmp_path):
    taken = padded(10, 15, seconds=4)
    frames = working(write_frames(tmp_path, map(scene, taken)), 15)
    assert [taken[frame.index] for frame in frames[-20:]] == pytest.approx(np.arange(2, 4, 0.1))


def test_a_padded_scene_that_falls_still_goes_on_at_its_true_rate(tmp_path):
    taken = np.minimum(padded(5, 25), 3)
    frames = working(write_video(tmp_path / "a.mp4", map(scene, taken), 25))
    assert [frame.index for frame in frames if frame.time >= 2] == list(range(50, 200, 5))


def test_every_frame_counts_again_when_the_padding_stops(tmp_path):
    taken = np.concatenate([padded(2, 10, seconds=4), np.arange(40, 80) / 10])
    frames = working(write_video(tmp_path / "a.mp4", map(scene, taken)))
    assert [frame.index for frame in frames if frame.time >= 4] == list(range(40, 80))


def with_clock(time):
    text = f"13:05:{int(time):02}"
    return cv2.putText(BACKGROUND.copy(), text, (4, 12), cv2.FONT_HERSHEY_PLAIN, 0.7, 255)


UNPADDED = {
    "moving": scene,
    "still": lambda time: scene(0),
    "stopping": lambda time: scene(min(time, 2) + max(time - 5, 0)),
    "clock": with_clock,
    "lamp": lambda time: scene(0) if time % 0.6 < 0.3 else BACKGROUND,
}


@pytest.mark.parametrize("picture_at", UNPADDED.values(), ids=UNPADDED)
@pytest.mark.parametrize(("fps", "every"), [(10, 1), (25, 2)])
def test_ordinary_footage_loses_no_frame_however_little_changes(picture_at, fps, every):
    preprocessor = Preprocessor(AT_TEN, "a")
    frames = [preprocessor.push(picture_at(n / fps), n, n / fps) for n in range(8 * fps)]
    frames = [frame for frame in frames if frame.pixels is not None]
    assert [frame.index for frame in frames] == list(range(0, 8 * fps, every))
    assert [f.elapsed for f in frames[1:]] == pytest.approx([10 * every / fps] * (len(frames) - 1))


@pytest.mark.parametrize(
    ("rate", "fps", "expected"), [(2, 2, 2), (5, 25, 5), (10, 15, 10), (25, 25, 10)]
)
def test_a_model_works_at_no_more_than_its_footages_true_rate(tmp_path, rate, fps, expected):
    video = Video("a", write_video(tmp_path / "a.mp4", map(scene, padded(rate, fps)), fps))
    assert working_rate([video], 10) == expected
    assert working_rate([video], None) is None


def test_a_camera_that_idles_slowly_sets_the_rate_at_which_it_records(tmp_path):
    times = np.concatenate([np.arange(30), 30 + np.arange(40) / 8])
    path = write_video(tmp_path / "a.mp4", map(scene, np.maximum(times - 30, 0)), times=times)
    assert working_rate([Video("a", path)], 10) == 8
