"""Every built-in component, registered through the hook that any plugin uses."""

import pdiff


@pdiff.hookimpl
def pdiff_components() -> list[type[pdiff.Component]]:
    return pdiff.components_in(__name__)
