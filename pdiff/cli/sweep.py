"""`pdiff sweep`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from pdiff.cli import options
from pdiff.errors import PdiffError


def sweep(
    name: Annotated[
        str | None,
        Argument(metavar="[SWEEP]", help="A shipped name or a YAML file. None lists the names."),
    ] = None,
    data: Annotated[
        list[str] | None,
        Option(metavar="[NAME=]PATH", help="A benchmark's root, or the training footage."),
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="For models, scores and tables.")
    ] = None,
    test: Annotated[
        Path | None, Option(metavar="PATH", help="The test footage, if --data is no benchmark.")
    ] = None,
    labels: Annotated[
        Path | None, Option(metavar="FILE", help="The test footage's labels.")
    ] = None,
    seeds: Annotated[
        list[int] | None, Option("--seed", min=0, help="Repeat it to replace the sweep's seeds.")
    ] = None,
    jobs: Annotated[int, Option(min=1, help="How many models to work on at once.")] = 1,
    size: options.Size = None,
    sets: options.Sets = None,
    fps: options.Fps = None,
    device: options.Device = None,
    plugins: options.Plugins = None,
) -> None:
    """Train and judge a table of recipes. Run it again to go on where it stopped."""
    from pdiff.sweeps.schema import load_sweep, shipped_sweeps

    if name is None:
        for shipped in shipped_sweeps():
            print(f"{shipped:22} {load_sweep(shipped)[0].description}")
        return
    table, home = load_sweep(name)
    if not (data and out):
        raise PdiffError("Give the footage with --data, and a folder for the results with --out.")
    table = table.model_copy(update={"size": size or table.size, "seeds": seeds or table.seeds})

    from pdiff.sweeps.plan import benchmarks_for, plan
    from pdiff.sweeps.run import run_cells
    from pdiff.sweeps.table import Results

    cells = list(plan(table, home, benchmarks_for(table, data, test, labels, fps), out, sets or ()))
    try:
        run_cells(cells, jobs=jobs, device=device, plugins=plugins or ())
    finally:
        results = Results(table, cells)
        results.write(out)
    print(results.markdown(), end="")
    if results.failures():
        raise Exit(1)
