"""`pdiff plugins`."""

import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option, Typer

from pdiff.cli import options
from pdiff.errors import PluginError, suggest

logger = logging.getLogger(__name__)

app = Typer(help="List the components on offer, or start a plugin.", rich_markup_mode=None)


@app.callback(invoke_without_command=True)
def _list_by_default(context: Context, plugins: options.Plugins = None) -> None:
    if context.invoked_subcommand is None:
        list_components()


@app.command("list")
def list_components(
    only: Annotated[
        str | None,
        Argument(metavar="[WORD]", help="List only components of this kind, name or plugin."),
    ] = None,
    plugins: options.Plugins = None,
) -> None:
    """List each component with its origin, description and options."""
    from pdiff.core.registry import registry
    from pdiff.recipes.describe import describe_options

    for problem in registry().problems():
        logger.warning(problem)
    entries = [entry for group in registry().by_kind().values() for entry in group]
    words = [(entry.component.kind, entry.component.name, entry.origin) for entry in entries]
    known = {word for own in words for word in own}
    if only and only not in known:
        raise PluginError(f"There is no kind, component or plugin '{only}'. {suggest(only, known)}")
    for entry, (kind, name, origin) in zip(entries, words, strict=True):
        if only in (None, kind, name, origin):
            print(f"{kind} {name}  ({origin})\n    {entry.component.summary()}")
            for key, _, default, description in describe_options(entry.component.Options):
                setting = f"{key}: {default or '(required)'}"
                print(f"    {setting:<30}  {description}".rstrip())
            print()


@app.command()
def new(
    name: Annotated[str, Argument(metavar="NAME", help="The component's name, such as my-edges.")],
    kind: Annotated[str, Option(help="The interface that it implements.")] = "condition",
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The folder to write. Default: NAME.")
    ] = None,
) -> None:
    """Start an installable plugin: a working component, its test and a recipe."""
    from pdiff.scaffold import scaffold

    print(*scaffold(name, kind, out or Path(name)), sep="\n")
