"""The model card: a model folder's `README.md`, which the Hugging Face hub shows as its page."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

from pdiff.console import counted, duration
from pdiff.model.ensemble import Ensemble

if TYPE_CHECKING:
    from pdiff.model.io import Calibration, ModelMetadata

CARD = "README.md"
_HEADER = """\
---
library_name: pdiff
tags: [video, anomaly-detection]
---

"""
_BEGIN = b"<!-- pdiff rewrites what lies between these two marks. Write your own text outside. -->"
_END = b"<!-- The end of what pdiff rewrites. -->"


def updated_card(path: Path, ensemble: Ensemble, metadata: "ModelMetadata") -> bytes:
    """What the file should hold. All that someone else has written in it stays."""
    old = path.read_bytes() if path.is_file() else _HEADER.encode() + _BEGIN + _END + b"\n"
    before, _, rest = old.partition(_BEGIN)
    _, end, after = rest.partition(_END)
    if not end:
        return old
    text = f"\n\n{describe_model(ensemble, metadata)}\n{_USE}\n"
    return before + _BEGIN + text.encode(errors="backslashreplace") + _END + after


def describe_model(ensemble: Ensemble, metadata: "ModelMetadata") -> str:
    """As Markdown. It names no video, since a card is often published."""
    recipe, footage = ensemble.recipe, metadata.preprocessing
    rate = f"{footage.fps:g} frames a second" if footage.fps else "every frame"
    colour = "grey" if footage.channels == 1 else "RGB"
    videos, cameras = (
        counted(len(metadata.trained_on), "video"),
        counted(metadata.cameras, "camera"),
    )
    models = (f"{name} ({choice.component.name})" for name, choice in recipe.models.items())
    facts = {
        "models": ", ".join(models),
        "trained parameters": f"{ensemble.parameter_count():,}",
        "input": f"{footage.width}×{footage.height} {colour}, {rate}, "
        f"with {counted(recipe.footage.history, 'frame')} of history",
        "training": f"{counted(metadata.steps, 'step')}, seed {metadata.seed}",
        "training footage": f"{videos} from {cameras}" if metadata.trained_on else "not recorded",
        "fine-tuned from": metadata.started_from,
        "threshold": _threshold(metadata.calibration),
        "needs": ", ".join(metadata.plugins),
    }
    rows = "".join(f"| {name} | {_plain(value)} |\n" for name, value in facts.items() if value)
    description = f"{_plain(recipe.description)}\n\n" if recipe.description else ""
    return f"# A video anomaly detector\n\n{description}| fact | value |\n| --- | --- |\n{rows}"


_USE = """\
## Use

With pdiff (the package `pdiff-vad`), where MODEL is this folder or `hf://OWNER/NAME`:

```sh
pdiff score MODEL video.mp4 --out results
pdiff train MODEL_FOLDER/recipe.yaml --init MODEL --data normal/ --out fine-tuned
```

## Limits

It has learned what is normal in the fixed views that it was trained on, and flags what departs from
that. For another view, fine-tune it or train afresh. pdiff records no accuracy here: `pdiff eval`
measures it on labelled footage. The weights hold a small picture of each training camera's view.
"""


def _threshold(calibration: "Calibration") -> str:
    if calibration.threshold is None:
        return "none yet, so it gives scores and no events"
    if calibration.alarms_per_hour is None:
        return f"{calibration.threshold:.4g}, with no bound on false alarms"
    return (
        f"{calibration.threshold:.4g}, checked on {duration(calibration.unseen_seconds)} of unseen "
        f"footage. That limits false alarms to {calibration.alarms_per_hour:,.1f} an hour with 95% "
        "confidence, which is not a forecast: the real rate may be far lower"
    )


def _plain(text: str) -> str:
    """On one line, and with nothing that Markdown or HTML would act on."""
    return re.sub(r"[\\`*_\[\]<>|#&~$!]", r"\\\g<0>", " ".join(text.split()))
