"""Every built-in component, registered through the hook that any plugin uses."""

import importlib
import inspect
import pkgutil
from collections.abc import Iterator

from pdiff import Component, hookimpl


@hookimpl
def pdiff_components() -> Iterator[type[Component]]:
    """Each concrete component defined in this package."""
    for found in pkgutil.walk_packages(__path__, f"{__name__}."):
        module = importlib.import_module(found.name)
        for _, member in inspect.getmembers(module, inspect.isclass):
            defined_here = member.__module__ == module.__name__
            if defined_here and issubclass(member, Component) and not inspect.isabstract(member):
                yield member
