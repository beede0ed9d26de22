"""`pdiff inspect`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pdiff.cli import options


def inspect(
    model: options.AnyModel,
    video: Annotated[Path, Argument(metavar="VIDEO", help="A video, or a folder of frames.")],
    frame: Annotated[int, Option(min=0, metavar="N", help="The frame's number, from 0.")],
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the arrays and the figure.")],
    panels: Annotated[
        list[str] | None,
        Option("--panel", metavar="NAME", help="Draw only these arrays, as in 'main.errors.*'."),
    ] = None,
    ignore: options.Ignores = None,
    fps: options.Fps = None,
    sets: options.ScoringSets = None,
    device: options.Device = None,
    plugins: options.Plugins = None,
) -> None:
    """Show every stage for one frame, as arrays and a figure."""
    from pdiff.inference.detector import Detector
    from pdiff.inspection import capture
    from pdiff.manifest import require_replaceable

    require_replaceable(out, capture.FILES)
    detector = Detector.load(model, overrides=sets or (), device=device).ignoring(*ignore or ())
    inspection = capture.inspect(detector, video, frame, fps=fps)
    inspection.save(out, panels or ())
    print(f"Frame {inspection.frame} scores {inspection.score:.4g}.")
    width = max(map(len, inspection.arrays))
    for name, array in inspection.arrays.items():
        print(f"  {name:<{width}}  {array.shape}")
    print(f"Written: {', '.join(capture.FILES)} in {out}")
