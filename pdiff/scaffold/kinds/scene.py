from collections.abc import Sequence

import torch

import pdiff


class Example(pdiff.Scene):
    """One camera, whose background is its first frame. A much darker view is unknown."""

    name = "example"

    def estimate(self, camera: int, segments: Sequence[pdiff.Segment]) -> None:
        self.backgrounds[camera] = segments[0].read([0])[0]

    def locate(self, pixels: torch.Tensor, times: Sequence[float], state: None) -> pdiff.Views:
        is_dark = pixels.float().mean((1, 2, 3)) < self.backgrounds[0].float().mean() / 4
        return pdiff.Views(pixels, cameras=[0] * len(pixels), unknown=is_dark.tolist())
