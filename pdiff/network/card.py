"""What `model.json` holds."""

from pydantic import BaseModel

from pdiff.footage import Preparation

FORMAT = 1


class Scale(BaseModel):
    """A term becomes (value − centre) / spread."""

    centre: float = 0.0
    spread: float = 1.0


class Baseline(BaseModel):
    """How the footage that set the scales scored."""

    seconds: float
    middle: float
    """Its median score."""
    peaks: list[float]
    """The highest score in each of its worst few seconds, highest first."""


class Calibration(BaseModel):
    """What normal footage says of the score."""

    scales: dict[str, Scale] = {}
    baseline: Baseline | None = None
    highest: float | None = None
    """The highest score of any normal footage."""
    threshold: float | None = None
    """An event starts above this score."""
    release: float | None = None
    """And goes on until the score stays below this one."""
    unseen_seconds: float = 0.0
    """How much of the footage was new to the model."""
    alarms_per_hour: float | None = None
    """A 95% upper bound on false alarms, from that much footage."""


class Card(BaseModel):
    """Everything about a model that is neither its recipe nor its weights."""

    format: int = FORMAT
    preparation: Preparation
    cameras: int = 1
    seed: int = 0
    plugins: dict[str, list[str]] = {}
    """The components that it needs, by the package or file that supplied them."""
    steps: int = 0
    trained_on: dict[str, str] = {}
    """Each training video's fingerprint."""
    calibration: Calibration = Calibration()
