"""Reading a run's log back, and drawing its learning curves."""

import json
from pathlib import Path

from pdiff.drawing import Figure
from pdiff.errors import ModelError
from pdiff.training.trainer import LOG, whole_lines
from pdiff.training.validation import PREFIX


def read_log(model: str | Path) -> list[dict[str, float]]:
    """The lines of a model folder's training log, which may still be growing."""
    path = Path(model) / LOG
    if not path.is_file():
        raise ModelError(f"{model} has no {LOG}.")
    return [json.loads(line) for line in whole_lines(path)]


def plot_training(*models: str | Path) -> Figure:
    """The loss of one or more runs against steps, and their AUC if they were validated."""
    logs = {str(model): read_log(model) for model in models}
    titles = {"loss": "Training loss"}
    if any(f"{PREFIX}micro_auc" in line for log in logs.values() for line in log):
        titles[f"{PREFIX}micro_auc"] = "Validation micro AUC"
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
