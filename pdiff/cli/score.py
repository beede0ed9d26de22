"""`pdiff score` and `pdiff eval`."""

import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from pdiff.cli import options
from pdiff.errors import PdiffError

if TYPE_CHECKING:
    from pdiff.report.page import Flags
    from pdiff.report.summary import Outcome
    from pdiff.video.listing import PassedOver
    from pdiff.video.source import Video

logger = logging.getLogger(__name__)


def score(
    model: options.AnyModel,
    videos: Annotated[list[Path], Argument(metavar="VIDEO...", help="Videos, or folders.")],
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the results.")],
    report: Annotated[bool, Option(help="Write DIR/report.html.")] = True,
    ignore: options.Ignores = None,
    fps: options.Fps = None,
    maps: Annotated[bool, Option("--maps", help="Save the anomaly maps in DIR/maps.")] = False,
    sets: options.ScoringSets = None,
    threshold: options.Threshold = None,
    device: options.Device = None,
    plugins: options.Plugins = None,
) -> None:
    """Score every frame of some footage, and list its events."""
    from pdiff.console import counted
    from pdiff.model.checkpoint import find_model
    from pdiff.report.summary import describe_coverage, describe_events
    from pdiff.results import EVENTS
    from pdiff.video.datasets import find_footage

    find_model(model)  # First, so that swapped arguments are blamed on the model.
    footage = find_footage(videos, split="test", fps=fps)
    outcome = score_into(
        model,
        footage.videos,
        out,
        overrides=sets or (),
        threshold=threshold,
        device=device,
        ignore=ignore or (),
        maps=maps,
        report=report,
        passed_over=footage.passed_over,
    )
    if not outcome.is_main:
        return  # Were it to fail first, the launcher would stop the one that is still writing.
    events = counted(len(outcome.events), "event")
    print(f"{events} in {outcome.frames:,} frames: {out / EVENTS}")
    print("\n".join([*describe_events(outcome), *describe_coverage(outcome)]))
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
    threshold: float | None = None,
    device: str | None = None,
    ignore: Sequence[str] = (),
    maps: bool = False,
    report: bool = False,
    labels: "Flags | None" = None,
    passed_over: Sequence["PassedOver"] = (),
) -> "Outcome":
    """Score videos into a folder, sharing them among the processes of `accelerate launch`."""
    from pdiff.distributed import process_device
    from pdiff.inference.detector import Detector
    from pdiff.scoring import score_and_report

    with process_device(device) as own_device:
        detector = Detector.load(
            model, device=own_device, overrides=overrides, threshold=threshold
        ).ignoring(*ignore)
        detector.runtime.tune_process()
        started = time.monotonic()
        outcome = score_and_report(
            detector,
            videos,
            out,
            labels=labels,
            model_name=_name_of(model),
            model_folder=model,
            report=report,
            maps=maps,
            passed_over=passed_over,
        )
    if outcome.is_main and detector.threshold is None:
        logger.warning(
            "No events were looked for, since the model has no threshold for these settings. Give "
            "--threshold, or run `pdiff calibrate` with any --set that you score with."
        )
    if outcome.is_main:
        rate = outcome.frames / (time.monotonic() - started)
        logger.info(f"Scored {outcome.frames:,} frames at {rate:,.1f} a second.")
    return outcome


def _name_of(model: Path) -> str:
    """Most model folders are called `model`, so the one above says more."""
    return "/".join(model.resolve().parts[1:][-2:])


def evaluate(
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the results.")],
    model: Annotated[
        Path | None,
        Argument(metavar="[MODEL]", help="A model or a checkpoint, to score --data with."),
    ] = None,
    data: Annotated[
        Path | None, Option(metavar="PATH", help="The test footage, or a benchmark's root.")
    ] = None,
    scores: Annotated[
        Path | None,
        Option(metavar="FILE", help="Evaluate this CSV of scores, in place of a model."),
    ] = None,
    labels: Annotated[
        Path | None, Option(metavar="FILE", help="A CSV of intervals, or a benchmark's labels.")
    ] = None,
    protocol: Annotated[
        str,
        Option(
            metavar="NAME",
            help="Treat scores as a paper does: ma-pdm, min-max or padded-macro.",
        ),
    ] = "default",
    masks: Annotated[
        Path | None, Option(metavar="DIR", help="Ground-truth pixel masks, for RBDC and TBDC.")
    ] = None,
    tracks: Annotated[
        Path | None, Option(metavar="FILE", help="Ground-truth boxes, in place of --masks.")
    ] = None,
    allow_gaps: Annotated[
        bool, Option("--allow-gaps", help="With --scores, leave out frames whose score is empty.")
    ] = False,
    report: Annotated[bool, Option(help="With a model, write the HTML report.")] = True,
    ignore: options.Ignores = None,
    fps: options.Fps = None,
    sets: options.ScoringSets = None,
    threshold: options.Threshold = None,
    device: options.Device = None,
    plugins: options.Plugins = None,
) -> None:
    """Evaluate a model, or a file of scores, against labels."""
    if (model is None) == (scores is None) or (model and not data):
        raise PdiffError("Give either MODEL with --data, or --scores.")
    if scores and sets:
        raise PdiffError("--set changes a model, so it can't be used with --scores.")
    if scores and threshold is not None:
        raise PdiffError("--threshold changes events as they are found, so it needs MODEL.")
    if scores and ignore:
        raise PdiffError("--ignore changes scores as they are made, so it needs MODEL.")

    from pdiff.distributed import is_main_process
    from pdiff.evaluation.evaluate import evaluate_against
    from pdiff.evaluation.present import summarise
    from pdiff.evaluation.protocols import find_protocol
    from pdiff.evaluation.truth import GroundTruth
    from pdiff.files import locked
    from pdiff.manifest import require_replaceable
    from pdiff.report.summary import describe_coverage
    from pdiff.results import SCORES, evaluation_files
    from pdiff.video.listing import describe_passed_over

    find_protocol(protocol)
    truth = GroundTruth(labels, data, masks=masks, tracks=tracks, fps=fps)
    require_replaceable(out, evaluation_files(len(truth.videos)))
    outcome = None
    with ExitStack() as stack:
        if model:
            truth.fit_footage()  # Before hours go into scoring.
            if is_main_process():
                stack.enter_context(locked(out))
            outcome = score_into(
                model,
                truth.videos,
                out,
                overrides=sets or (),
                threshold=threshold,
                device=device,
                ignore=ignore or (),
                report=report,
                labels=truth.flags_at,
                passed_over=truth.passed_over,
            )
            if not outcome.is_main:
                return  # The main process gives the exit status, once it has written everything.
            allow_gaps = True  # Our own scorer leaves a gap only where the footage has one.
        metrics = evaluate_against(
            scores or out / SCORES, truth, protocol, out=out, allow_gaps=allow_gaps
        )
        print(summarise(metrics))
        if outcome:
            print("Footage    " + f"\n{'':<11}".join(describe_coverage(outcome)))
        elif truth.passed_over:
            print(f"Footage    {describe_passed_over(truth.passed_over)}")
        print(f"Written    metrics.json, roc.png and timelines.png in {out}")
        if outcome and outcome.page:
            from pdiff.report.page import show_metrics

            print(f"Report     {show_metrics(out, metrics)}")
    if outcome and not outcome.ok:
        raise Exit(1)
