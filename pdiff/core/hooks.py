"""The one hook through which plugins register their components."""

from collections.abc import Iterable

import pluggy

from pdiff.core.component import Component

PROJECT = "pdiff"
hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)


@hookspec
def pdiff_components() -> Iterable[type[Component]]:
    """The components that a plugin supplies.

    A plugin that leaves this out supplies every concrete component defined in its module.
    """
    raise NotImplementedError
