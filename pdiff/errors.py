"""The errors that pdiff reports to its users without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class PdiffError(Exception):
    """A mistake that the user can fix. The message names the cause."""


class RecipeError(PdiffError):
    """A recipe is malformed, or its parts don't fit together."""


class PluginError(PdiffError):
    """A plugin is missing or broken, or it broke its contract."""


class FootageError(PdiffError):
    """Footage is missing or unreadable, or it doesn't suit the model."""


class LabelError(PdiffError):
    """Labels or scores are malformed, or they don't fit the footage."""


class ModelError(PdiffError):
    """A model folder or a checkpoint can't be read or written."""


class TrainingError(PdiffError):
    """A training run can't start or go on."""


def reason_for(error: BaseException) -> str:
    """For a message about an error that must not stop the work. A surprise keeps its type."""
    return str(error) if isinstance(error, PdiffError | OSError) else repr(error)


def suggest(name: str, valid: Iterable[str]) -> str:
    """A sentence that offers the nearest valid name, or all of them if none is near."""
    names = sorted(valid)
    if nearest := get_close_matches(name, names, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(names)}." if names else "There are none."
