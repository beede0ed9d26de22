"""A run's checkpoints: those that it resumes from, those that it keeps, and its last state."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from pdiff.errors import ModelError, TrainingError
from pdiff.model.checkpoint import (
    IN_MODEL,
    Header,
    SavedModel,
    checksum,
    group,
    is_resumable,
    read_header,
    read_notes,
    read_state,
    write_checkpoint,
)
from pdiff.model.ensemble import Ensemble
from pdiff.model.io import METADATA, WEIGHTS
from pdiff.recipes.load import recipe_from
from pdiff.recipes.schema import Recipe
from pdiff.training.prepare import of_video

OPTIMISER = "optimiser.safetensors"
"""In a finished model's folder: what its last checkpoint had, beyond the model's own weights."""
KEPT = "kept"
_FOLDER = "checkpoints"
_LENGTH = ("steps", "epochs")
# These change how a run goes, and not where it ends.
_FREE_TO_CHANGE = {
    "description": True,
    "inference": True,
    "train": {
        "checkpoint_seconds",
        "checkpoints_kept",
        "compile",
        "log_every",
        "micro_batch",
        "pictures_every",
        "threads",
        "trackers",
    },
}


def checkpoints_in(out: Path, folder: str = _FOLDER) -> list[Path]:
    """Oldest first."""
    return sorted((out / folder).glob("step-*.safetensors"))


def last_good(out: Path) -> str:
    """What to tell someone whose run has failed."""
    paths = checkpoints_in(out)
    return f"The last good checkpoint is {paths[-1]}." if paths else "There is no checkpoint yet."


class Checkpoints:
    """The checkpoints of one run, which is known by its recipe, seed and footage."""

    def __init__(self, out: Path, recipe: Recipe, seed: int, footage: dict[str, str]) -> None:
        self.out = out
        self.folder = out / _FOLDER
        self.model: SavedModel | None = None
        """What is saved beside the weights. Set it before the first step."""
        self._kept = recipe.train.checkpoints_kept
        self._run: dict[str, Any] = {"settings": _settings(recipe, seed), "footage": footage}

    def save(self, step: int, state: dict[str, Tensor]) -> None:
        self._write(self.folder, step, state)
        for stale in checkpoints_in(self.out)[: -self._kept]:
            stale.unlink()

    def keep(self, step: int, averaged: Mapping[str, Tensor]) -> None:
        """Save weights that can be scored and fine-tuned, and that outlast the run."""
        self._write(self.out / KEPT, step, {f"network/{n}": v for n, v in averaged.items()})

    def drop_after(self, step: int) -> None:
        """What an older run left, or this one did before it was killed."""
        for folder in (_FOLDER, KEPT):
            for path in checkpoints_in(self.out, folder):
                if path.name > _name(step):
                    path.unlink()

    def retire(self, ensemble: Ensemble, steps: int) -> None:
        """Once the model is saved, keep only what extending its run would need."""
        if steps:
            assert self.model
            state = self.load()
            frozen = {n for n, weight in ensemble.named_parameters() if not weight.requires_grad}
            in_model = [k for k in state if k.startswith("average/")]
            in_model += [f"network/{name}" for name in frozen if f"network/{name}" in state]
            rest = {key: state[key] for key in state.keys() - in_model}
            # The folder may be published, so it says nothing of where the footage lies.
            header = Header(
                steps, self._run, self.model.model_copy(update={"calibration_clips": []})
            )
            notes = {IN_MODEL: json.dumps(in_model), "whole_crc32": checksum(state)}
            write_checkpoint(self.out / OPTIMISER, header, rest, **notes)
        else:
            (self.out / OPTIMISER).unlink(missing_ok=True)
            self.drop_after(0)
        for path in checkpoints_in(self.out):
            path.unlink()
        if self.folder.is_dir() and not any(self.folder.iterdir()):
            self.folder.rmdir()

    def latest(self, *, extending: bool) -> Header | None:
        """Where this very run stands, if it has begun. A finished one may differ in its length."""
        paths = checkpoints_in(self.out)
        if not (paths or extending):
            return None
        path = paths[-1] if paths else self.out / OPTIMISER
        if not path.exists():
            raise ModelError(
                f"{self.out} holds a finished model with no {OPTIMISER}, so there is nothing to "
                "resume. To train it further, start a new run with --init."
            )
        header = _read_header(path)
        if not is_resumable(path):
            raise ModelError(
                f"{path} is from --keep-every, and holds no optimiser's state to resume from. Move "
                "it out of that folder. To train on from its weights, start a new run with --init."
            )
        if not paths:
            length = {key: self._run["settings"]["train"][key] for key in _LENGTH}
            if length.items() <= header.run["settings"]["train"].items():
                raise self.nothing_to_resume(header.step)
            header.run["settings"]["train"] |= length
        if changes := list(_differences(header.run, self._run)):
            listed = "".join(f"\n  {change}" for change in changes[:10])
            raise TrainingError(f"This is not the run that {path} saved:{listed}")
        return header

    def nothing_to_resume(self, step: int) -> ModelError:
        return ModelError(
            f"{self.out} holds a finished model, so there is nothing to resume. To extend its run, "
            f"set train.steps above {step:,}."
        )

    def load(self) -> dict[str, Tensor]:
        """The newest state."""
        if paths := checkpoints_in(self.out):
            return read_state(paths[-1])
        state, notes = read_state(self.out / OPTIMISER), read_notes(self.out / OPTIMISER)
        weights = safetensors.torch.load((self.out / WEIGHTS).read_bytes())
        names = {key: key.partition("/")[2] for key in json.loads(notes[IN_MODEL])}
        state |= {key: weights[name] for key, name in names.items() if name in weights}
        if checksum(state) != notes["whole_crc32"]:
            raise ModelError(
                f"{self.out / OPTIMISER} does not belong with the model beside it. To train that "
                "further, start a new run with --init."
            )
        return state

    def weights(self) -> dict[str, Tensor]:
        return group(self.load(), "network")

    def _write(self, folder: Path, step: int, state: dict[str, Tensor]) -> None:
        if not all(tensor.isfinite().all() for tensor in state.values()):
            raise TrainingError(f"A weight is not finite at step {step:,}. {last_good(self.out)}")
        write_checkpoint(folder / _name(step), Header(step, self._run, self.model), state)


def _name(step: int) -> str:
    return f"step-{step:09}.safetensors"


def is_finished(out: Path) -> bool:
    return (out / METADATA).exists() and not checkpoints_in(out)


def was_saved_with(out: Path, recipe: Recipe) -> bool:
    """Whether a folder's newest checkpoint is from a run of this recipe."""
    if not (paths := checkpoints_in(out)):
        return False
    saved = _read_header(paths[-1]).run["settings"]
    return bool(saved == _settings(recipe, saved["seed"]))


