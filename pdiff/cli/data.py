"""`pdiff data`."""

from pathlib import Path
from typing import Annotated

import typer

from pdiff.cli.options import Fps, Plugins

app = typer.Typer(help="Check footage and labels, or download a benchmark.", no_args_is_help=True)


@app.command()
def check(
    path: Annotated[Path, typer.Argument(help="A video, a folder, or a benchmark's root.")],
    labels: Annotated[
        Path | None, typer.Option(help="Check these labels against the footage too.")
    ] = None,
    fps: Fps = None,
    plugins: Plugins = None,
) -> None:
    """Read every frame, and report the videos, their labels and any problem."""
    from pdiff.labels.check import Check

    found = Check(path, labels, fps)
    print(*found.lines, f"Problems   {len(found.problems) or 'none'}", sep="\n")
    for problem in found.problems:
        print(f"  {problem}")
    raise typer.Exit(int(found.failed))


@app.command()
def fetch(
    name: Annotated[str, typer.Argument(help="A benchmark, such as ucsd or avenue.")],
    out: Annotated[Path, typer.Option(help="The folder to unpack it into.")] = Path("data"),
    archive: Annotated[
        list[Path] | None, typer.Option(help="An archive that is already on disk. Repeatable.")
    ] = None,
    plugins: Plugins = None,
) -> None:
    """Download, verify and unpack a benchmark, and print the roots to give as --data."""
    from pdiff.core.registry import registry
    from pdiff.video.datasets import Dataset
    from pdiff.video.fetch import fetch

    print(*fetch(registry().find(Dataset, name), out, archive or ()), sep="\n")
