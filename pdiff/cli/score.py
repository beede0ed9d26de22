"""`pdiff score`."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from pdiff.cli import options

if TYPE_CHECKING:
    import numpy as np

    from pdiff.footage import Video
    from pdiff.scoring.job import Outcome


def score(
    model: options.ModelFolder,
    videos: Annotated[list[Path], Argument(metavar="VIDEO...", help="Videos, or folders.")],
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the results.")],
    report: Annotated[bool, Option(help="Write DIR/report.html.")] = True,
    ignore: options.Ignores = None,
    fps: options.Fps = None,
    maps: Annotated[bool, Option("--maps", help="Save heat maps in DIR/maps.")] = False,
    sets: options.ScoringSets = None,
    device: options.Device = None,
    plugins: options.Plugins = None,
) -> None:
    """Score every frame of some footage, and list its events."""
    from pdiff.console import counted
    from pdiff.footage import find_videos
    from pdiff.network.folder import read_card
    from pdiff.results.folder import EVENTS

    read_card(model)  # First, so that swapped arguments are blamed on the model.
    outcome = score_into(
        model,
        find_videos(videos, split="test", fps=fps),
        out,
        overrides=sets or (),
        device=device,
        ignore=ignore or (),
        maps=maps,
        report=report,
    )
    if not outcome.is_main:
        return  # Were it to fail first, the launcher would stop the one that is still writing.
    print(f"{counted(len(outcome.events), 'event')} in {outcome.frames:,} frames: {out / EVENTS}")
    if outcome.page:
        print(f"Report: {outcome.page}")
    if not outcome.ok:
        raise Exit(1)


def score_into(
    model: Path,
    videos: Sequence["Video"],
    out: Path,
    *,
    overrides: Sequence[str] = (),
    device: str | None = None,
    ignore: Sequence[str] = (),
    maps: bool = False,
    report: bool = False,
    labels: Mapping[str, "np.ndarray"] | None = None,
) -> "Outcome":
    """Score videos into a folder, sharing them among the processes of `accelerate launch`."""
    from pdiff.console import say
    from pdiff.processes import launched_count, start_accelerator
    from pdiff.report.run import score_and_report
    from pdiff.scoring.detector import Detector

    own_device = start_accelerator(device).device if launched_count() > 1 else device
    detector = Detector.load(model, device=own_device, overrides=overrides).ignoring(*ignore)
    name, started = model.resolve().name, time.monotonic()
    outcome = score_and_report(
        detector, videos, out, labels=labels, model_name=name, report=report, maps=maps
    )
    if outcome.is_main:
        rate = outcome.frames / (time.monotonic() - started)
        say(f"Scored {outcome.frames:,} frames at {rate:,.1f} a second.")
    return outcome
