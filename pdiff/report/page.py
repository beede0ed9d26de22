"""The page that gathers the videos' previews."""

import json
from collections.abc import Iterable, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from pdiff.files import write_text
from pdiff.report.layout import FILES, METRICS, video_key, write_call
from pdiff.report.overlay import TILE
from pdiff.results.folder import PAGE


def write_page(out: Path, names: Iterable[str], *, model: str, threshold: float | None) -> Path:
    """Each of the videos must have been through a `Preview`."""
    summaries = [out / FILES / f"{video_key(name)}.json" for name in names]
    videos = [json.loads(path.read_bytes()) for path in summaries]
    templates = Environment(loader=PackageLoader("pdiff.report", "assets"), autoescape=True)
    page = templates.get_template("page.html").render(
        model=model,
        made=datetime.now().strftime("%d %B %Y, %H:%M").lstrip("0"),
        metrics=f"{FILES}/{METRICS}",
        report={"videos": videos, "threshold": threshold, "files": FILES, "tile": TILE},
    )
    write_call(out / FILES / METRICS, "showMetrics", None)
    write_text(out / PAGE, page)
    for path in summaries:
        path.unlink()
    return out / PAGE


def show_metrics(out: Path, metrics: Mapping[str, Any]) -> Path:
    """Add an evaluation's headline figures to the report in a folder, and give its page."""
    write_call(out / FILES / METRICS, "showMetrics", metrics)
    return out / PAGE
