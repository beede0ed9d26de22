"""What a run records as it goes: `log.jsonl`, and any trackers."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import Tensor

from pdiff.errors import RecipeError, suggest
from pdiff.files import write_text

LOG = "log.jsonl"
_PICTURES = 4


def require_trackers(names: Sequence[str]) -> None:
    """Accelerate would drop a tracker that isn't installed, and say nothing."""
    if not names:
        return
    from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

    for name in names:
        if name not in LOGGER_TYPE_TO_CLASS:
            advice = suggest(name, LOGGER_TYPE_TO_CLASS)
            raise RecipeError(f"train.trackers: unknown tracker '{name}'. {advice}")
        if name not in map(str, get_available_trackers()):
            raise RecipeError(f"train.trackers: '{name}' is not installed. Run: pip install {name}")


class Journal:
    """Every process opens it, and only the main one writes."""

    def __init__(self, out: Path, accelerator: Accelerator, first_step: int) -> None:
        self._path, self._accelerator = out / LOG, accelerator
        if accelerator.is_main_process:
            # A killed run may have logged past its last checkpoint, or half a line.
            lines = self._path.read_text().splitlines(True) if self._path.exists() else []
            whole = [line for line in lines if first_step and line.endswith("\n")]
            write_text(self._path, "".join(x for x in whole if json.loads(x)["step"] <= first_step))
        forget_later_steps = {"tensorboard": {"purge_step": first_step + 1}}
        accelerator.init_trackers("trackers", init_kwargs=forget_later_steps)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        with self._path.open("a") as file:
            print(json.dumps({"step": step, **values}), file=file)
        self._accelerator.log(dict(values), step)

    def log_pictures(self, step: int, pictures: Mapping[str, Tensor]) -> None:
        images = {name: _viewable(values[:_PICTURES]).numpy() for name, values in pictures.items()}
        for tracker in self._accelerator.trackers:
            if tracker.name == "tensorboard":
                tracker.log_images(images, step, dataformats="NHWC")
            elif hasattr(tracker, "log_images"):
                tracker.log_images({name: list(batch) for name, batch in images.items()}, step)

    def close(self) -> None:
        for tracker in self._accelerator.trackers:
            tracker.finish()


def _viewable(values: Tensor) -> Tensor:
    """Any (B, K, h, w) as RGB bytes, stretched to the full range."""
    values = values.float().cpu()
    values = (values - values.min()) / (values.max() - values.min()).clamp(min=1e-12)
    channels = torch.arange(3).clamp(max=values.shape[1] - 1)
    return (values[:, channels] * 255).byte().permute(0, 2, 3, 1)
