"""The command line. A command imports what it needs when it runs, so `--help` is instant."""

import sys

import typer

from pdiff.errors import PdiffError

app = typer.Typer(
    help="Learn a fixed camera's normal footage, and flag what departs from it.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


def main() -> None:
    try:
        app(prog_name="pdiff")
    except (PdiffError, OSError) as error:
        sys.exit(f"Error: {error}")
