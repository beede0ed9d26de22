"""What every pluggable part has in common: a kind, a name and typed options."""

import inspect
import re
from abc import ABC
from collections.abc import Callable
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator, model_validator
from pydantic_core import PydanticCustomError

from pdiff.errors import suggest


class Options(BaseModel):
    """Settings that a recipe can change. A docstring under a field describes it."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        validate_default=True,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                context = {"key": key, "advice": suggest(str(key), cls.model_fields)}
                raise PydanticCustomError("unknown_key", "unknown key '{key}'. {advice}", context)
        return given

    @field_validator("*", mode="wrap")
    @classmethod
    def _read_as_meant(cls, given: Any, read: Callable[[Any], Any], info: ValidationInfo) -> Any:
        field = cls.model_fields[str(info.field_name)]
        if complete := getattr(field.annotation, "completed", None):  # A Choice.
            given = complete(given, field.default)
        value = read(given)
        if isinstance(given, bool) and type(value) in (int, float):
            raise ValueError("Input should be a number")
        return value


class Component(ABC):
    """A part that plugins supply and recipes name.

    An interface sets `kind`. An implementation may set `name`, which otherwise is its class name
    in kebab case, and may nest an `Options` class, whose validated values become `self.options`.
    """

    kind: ClassVar[str]
    name: ClassVar[str]
    Options: ClassVar[type[Options]] = Options
    options: Any

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "name" not in vars(cls):
            words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "-", cls.__name__)
            cls.name = words.lower()

    def __init__(self, options: Any = None) -> None:
        super().__init__()
        self.options = self.Options() if options is None else options

    @classmethod
    def create(cls, options: Any, *context: Any) -> Self:
        """How a recipe gets an instance."""
        return cls(options, *context)

    @classmethod
    def summary(cls) -> str:
        """The first paragraph of the docstring, on one line."""
        return " ".join(inspect.cleandoc(cls.__doc__ or "").split("\n\n")[0].split())
