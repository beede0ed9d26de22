"""Parts, which hold weights, and signals: the whole-frame stage of conditions and targets."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from pdiff.core.component import Component
from pdiff.core.ops import Places, to_float
from pdiff.core.registry import blaming, registry
from pdiff.errors import PluginError, RecipeError

if TYPE_CHECKING:
    from pdiff.core.clips import Clips
    from pdiff.video.source import Video


@dataclass(frozen=True)
class Setup:
    """What a part may assume of the preprocessed footage."""

    channels: int
    height: int
    width: int
    history: int
    """How many frames come before a clip's target frame."""
    cameras: int = 1
    patch: int = 0
    """The side of a patch in pixels, or 0 where the model takes whole frames."""
    fps: float | None = None
    """The working frame rate, if the recipe has one."""
    settle_seconds: float = 120
    """How long a lasting change takes to become part of the scene."""
    extractors: dict[Any, Any] = field(default_factory=dict, compare=False, repr=False)
    """The extractors built so far, which the parts of one recipe share."""


class Origin(NamedTuple):
    """Which frame of which video a working frame is."""

    name: str = ""
    """The video's name, as in results, or the stream's."""
    frame: int = 0
    """Its number in that video, from 0. Frames that the working rate passes over count too."""
    video: "Video | None" = None
    """None for a live camera, and for frames that are pushed."""
    shift: tuple[float, float] = (0, 0)
    """How far right and down the scene found the picture to have moved, in working pixels. The
    frame has been moved back by as much."""
    is_generated: bool = False
    """Whether pdiff made the frame up, to find a part's shape, to check it or to export it."""


GENERATED = Origin(is_generated=True)


class Part(Component, nn.Module):
    """A component whose parameters and buffers are trained and saved with the model.

    The constructor must read no file and download nothing, because it also runs when a saved model
    is opened. Such work belongs in `fit`.
    """

    _records: dict[str, Any] | None = None

    def __init__(self, options: Any, setup: Setup) -> None:
        super().__init__(options)
        self.setup = setup

    @classmethod
    def side_files(cls, options: Any, video: "Video") -> Sequence[Path]:
        """The files that this part reads for a video. Raise FootageError if they don't fit it.

        Training asks before it starts, and no cache, checkpoint or sweep outlives a change to them.
        """
        return ()

    def fit(self, sample: Sequence["Clips"]) -> None:
        """Load pretrained weights, or measure batches of normal clips, once before training.

        `sample` has up to a few thousand clips, spread over the footage and in its order. The
        parts inside this one have been fitted already.
        """

    def initial_state(self) -> Any:
        """What this part remembers of one stream, such as a running background.

        Return a new mutable object, and update it in place. Each stream gets its own.
        """
        return None

    @property
    def has_state(self) -> bool:
        return type(self).initial_state is not Part.initial_state

    @property
    def reads_side_files(self) -> bool:
        return inspect.getattr_static(self, "side_files") is not vars(Part)["side_files"]

    @property
    def is_inspected(self) -> bool:
        """Whether `pdiff inspect` is running. A batch then holds one clip."""
        return self._records is not None

    def record(self, name: str, values: Tensor, places: Places | None = None) -> None:
        """Show a tensor to `pdiff inspect`, which draws it if it is (h, w) or (K, h, w).

        With their `places`, patches (N, K, p, p) are put together into a frame.
        """
        if self._records is not None:
            self._records[name] = (values.detach().clone(), places)

    def require_shape(self, given: Tensor, expected: Sequence[int]) -> None:
        """Blame this part, by name and origin, if a tensor that it gave has the wrong shape."""
        if tuple(given.shape) != tuple(expected):
            raise PluginError(
                f"A tensor from {registry().describe(self)} has shape {tuple(given.shape)}, "
                f"where {tuple(expected)} was declared."
            )

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            try:
                return nn.Module.__getattr__(self, name)
            except AttributeError:
                descriptor = inspect.getattr_static(type(self), name, None)
                if not isinstance(descriptor, property | cached_property):
                    raise
            # Python also comes here when a property raises AttributeError, and nn.Module would
            # report the property itself as missing. Running it again raises the real error.
            return descriptor.__get__(self, type(self))


def parts_in(module: nn.Module) -> list[Part]:
    """Each part once, after the parts inside it."""
    found = [part for child in module.children() for part in parts_in(child)]
    if isinstance(module, Part):
        found.append(module)
    return list(dict.fromkeys(found))


def named_parts(part: Part, name: str) -> dict[str, Part]:
    """A part and those inside it, under names such as `main.conditions.motion`.

    Where a part keeps others in a dictionary, their keys name them, as in the recipe.
    """
    keys = {
        inner: f"{attribute}.{key}"
        for attribute, held in vars(part).items()
        if isinstance(held, dict) and not attribute.startswith("_")
        for key, inner in held.items()
        if isinstance(inner, Part)
    }
    found = {name: part}
    for path, inner in parts_within(part).items():
        found |= named_parts(inner, f"{name}.{keys.get(inner, path)}")
    return found


