"""Optical flow as a condition: what every kind shares, DIS and RAFT."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional

import pdiff
from pdiff import Frozen, load_weights, read_weights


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
