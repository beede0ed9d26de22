"""Optical flow as a condition: DIS, a coarse Lucas-Kanade in plain torch, and RAFT."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional

import pdiff
from pdiff import Frozen, blur, load_weights, read_weights, shrink


class Flow(pdiff.Condition):
    """The flow between consecutive history frames, as input channels.

    `prepare` gives (x, y) in frame pixels for each working period, whatever time really passed.
    """

    span = 2

    class Options(pdiff.Options):
        scale: PositiveFloat = 4
        """Divides the flow, in pixels a frame, before the denoiser sees it."""

    def look(self, pixels: Tensor) -> Tensor:
        """What `flow` is given of frames that are bytes. Default: the frames, in [-1, 1]."""
        return pdiff.to_float(pixels)

    @abstractmethod
    def flow(self, before: Tensor, after: Tensor) -> Tensor:
        """(N, 2, h, w) in frame pixels, between two batches of what `look` gave."""

    def prepare(self, window: pdiff.Window) -> Tensor:
        return self.flow(*window.each(self.look).unbind(1)) / window.elapsed[:, 1, None, None, None]

    def forward(self, patches: pdiff.Patches) -> pdiff.Guidance:
        return pdiff.Guidance(channels=patches.values.flatten(1, 2) / self.options.scale)


class DISFlow(Flow):
    """Dense Inverse Search flow. It needs no weights, and runs on the CPU."""

    cached = True

    class Options(Flow.Options):
        preset: Literal["ultrafast", "fast", "medium"] = "fast"
        """OpenCV's preset."""
        finest_scale: NonNegativeInt = 1
        """The finest pyramid level that is searched. 0 is the frame itself."""
        stride: PositiveInt = 3
        """Pixels between the patches that are matched, up to 8."""

    def __init__(self, options: Options, setup: pdiff.Setup) -> None:
        super().__init__(options, setup)
        if options.stride > 8:
            raise pdiff.RecipeError(f"'{self.name}' needs a stride of 8 or less")
        if min(setup.height, setup.width) < (least := 16 << options.finest_scale):
            raise pdiff.RecipeError(
                f"'{self.name}' needs sides of {least} or more, or a lower finest_scale"
            )

    def flow(self, before: Tensor, after: Tensor) -> Tensor:
        import cv2

        # Made anew each time, because a DIS object can be neither copied nor shared by threads.
        search = cv2.DISOpticalFlow.create(
            getattr(cv2, f"DISOPTICAL_FLOW_PRESET_{self.options.preset.upper()}")
        )
        search.setFinestScale(self.options.finest_scale)
        search.setPatchStride(self.options.stride)
        pairs = zip(_grey_bytes(before), _grey_bytes(after), strict=True)
        flows = np.stack([search.calc(*pair, None) for pair in pairs])  # type: ignore[call-overload]
        return torch.from_numpy(flows).to(before.device).permute(0, 3, 1, 2)


def _grey_bytes(frames: Tensor) -> np.ndarray:
    return ((pdiff.to_grey(frames)[:, 0] + 1) * 127.5).round().byte().contiguous().cpu().numpy()


CELL = 8
_FAST_LEVELS, _FAST_OUTLIER, _FAST_DAMPING = (8, 4, 4), 0.1, 3e-5
_FAST_SPEED = 4
"""In pixels a frame. Above it, the usual refinements start to lose a thing."""


