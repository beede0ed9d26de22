"""Scenes for fixed cameras: telling them apart, their backgrounds, and following a nudge."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import cv2
import numpy as np
import torch
from pydantic import Field, PositiveFloat
from torch import Tensor
from torch.nn import functional

import pdiff
from pdiff_plugins.clocks import find_clocks

_SAME_CAMERA = 0.6
"""The least correlation between the outlines of two segments from one camera."""
_FRAMES_TO_IDENTIFY, _FRAMES_FOR_A_BACKGROUND = 5, 101


class FixedCamera(pdiff.Scene):
    """Keeps each camera's median frame as its background, and matches frames to the nearest."""

    class Options(pdiff.Options):
        cameras: int = Field(1, ge=1, le=256)
        """The most cameras to tell apart in the training footage."""
        ignore_clocks: bool = False
        """Find clocks burnt into the training footage, and leave them out of the score."""

    def group(self, segments: Sequence[pdiff.Segment]) -> list[int]:
        if self.options.cameras == 1:
            return [0] * len(segments)
        leaders: list[Tensor] = []
        cameras = []
        for segment in segments:
            outline = _outlines(_median_frame([segment], _FRAMES_TO_IDENTIFY)[None])[0]
            likeness = [float(leader @ outline) for leader in leaders]
            is_new = max(likeness, default=0) < _SAME_CAMERA and bool(outline.any())
            if not leaders or (is_new and len(leaders) < self.options.cameras):
                cameras.append(len(leaders))
                leaders.append(outline)
            else:
                cameras.append(int(np.argmax(likeness)))
        return cameras

    def estimate(self, camera: int, segments: Sequence[pdiff.Segment]) -> None:
        background = _median_frame(segments, _FRAMES_FOR_A_BACKGROUND)
        self.backgrounds[camera] = background
        if self.options.ignore_clocks:
            self.watched[camera] = torch.from_numpy(~find_clocks(segments, background))

    def locate(self, pixels: Tensor, times: Sequence[float], state: Any) -> pdiff.Views:
        if len(self.backgrounds) == 1:
            return pdiff.Views(pixels, [0] * len(pixels))
        likeness = _outlines(pixels) @ _outlines(self.backgrounds).T
        return pdiff.Views(pixels, likeness.argmax(1).tolist())


def _outlines(pixels: Tensor) -> Tensor:
    """A unit vector of each frame's coarse structure, which light and passers-by barely change."""
    small = functional.avg_pool2d(pdiff.to_grey(pixels[..., ::2, ::2].float()), 4).log1p()
    detail = small - functional.avg_pool2d(small, 5, 1, 2, count_include_pad=False)
    return functional.normalize((detail * 10).tanh().flatten(1))


def _median_frame(segments: Sequence[pdiff.Segment], count: int) -> Tensor:
    """Of so many frames, evenly spread over the segments."""
    starts = np.cumsum([0, *map(len, segments)])
    chosen = np.linspace(0, starts[-1] - 1, count).astype(int)
    frames = []
    for segment, start in zip(segments, starts, strict=False):
        own = chosen[(chosen >= start) & (chosen < start + len(segment))]
        if len(own):
            frames.append(segment.read((own - start).tolist()))
    return torch.cat(frames).median(0).values


_SECONDS_BETWEEN_CHECKS = 1.0
_JOLT_LEVELS, _JOLT_SHARE = 10, 0.04
"""A frame is checked at once if this share of its pixels changed by so many grey levels."""
_CLEARLY_BETTER = 0.1
"""How much more a new camera or pose must correlate with the frame than the present one."""
_FURTHEST = 0.2
"""The largest nudge, as a share of the picture. Further off, any two views may match by chance."""
_SECONDS_TO_FORGET = 3.0
_DARK, _COLOURLESS = 0.7, 0.2
"""Under these shares of the background's brightness or colour, it may be the same view by night."""


@dataclass
class _Pose:
    """What is known of one stream's camera."""

    camera: int | None = None
    warp: np.ndarray | None = None
    """(2, 3), from the background's pixels to the frame's. None until the camera has moved."""
    shift: tuple[float, float] = (0, 0)
    """How far that moves the middle of the picture."""
    likeness: float = 1.0
    """At the last search."""
    searched_at: float = -math.inf
    recognised_at: float = -math.inf
    is_unknown: bool = False
    sample: Tensor | None = None
    """Some of the last frame's pixels."""
    last: Tensor | None = None
    """The last frame, aligned."""
    edges: dict[int, np.ndarray] = field(default_factory=dict)
    """Of each camera's background."""


