"""Telling the denoiser where a patch is."""

import torch
from pydantic import PositiveInt
from torch import nn

import pdiff


class Position(pdiff.Condition):
    """A learned vector for each place in each camera's view, interpolated from a coarse grid."""

    steps = slice(0, 0)

    class Options(pdiff.Options):
        spacing: PositiveInt = 32
        """Frame pixels between the grid's points."""
        columns: bool = True
        """Tell columns apart. Rows alone are enough for perspective."""
        width: PositiveInt = 32
        """The length of a vector."""

    def __init__(self, options: Options, setup: pdiff.Setup) -> None:
        super().__init__(options, setup)
        self.rows = setup.height // options.spacing + 2
        self.columns = setup.width // options.spacing + 2
        # Zeros, so that a place where nothing was ever seen is judged like the average place.
        points = setup.cameras * self.rows * self.columns
        self.vectors = nn.Parameter(torch.zeros(points, options.width))

    def forward(self, patches: pdiff.Patches) -> pdiff.Guidance:
        camera, top, left = patches.places
        middle, spacing = self.setup.patch / 2, self.options.spacing
        y, x = (top + middle) / spacing, (left + middle) / spacing * self.options.columns
        first = (camera * self.rows + y.long()) * self.columns + x.long()
        down, right = (y - y.floor())[:, None], (x - x.floor())[:, None]
        a, b, c, d = (
            self.vectors.index_select(0, first + offset)
            for offset in (0, 1, self.columns, self.columns + 1)
        )
        return pdiff.Guidance(embedding=a.lerp(b, right).lerp(c.lerp(d, right), down))
