import numpy as np
import pytest
from PIL import Image

import pdiff
from pdiff.inference.masks import Ignored
from pdiff.video.frames import Preprocessing
from pdiff.video.reader import source_pictures

PATH = (0, 40, 256, 144)
WORKING = Preprocessing(width=16, height=9)


def test_an_ignored_region_raises_nothing_through_any_door(fast_model, incident_video, tmp_path):
    detector, video = pdiff.Detector.load(fast_model), pdiff.Video("van", incident_video)
    blind = detector.ignoring(PATH)
    assert not blind.score(video).events
    assert not pdiff.score_and_report(blind, [video], tmp_path, report=False).events
    # Rectangles are in the source's pixels, whatever its size.
    doubled = [p.repeat(2, 0).repeat(2, 1) for *_, p in source_pictures(video)][30:70]
    assert blind.score(doubled, fps=10).events
    stream = detector.ignoring(np.multiply(PATH, 2)).stream(10)
    for picture in doubled:
        stream.push(picture)
    stream.close()
    assert not stream.events
    assert detector.score(video).events


@pytest.mark.parametrize(
    ("mode", "clear", "paint", "suffix"),
    [
        ("1", 0, 1, "png"),
        ("L", 0, 1, "png"),
        ("L", 0, 255, "jpg"),
        ("I;16", 0, 65535, "png"),
        ("RGB", "black", "red", "bmp"),
        ("RGBA", "black", "white", "png"),
        ("RGBA", (255, 255, 255, 0), "black", "png"),
    ],
)
def test_a_mask_of_any_kind_equals_its_rectangle(tmp_path, mode, clear, paint, suffix):
    image = Image.new(mode, (160, 90), clear)
    image.paste(Image.new(mode, (45, 30), paint), (20, 10))
    image.save(path := tmp_path / f"mask.{suffix}")
    expected = np.zeros((9, 16), bool)
    expected[1:4, 2:7] = True
    for region in (path, str(path), "40,20,130,80", "(40, 20, 130, 80)"):
        assert (Ignored([region], WORKING).mask((320, 180)) == expected).all()


@pytest.mark.parametrize(
    ("region", "cause"),
    [
        ("absent.png", "does not exist"),
        ("trees", "neither a mask image nor"),
        ("1,2,3", "X_MIN,Y_MIN,X_MAX,Y_MAX"),
        ("50,50,20,20", "bottom right"),
        ("400,0,500,10", "outside the 320x180"),
        ("0,0,999,999", "whole picture"),
        (np.zeros((9, 16), bool), "marks nothing"),
        (np.eye(9, dtype=bool), "not the shape"),
        (__file__, "can't be read as a mask"),
    ],
    ids=lambda value: value[-20:] if isinstance(value, str) else "array",
)
def test_a_bad_region_names_its_cause(region, cause):
    with pytest.raises(pdiff.PdiffError, match=cause):
        Ignored([region], WORKING).mask((320, 180))
