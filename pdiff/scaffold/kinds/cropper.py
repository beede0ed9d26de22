import torch

import pdiff


class Example(pdiff.Cropper):
    """The one patch around each clip's most active pixel."""

    name = "example"

    def corners(self, activity: torch.Tensor, size: int, random: pdiff.Random) -> pdiff.Corners:
        count, height, width = activity.shape
        busiest = activity.flatten(1).argmax(1)
        top = (busiest // width - size // 2).clamp(0, height - size)
        left = (busiest % width - size // 2).clamp(0, width - size)
        return pdiff.Corners(torch.arange(count, device=activity.device), top, left)
