"""What a recipe may say."""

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
from pdiff.core.registry import Choice
from pdiff.errors import suggest
from pdiff.recipes.document import yaml_text

T = TypeVar("T")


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
    """Stretch every picture to a square, instead of keeping its shape and refusing others."""
    colour: Literal["auto", "rgb", "grey"] = "auto"
    """`auto` works in grey if the training footage is grey."""
    fps: Annotated[float, Field(gt=0, le=1000)] | None = None
    """The working frame rate. Null uses every frame."""
    resize: Literal["area", "bilinear"] = "area"
    """`bilinear` has no antialiasing, as in the papers."""
    history: Annotated[int, Field(ge=1, le=64)] = 6
    """How many frames come before a clip's target frame."""
    cameras: Annotated[int, Field(ge=1, le=256)] = 1
    """The most cameras to tell apart in the training footage."""
    ignore_clocks: bool = False
    """Find clocks burnt into the training footage, and leave them out of the score."""


class TrainSettings(Options):
    """The training loop."""

    steps: NonNegativeInt | None = None
    """The length of the run. It takes precedence over `epochs`."""
    epochs: PositiveFloat = 1
    """The length of the run, in draws of as many clips as the footage holds."""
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
    """The final share of the run over which the learning rate falls to zero."""
    clip: PositiveFloat | None = None
    """The largest norm of each model's gradient."""
    ema: Share = 0.9999
    """The decay of the averaged weights that are saved. It is lower early in a run."""
    motion_bias: Share = 0
    """The share of clips drawn in proportion to how much they move."""
    precision: Precision = "auto"
    """`auto` is bf16 where the hardware has it, and otherwise fp32."""
    compile: bool = False
    """Use torch.compile. It needs a compiler, and only a long run repays its start-up."""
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


class Term(Options):
    """One error map's part in the score."""

    model: str | None = None
    """The model that gives the map. Default: the term's own name."""
    map: str = "error"
    """Which of the model's error maps."""
    weight: float = 1
    """Multiplies the term. At 0 the map is not computed."""
    window: PositiveInt | None = None
    """Take the worst window of this many pixels a side. Null takes the whole frame's mean."""
    transform: Literal["none", "sqrt", "log"] = "none"
    """Applied to the pooled error. `log` gives a negative PSNR, up to scale."""
    scale: Literal["none", "quantile", "range", "peak"] = "none"
    """What of normal footage becomes 0 and 1: its median and 95th percentile, its extremes, or
    zero and its 99th percentile."""
    least_spread: PositiveFloat = 1e-9
    """The least distance between those two, so that a quiet scene doesn't magnify nothing."""
    onset: float | None = None
    """Count only what the scaled term has above this."""


class ScoreSettings(Options):
    """From error maps to one score a frame."""

    terms: Named[Term] = {}
    """Summed to give the score. Default: the first map of each model."""
    despike: bool = False
    """Take each place's median over three frames, which removes one-frame glitches."""
    knee: PositiveFloat | None = None
    """Above this the sum grows only logarithmically, so that smoothing spreads no peak far."""
    map_smoothing: NonNegativeFloat = 0
    """The σ of a Gaussian over time at each place, in working frames."""
    smoothing: NonNegativeFloat = 0
    """The σ of a Gaussian over the score, in working frames."""
    lookahead: Annotated[int, Field(ge=0, le=1000)] = 10
    """The most working frames after its own that a score may depend on."""
    batch: Annotated[int, Field(ge=1, le=4096)] = 1
    """Frames scored at once on a CPU. A GPU takes 16 times as many."""
    threads: Literal["shared", "per-model"] = "shared"
    """On a CPU, spread each operation over the cores, or run small models side by side."""
    precision: Precision = "auto"
    """`auto` is bf16 where the hardware has it, and otherwise fp32."""
    compile: bool = False
    """Use torch.compile. It needs a compiler, and only a long run repays its start-up."""

    @model_validator(mode="after")
    def _despike_within_lookahead(self) -> Self:
        if self.despike > self.lookahead:
            raise ValueError("despike needs a lookahead of 1 or more")
        return self


class CalibrationSettings(Options):
    """How normal footage sets the terms' scales and the threshold."""

    holdout: Annotated[float, Field(ge=0, le=0.5)] = 0.15
    """The share of the training footage held back, in whole stretches."""
    frames: Annotated[int, Field(ge=8)] = 6000
    """The most working frames that `train` scores for this: held-back ones first."""
    margin: NonNegativeFloat = 0.25
    """The threshold's height over the highest normal score, as a share of that one's over the
    median. A `quantile` term's weight is the least that the highest counts as."""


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
    score: ScoreSettings = Field(default_factory=ScoreSettings)
    """From error maps to one score a frame."""
    calibration: CalibrationSettings = Field(default_factory=CalibrationSettings)
    """How normal footage sets the threshold."""

    @model_validator(mode="after")
    def _terms_name_models(self) -> Self:
        if not self.models:
            raise ValueError("models: give at least one")
        for name, term in self.score.terms.items():
            if (model := term.model or name) not in self.models:
                advice = suggest(model, self.models)
                raise ValueError(f"score.terms.{name}: there is no model '{model}'. {advice}")
        if self.score.terms and not any(term.weight for term in self.score.terms.values()):
            raise ValueError("score.terms: every weight is 0")
        return self

    def to_yaml(self) -> str:
        """Every setting, defaults included."""
        return yaml_text(self.model_dump(mode="json"))
