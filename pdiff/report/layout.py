"""Where a report's files go."""

import hashlib
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from pdiff.footage.listing import NOT_FOOTAGE
from pdiff.results.folder import PAGE

FILES = "report_files"
METRICS = "metrics.js"
_OURS = re.compile(r"[0-9a-f]{16}(-\d+)?\.(mp4|jpg|js|json)")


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


def remove_report(out: Path) -> None:
    """Delete an earlier report, and nothing that anyone else has put beside it."""
    if not (out / FILES / NOT_FOOTAGE).exists():
        return
    (out / PAGE).unlink(missing_ok=True)
    for path in (out / FILES).iterdir():
        if _OURS.fullmatch(path.name) or path.name in (METRICS, NOT_FOOTAGE):
            path.unlink()
    with suppress(OSError):
        (out / FILES).rmdir()