class LucasKanadeFlow(Flow):
    """Robust pyramidal Lucas-Kanade flow, a vector for each 8-pixel cell. Far cheaper than DIS."""

    name = "lk-flow"
    cached = True

    class Options(Flow.Options):
        levels: tuple[Literal[1, 2, 4, 8], ...] = Field((4, 2, 2), min_length=1)
        """How much the frames are shrunk for each refinement."""
        edge: PositiveFloat = 0.04
        """Gradients steeper than this get equal weight, so that high-contrast areas don't
        dominate."""
        outlier: PositiveFloat = 0.03
        """Pixels whose brightness misfits the flow by this much, such as swinging legs, get less
        weight."""
        damping: PositiveFloat = 1e-4
        """The squared gradient under which a cell counts as featureless, and its flow fades."""
        fast_things: bool = False
        """Also search coarsely for what moves too far for `levels`, such as a runner nearby."""
        least_change: NonNegativeFloat = 0
        """Match the frames' exposures, and fade the flow where no pixel nearby then changes by this
        much. Otherwise changing light reads as movement. The range of brightness is 2."""

    def __init__(self, options: Options, setup: pdiff.Setup) -> None:
        super().__init__(options, setup)
        if options.fast_things and min(options.levels) > min(_FAST_LEVELS):
            raise pdiff.RecipeError(f"fast_things needs a level of {min(_FAST_LEVELS)} or less")

    def look(self, pixels: Tensor) -> Tensor:
        return pdiff.to_float(pdiff.to_grey(shrink(pixels, min(self.options.levels))))

    def flow(self, before: Tensor, after: Tensor) -> Tensor:
        options = self.options
        if options.least_change:
            before = _exposed_like(before, after)
        pyramid = {min(options.levels): torch.cat([before, after], dim=1)}
        while (coarsest := max(pyramid)) < CELL:
            pyramid[2 * coarsest] = shrink(pyramid[coarsest], 2)
        flow = self._refine(pyramid, options.levels, options.outlier, options.damping)
        if options.fast_things:
            flow = self._with_fast_things(pyramid, flow)
        if options.least_change:
            change = _greatest_change(before, after, CELL // min(options.levels))
            flow = flow * (2 * change / options.least_change - 1).clamp_(0, 1)
        return flow

    def _with_fast_things(self, pyramid: dict[int, Tensor], flow: Tensor) -> Tensor:
        fast = self._refine(pyramid, _FAST_LEVELS, _FAST_OUTLIER, _FAST_DAMPING)
        # The coarse search is noisy, so it is believed only where it fits the frames far better.
        pixel = min(_FAST_LEVELS)
        misfit, fast_misfit = (_misfit(pyramid[pixel], each, pixel) for each in (flow, fast))
        is_fast = fast.square().sum(1, keepdim=True) > _FAST_SPEED**2
        return torch.where(is_fast & (fast_misfit + 0.01 < 0.7 * misfit), fast, flow)

    def _refine(
        self, pyramid: dict[int, Tensor], levels: Sequence[int], outlier: float, damping: float
    ) -> Tensor:
        first, *others = levels
        flow = self._solve(pyramid[first], None, first, outlier, damping)
        for pixel in others:
            flow = self._solve(pyramid[pixel], flow / pixel, pixel, outlier, damping)
        return flow

    def _solve(
        self, pair: Tensor, guess: Tensor | None, pixel: int, outlier: float, damping: float
    ) -> Tensor:
        """One Gauss-Newton step, at a level whose pixels are `pixel` frame pixels wide."""
        before, after = pair.split(1, dim=1)
        if guess is not None:
            before = _warp(before, guess)
        padded = functional.pad(before + after, (1, 1, 1, 1), mode="replicate")
        dx = (padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2]).mul_(0.25)
        dy = (padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]).mul_(0.25)
        dt = before - after
        inverse_weight = (dx * dx).addcmul_(dy, dy).div_(self.options.edge**2).add_(1)
        if guess is not None:
            inverse_weight.addcmul_(dt, dt, value=outlier**-2)
        wx, wy = dx / inverse_weight, dy / inverse_weight
        products = ((wx, dx), (wx, dy), (wy, dy), (wx, dt), (wy, dt))
        xx, xy, yy, xt, yt = (shrink(a * b, CELL // pixel) for a, b in products)
        if guess is not None:
            # Solving for the whole flow, not a correction, keeps neighbours from drifting apart.
            u, v = guess.split(1, dim=1)
            xt, yt = xt + xx * u + xy * v, yt + xy * u + yy * v
        xx, xy, yy, xt, yt = blur(torch.cat([xx, xy, yy, xt, yt], dim=1)).split(1, dim=1)
        xx, yy = xx + damping, yy + damping
        flow = torch.cat([yy * xt - xy * yt, xx * yt - xy * xt], dim=1)
        return flow.mul_(pixel / (xx * yy - xy * xy))


def _exposed_like(image: Tensor, other: Tensor) -> Tensor:
    """The image, with the other's mean brightness and contrast."""
    variance, mean = torch.var_mean(image, dim=(2, 3), keepdim=True)
    other_variance, other_mean = torch.var_mean(other, dim=(2, 3), keepdim=True)
    return other_mean.addcmul(image - mean, ((other_variance + 1e-4) / (variance + 1e-4)).sqrt())


def _greatest_change(before: Tensor, after: Tensor, cell: int) -> Tensor:
    """In and round each cell."""
    rows = (after - before).abs_().unflatten(2, (-1, cell)).amax(3)
    return pdiff.dilate(rows.unflatten(3, (-1, cell)).amax(4), 3)


def _misfit(pair: Tensor, flow: Tensor, pixel: int) -> Tensor:
    """How much two frames still differ round each cell, once the first is moved along the flow."""
    before, after = pair.split(1, dim=1)
    return blur(shrink((_warp(before, flow / pixel) - after).abs_(), CELL // pixel))


def _warp(image: Tensor, flow: Tensor) -> Tensor:
    """The image moved along a coarser flow, which is in the image's pixels."""
    height, width = image.shape[2:]
    shift = flow * flow.new_tensor([-2 / width, -2 / height])[:, None, None]
    grid = pdiff.enlarge(shift, height, width)
    across, down = (
        torch.linspace(1 / n - 1, 1 - 1 / n, n, device=grid.device) for n in (width, height)
    )
    grid += torch.stack(torch.meshgrid(across, down, indexing="xy"))
    return functional.grid_sample(
        image, grid.permute(0, 2, 3, 1), padding_mode="border", align_corners=False
    )


class RAFTFlow(Flow):
    """RAFT's flow, with torchvision's weights or a local file's. They are saved with the model."""

    cached = True
    loaded: Tensor

    class Options(Flow.Options):
        variant: Literal["small", "large"] = "large"
        """Which of torchvision's two networks."""
        weights: str | None = None
        """A safetensors or PyTorch file with torchvision's names. Null downloads its default."""
        iterations: PositiveInt = 12
        """Refinements of the flow."""
        least_side: int = Field(128, ge=128)
        """Frames with a shorter side are enlarged to this for RAFT."""

    def __init__(self, options: Options, setup: pdiff.Setup) -> None:
        from torchvision.models import get_model

        super().__init__(options, setup)
        self.architecture = f"raft_{options.variant}"
        self.raft = Frozen(get_model(self.architecture, weights=None))
        self.register_buffer("loaded", torch.tensor(False))

    @cached_property
    def shape(self) -> tuple[int, int, int]:
        return 2, self.setup.height, self.setup.width

    def fit(self, sample: Sequence[pdiff.Clips]) -> None:
        from torchvision.models import get_model_weights

        published = get_model_weights(self.architecture).DEFAULT
        weights = read_weights(
            self.name,
            self.options.weights,
            lambda: published.get_state_dict(check_hash=True, weights_only=True),
        )
        load_weights(self.raft.network, weights, self.architecture)
        self.loaded.fill_(True)

    def flow(self, before: Tensor, after: Tensor) -> Tensor:
        if not self.loaded:
            raise pdiff.ModelError(f"'{self.name}' has no weights yet. Train the model first.")
        size = before.shape[2:]
        zoom = max(self.options.least_side / min(size), 1)
        height, width = (-(-round(side * zoom) // 8) * 8 for side in size)
        pair = [_resized(f, (height, width)).expand(-1, 3, -1, -1) for f in (before, after)]
        flow = self.raft.network(*pair, num_flow_updates=self.options.iterations)[-1]
        back = flow.new_tensor([size[1] / width, size[0] / height])
        return _resized(flow, size) * back[:, None, None]


def _resized(images: Tensor, size: Sequence[int]) -> Tensor:
    return functional.interpolate(images, tuple(size), mode="bilinear", antialias=True)
