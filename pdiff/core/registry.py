"""Finding plugins, looking their components up by name, and choosing one in a recipe."""

import importlib.util
import inspect
import linecache
import pkgutil
import sys
import traceback
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any, Generic, TypeVar, cast, get_args

import pluggy
from pydantic_core import PydanticCustomError, core_schema

from pdiff.core.component import Component, Options
from pdiff.errors import PdiffError, PluginError, suggest

PROJECT = "pdiff"
DISTRIBUTION = "pdiff-vad"
"""The installed package, and so the origin of the built-in components."""
hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)


@hookspec
def pdiff_components() -> Iterable[type[Component]]:
    """The components that a plugin supplies.

    A plugin that leaves this out supplies every concrete component defined in its module.
    """
    raise NotImplementedError


C = TypeVar("C", bound=Component)
T = TypeVar("T", bound=type[Component])
REGISTERED = "pdiff.register"
"""The origin of the classes that `register` offers."""
LOADED_SOURCE = "__pdiff_source__"
"""The attribute in which a local plugin's module keeps the code that it ran."""
_MACHINERY = {"pdiff", "pluggy", "torch", *sys.stdlib_module_names}


@dataclass(frozen=True)
class Entry:
    """A registered component, and the package or file that it came from."""

    component: type[Component]
    origin: str


class Registry:
    """The components on offer. A plugin that fails is noted in `failures` and harms no other."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.failures: dict[str, str] = {}
        self._sources: dict[Path, bytes] = {}

    def load_installed(self) -> None:
        # pluggy's own loader stops at the first failure and hides duplicates.
        for point in entry_points(group=PROJECT):
            origin = point.dist.name if point.dist else point.name
            try:
                self.add(point.load, origin)
            except PluginError as error:
                self.failures[origin] = str(error)

    def load_file(self, path: Path) -> None:
        """Run a local Python file and register its components, unless it has run as it is now."""
        if not path.is_file():
            raise PluginError(f"The plugin file {path} does not exist.")
        real, source = path.resolve(), path.read_bytes()
        if self._sources.get(real) != source:
            name = f"pdiff_local_{real.stem}_{zlib.crc32(bytes(real)):x}"
            self.add(partial(_run_file, real, name, source), path.name, replacing=name)
            self._sources[real] = source

    def reload(self, module: ModuleType) -> None:
        """Run an imported module again, and put its components in the place of its old ones."""
        name = module.__name__
        origin = next((e.origin for e in self.entries if _is_from(e.component, name)), name)
        self.add(partial(importlib.reload, module), origin, replacing=name)

    def register(self, component: type[Component]) -> None:
        """Offer one class, in the place of any of its kind and name that was offered this way."""
        try:
            _require_component(component)
        except TypeError as error:
            raise PluginError(f"{error}.") from None
        entry = Entry(component, REGISTERED)
        rivals = [e for e in self.entries if _claim(e) == _claim(entry)]
        if taken := [e.origin for e in rivals if e.origin != REGISTERED]:
            raise PluginError(
                f"The {component.kind} '{component.name}' is already supplied by {taken[0]}. "
                "Rename the class, or set its `name`."
            )
        self.entries = [*(e for e in self.entries if e not in rivals), entry]

    def add(self, load: Callable[[], object], origin: str, replacing: str | None = None) -> None:
        """Register the components of the module that `load` returns, and drop another module's."""
        try:
            components = _components_of(load())
        except (Exception, SystemExit) as error:
            raise PluginError(f"The plugin {origin} failed to load: {explain(error)}") from error
        if replacing:
            self.entries = [e for e in self.entries if not _is_from(e.component, replacing)]
        self.entries += [Entry(component, origin) for component in dict.fromkeys(components)]

    def by_kind(self) -> dict[str, list[Entry]]:
        """Every entry, in alphabetical order."""
        kinds: dict[str, list[Entry]] = {}
        for entry in sorted(self.entries, key=lambda e: (e.component.kind, e.component.name)):
            kinds.setdefault(entry.component.kind, []).append(entry)
        return kinds

    def problems(self) -> list[str]:
        """The plugins that failed, and the names that can't be used because two claim them."""
        claims: dict[tuple[str, str], list[Entry]] = {}
        for entry in self.entries:
            claims.setdefault(_claim(entry), []).append(entry)
        return [*self.failures.values(), *(_clash(c) for c in claims.values() if len(c) > 1)]

    def all(self, interface: type[C]) -> list[type[C]]:
        """Every component that implements an interface."""
        return [e.component for e in self.entries if issubclass(e.component, interface)]

    def find(self, interface: type[C], name: str) -> type[C]:
        kind = interface.kind
        offered = [e for e in self.entries if issubclass(e.component, interface)]
        matches = [e for e in offered if e.component.name == name]
        if len(matches) > 1:
            raise PluginError(_clash(matches))
        if not matches:
            advice = suggest(name, (e.component.name for e in offered))
            raise PluginError(
                " ".join([f"unknown {kind} '{name}'.", advice, *self.failures.values()])
            )
        return cast(type[C], matches[0].component)

    def origin(self, component: type) -> str:
        """The package or file that supplied a component, or else its module."""
        origins = (e.origin for e in self.entries if e.component is component)
        return next(origins, component.__module__)

    def describe(self, component: Component | type[Component]) -> str:
        """How error messages refer to a component."""
        origin = self.origin(component if isinstance(component, type) else type(component))
        return f"the {component.kind} '{component.name}' from {origin}"