def _read_header(path: Path) -> Header:
    header = read_header(path)
    # Read as a recipe, so that keys which have moved or been added since don't count.
    seed = header.run["settings"].pop("seed")
    header.run["settings"] = _settings(recipe_from(header.run["settings"]), seed)
    return header


def _settings(recipe: Recipe, seed: int) -> dict[str, Any]:
    return recipe.model_dump(mode="json", exclude=_FREE_TO_CHANGE) | {"seed": seed}  # type: ignore[arg-type]


def _differences(before: dict[str, Any], now: dict[str, Any]) -> Iterator[str]:
    yield from _changed_values(before["settings"], now["settings"], "")
    old, new = before["footage"], now["footage"]
    yield from (f"the video {name} is gone" for name in old if name not in new)
    yield from (f"the video {name} is new" for name in new if name not in old)
    for name in new:
        if name in old and new[name] != old[name]:
            is_same_video = of_video(new[name]) == of_video(old[name])
            yield f"the {'side data of' if is_same_video else 'video'} {name} has changed"
    if old == new and list(old) != list(new):
        yield "the videos are in another order"


def _changed_values(before: Any, now: Any, key: str) -> Iterator[str]:
    if isinstance(before, dict) and isinstance(now, dict):
        for name in before | now:
            yield from _changed_values(before.get(name), now.get(name), f"{key}.{name}".lstrip("."))
        # The order of models and conditions decides which weights are whose.
        if before == now and list(before) != list(now):
            yield f"{key} is in another order"
    elif before != now:
        yield f"{key} was {json.dumps(before)}, and is now {json.dumps(now)}"
