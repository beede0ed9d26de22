"""The command line. A command imports what it needs when it runs, so `--help` is instant."""

import atexit
import gc
import sys
from typing import Annotated

import typer

from pdiff.cli import accept, bench, data, inspect, plugins, recipes, score, train, watch
from pdiff.console import guard_output, printable, show_messages
from pdiff.errors import PdiffError

app = typer.Typer(
    help="Learn what is normal for a fixed camera, and find anomalies in its video.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command()(bench.demo)
app.command()(train.train)
app.command()(score.score)
app.command("eval")(score.evaluate)
app.command()(inspect.inspect)
app.command()(watch.watch)
app.command()(train.calibrate)
app.command()(accept.accept)
app.command()(train.export)
app.command()(bench.sweep)
app.command()(bench.bench)
app.command("import")(train.import_)
app.add_typer(data.app, name="data")
app.add_typer(recipes.app, name="recipes")
app.add_typer(plugins.app, name="plugins")


def _show_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        from pdiff.core.registry import DISTRIBUTION

        print(f"pdiff {version(DISTRIBUTION)}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    atexit.register(gc.freeze)  # Collecting torch's objects on the way out takes 0.4 s.
    # Listings hold σ and λ, which a pipe on Windows can't encode.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    guard_output(sys.argv[1:])
    show_messages()
    try:
        app(prog_name="pdiff")
    except (PdiffError, OSError) as error:
        sys.exit(printable(f"Error: {error}"))
