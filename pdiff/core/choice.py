"""An option whose value is another component."""

from typing import Any, Generic, TypeVar, get_args

from pydantic_core import PydanticCustomError, core_schema

from pdiff.core.component import Component, Options
from pdiff.core.registry import explain, registry
from pdiff.errors import PdiffError, PluginError

C = TypeVar("C", bound=Component)
KIND_MARKER = "x-pdiff-kind"
"""Stands for a whole kind of component in a JSON schema."""


class Choice(Generic[C]):
    """A component with validated options: in YAML, a name or a mapping with `type:`.

    Declare one as `memory: Choice[Memory] = choose("global")`.
    """

    def __init__(self, component: type[C], options: Options) -> None:
        self.component, self.options = component, options

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Choice) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"Choice({self.dump()})"

    @classmethod
    def of(cls, interface: type[C], given: Any) -> "Choice[C]":
        if isinstance(given, Choice):
            return given
        settings = dict(given) if isinstance(given, dict) else {"type": given}
        name = settings.pop("type", None)
        if not isinstance(name, str):
            raise ValueError(f"give the name of a {interface.kind}, or a mapping with 'type:'")
        try:
            component = registry().find(interface, name)
        except PluginError as error:
            context = {"reason": str(error)}
            raise PydanticCustomError("unknown_component", "{reason}", context) from error
        return cls(component, component.Options.model_validate(settings))

    @staticmethod
    def completed(given: Any, default: Any) -> Any:
        """Options given with no `type` are those of the default component."""
        default = {"type": default} if isinstance(default, str) else default
        untyped = isinstance(given, dict) and "type" not in given
        return default | given if untyped and isinstance(default, dict) else given

    def build(self, *context: Any) -> C:
        """Construct the component. `context` is what its interface takes after the options."""
        try:
            return self.component(self.options, *context)
        except PdiffError:
            raise
        except Exception as error:
            culprit = registry().describe(self.component)
            raise PluginError(f"Building {culprit} failed: {explain(error)}") from error

    def dump(self) -> dict[str, Any]:
        return {"type": self.component.name, **self.options.model_dump(mode="json")}

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, _: Any) -> core_schema.CoreSchema:
        (interface,) = get_args(source)
        return core_schema.no_info_plain_validator_function(
            lambda given: cls.of(interface, given),
            serialization=core_schema.plain_serializer_function_ser_schema(cls.dump),
            metadata={"pydantic_js_functions": [lambda *_: {KIND_MARKER: interface.kind}]},
        )


def choose(name: str, **options: Any) -> Any:
    """The default of a `Choice` option."""
    return {"type": name, **options} if options else name
