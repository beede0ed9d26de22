"""Side data: masks, depth, poses, flow or features that were worked out for each frame already."""

import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from pydantic import PositiveFloat, PositiveInt, model_validator
from torch import Tensor
from torch.nn import functional

import pdiff
from pdiff_plugins.side_files import STEM, SideFile, side_path

_ASPECT_TOLERANCE = 0.03
_BATCHES_TO_MEASURE = 16


class SideOptions(pdiff.Options):
    path: str
    """A .npy or .npz file with a row for each frame, or a folder with a file for each. It is found
    from the video's folder, and `{stem}` is the video's file name without its suffix."""
    kind: Literal["values", "mask", "classes", "flow", "keypoints"] = "values"
    """What the arrays hold, which decides how they are resized and scaled."""
    channels: PositiveInt = 1
    """How many channels, classes or joints they have. Flow always has two."""
    key: str | None = None
    """Which array of a .npz file, if it has several."""
    grid: tuple[PositiveInt, PositiveInt] | None = None
    """The rows and columns that they are resized to. Null takes the working frame's."""
    stretched: bool = False
    """Accept arrays with another aspect ratio than the video's, which are stretched over the whole
    picture."""
    fill: float | None = None
    """Takes the place of values that aren't finite. Null refuses them."""
    radius: PositiveFloat = 2
    """The σ of the Gaussian that is drawn for a keypoint, in cells of the grid."""

    @model_validator(mode="after")
    def _names_the_video(self) -> Self:
        if STEM not in self.path:
            raise ValueError(f"path must hold {STEM}, or every video would get the same arrays")
        return self


class SideData(pdiff.Extractor):
    """Arrays that are read from files beside each video, and brought to its working frames."""

    Options = SideOptions
    centre: Tensor
    spread: Tensor

    def __init__(self, options: SideOptions, setup: pdiff.Setup) -> None:
        super().__init__(options, setup)
        is_flow = options.kind == "flow"
        self.span = 2 if is_flow else 1
        channels = 2 if is_flow else options.channels
        self.shape = (channels, *(options.grid or (setup.height, setup.width)))
        self.cached = options.path.endswith(".npz")
        self.register_buffer("centre", torch.zeros(channels, 1, 1))
        self.register_buffer("spread", torch.ones(channels, 1, 1))
        self._opened: dict[pdiff.Video, tuple[int, _Arrays]] = {}

    @property
    def is_sequential(self) -> bool:
        """An archive can only be unpacked in order, so training reads it once, into its cache."""
        return self.cached

    @classmethod
    def side_files(cls, options: SideOptions, video: pdiff.Video) -> Sequence[Path]:
        return _Arrays(options, video).file.files

    def fit(self, sample: Sequence[pdiff.Clips]) -> None:
        """Values get a mean of 0 and a variance of 1, and flow a mean square of 1."""
        if self.options.kind not in ("values", "flow"):
            return
        batches = sample[:: math.ceil(len(sample) / _BATCHES_TO_MEASURE)]
        runs = (tuple(clip[-self.span :]) for clips in batches for clip in clips.origins)
        moments = []
        for run in dict.fromkeys(runs):
            values = self._of_run(run).double()
            moments.append(torch.stack([values.mean((1, 2)), values.square().mean((1, 2))]))
        mean, square = torch.stack(moments).mean(0)[..., None, None]
        if self.options.kind == "flow":  # Still stays zero, and directions stay as they are.
            mean, square = torch.zeros_like(mean), square.mean().expand_as(square)
        deviation = (square - mean.square()).clamp(min=0).sqrt()
        self.centre.copy_(mean)
        self.spread.copy_(torch.where(deviation > 1e-6 * mean.abs(), deviation, 1))

    def prepare(self, window: pdiff.Window) -> Tensor:
        values = torch.stack([self._of_run(run) for run in window.origins]).to(self.centre.device)
        if self.options.kind == "flow":
            values = values / window.elapsed[:, 1, None, None, None]
        return (values - self.centre) / self.spread

    def _of_run(self, run: Sequence[pdiff.Origin]) -> Tensor:
        now, grid = run[-1], self.shape[1:]
        if now.is_generated:
            return torch.zeros(self.shape)
        if self.options.kind == "flow":
            values = self._flow(run[0], now)
        elif self.options.kind == "keypoints":
            values = self._arrays(now).heat_maps(now.frame, grid)
        elif self.options.kind == "classes":
            values = self._arrays(now).class_masks(now.frame, grid)
        else:
            values = _resized(self._arrays(now).maps(now.frame), grid)
        if any(now.shift):
            shift = torch.tensor(now.shift) / torch.tensor([self.setup.width, self.setup.height])
            values = _sampled(values, shift.view(2, 1, 1))
        return values

    def _flow(self, before: pdiff.Origin, now: pdiff.Origin) -> Tensor:
        """In working pixels, followed through every source frame between two working ones."""
        earlier, later = self._arrays(before), self._arrays(now)
        if before.video == now.video:
            steps = [(later, frame) for frame in range(before.frame, now.frame)]
        else:  # No array spans the seam of a recording's pieces, so the one before stands in.
            frames = range(before.frame, earlier.frames)
            steps = [(earlier, min(frame, earlier.frames - 2)) for frame in frames]
            steps += [(later, frame) for frame in range(now.frame)]
        total = torch.zeros(self.shape)
        for arrays, frame in steps:
            flow = arrays.maps(frame)
            shares = flow / torch.tensor([flow.shape[2], flow.shape[1]]).view(2, 1, 1)
            total += _sampled(_resized(shares, self.shape[1:]), total)
        size = torch.tensor([self.setup.width, self.setup.height])
        camera = torch.tensor(now.shift) - torch.tensor(before.shift)
        return total * size.view(2, 1, 1) - camera.view(2, 1, 1)

    def _arrays(self, origin: pdiff.Origin) -> "_Arrays":
        if (video := origin.video) is None:
            raise pdiff.FootageError(
                f"The model reads '{self.options.path}' beside each video, and '{origin.name}' is "
                "not a video on disk."
            )
        stamp = side_path(video, self.options.path).stat().st_mtime_ns
        if video not in self._opened or self._opened[video][0] != stamp:
            self._opened[video] = stamp, _Arrays(self.options, video)
        return self._opened[video][1]


