"""Writes docs/reference.md from the code, and api.md beside it. `make reference` runs it."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import typer.main

from pdiff.cli import app
from pdiff.cli.api_reference import api_reference
from pdiff.core.component import Options
from pdiff.core.registry import DISTRIBUTION, registry
from pdiff.files import write_text
from pdiff.live.config import SiteConfig
from pdiff.recipes.describe import describe_options
from pdiff.recipes.schema import Recipe

_OPENING = """\
# Reference

Every [command](#commands), [recipe key](#recipe-keys), [site key](#site-keys) and built-in
[component](#components). `make reference` writes this page from the code, so change the
docstrings and not the page. The [Python API](api.md) has a page of its own, and the
[glossary](concepts.md#glossary) explains the terms. "Eq." refers to the equations in
[the papers](papers-equations.md)."""


def reference() -> str:
    blocks = [
        _OPENING,
        "## Commands",
        *_commands(typer.main.get_command(app), "pdiff"),
        "## Recipe keys",
        "[Recipes](recipes.md) explains `extends`, `sizes` and how components are named.",
        *_options(Recipe),
        "## Site keys",
        "[A whole site](site.md) explains the file that `pdiff watch --config` takes.",
        *_options(SiteConfig),
        "## Components",
        *_components(),
    ]
    return "\n\n".join(blocks) + "\n"


def _commands(command: Any, path: str) -> Iterator[str]:
    if hasattr(command, "commands"):
        for name, inner in command.commands.items():
            yield from _commands(inner, f"{path} {name}")
    elif not command.hidden:
        yield f"### {path}"
        yield command.help
        rows = [_parameter(parameter) for parameter in command.params]
        yield from _table(("argument", "default", "meaning"), rows)


def _parameter(parameter: Any) -> tuple[str, str, str]:
    value = parameter.metavar or parameter.name.upper()
    if parameter.param_type_name == "option":
        flags = " / ".join([*parameter.opts, *parameter.secondary_opts])
        value = flags if parameter.is_flag else f"{flags} {value}"
    return _code(value), _default(parameter), parameter.help or ""


def _default(parameter: Any) -> str:
    if parameter.required:
        return "required"
    if parameter.default is None or parameter.default is False:
        return ""
    return _code("on" if parameter.default is True else str(parameter.default))


def _components() -> Iterator[str]:
    for kind, entries in registry().by_kind().items():
        built_in = [entry.component for entry in entries if entry.origin == DISTRIBUTION]
        if built_in:
            yield f"### Kind: {kind}"
        for component in built_in:
            yield f"#### `{component.name}`"
            yield component.summary()
            yield from _options(component.Options)


def _options(options: type[Options]) -> Iterator[str]:
    rows = [
        (_code(key), values, _code(default) or "required", description)
        for key, values, default, description in describe_options(options)
    ]
    return _table(("key", "values", "default", "meaning"), rows)


def _table(header: Sequence[str], rows: Sequence[Iterable[str]]) -> Iterator[str]:
    if rows:
        lines = [header, ["---"] * len(header), *rows]
        yield "\n".join(f"| {' | '.join(map(_cell, line))} |" for line in lines)


def _cell(text: str) -> str:
    return text.replace("|", r"\|")


def _code(text: str) -> str:
    return f"`{text}`" if text else ""


if __name__ == "__main__":
    write_text(Path(sys.argv[1]), reference())
    write_text(Path(sys.argv[1]).with_name("api.md"), api_reference())
