"""The files of a results folder, and telling ours from anyone else's."""

import re
from collections.abc import Iterable
from pathlib import Path

from pdiff.errors import PdiffError

SCORES, REGIONS, EVENTS = "scores.csv", "regions.csv", "events.json"
METRICS, PAGE = "metrics.json", "report.html"
_OPENINGS = {
    SCORES: rb"video,frame,time,score,raw",
    REGIONS: rb"video,frame,x_min,y_min,x_max,y_max,score",
    EVENTS: rb'\[(\]|\s*\{\s*"video":.*"first_frame")',
    METRICS: rb'\{\s*"protocol":.*"micro_auc"',
    PAGE: rb".*<title>Anomaly report</title>",
}
_OPENING_BYTES = 4096


def is_ours(path: Path) -> bool:
    """Whether a file with one of our names begins as pdiff would have written it."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        opening = file.read(_OPENING_BYTES)
    return not opening or re.match(_OPENINGS[path.name], opening, re.DOTALL) is not None


def require_replaceable(out: Path, names: Iterable[str]) -> None:
    if out.is_file():
        raise PdiffError(f"{out} is a file. Results need a folder, so choose another --out.")
    for path in (out / name for name in names):
        if path.exists() and not is_ours(path):
            raise PdiffError(f"{path} is not as pdiff wrote it. Move it, or choose another --out.")


def remove_evaluation(out: Path) -> None:
    """Another tool's metrics.json stays."""
    if is_ours(out / METRICS):
        for pattern in ("roc.png", "timelines.png", "timelines-[0-9]*.png", METRICS):
            for path in out.glob(pattern):
                path.unlink()
