"""`pdiff train` and `pdiff calibrate`."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from pdiff.cli import options
from pdiff.errors import PdiffError


def train(
    recipe: options.RecipeName,
    data: options.Data,
    out: Annotated[Path | None, Option(metavar="MODEL", help="The model folder to write.")] = None,
    seed: Annotated[int, Option(min=0, help="Sets every random choice.")] = 0,
    sets: options.Sets = None,
    size: options.Size = None,
    fps: options.Fps = None,
    device: options.Device = None,
    plugins: options.Plugins = None,
    resume: Annotated[bool, Option("--resume", help="Go on from the last checkpoint.")] = False,
    overwrite: options.Overwrite = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what it would take.")] = False,
) -> None:
    """Learn normal footage, and write a model folder."""
    from pdiff.console import say
    from pdiff.processes import is_main_process
    from pdiff.recipes import load_recipe

    resolved = load_recipe(recipe, sets or (), size)
    from pdiff.training import run
    from pdiff.training.interrupts import Interrupted

    if dry_run:
        result = run.dry_run(resolved, data, fps=fps, device=device)
    elif out is None:
        raise PdiffError("Give the model folder to write with --out.")
    else:
        try:
            run.train(
                resolved,
                data,
                out,
                seed=seed,
                fps=fps,
                device=device,
                resume=resume,
                overwrite=overwrite,
            )
        except Interrupted as stop:
            say(str(stop))
            raise Exit(130) from None
        result = str(out)
    if is_main_process():
        print(result)


def calibrate(
    model: options.ModelFolder,
    data: options.Data,
    false_alarms_per_hour: Annotated[
        float | None, Option(help="The rate to allow. Default: the least that the footage backs.")
    ] = None,
    afresh: Annotated[
        bool, Option("--afresh", help="Forget the training footage, and measure the scales again.")
    ] = False,
    fps: options.Fps = None,
    device: options.Device = None,
    plugins: options.Plugins = None,
) -> None:
    """Set a model's threshold from more normal footage."""
    from pdiff.scoring import recalibration
    from pdiff.scoring.promises import describe

    calibration = recalibration.calibrate(
        model,
        data,
        false_alarms_per_hour=false_alarms_per_hour,
        afresh=afresh,
        fps=fps,
        device=device,
    )
    print(describe(calibration, false_alarms_per_hour))