class AlignedCamera(FixedCamera):
    """Like `fixed-camera`, but it realigns a nudged camera and reports an unknown view.

    Once a second, and whenever much of the picture changes, a frame's edges are registered with
    the background's. The models get frames that are moved back into line.
    """

    class Options(FixedCamera.Options):
        least_shift: PositiveFloat = 1.5
        """The smallest camera shift that is corrected, in working pixels."""
        least_likeness: float = Field(0.15, ge=0, le=1)
        """A view is unknown if its edges correlate less than this with every background's."""

    def initial_state(self) -> _Pose:
        return _Pose()

    def locate(self, pixels: Tensor, times: Sequence[float], state: _Pose) -> pdiff.Views:
        samples = pixels[:, pixels.shape[1] // 2, ::4, ::4].short()
        before = samples[:1] if state.sample is None else state.sample[None]
        changed = samples.diff(dim=0, prepend=before).abs() > _JOLT_LEVELS
        jolted = (changed.float().mean((1, 2)) > _JOLT_SHARE).tolist()
        state.sample = samples[-1]

        frames, cameras, shifts, unknown = [], [], [], []
        for frame, time, is_jolted in zip(pixels, times, jolted, strict=True):
            is_due = not 0 <= time - state.searched_at < _SECONDS_BETWEEN_CHECKS
            if is_jolted or is_due:
                self._register(frame, time, state, is_due)
            state.last = frame if state.warp is None else self._aligned(frame, state)
            frames.append(state.last)
            cameras.append(state.camera or 0)
            shifts.append(state.shift)
            unknown.append(state.is_unknown)
        if any(shift != (0, 0) for shift in shifts):
            pixels = torch.stack(frames)
        return pdiff.Views(pixels, cameras, shifts, unknown)

    def _register(self, frame: Tensor, time: float, pose: _Pose, is_due: bool) -> None:
        if not pose.edges:
            pose.edges = dict(enumerate(map(_edges, self.backgrounds)))
        edges = _edges(frame)
        if pose.camera is None:
            pose.camera = max(pose.edges, key=lambda c: _likeness(pose.edges[c], edges, None))
        likeness = _likeness(pose.edges[pose.camera], edges, pose.warp)
        if not is_due and likeness > pose.likeness - _CLEARLY_BETTER:
            return
        pose.likeness, pose.searched_at = likeness, time
        # Other cameras are tried only when this one no longer fits.
        for camera in pose.edges if likeness < 2 * self.options.least_likeness else [pose.camera]:
            self._try_camera(camera, edges, pose)

        background = self.backgrounds[pose.camera]
        can_tell = edges.any() and pose.edges[pose.camera].any()
        fits = pose.likeness >= self.options.least_likeness
        if fits or not can_tell or _may_be_night(frame, background):
            pose.recognised_at = time
        # Someone may stand right before the lens for a moment.
        pose.is_unknown = time - pose.recognised_at > _SECONDS_TO_FORGET

    def _try_camera(self, camera: int, edges: np.ndarray, pose: _Pose) -> None:
        """Take this camera, wherever it fits best, if that is clearly better than the pose."""
        if pose.likeness + _CLEARLY_BETTER > 1:
            return
        background, least_shift = pose.edges[camera], self.options.least_shift
        warp = _find_warp(background, edges)
        if camera == pose.camera and math.dist(warp[:, 2], pose.shift) < least_shift:
            return
        if (np.abs(warp[:, 2]) > _FURTHEST * np.array([self.setup.width, self.setup.height])).any():
            return
        likeness = _likeness(background, edges, warp)
        if likeness < max(pose.likeness + _CLEARLY_BETTER, 2 * self.options.least_likeness):
            return
        pose.camera, pose.likeness, pose.warp, pose.shift = camera, likeness, None, (0, 0)
        if math.hypot(*warp[:, 2]) >= least_shift:
            pose.warp = _refined(background, edges, warp)
            middle = np.array([self.setup.width / 2, self.setup.height / 2, 1])
            right, down = (pose.warp @ middle - middle[:2]).tolist()
            pose.shift = right, down

    def _aligned(self, frame: Tensor, pose: _Pose) -> Tensor:
        """What has left the picture stays as it was last seen, so that it shows no change."""
        assert pose.warp is not None
        fill = self.backgrounds[pose.camera or 0] if pose.last is None else pose.last
        canvas = _as_image(fill).copy()
        flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
        size = (self.setup.width, self.setup.height)
        cv2.warpAffine(_as_image(frame), pose.warp, size, canvas, flags, cv2.BORDER_TRANSPARENT)
        return torch.from_numpy(canvas).to(frame.device).permute(2, 0, 1)


def _may_be_night(frame: Tensor, background: Tensor) -> bool:
    """Night can leave a view with none of its edges, and it must still be watched."""
    now, usual = frame[:, ::4, ::4].float(), background[:, ::4, ::4].float()
    colour, usual_colour = ((picture - picture.mean(0)).abs().mean() for picture in (now, usual))
    return bool(now.mean() < _DARK * usual.mean() or colour < _COLOURLESS * usual_colour)


def _as_image(frame: Tensor) -> np.ndarray:
    return frame.permute(1, 2, 0).contiguous().cpu().numpy()


def _edges(frame: Tensor) -> np.ndarray:
    """The local contrast of log brightness at half size, which the light barely changes."""
    grey = pdiff.shrink(frame, 2).mean(0).add_(16).log_().cpu().numpy()
    return np.tanh(12 * (grey - cv2.blur(grey, (5, 5))))


def _halved(warp: np.ndarray) -> np.ndarray:
    return (warp * (1, 1, 0.5)).astype(np.float32)


def _find_warp(background: np.ndarray, edges: np.ndarray) -> np.ndarray:
    # OpenCV may write into the arrays that it is given.
    (right, down), _ = cv2.phaseCorrelate(background.copy(), edges.copy())
    return np.array([[1, 0, 2 * right], [0, 1, 2 * down]])


def _refined(background: np.ndarray, edges: np.ndarray, warp: np.ndarray) -> np.ndarray:
    """To a fraction of a pixel, and with any slight rotation."""
    criteria = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 20, 1e-4)
    try:
        _, found = cv2.findTransformECC(
            background, edges, _halved(warp), cv2.MOTION_EUCLIDEAN, criteria
        )
    except cv2.error:  # It did not converge.
        return warp
    return found * (1, 1, 2)


def _likeness(background: np.ndarray, edges: np.ndarray, warp: np.ndarray | None) -> float:
    """The correlation of two edge maps, once the second is moved back by `warp`."""
    if warp is not None:
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        edges = cv2.warpAffine(edges, _halved(warp), edges.shape[::-1], flags=flags)
    norms = cv2.norm(background) * cv2.norm(edges)
    return float((background * edges).sum() / norms) if norms else 0.0