def parts_within(module: nn.Module) -> dict[str, Part]:
    """The outermost parts inside a module, by their paths in its `state_dict`."""
    found = {}
    for name, child in module.named_children():
        if isinstance(child, Part):
            found[name] = child
        else:
            found |= {f"{name}.{path}": part for path, part in parts_within(child).items()}
    return found


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Eval mode and no gradients, so that neither weights nor batch statistics can change."""
    # While scoring, walking a large backbone would cost more than a small signal does.
    is_scoring = torch.is_inference_mode_enabled() and not module.training
    training = [] if is_scoring else [inner for inner in module.modules() if inner.training]
    for inner in training:
        inner.training = False
    try:
        with torch.no_grad():
            yield
    finally:
        for inner in training:
            inner.training = True


def _zeros_of(signal: "Signal") -> Tensor:
    return torch.zeros(1, *signal.shape)


@dataclass
class Window:
    """N runs of `span` consecutive frames, oldest first."""

    distinct: Tensor
    """(F, C, H, W), as bytes: each frame once, in order, however many runs hold it."""
    runs: Tensor
    """(N, span): which of those each run holds."""
    elapsed: Tensor
    """(N, span): the time from the frame before to each frame, in working periods."""
    cameras: Tensor
    """(N,): which of the training footage's cameras each run is from."""
    backgrounds: Tensor
    """(cameras, C, H, W), as bytes: each camera's background."""
    times: Sequence[float] = (0.0,)
    """The time of each run's newest frame, in seconds."""
    state: Any = None
    """The signal's state for this stream. If it has one, the runs are one stream's, in order."""
    read: Callable[["Signal"], Tensor] = _zeros_of
    """Gives (N, K, h, w): another signal at each run's newest frame. Its span may be no longer."""
    origins: Sequence[Sequence[Origin]] = ()
    """For each run, which frame of which video each of its frames is."""

    def each(self, convert: Callable[[Tensor], Tensor]) -> Tensor:
        """(N, span, ...): a function of frames as bytes, run once for a frame that runs share."""
        converted = convert(self.distinct)
        count, span = self.runs.shape
        if len(converted) == count + span - 1:  # One unbroken run, which a view can slide along.
            return converted.unfold(0, span, 1).movedim(-1, 1)
        return converted.index_select(0, self.runs.flatten()).unflatten(0, (count, span))

    @cached_property
    def frames(self) -> Tensor:
        """(N, span, C, H, W), in [-1, 1]."""
        return self.each(to_float)


class Signal(Part):
    """A per-frame feature map, computed from `span` consecutive frames with no gradients.

    It is computed once for a run, however many clips and patches use it.
    """

    span: int = 1
    cached: bool = False
    """Whether `prepare` is so slow that training should keep its results on disk."""
    input_size: tuple[int, int] | None = None
    """The (height, width) that frames are resized to for `prepare`. Default: the working size."""
    fps: float | None = None
    """Run `prepare` at most so often a second, and repeat its value in between."""
    mixed_precision: bool = False
    """Whether `prepare` runs in the recipe's precision. Otherwise it runs in fp32."""

    def prepare(self, window: Window) -> Tensor:
        """(N, K, h, w): a grid that spans the frame, and is no finer. Default: the frame."""
        return window.frames[:, -1]

    @property
    def is_frames(self) -> bool:
        return type(self).prepare is Signal.prepare and not (self.input_size or self.fps)

    @property
    def is_sequential(self) -> bool:
        """Whether a value depends on the frames before its run, so that all must come in order."""
        return self.has_state or self.fps is not None

    @cached_property
    def shape(self) -> tuple[int, int, int]:
        """The (K, h, w) that `prepare` gives. Override it if a trial on blank frames won't do."""
        with blaming(self, "On blank frames,"), evaluating(self):
            values = self.prepare(self._blank_window())
            channels, height, width = (1, 1, 1, *values.shape)[-3:]
        self.require_shape(values, (1, channels, height, width))
        return channels, height, width

    @property
    def cell(self) -> int:
        """How many frame pixels lie along a side of one of this signal's, rounded down."""
        return self.setup.width // self.shape[2]

    def require_fit(self) -> None:
        """Refuse a grid or a span that the recipe's frames and patches can't be matched with."""
        setup = self.setup
        _, height, width = self.shape
        if height > setup.height or width > setup.width:
            raise RecipeError(
                f"'{self.name}' gives {width}x{height}, which is larger than the "
                f"{setup.width}x{setup.height} frame"
            )
        if self.span > setup.history + 1:
            raise RecipeError(f"'{self.name}' needs footage.history of {self.span - 1} or more")
        divides = (height * self.cell, width * self.cell) == (setup.height, setup.width)
        if divides and setup.patch % self.cell and not self.input_size:
            raise RecipeError(f"'{self.name}' needs a patch that is a multiple of {self.cell}")

    def patch_size(self) -> int:
        """The side of the recipe's patch on this signal's grid."""
        _, height, width = self.shape
        cells = round(self.setup.patch * width / self.setup.width)
        return min(max(cells, 1), height, width)

    def _blank_window(self) -> Window:
        setup = self.setup
        size = self.input_size or (setup.height, setup.width)
        pixels = torch.zeros(self.span, setup.channels, *size, dtype=torch.uint8)
        return Window(
            distinct=pixels,
            runs=torch.arange(self.span)[None],
            elapsed=torch.ones(1, self.span),
            cameras=torch.zeros(1, dtype=torch.long),
            backgrounds=pixels[:1].expand(setup.cameras, -1, -1, -1),
            state=self.initial_state(),
            origins=[[GENERATED] * self.span],
        )


class Extractor(Signal):
    """A feature extractor that targets and conditions read, such as a pretrained backbone.

    Parts that choose the same type and options get the same object. So it is fitted once, saved
    once, and run once a frame. Write `forward`, which `export` can turn into ONNX, or `prepare`.
    """

    kind = "extractor"

    @classmethod
    def create(cls, options: Any, *context: Any) -> Self:
        (setup,) = context
        key = (cls, options.model_dump_json())
        if key not in setup.extractors:
            setup.extractors[key] = cls(options, replace(setup, patch=0))
        return setup.extractors[key]

    def forward(self, frames: Tensor) -> Tensor:
        """(N, K, h, w), from frames (N, C, H, W) in [-1, 1]."""
        raise NotImplementedError("an extractor needs `forward` or `prepare`")

    def prepare(self, window: Window) -> Tensor:
        return self(window.frames[:, -1])