def explain(error: BaseException) -> str:
    """A plugin's exception on one line, with the first place outside pdiff that it came through."""
    places = (
        f" ({frame.f_code.co_filename}, line {line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _MACHINERY
    )
    return f"{type(error).__name__}: {error}{next(places, '')}"


@contextmanager
def blaming(component: Component | type[Component], when: str = "") -> Iterator[None]:
    """Report an exception in a component's code with the component's name and the line."""
    try:
        yield
    except PdiffError:
        raise
    except Exception as error:
        message = f"{when} {registry().describe(component)} failed: {explain(error)}".lstrip()
        raise PluginError(message[0].upper() + message[1:]) from error


def _claim(entry: Entry) -> tuple[str, str]:
    return entry.component.kind, entry.component.name


def _is_from(component: type, module: str) -> bool:
    return f"{component.__module__}.".startswith(f"{module}.")


def _clash(entries: list[Entry]) -> str:
    component, origins = entries[0].component, " and by ".join(e.origin for e in entries)
    from_a_file = any(entry.origin.endswith(".py") for entry in entries)
    advice = "Rename one, or leave out --plugin." if from_a_file else "Rename one."
    return f"the {component.kind} '{component.name}' is registered by {origins}. {advice}"


def _components_of(plugin: object) -> list[type[Component]]:
    manager = pluggy.PluginManager(PROJECT)
    manager.add_hookspecs(sys.modules[__name__])
    manager.register(plugin)
    manager.check_pending()
    offers: list[Iterable[type[Component]]] = manager.hook.pdiff_components()
    components = [c for offer in offers for c in offer] if offers else _defined_in(plugin)
    if not components:
        raise ValueError("it defines no component")
    for component in components:
        _require_component(component)
    return components


def _require_component(component: Any) -> None:
    if not (_is_component(component) and hasattr(component, "kind")):
        raise TypeError(f"{component!r} implements none of pdiff's interfaces")
    if missing := ", ".join(sorted(component.__abstractmethods__)):
        raise TypeError(f"{component.__name__} does not implement {missing}")
    if not issubclass(component.Options, Options):
        raise TypeError(f"{component.__name__}.Options must subclass pdiff.Options")


def _is_component(value: object) -> bool:
    return inspect.isclass(value) and issubclass(value, Component)


def _defined_in(module: object) -> list[type[Component]]:
    """A package also offers what it imports from its own modules. A leading _ hides a class."""
    public = [c for name, c in inspect.getmembers(module, _is_component) if name[0] != "_"]
    own = [c for c in public if _is_from(c, getattr(module, "__name__", ""))]
    return [c for c in own if not (inspect.isabstract(c) and c.__subclasses__())]


def components_in(package: str) -> list[type[Component]]:
    """What every module of a package offers, for its `pdiff_components` hook to return."""
    paths = sys.modules[package].__path__
    names = (found.name for found in pkgutil.walk_packages(paths, f"{package}."))
    return [c for name in names for c in _defined_in(importlib.import_module(name))]


def _run_file(path: Path, name: str, source: bytes) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError("it is not a Python file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    vars(module)[LOADED_SOURCE] = source
    linecache.checkcache(str(path))  # Options are described from the source.
    # Not through the loader, whose bytecode cache misses an edit made within the same second.
    exec(compile(source, path, "exec"), vars(module))
    return module


@cache
def registry() -> Registry:
    """This process's registry, with every installed plugin loaded."""
    found = Registry()
    found.load_installed()
    return found


def load_plugin(path: str | Path | ModuleType) -> None:
    """Make the components in a local Python file available to recipes and models.

    Call it again after an edit, and the new code takes the place of the old. An imported module,
    such as an installed plugin's, is reloaded in the same way.
    """
    if isinstance(path, ModuleType):
        registry().reload(path)
    else:
        registry().load_file(Path(path))


def register(component: T) -> T:
    """Make a class available to recipes and models. It serves as a decorator, as in a notebook.

    Running the cell again puts the new class in the place of the old.
    """
    registry().register(component)
    return component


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
        with blaming(self.component, "While it was built,"):
            return self.component.create(self.options, *context)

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