class _Arrays:
    """One video's side data. Making one checks its length, and the shape of its first array."""

    def __init__(self, options: SideOptions, video: pdiff.Video) -> None:
        self._options, self._video = options, video
        self.file = SideFile(side_path(video, options.path), options.key)
        self.file.require_length(video, is_between_frames=options.kind == "flow")
        self._width, self._height = video.probe()[:2]
        if options.kind == "keypoints":
            self.heat_maps(0, (1, 1))
        elif options.kind == "classes":
            self.class_masks(0, (1, 1))
        else:
            self.maps(0)

    @cached_property
    def frames(self) -> int:
        stated = self._video.open().frames
        return stated if 0 <= stated - self.file.count <= 1 else self._video.count_frames()

    def maps(self, frame: int) -> Tensor:
        """(K, h, w), at the array's own size."""
        options, array = self._options, self.file[frame]
        if not np.isfinite(array).all():
            if options.fill is None:
                raise self._fault(frame, "holds values that aren't finite. Give the option 'fill'")
            array[~np.isfinite(array)] = options.fill
        if options.kind == "mask" and options.channels == 1 and array.shape[2:] == (3,):
            array = np.abs(array).max(2)  # A mask that was saved in colour.
        channels = {"flow": 2, "classes": 1}.get(options.kind, options.channels)
        values = self._channels_first(torch.from_numpy(array), channels, frame)
        return (values != 0).float() if options.kind == "mask" else values

    def class_masks(self, frame: int, grid: Sequence[int]) -> Tensor:
        """(classes, h, w). Few of the classes are in any one frame, and only those are resized."""
        numbers, classes = self.maps(frame), self._options.channels
        allowed = numbers.round().clamp(0, classes - 1)
        if not torch.equal(numbers, allowed):
            stray = numbers[numbers != allowed][0]
            raise self._fault(frame, f"holds {stray:g}, and 'channels' allows 0 to {classes - 1}")
        present = numbers.flatten().long().bincount().nonzero().flatten()
        masks = torch.zeros(classes, *grid)
        masks[present] = _resized((numbers == present.view(-1, 1, 1)).float(), grid)
        return masks

    def heat_maps(self, frame: int, grid: Sequence[int]) -> Tensor:
        """(joints, h, w): a Gaussian at each keypoint, as high as its confidence."""
        points, joints = torch.from_numpy(self.file[frame]), self._options.channels
        if not points.numel():
            return torch.zeros(joints, *grid)
        if points.shape[-2:] not in ((joints, 2), (joints, 3)):
            wanted = f"(people, {joints}, 2 or 3) by the option 'channels'"
            raise self._fault(frame, f"has shape {tuple(points.shape)}, and not {wanted}")
        points = points.reshape(-1, *points.shape[-2:])
        # Pose estimators mark a joint that they didn't find with NaN, or put it at the origin.
        is_found = points.isfinite().all(2) & points[..., :2].any(2)
        if is_found.sum() > 1 and points[is_found][:, :2].abs().max() <= 1:
            raise self._fault(frame, "has keypoints from 0 to 1. Give them in the video's pixels")
        x, y, *confidence = points.nan_to_num(0, 0, 0).unbind(2)
        down = self._gaussians((y + 0.5) * grid[0] / self._height, grid[0])
        across = self._gaussians((x + 0.5) * grid[1] / self._width, grid[1])
        heights = is_found * (confidence[0] if confidence else 1)
        return ((heights[..., None] * down)[..., None] * across[..., None, :]).amax(0)

    def _gaussians(self, centres: Tensor, cells: int) -> Tensor:
        distances = torch.arange(cells) + 0.5 - centres[..., None]
        return torch.exp(-0.5 * (distances / self._options.radius) ** 2)

    def _channels_first(self, values: Tensor, channels: int, frame: int) -> Tensor:
        if values.ndim <= 1 and values.numel() == channels:  # One vector for the whole frame.
            return values.view(-1, 1, 1)
        layouts = [values[None]] if values.ndim == 2 else []
        if values.ndim == 3:
            layouts = [values, values.permute(2, 0, 1)]
        layouts = [layout for layout in layouts if len(layout) == channels]
        given = f"has shape {tuple(values.shape)}"
        if not layouts:
            raise self._fault(frame, f"{given}, where 'kind' and 'channels' ask for {channels}")
        for layout in layouts:
            rows, columns = layout.shape[1:]
            gap = abs(rows - columns * self._height / self._width)
            if self._options.stretched or gap <= max(_ASPECT_TOLERANCE * rows, 1):
                return layout
        raise self._fault(
            frame,
            f"{given}, but {self._video.path} is {self._width} wide and {self._height} high. If it "
            "spans the whole picture all the same, set the option 'stretched'",
        )

    def _fault(self, frame: int, problem: str) -> pdiff.FootageError:
        return pdiff.FootageError(f"{self.file.path}: the array for frame {frame:,} {problem}.")


