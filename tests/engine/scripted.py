"""A plugin whose error maps are the frames' own pixels, so that a test can dictate them."""

import numpy as np
from PIL import Image

import pdiff

SIDE = 64


class Channel(pdiff.Model):
    """One colour channel of the target frame, from 0 to 255."""

    class Options(pdiff.Options):
        index: int = 0

    def errors(self, clips, wanted):
        values = clips.frames(slice(-1, None))[:, 0, self.options.index]
        return {"error": ((values + 1) * 127.5).round()}


def frames(*blobs, count=None):
    """RGB frames, after one of history. A blob is (frame, channel, value, left, top, side)."""
    count = count or max(blob[0] for blob in blobs) + 1
    pictures = np.zeros((count + 1, SIDE, SIDE, 3), np.uint8)
    for frame, channel, value, left, top, side in blobs:
        pictures[frame + 1, top : top + side, left : left + side, channel] = value
    return pictures


def series(values, channel=0, left=16, top=16):
    """Blobs of one place, which take these values in turn."""
    return [(frame, channel, value, left, top, 16) for frame, value in enumerate(values)]


def save(folder, pictures):
    folder.mkdir(parents=True)
    for index, picture in enumerate(pictures):
        Image.fromarray(picture).save(folder / f"{index:05}.png")
    return folder


def train(folder, normal, score, scene=None, name="normal", **calibration):
    """A detector of the models `red` and `green`, calibrated on all of these frames."""
    pdiff.load_plugin(__file__)
    changes = {
        "footage": {"size": SIDE, "colour": "rgb", "history": 1},
        "models": {"main": None, "red": "channel", "green": {"type": "channel", "index": 1}},
        "score.terms.main": None,
        "score": score,
        "scene": scene or {},
        "calibration": {"holdout": 0, **calibration},
    }
    recipe = pdiff.load_recipe("frame-difference", changes)
    save(folder / name, normal)
    return pdiff.train(recipe, folder / "normal", folder / "model", fps=10)
