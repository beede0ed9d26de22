"""What training makes of awkward footage."""

import logging

import numpy as np
import pytest

import pdiff
from footage.speedometer import picture
from videos import write_video

UNTRAINED = {"footage": {"size": 32, "fps": 10, "history": 5}}


def train(folder):
    recipe = pdiff.load_recipe("frame-difference", UNTRAINED)
    return pdiff.train(recipe, folder / "normal", folder / "model")


@pytest.mark.parametrize(
    ("frames", "remark"),
    [
        ([np.zeros((64, 64), np.uint8)] * 40, "all black"),
        ([picture(0)[16:48, 32:] | 100] * 40, "Nothing moves"),
        ([picture(2 * step) for step in range(40)], None),
    ],
)
def test_footage_with_nothing_to_learn_is_remarked_on(tmp_path, caplog, frames, remark):
    write_video(tmp_path / "normal/a.mp4", frames)
    logger = logging.getLogger("pdiff")
    logger.addHandler(caplog.handler)
    try:
        train(tmp_path)
    finally:
        logger.removeHandler(caplog.handler)
    assert [text for text in ("all black", "Nothing moves") if text in caplog.text] == (
        [remark] if remark else []
    )


def test_a_model_of_padded_footage_works_at_the_true_rate(tmp_path):
    write_video(tmp_path / "normal/a.mp4", (picture(4 * (n // 5)) for n in range(250)), 25)
    assert train(tmp_path).preprocessing.fps == 5


def test_a_recordings_short_last_piece_is_no_obstacle_but_a_short_video_is(tmp_path):
    write_video(tmp_path / "normal/13-05-00.mp4", map(picture, range(0, 120, 2)))
    last = write_video(tmp_path / "normal/13-05-20.mp4", map(picture, range(120, 126, 2)))
    with pytest.raises(pdiff.FootageError, match=r"13-05-20\.mp4 is too short"):
        train(tmp_path)
    last.rename(tmp_path / "normal/13-05-06.mp4")
    assert train(tmp_path).threshold > 0
