"""The report's files, and the page that gathers the videos' previews."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from pdiff.files import write_text
from pdiff.manifest import drafting
from pdiff.results import PAGE
from pdiff.video.listing import NOT_FOOTAGE

TILE = (80, 48)
"""The size of the anomaly map in the strip under a preview."""
FILES = "report_files"
METRICS_SCRIPT = "metrics.js"


def video_key(name: str) -> str:
    """What a video's files are called. Its name might not suit a file or a URL."""
    return hashlib.sha256(ascii(name).encode()).hexdigest()[:16]


def make_files_folder(out: Path) -> Path:
    (out / FILES).mkdir(parents=True, exist_ok=True)
    (out / FILES / NOT_FOOTAGE).touch()
    return out / FILES


def write_call(path: Path, function: str, value: Any) -> None:
    """Data as a script, since a page that is opened from disk may not fetch files."""
    data = json.dumps(value, separators=(",", ":"), allow_nan=False)
    path.write_text(f"{function}({data});\n", encoding="utf-8")


def write_page(out: Path, names: Iterable[str], *, model: str, threshold: float | None) -> Path:
    """Each of the videos must have been through a `Preview`."""
    summaries = [out / FILES / f"{video_key(name)}.json" for name in names]
    videos = [json.loads(path.read_bytes()) for path in summaries]
    templates = Environment(loader=PackageLoader("pdiff.report", "assets"), autoescape=True)
    page = templates.get_template("page.html").render(
        model=model,
        made=datetime.now().strftime("%d %B %Y, %H:%M").lstrip("0"),
        metrics=f"{FILES}/{METRICS_SCRIPT}",
        report={"videos": videos, "threshold": threshold, "files": FILES, "tile": TILE},
    )
    write_call(out / FILES / METRICS_SCRIPT, "showMetrics", None)
    write_text(out / PAGE, page)
    for path in summaries:
        path.unlink()
    return out / PAGE


def show_metrics(out: Path, metrics: Mapping[str, Any]) -> Path:
    """Add an evaluation's headline figures to the report in a folder, and give its page."""
    with drafting(out, []) as draft:
        (draft / FILES).mkdir()
        write_call(draft / FILES / METRICS_SCRIPT, "showMetrics", metrics)
    return out / PAGE
