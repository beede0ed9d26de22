"""`pdiff bench`, `pdiff demo` and `pdiff sweep`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from pdiff.cli import options
from pdiff.errors import PdiffError

_PARTS = (
    "What to measure. The default is fast, in-memory, ma-pdm and start-up. The others are "
    "accurate, pushed, contended, 1080p, agreement, training, waiting, compiled, "
    "compiled-training, memory, scaling, watch, soak and day. 'all' is every part but day."
)


def bench(
    data: Annotated[
        list[Path] | None, Option(metavar="PATH", help="Videos. Default: a generated scene.")
    ] = None,
    model: Annotated[
        Path | None, Option(help="A trained `fast`. Default: one trained briefly on the footage.")
    ] = None,
    reduced: Annotated[
        Path | None, Option(help="A trained reduced `ma-pdm`, for agreement. Default: train one.")
    ] = None,
    accurate: Annotated[
        Path | None, Option(help="A trained `accurate`, for --part accurate.")
    ] = None,
    part: Annotated[list[str] | None, Option(help=_PARTS)] = None,
    hours: Annotated[
        float, Option(min=0.01, help="The length of the simulated day, for --part day.")
    ] = 24,
    out: Annotated[Path | None, Option(metavar="FILE", help="Save the figures as JSON.")] = None,
    device: options.Device = None,
    plugins: options.Plugins = None,
) -> None:
    """Measure speed and memory, beside plain MA-PDM in the same run."""
    from pdiff.bench.run import run_parts
    from pdiff.bench.workload import Models
    from pdiff.files import write_json

    figures, models = [], Models(model, reduced, accurate)
    for figure in run_parts(part or (), data or (), models, device, hours):
        value = f"{figure.value:,.0f}" if figure.value >= 100 else f"{figure.value:.4g}"
        print(f"{figure.name:<52}{value:>8} {figure.unit}", flush=True)
        figures.append(figure._asdict())
        if out:
            write_json(out, figures)


def demo(
    out: Annotated[
        Path, Option(metavar="DIR", help="The folder for the videos, the model and the results.")
    ] = Path("demo"),
    device: options.Device = None,
) -> None:
    """Generate a street scene, train on it, and find its anomalies."""
    from pdiff.demo.run import run_demo
    from pdiff.training.trainer import Interrupted

    try:
        print(run_demo(out, device))
    except Interrupted:  # Its advice, to resume, is for `train`.
        raise Exit(130) from None


def sweep(
    name: Annotated[
        str | None,
        Argument(metavar="[SWEEP]", help="A built-in sweep or a YAML file. Omit it to list them."),
    ] = None,
    data: Annotated[
        list[str] | None,
        Option(
            metavar="[NAME=]PATH",
            help="A benchmark's root, training footage, or a folder of scenes.",
        ),
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The folder for models, scores and tables.")
    ] = None,
    test: Annotated[
        Path | None, Option(metavar="PATH", help="The test footage, unless --data is a benchmark.")
    ] = None,
    labels: Annotated[
        Path | None, Option(metavar="FILE", help="The test footage's labels.")
    ] = None,
    recipes: Annotated[
        list[str] | None,
        Option(
            "--recipe",
            metavar="RECIPE",
            help="Use this recipe in place of the sweep's. Repeatable.",
        ),
    ] = None,
    seeds: Annotated[
        list[int] | None,
        Option("--seed", min=0, help="Use this seed in place of the sweep's. Repeatable."),
    ] = None,
    jobs: Annotated[int, Option(min=1, help="How many models to work on at once.")] = 1,
    size: options.Size = None,
    sets: options.Sets = None,
    fps: options.Fps = None,
    device: options.Device = None,
    plugins: options.Plugins = None,
) -> None:
    """Train and evaluate a table of recipes. Run it again to resume."""
    from pdiff.sweeps.plan import load_sweep, shipped_sweeps

    if name is None:
        for shipped in shipped_sweeps():
            print(f"{shipped:22} {load_sweep(shipped)[0].description}")
        return
    table, home = load_sweep(name)
    if not (data and out):
        raise PdiffError("Give the footage with --data, and a folder for the results with --out.")
    table = table.changed(recipes or (), size, seeds or ())

    from pdiff.manifest import require_replaceable
    from pdiff.sweeps.plan import benchmarks_for, plan
    from pdiff.sweeps.run import run_cells
    from pdiff.sweeps.table import TABLES, tabulate

    require_replaceable(out, TABLES)
    benchmarks = benchmarks_for(table, data, test, labels, fps)
    cells = list(plan(table, home, benchmarks, out, sets or ()))
    try:
        run_cells(cells, jobs=jobs, device=device, plugins=plugins or ())
    finally:
        results = tabulate(table, cells)
        results.write(out)
    print(results.markdown(), end="")
    if results.failures():
        raise Exit(1)
