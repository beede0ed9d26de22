"""OpenCV's Dense Inverse Search flow."""

from typing import Literal

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

import pdiff
from pdiff_plugins.conditions.flow import Flow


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
