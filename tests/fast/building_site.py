"""Footage of a real building site, made by dissolving between a webcam's pictures of it."""

from dataclasses import replace

import cv2
import numpy as np

from pdiff.demo.scene import HEIGHT, WALKING, WIDTH, Actor, walkers
from pdiff.video.datasets import find_videos
from pdiff.video.reader import source_pictures

FPS, PATH = 10, 76
"""People cross from left to right, at about this row."""
AFTERNOON, LATER = [64, 65, 66, 67, 68], [69, 70]
DUSK = [77, 78, 79, 80, 81, 82, 83, 84, 85]
UNLIT, FLOODLIT = 81, 86
NIGHT, LATER_AT_NIGHT = [88, 89, 90, 91, 92], [93, 94]


def read_pictures(test_data):
    """One for every 18 minutes of four days."""
    (video,) = find_videos(test_data / "day-and-night.mp4", split="test")
    size = (2 * WIDTH, 2 * HEIGHT)
    return [cv2.resize(picture[40:220], size) for _, _, picture in source_pictures(video)]


def dissolving(pictures, seconds):
    """The scenery at each frame, going evenly from the first picture to the last."""
    for place in np.linspace(0, len(pictures) - 1, round(seconds * FPS), endpoint=False):
        index, share = int(place), place % 1
        yield cv2.addWeighted(pictures[index], 1 - share, pictures[index + 1], share, 0)


def film(scenery, seed, *extra):
    """Frames with walkers and sensor noise. Figures are as dim as the light round the path."""
    scenery = list(scenery)
    people = [replace(w, y=PATH + (w.y - 86) / 4) for w in walkers(len(scenery) / FPS, seed, 4)]
    random = np.random.default_rng(seed)
    for index, picture in enumerate(scenery):
        canvas = picture.copy()
        light = min(picture[2 * PATH, ::8].mean() / 120, 1)
        for actor in [*extra, *people]:
            colour = tuple(round(light * value) for value in actor.colour)
            replace(actor, colour=colour).draw(canvas, index / FPS)
        frame = cv2.resize(canvas, (WIDTH, HEIGHT), interpolation=cv2.INTER_AREA)
        yield cv2.add(frame, random.integers(-2, 3, frame.shape, np.int16), dtype=cv2.CV_8U)


def runner(start):
    return Actor(start, 20, PATH, speed=3 * WALKING, leaves=start + 4)


def from_second(second, change):
    return lambda frames: (change(f) if i >= second * FPS else f for i, f in enumerate(frames))


def stopping_down(frames):
    """The camera's exposure falls by a third within a second."""
    for index, frame in enumerate(frames):
        yield (frame * np.interp(index / FPS, [5, 6], [1, 0.67])).astype(np.uint8)


def infrared(frame):
    """Grey, with other things light and dark, and brightest in the middle."""
    across = np.linspace(-1, 1, WIDTH)
    grey = (frame @ [0.8, 0.3, -0.1]).clip(0, 255) ** 0.8 * 2.6 * (1 - 0.4 * across**2)
    return np.dstack([grey.clip(0, 255).astype(np.uint8)] * 3)


def spotlit(frame):
    """A warm pool of light, with a sharp edge, on a tenth of the picture."""
    pool = cv2.ellipse(np.zeros((HEIGHT, WIDTH)), (170, 104), (52, 24), 0, 0, 360, 1, -1)
    gain = 1 + cv2.blur(pool, (5, 5))[..., None] * [1.2, 1, 0.6]
    return (frame * gain).clip(0, 255).astype(np.uint8)


def nudged(frame):
    warp = np.float32([[1, 0, 6.4], [0, 1, -3.3]])
    return cv2.warpAffine(frame, warp, (WIDTH, HEIGHT), borderMode=cv2.BORDER_REFLECT)
