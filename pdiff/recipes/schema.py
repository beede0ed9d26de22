"""What a recipe may say."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from pdiff.core.component import Options
from pdiff.core.interfaces import Model
from pdiff.core.postprocessing import PostProcessor
from pdiff.core.registry import Choice, choose
from pdiff.core.scene import Scene
from pdiff.recipes.document import yaml_text

T = TypeVar("T")


def _choices_in(value: Any) -> Iterator[Choice[Any]]:
    if isinstance(value, Choice):
        yield value
        value = value.options
    if isinstance(value, Options):
        value = dict(value)
    if isinstance(value, dict):
        value = list(value.values())
    for inner in value if isinstance(value, list | tuple) else ():
        yield from _choices_in(inner)


def _without_nulls(given: Any) -> Any:
    if not isinstance(given, dict):
        return given
    if dotted := [name for name in given if "." in name]:
        raise ValueError(f"the name '{dotted[0]}' may not hold a dot")
    return {name: value for name, value in given.items() if value is not None}


Named = Annotated[dict[str, T], BeforeValidator(_without_nulls)]
"""A mapping whose keys the recipe chooses. Setting an entry to null removes it."""
Side = Annotated[int, Field(ge=16, le=4096)]
Share = Annotated[float, Field(ge=0, lt=1)]
Precision = Literal["auto", "fp32", "bf16", "fp16"]


class FootageSettings(Options):
    """How footage is prepared. The model remembers it."""

    size: Side = 256
    """The longer side of a working frame, in pixels. The other is rounded to a multiple of 16."""
    stretch: bool = False
    """Stretch every picture to a square. Otherwise the aspect ratio is kept, and footage with
    another is refused."""
    colour: Literal["auto", "rgb", "grey"] = "auto"
    """`auto` works in grey if the training footage is grey."""
    fps: Annotated[float, Field(gt=0, le=1000)] | None = None
    """The frame rate that the models run at. Null uses every frame."""
    resize: Literal["area", "bilinear"] = "area"
    """`bilinear` has no antialiasing, as in the papers."""
    history: Annotated[int, Field(ge=1, le=64)] = 6
    """How many frames come before a clip's target frame."""


class TrainSettings(Options):
    """The training loop."""

    steps: NonNegativeInt | None = None
    """The length of the run. It takes precedence over `epochs`."""
    epochs: PositiveFloat = 1
    """The length of the run. One epoch draws as many random clips as the footage holds."""
    batch: Annotated[int, Field(ge=1, le=65536)] = 16
    """Clips in a step, over all processes."""
    micro_batch: PositiveInt | None = None
    """Clips in one forward pass. Null takes as many as fit in memory."""
    learning_rate: PositiveFloat = 2e-4
    """AdamW's peak learning rate."""
    weight_decay: NonNegativeFloat = 0
    """AdamW's weight decay."""
    warmup: NonNegativeInt = 0
    """Steps over which the learning rate rises."""
    decay: Annotated[float, Field(ge=0, le=1)] = 0
    """The final fraction of the run, over which the learning rate falls to zero."""
    clip: PositiveFloat | None = None
    """Clip each model's gradient to this norm."""
    ema: Share = 0.9999
    """The decay of the moving average of the weights, which is what gets saved. It is lower early
    in a run."""
    motion_bias: Share = 0
    """The fraction of clips that are drawn with a preference for motion. The rest are drawn
    uniformly."""
    precision: Precision = "auto"
    """`auto` is bf16 where the hardware has it, and otherwise fp32."""
    compile: bool = False
    """Use torch.compile. It needs a compiler, and only a long run repays its start-up."""
    threads: PositiveInt | None = None
    """The most CPU threads for a step. Null takes every core that is free."""
    checkpoint_seconds: NonNegativeFloat = 300
    """The time between checkpoints."""
    checkpoints_kept: PositiveInt = 2
    """Older checkpoints are deleted."""
    log_every: PositiveInt = 25
    """Steps between lines of log.jsonl."""
    trackers: tuple[str, ...] = ()
    """Accelerate trackers, such as `tensorboard`."""
    pictures_every: PositiveInt = 500
    """Steps between the pictures sent to trackers."""


