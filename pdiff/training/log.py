"""A run's log: writing it and the trackers', reading it back, and drawing its learning curves."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pdiff.errors import ModelError, RecipeError, suggest
from pdiff.files import write_text

if TYPE_CHECKING:
    import numpy as np
    from accelerate import Accelerator
    from torch import Tensor

    from pdiff.drawing import Figure

LOG = "log.jsonl"
VALIDATION = "validation/"
"""What the keys of validation's metrics start with."""
VALIDATION_AUC = f"{VALIDATION}micro_auc"
_PICTURES_LOGGED = 4


class TrainingLog:
    """Every process opens it, and only the main one writes."""

    def __init__(self, out: Path, accelerator: "Accelerator", first_step: int) -> None:
        self._path = out / LOG
        self._accelerator = accelerator
        if accelerator.is_main_process:
            write_text(self._path, "".join(self._lines_up_to(first_step)))
        forget_later_steps = {"tensorboard": {"purge_step": first_step + 1}}
        accelerator.init_trackers("trackers", init_kwargs=forget_later_steps)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        with self._path.open("a") as file:
            print(json.dumps({"step": step, **values}), file=file)
        self._accelerator.log(dict(values), step)

    def log_pictures(self, step: int, pictures: Mapping[str, "Tensor"]) -> None:
        images = {name: _viewable(values[:_PICTURES_LOGGED]) for name, values in pictures.items()}
        for tracker in self._accelerator.trackers:
            if tracker.name == "tensorboard":
                tracker.log_images(images, step, dataformats="NHWC")
            elif hasattr(tracker, "log_images"):
                tracker.log_images({name: list(batch) for name, batch in images.items()}, step)

    def close(self) -> None:
        for tracker in self._accelerator.trackers:
            tracker.finish()

    def _lines_up_to(self, step: int) -> list[str]:
        """A killed run may have logged past its last checkpoint."""
        if step == 0 or not self._path.exists():
            return []
        return [line for line in _whole_lines(self._path) if json.loads(line)["step"] <= step]


def _whole_lines(log: Path) -> list[str]:
    """A run may be in the middle of its last line, or have been killed there."""
    return [line for line in log.read_text().splitlines(keepends=True) if line.endswith("\n")]


def _viewable(values: "Tensor") -> "np.ndarray":
    """Any (B, K, h, w) as RGB bytes, stretched to the full range."""
    values = values.float().cpu()
    values = (values - values.min()) / (values.max() - values.min()).clamp(min=1e-12)
    channels = [min(channel, values.shape[1] - 1) for channel in range(3)]
    return (values[:, channels] * 255).byte().permute(0, 2, 3, 1).numpy()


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


def read_log(model: str | Path) -> list[dict[str, float]]:
    """The lines of a model folder's training log, which may still be growing."""
    path = Path(model) / LOG
    if not path.is_file():
        raise ModelError(f"{model} has no {LOG}.")
    return [json.loads(line) for line in _whole_lines(path)]


def plot_training(*models: str | Path) -> "Figure":
    """The loss of one or more runs against steps, and their AUC if they were validated."""
    from pdiff.drawing import Figure

    logs = {str(model): read_log(model) for model in models}
    titles = {"loss": "Training loss"}
    if any(VALIDATION_AUC in line for log in logs.values() for line in log):
        titles[VALIDATION_AUC] = "Validation micro AUC"
    figure = Figure(figsize=(4.2 * len(titles), 3), layout="constrained")
    for place, (key, title) in enumerate(titles.items(), 1):
        axes = figure.add_subplot(1, len(titles), place, xlabel="Step", ylabel=title)
        for name, log in logs.items():
            lines = [line for line in log if key in line]
            steps, values = ([line[column] for line in lines] for column in ("step", key))
            axes.plot(steps, values, ".-", label=name.replace("$", r"\$"))
    if len(logs) > 1:
        figure.axes[0].legend()
    return figure
