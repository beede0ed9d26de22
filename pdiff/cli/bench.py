"""`pdiff bench` and `pdiff demo`."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from pdiff.cli import options

_PARTS = (
    "fast, in-memory, ma-pdm and start-up, which are the default; or 1080p, agreement, training, "
    "waiting, compiled, compiled-training, memory, scaling, watch, soak or all."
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
    part: Annotated[list[str] | None, Option(help=_PARTS)] = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="Save the figures as JSON.")] = None,
    device: options.Device = None,
    plugins: options.Plugins = None,
) -> None:
    """Measure speed and memory, beside plain MA-PDM in the same run."""
    from pdiff.bench.run import run_parts
    from pdiff.bench.workload import Models
    from pdiff.files import write_json

    figures = []
    for figure in run_parts(part or (), data or (), Models(model, reduced), device):
        value = f"{figure.value:,.0f}" if figure.value >= 100 else f"{figure.value:.4g}"
        print(f"{figure.name:<52}{value:>8} {figure.unit}", flush=True)
        figures.append(figure._asdict())
        if out:
            write_json(out, figures)


def demo(
    out: Annotated[Path, Option(metavar="DIR", help="Where to put it all.")] = Path("demo"),
    device: options.Device = None,
) -> None:
    """Generate a scene, learn it, and find the anomalies in it."""
    from pdiff.demo.run import run_demo
    from pdiff.training.interrupts import Interrupted

    try:
        print(run_demo(out, device))
    except Interrupted:  # Its advice, to resume, is for `train`.
        raise Exit(130) from None