def _resized(values: Tensor, grid: Sequence[int]) -> Tensor:
    return functional.interpolate(values[None], tuple(grid), mode="bilinear", antialias=True)[0]


def _sampled(values: Tensor, offsets: Tensor) -> Tensor:
    """Values (K, h, w) at so far right and down from each cell, in shares of the frame."""
    if not offsets.any():
        return values
    grid = functional.affine_grid(torch.eye(2, 3)[None], [1, *values.shape], align_corners=False)
    grid = grid + 2 * offsets.permute(1, 2, 0)
    return functional.grid_sample(values[None], grid, "bilinear", "border", align_corners=False)[0]


class _Reader(pdiff.Signal):
    """Gives what the extractor reads, which it shares with any other part that reads the same."""

    Options = SideOptions

    def __init__(self, options: Any, setup: pdiff.Setup) -> None:
        super().__init__(options, setup)
        own = SideOptions(**options.model_dump(include=set(SideOptions.model_fields)))
        self.source = SideData.create(own, setup)
        self.span, self.shape = self.source.span, self.source.shape

    @classmethod
    def side_files(cls, options: SideOptions, video: pdiff.Video) -> Sequence[Path]:
        return SideData.side_files(options, video)

    def prepare(self, window: pdiff.Window) -> Tensor:
        return window.read(self.source)


class SideCondition(_Reader, pdiff.Condition):
    """The history's side data, from files beside each video, as input channels."""

    name = "side-data"

    class Options(SideOptions):
        last: PositiveInt = 1
        """How many of the newest frames."""

    def __init__(self, options: Options, setup: pdiff.Setup) -> None:
        super().__init__(options, setup)
        self.steps = slice(-options.last, None)


class SideTarget(_Reader, pdiff.Target):
    """The target frame's side data, from files beside each video."""

    name = "side-data"
