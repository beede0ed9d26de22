"""The PostProcessor interface: from the models' errors to an anomaly map and a score."""

from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pdiff.core.signals import Part, Setup
from pdiff.errors import ModelError


@dataclass(frozen=True)
class Errors:
    """Named maps and scalars for B frames. Every tensor's first axis is the frame."""

    maps: dict[str, Tensor]
    scalars: dict[str, Tensor]
    cameras: Tensor
    times: np.ndarray
    """In seconds."""
    elapsed: Tensor
    """(B, history): the working periods between the frames of each clip, oldest first."""

    def __len__(self) -> int:
        return len(self.times)

    def __getitem__(self, rows: slice) -> "Errors":
        if rows.indices(len(self)) == (0, len(self), 1):
            return self
        maps = {name: values[rows] for name, values in self.maps.items()}
        scalars = {name: values[rows] for name, values in self.scalars.items()}
        return Errors(maps, scalars, self.cameras[rows], self.times[rows], self.elapsed[rows])

    def with_values(
        self, maps: dict[str, Tensor], scalars: dict[str, Tensor] | None = None
    ) -> "Errors":
        """Other maps and scalars for the same frames."""
        return Errors(maps, scalars or {}, self.cameras, self.times, self.elapsed)

    @staticmethod
    def cat(parts: Sequence["Errors"]) -> "Errors":
        return Errors(
            {name: torch.cat([part.maps[name] for part in parts]) for name in parts[0].maps},
            {name: torch.cat([part.scalars[name] for part in parts]) for name in parts[0].scalars},
            torch.cat([part.cameras for part in parts]),
            np.concatenate([part.times for part in parts]),
            torch.cat([part.elapsed for part in parts]),
        )


class Fused(NamedTuple):
    """The results for B frames."""

    terms: Tensor
    """(B, T): each term's part of the score, which is their sum."""
    anomaly_map: Tensor
    """(B, h, w), not negative and in the score's units. Boxes are drawn round its peaks."""
    raw: Tensor | None = None
    """(B,): the score with no filtering over time. Default: the score."""
    term_maps: Tensor | None = None
    """(B, T, h, w): each term's part of the map, from which an event takes its cause."""


class TermInfo(NamedTuple):
    """What an event says when one term raised it."""

    model: str
    description: str = ""
    """What was unusual, in plain words."""


class NormalScores(NamedTuple):
    """How one camera's normal footage scored."""

    median: float
    peaks: Sequence[float]
    """The highest score in each of its worst few seconds, highest first."""
    seconds: float


class PostProcessor(Part):
    """Turns errors into a score in three steps: `pool`, `scale` and `fuse`.

    Calibration runs the networks once, and keeps what `pool` gives. So `pool` must not depend on
    what `calibrate` measures, and the other two may.
    """

    kind = "postprocessor"
    lookahead: int = 0
    """How many working frames to either side of its own a result of `fuse` depends on."""
    is_local: bool = True
    """Whether the score is about the worst place on the map. If not, events aren't told apart."""
    wanted: list[str]
    """The errors to compute, as `MODEL.MAP`. Default: each model's first."""
    terms: dict[str, TermInfo]
    """The parts of the score, by name. Default: one for each model."""
    is_calibrated: Tensor

    def __init__(self, options: Any, setup: Setup, offered: Mapping[str, Sequence[str]]) -> None:
        """`offered` has the names of each model's maps."""
        super().__init__(options, setup)
        self.wanted = [f"{model}.{maps[0]}" for model, maps in offered.items()]
        self.terms = {model: TermInfo(model) for model in offered}
        measures_nothing = type(self).calibrate is PostProcessor.calibrate
        self.register_buffer("is_calibrated", torch.tensor(measures_nothing))

    @classmethod
    def check_options(cls, options: Any, models: Collection[str]) -> None:
        """Raise ValueError if the options don't suit a recipe with these models."""

    @abstractmethod
    def pool(self, errors: Errors, watched: Tensor | None) -> Errors:
        """Reduce each frame's errors to small maps and scalars, each frame by itself.

        `watched` is (B or 1, 1, H, W) at the working size, and 0 where pixels must not count.
        """

    def calibrate(self, normal: Sequence[Errors]) -> None:
        """Measure batches of pooled normal footage, and keep the statistics in buffers."""

    def scale(self, pooled: Errors, state: Any) -> Errors:
        """Apply those statistics. It sees each frame of a stream once, in order."""
        return pooled

    @abstractmethod
    def fuse(self, scaled: Errors) -> Fused:
        """Filter an unbroken run of frames over time, and combine the terms.

        Results within `lookahead` of an end are used only where the footage itself ends.
        """

    def fuse_rows(self, scaled: Errors, rows: slice) -> Fused:
        """Some rows of what `fuse` gives. A live stream wants only one, so this may save work."""
        fused = self.fuse(scaled)
        self.require_shape(fused.terms, (len(scaled), len(self.terms)))
        return Fused._make(None if values is None else values[rows] for values in fused)

    def levels(self, normal: NormalScores, margin: float) -> tuple[float, float]:
        """The usual score, and the threshold. `margin` is the recipe's `calibration.margin`."""
        return normal.median, normal.median + (normal.peaks[0] - normal.median) * (1 + margin)

    @property
    def reads_observations(self) -> bool:
        """Whether `pool` is also given what each model observed, as the map `MODEL.observed`."""
        return False

    def remember(self, key: int, footage: Iterable[tuple[Errors, Tensor | None]]) -> int:
        """Take the like of this as normal from now on, and give how many patterns were kept.

        Each batch was pooled with the models' observations. It comes with a mask like `watched`
        of the places that are meant, or with None for all.
        """
        raise ModelError(
            f"This model's post-processor, '{self.name}', has no memory to accept things into. "
            "Those of the recipes fast and accurate have."
        )

    def forget(self, key: int) -> None:
        """Undo `remember`."""

    def adopt(self, earlier: "PostProcessor", changed_models: Collection[str]) -> bool:
        """Copy the statistics that survive a change of recipe. Say if the threshold does too."""
        in_use = {name.partition(".")[0] for name in self.wanted}
        same = type(earlier) is type(self) and earlier.options == self.options
        if not same or in_use & set(changed_models):
            return False
        self.load_state_dict(earlier.state_dict())
        return True
