"""`pdiff export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from pdiff.cli import options


def export(
    model: options.ModelFolder,
    out: Annotated[Path, Option(metavar="MODEL", help="The model folder to write.")],
    sets: options.ScoringSets = None,
    plugins: options.Plugins = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Write a model's networks as ONNX, in a folder that score, eval and watch can run."""
    from pdiff import exporting

    errors = exporting.export(model, out, overrides=sets or (), overwrite=overwrite)
    for name, error in errors.items():
        print(f"{name}: agrees with PyTorch to {error:.1g}")
    print(out)
