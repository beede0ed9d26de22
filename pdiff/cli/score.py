"""`pdiff score`."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from pdiff.cli import options

if TYPE_CHECKING:
    from pdiff.footage import Video
    from pdiff.scoring.job import Outcome


def score(
    model: options.ModelFolder,
    videos: Annotated[list[Path], Argument(metavar="VIDEO...", help="Videos, or folders.")],
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the results.")],
    fps: options.Fps = None,
    maps: Annotated[bool, Option("--maps", help="Save heat maps in DIR/maps.")] = False,
    sets: options.Sets = None,
    device: options.Device = None,
    plugins: options.Plugins = None,
) -> None:
    """Score every frame of some footage, and list its events."""
    from pdiff.footage import find_videos

    found = find_videos(videos, split="test", fps=fps)
    outcome = score_into(model, found, out, overrides=sets or (), device=device, maps=maps)
    if outcome.is_main:
        print(f"{len(outcome.events)} events in {outcome.frames:,} frames: {out / 'events.json'}")
    if not outcome.ok:
        raise Exit(1)


def score_into(
    model: Path,
    videos: Sequence["Video"],
    out: Path,
    *,
    plugins: Any = None,
    overrides: Sequence[str] = (),
    device: str | None = None,
    maps: bool = False,
    report: bool = False,
    labels: Any = None,
) -> "Outcome":
    """Score videos into a folder, sharing them among the processes of `accelerate launch`."""
    from pdiff.console import say
    from pdiff.processes import launched_count, start_accelerator
    from pdiff.scoring.detector import Detector
    from pdiff.scoring.job import score_across_processes, score_videos

    several = launched_count() > 1
    own_device = start_accelerator(device).device if several else device
    detector = Detector.load(model, device=own_device, overrides=overrides or ())
    started = time.monotonic()
    job = score_across_processes if several else score_videos
    outcome = job(detector, videos, out, maps=out / "maps" if maps else None)
    if outcome.is_main:
        rate = outcome.frames / (time.monotonic() - started)
        say(f"Scored {outcome.frames:,} frames at {rate:,.1f} a second.")
    return outcome