class IdleSettings(Options):
    """While a camera's picture is still, its frames keep the latest score and run no network."""

    tolerance: Annotated[int, Field(ge=0, le=64)] = 4
    """The grey levels by which a block of 4×4 working pixels may change in a still picture."""
    after: PositiveFloat = 3
    """The seconds for which every frame is still scored after any change."""
    check: Annotated[float, Field(gt=0, le=2)] = 2
    """The most seconds between the frames that are scored all the same."""


class InferenceSettings(Options):
    """How the networks are run while scoring. Only `idle` changes a score beyond rounding."""

    batch: Annotated[int, Field(ge=1, le=4096)] = 1
    """Frames scored at once on a CPU. A GPU takes 16 times as many."""
    threads: Literal["shared", "per-model"] = "shared"
    """On a CPU, spread each operation over the cores, or run small models side by side."""
    precision: Precision = "auto"
    """`auto` is bf16 where the hardware has it, and otherwise fp32."""
    compile: bool = False
    """Use torch.compile. It needs a compiler, and only a long run repays its start-up."""
    idle: IdleSettings | None = None
    """Spare the frames of a still picture. Null scores them all, as calibration always does."""

    @property
    def threads_an_operation(self) -> int | None:
        return 1 if self.threads == "per-model" else None


class EventSettings(Options):
    """From scores to events."""

    settle_seconds: PositiveFloat = 120
    """An event ends once it has stayed in one place for this long, as a parked van does."""


class CalibrationSettings(Options):
    """How normal footage sets the post-processor's statistics and the threshold."""

    holdout: Annotated[float, Field(ge=0, le=0.5)] = 0.15
    """The fraction of the footage that is held out from training, in whole segments, for
    calibration."""
    frames: Annotated[int, Field(ge=8)] = 6000
    """The most working frames that `train` scores to calibrate. Held-out frames come first."""
    spread: bool = False
    """Take those frames as short excerpts from all over the footage, and not from its busiest
    segments. This suits a slow model, which can score only a few."""
    margin: NonNegativeFloat = 0.25
    """How far the threshold lies above the highest normal score, as a fraction of that score's
    distance from the median. `positive-sum` measures that distance from zero."""
    release: Annotated[float, Field(ge=0, le=1)] = 0.6
    """The level below which an event ends: 0 is the usual score, and 1 is the threshold."""
    outlier_ratio: Annotated[float, Field(ge=1)] | None = 1.25
    """A segment of the normal footage is left out as an outlier if it scores this many times the
    threshold that the rest would set. Both are measured from the median. Null leaves nothing
    out."""


class Recipe(Options):
    """A whole detector: its footage, models, training and score."""

    description: str = ""
    """One line on what the recipe is for."""
    footage: FootageSettings = Field(default_factory=FootageSettings)
    """How footage is prepared."""
    models: Named[Choice[Model]]
    """The models, by names of your choosing."""
    train: TrainSettings = Field(default_factory=TrainSettings)
    """The training loop."""
    scene: Choice[Scene] = choose("fixed-camera")
    """Tells cameras apart, and holds their backgrounds."""
    score: Choice[PostProcessor] = choose("weighted-sum")
    """From the models' errors to an anomaly map and a score."""
    inference: InferenceSettings = Field(default_factory=InferenceSettings)
    """How the networks are run while scoring."""
    calibration: CalibrationSettings = Field(default_factory=CalibrationSettings)
    """How normal footage sets the threshold."""
    events: EventSettings = Field(default_factory=EventSettings)
    """From scores to events."""

    @model_validator(mode="after")
    def _score_suits_the_models(self) -> Self:
        if not self.models:
            raise ValueError("models: give at least one")
        self.score.component.check_options(self.score.options, self.models)
        return self

    def choices(self) -> list[Choice[Any]]:
        """Every component that the recipe names, at any depth."""
        return list(_choices_in(self))

    def to_yaml(self) -> str:
        """Every setting, defaults included."""
        return yaml_text(self.model_dump(mode="json"))
