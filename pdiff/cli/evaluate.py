"""`pdiff eval`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from pdiff.cli import options
from pdiff.errors import PdiffError


def evaluate(
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the results.")],
    model: Annotated[
        Path | None, Argument(metavar="[MODEL]", help="A model folder, to score --data with.")
    ] = None,
    data: Annotated[
        Path | None, Option(metavar="PATH", help="The test footage, or a benchmark's root.")
    ] = None,
    scores: Annotated[
        Path | None, Option(metavar="FILE", help="Judge this CSV, from any tool, with no model.")
    ] = None,
    labels: Annotated[
        Path | None, Option(metavar="FILE", help="A CSV of intervals, or a benchmark's labels.")
    ] = None,
    protocol: Annotated[
        str, Option(metavar="NAME", help="default, ma-pdm, min-max or padded-macro.")
    ] = "default",
    masks: Annotated[
        Path | None, Option(metavar="DIR", help="Pixel masks, for RBDC and TBDC.")
    ] = None,
    tracks: Annotated[
        Path | None, Option(metavar="FILE", help="True boxes, in place of --masks.")
    ] = None,
    allow_gaps: Annotated[
        bool, Option("--allow-gaps", help="With --scores, leave out frames whose score is empty.")
    ] = False,
    report: Annotated[bool, Option(help="With a model, write the HTML report.")] = True,
    ignore: options.Ignores = None,
    fps: options.Fps = None,
    sets: options.ScoringSets = None,
    device: options.Device = None,
    plugins: options.Plugins = None,
) -> None:
    """Judge a model, or a file of scores, against labels."""
    if (model is None) == (scores is None) or (model and not data):
        raise PdiffError("Give either MODEL with --data, or --scores.")
    if scores and sets:
        raise PdiffError("--set changes a model, so it can't be used with --scores.")
    if scores and ignore:
        raise PdiffError("--ignore changes scores as they are made, so it needs MODEL.")

    from pdiff.evaluation.api import evaluate_against
    from pdiff.evaluation.protocols import find_protocol
    from pdiff.evaluation.summary import summarise
    from pdiff.evaluation.truth import GroundTruth
    from pdiff.results.folder import METRICS, SCORES, require_replaceable

    find_protocol(protocol)
    require_replaceable(out, [METRICS])
    truth = GroundTruth(labels, data, masks=masks, tracks=tracks, fps=fps)
    ok = True
    if model:
        from pdiff.cli.score import score_into

        flags = truth.fit_footage().anomalous  # Before hours go into scoring.
        outcome = score_into(
            model,
            truth.videos,
            out,
            overrides=sets or (),
            device=device,
            ignore=ignore or (),
            report=report,
            labels=flags,
        )
        if not outcome.is_main:
            return  # The main process gives the exit status, once it has written everything.
        # Our own scorer leaves a gap only where the footage has one.
        ok, allow_gaps = outcome.ok, True
    metrics = evaluate_against(
        scores or out / SCORES, truth, protocol, out=out, allow_gaps=allow_gaps
    )
    print(summarise(metrics))
    print(f"Written    metrics.json, roc.png and timelines.png in {out}")
    if model and outcome.page:
        from pdiff.report.page import show_metrics

        print(f"Report     {show_metrics(out, metrics)}")
    if not ok:
        raise Exit(1)
