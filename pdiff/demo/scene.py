"""A generated street, where people walk one way along a path, and the demo's incidents in it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import count, takewhile
from pathlib import Path

import av
import cv2
import numpy as np

WIDTH, HEIGHT = 256, 144
PATH_TOP, PATH_BOTTOM = 62, 116
WALKING = 16.0
"""Pixels a second."""
Colour = tuple[int, int, int]
_COATS: Sequence[Colour] = ((40, 52, 96), (70, 48, 44), (36, 70, 72), (58, 58, 64))
_SUBPIXEL_BITS = 4


@dataclass(frozen=True)
class Actor:
    """Something that appears at (x, y) at `start` seconds, and moves at a steady velocity."""

    start: float
    x: float
    y: float
    speed: float = WALKING
    """To the right, in pixels a second."""
    size: tuple[float, float] = (9, 20)
    colour: Colour = _COATS[0]
    is_person: bool = True
    stops: float = np.inf
    leaves: float = np.inf

    def box(self, time: float) -> tuple[float, float, float, float] | None:
        """Its edges, or None while it is out of sight."""
        x = self.x + self.speed * (min(time, self.stops) - self.start)
        half_width, half_height = self.size[0] / 2, self.size[1] / 2
        if not (self.start <= time < self.leaves and -half_width < x < WIDTH + half_width):
            return None
        return x - half_width, self.y - half_height, x + half_width, self.y + half_height

    def draw(self, picture: np.ndarray, time: float) -> None:
        """Draw on a picture of any size, which stands for the whole scene."""
        if (box := self.box(time)) is None:
            return
        zoom = np.array([picture.shape[1] / WIDTH, picture.shape[0] / HEIGHT]) * 2**_SUBPIXEL_BITS

        def fill(outline: Sequence[tuple[float, float]] | np.ndarray, colour: Colour) -> None:
            points = ((np.array(outline) * self.size + box[:2]) * zoom).round().astype(np.int32)
            cv2.fillConvexPoly(picture, points, colour, cv2.LINE_AA, _SUBPIXEL_BITS)

        if self.is_person:
            fill(_oval(0.5, 0.62, 0.5, 0.38), self.colour)
            fill(_oval(0.5, 0.14, 0.3, 0.14), (206, 160, 132))
        else:
            fill([(0, 0), (1, 0), (1, 1), (0, 1)], self.colour)
            for left in (0.2, 0.6):
                stripe = [(left, 0.15), (left + 0.2, 0.15), (left + 0.2, 0.85), (left, 0.85)]
                fill(stripe, (245, 240, 225))


def _oval(x: float, y: float, half_width: float, half_height: float) -> np.ndarray:
    angles = np.linspace(0, 2 * np.pi, 16, endpoint=False)
    return np.stack([x + half_width * np.cos(angles), y + half_height * np.sin(angles)], axis=1)


def empty_street(seed: int = 0) -> np.ndarray:
    """Houses, a path and a lawn. Each seed gives another camera's view."""
    random = np.random.default_rng(seed)
    picture = np.full((HEIGHT, WIDTH, 3), (96, 140, 84), np.uint8)
    picture[PATH_TOP:PATH_BOTTOM] = (168, 164, 156)
    left = 0
    while left < WIDTH:
        right, bottom = left + int(random.integers(28, 60)), int(random.integers(26, 42))
        picture[:bottom, left:right] = random.integers(110, 200) + random.integers(-24, 24, 3)
        for window in range(left + 5, right - 8, 12):
            picture[bottom - 18 : bottom - 8, window : window + 6] = (72, 88, 112)
        left = right
    grain = cv2.GaussianBlur(random.normal(0, 14, (HEIGHT, WIDTH)), (0, 0), 1.2)
    patches = cv2.GaussianBlur(random.normal(0, 200, (HEIGHT, WIDTH)), (0, 0), 7)
    return np.clip(picture + (grain + patches)[..., None], 0, 255).astype(np.uint8)


def walkers(seconds: float, seed: int, every: float = 3.0) -> list[Actor]:
    """People who cross from left to right, about one every so many seconds."""
    random = np.random.default_rng(seed)
    return [
        Actor(
            start + random.uniform(0, every),
            x=-5,
            y=random.uniform(PATH_TOP + 6, PATH_BOTTOM - 12),
            speed=WALKING * random.uniform(0.85, 1.15),
            colour=_COATS[int(random.integers(len(_COATS)))],
        )
        for start in np.arange(-WIDTH / WALKING, seconds, every).tolist()
    ]


def film(
    actors: Sequence[Actor], seconds: float, fps: float = 10, *, street: int = 0, noise: float = 1
) -> Iterator[np.ndarray]:
    """RGB frames, with sensor noise of this standard deviation."""
    background = cv2.resize(empty_street(street), None, fx=2, fy=2)
    random = np.random.default_rng([street, len(actors)])
    grain = random.normal(0, noise, (2 * HEIGHT, 2 * WIDTH, 3)).round().astype(np.int16)
    for time in takewhile(lambda time: time < seconds, (index / fps for index in count())):
        # Drawn at twice the size, so that movement is smooth within a pixel.
        picture = background.copy()
        for actor in sorted(actors, key=lambda actor: actor.y):
            actor.draw(picture, time)
        picture = cv2.resize(picture, (WIDTH, HEIGHT), interpolation=cv2.INTER_AREA)
        top, left = random.integers((HEIGHT, WIDTH))
        yield cv2.add(picture, grain[top : top + HEIGHT, left : left + WIDTH], dtype=cv2.CV_8U)


def record(path: Path, frames: Iterable[np.ndarray], fps: float = 10, **x264: str) -> Path:
    """Save RGB frames as H.264."""
    path.parent.mkdir(parents=True, exist_ok=True)
    options = {"preset": "veryfast", "crf": "18"} | x264
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", Fraction(fps).limit_denominator(1001), options)
        for index, pixels in enumerate(frames):
            if index == 0:
                stream.cctx.height, stream.cctx.width = pixels.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    return path


SECONDS = 60
INCIDENTS = {
    "a runner": Actor(6, x=-4, y=92, speed=3.2 * WALKING, leaves=11),
    "a walker going the wrong way": Actor(17, x=259, y=80, speed=-WALKING, leaves=23),
    "a red cart at walking pace": Actor(
        29, x=-8, y=96, size=(22, 16), colour=(205, 45, 40), is_person=False, leaves=35
    ),
    "a crate that stops on the lawn": Actor(
        43, x=-6, y=130, size=(14, 12), colour=(235, 190, 40), is_person=False, stops=46, leaves=53
    ),
}


def actors() -> list[Actor]:
    return [*walkers(SECONDS, seed=100), *INCIDENTS.values()]
