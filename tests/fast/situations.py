"""What `fast` must catch and what it must let pass, as changes to any footage."""

import cv2
import numpy as np

from pdiff.demo.scene import Actor

START, END, SECONDS = 3, 7, 9
MARGIN = 1.1
"""Scores must clear the threshold by this ratio, so that another CPU's rounding changes nothing."""


def thing(x, y, **given):
    return Actor(START, x, y, **{"leaves": END, "is_person": False} | given)


def with_actor(frames, actor, fps=10):
    for index, frame in enumerate(frames):
        picture = frame.copy()
        actor.draw(picture, index / fps)
        yield picture


def dimming(frames):
    """A third of the light goes, more on one side, and the rest turns warm."""
    for index, frame in enumerate(frames):
        dusk = index / len(frames)
        slope = np.linspace(1 - 0.35 * dusk, 1 - 0.2 * dusk, frame.shape[1])[:, None]
        yield (frame * slope * (1, 1 - 0.04 * dusk, 1 - 0.1 * dusk)).astype(np.uint8)


def noisy(frames):
    random = np.random.default_rng(0)
    sigma = 4 * frames[0].shape[1] / 256  # Four grey levels are left at the working size.
    for frame in frames:
        yield np.clip(frame + random.normal(0, sigma, frame.shape), 0, 255).astype(np.uint8)


def stuttering(frames):
    """Every so often a frame is shown twice, and the next one is never seen."""
    return (frames[index - (index % 13 == 12)] for index in range(len(frames)))


def with_clock(frames, date, first_second, fps=10):
    for index, frame in enumerate(frames):
        minutes, seconds = divmod(first_second + int(index / fps), 60)
        text, zoom = f"{date} {minutes // 60:02}:{minutes % 60:02}:{seconds:02}", len(frame) / 144
        picture, corner = frame.copy(), (round(6 * zoom), round(136 * zoom))
        yield cv2.putText(
            picture, text, corner, cv2.FONT_HERSHEY_SIMPLEX, 0.35 * zoom, (255,) * 3, round(zoom)
        )


NUISANCES = {
    "nothing": (list, {}),
    "slow change of light": (dimming, {}),
    "sensor noise": (noisy, {}),
    "keyframe pulses": (list, {"crf": "30", "g": "10"}),
    "repeated frames": (stuttering, {}),
}
"""How the frames change, and how they are encoded."""


def shaking(frames, seed=0):
    """A camera on a pole in the wind: it sways by a pixel or two, and now and then by more."""
    random, offset = np.random.default_rng(seed), np.zeros(2)
    for frame in frames:
        offset = 0.5 * offset + random.laplace(0, 0.8, 2)
        size = frame.shape[1::-1]
        yield cv2.warpAffine(frame, np.c_[np.eye(2), offset], size, borderMode=cv2.BORDER_REFLECT)


def anomalies(scores):
    """Earliest first."""
    return sorted(scores.events, key=lambda event: event.start)


def assert_quiet(scores, threshold, *, since=0, until=np.inf):
    during = scores.score[(scores.time >= since) & (scores.time <= until)]
    assert np.nanmax(during) * MARGIN < threshold
    assert [e for e in anomalies(scores) if e.end >= since and e.start <= until] == []


def assert_caught(scores, threshold, actor, size, *, since=START + 1):
    """Above the threshold for most of its stay, in an event whose box lies on it."""
    during = scores.score[(scores.time >= since) & (scores.time < END - 0.5)]
    assert np.mean(during > threshold) > 0.8
    event = max(scores.events, key=lambda event: event.peak)
    assert event.peak > MARGIN * threshold
    assert START - 1 <= event.start <= since
    time = np.clip(scores.time[event.peak_frame], START, END - 0.1)
    box = np.array(actor.box(time)) * size[0] / 256
    assert (box[:2] < event.box[2:]).all()
    assert (box[2:] > event.box[:2]).all()
