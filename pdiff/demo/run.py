"""The demo: generate footage, train on the normal part, and evaluate on the rest."""

import logging
from pathlib import Path

from pdiff.demo.scene import INCIDENTS, SECONDS, actors, film, record, walkers
from pdiff.evaluation.evaluate import evaluate
from pdiff.evaluation.truth import GroundTruth
from pdiff.files import write_text
from pdiff.model.io import require_vacant
from pdiff.report.page import show_metrics
from pdiff.scoring import score_and_report
from pdiff.training.train import train

logger = logging.getLogger(__name__)

_NORMAL_SECONDS, _STEPS = 80, 500
_MARKER = ".pdiff-demo"


def run_demo(out: Path, device: str | None = None) -> str:
    """Leave everything in `out`, and give a summary. An earlier demo there is replaced."""
    if not (out / _MARKER).exists():
        require_vacant(out, "Choose another --out.")
    write_text(out / _MARKER, "")
    logger.info(
        f"Generating two videos of a street: a normal one, and one with {', '.join(INCIDENTS)}."
    )
    normal = record(out / "normal.mp4", film(walkers(_NORMAL_SECONDS, seed=0), _NORMAL_SECONDS))
    test, labels = record(out / "street.mp4", film(actors(), SECONDS)), out / "labels.csv"
    rows = (f"street,{actor.start},{actor.leaves}\n" for actor in INCIDENTS.values())
    write_text(labels, "video,start,end\n" + "".join(rows))

    overrides = [f"train.steps={_STEPS}"]
    detector = train(
        "fast", normal, out / "model", overrides=overrides, device=device, overwrite=True
    )
    truth, results = GroundTruth(labels, test), out / "results"
    flags = truth.fit_footage().anomalous
    outcome = score_and_report(
        detector, truth.videos, results, labels=flags, model_name="demo", model_folder=out / "model"
    )
    metrics = evaluate(results / "scores.csv", labels, out=results)
    return (
        f"Micro AUC: {metrics['micro_auc']:.3f}\n"
        f"Events:    {len(outcome.events)} raised, for {len(INCIDENTS)} incidents\n"
        f"Plot:      {results / 'timelines.png'}\n"
        f"Report:    {show_metrics(results, metrics)}"
    )
