"""Checkpoints: one safetensors file each, which is either whole or absent."""

import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from pdiff.errors import ModelError, TrainingError
from pdiff.files import replacing
from pdiff.model.io import tensor_bytes
from pdiff.recipes.load import recipe_from
from pdiff.recipes.schema import Recipe

FORMAT = 2
_FOLDER = "checkpoints"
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
        "trackers",
    },
}


def checkpoints_in(out: Path) -> list[Path]:
    """Oldest first."""
    return sorted((out / _FOLDER).glob("step-*.safetensors"))


def last_good(out: Path) -> str:
    """What to tell someone whose run has failed."""
    paths = checkpoints_in(out)
    return f"The last good checkpoint is {paths[-1]}." if paths else "There is no checkpoint yet."


class Checkpoints:
    """The checkpoints of one run, which is known by its recipe, seed and footage."""

    def __init__(self, out: Path, recipe: Recipe, seed: int, footage: dict[str, str]) -> None:
        self.out = out
        self.folder = out / _FOLDER
        self._kept = recipe.train.checkpoints_kept
        self._run = {"settings": _settings(recipe, seed), "footage": footage}

    def save(self, step: int, state: dict[str, Tensor]) -> None:
        if not all(tensor.isfinite().all() for tensor in state.values()):
            raise TrainingError(f"A weight is not finite at step {step:,}. {last_good(self.out)}")
        metadata = {
            "format": str(FORMAT),
            "step": str(step),
            "run": json.dumps(self._run),
            "crc32": _checksum(state),
        }
        with replacing(self.folder / f"step-{step:09}.safetensors") as scratch:
            scratch.write_bytes(tensor_bytes(state, metadata))
        for stale in checkpoints_in(self.out)[: -self._kept]:
            stale.unlink()

    def clear(self) -> None:
        for path in checkpoints_in(self.out):
            path.unlink()
        if self.folder.is_dir() and not any(self.folder.iterdir()):
            self.folder.rmdir()

    def last_step(self) -> int:
        """The newest checkpoint's step, or 0. It must be from this very run."""
        if not (paths := checkpoints_in(self.out)):
            return 0
        step, run = _read_header(paths[-1])
        if changes := list(_differences(run, self._run)):
            listed = "".join(f"\n  {change}" for change in changes[:10])
            raise TrainingError(f"This is not the run that {paths[-1]} saved:{listed}")
        return step

    def load(self) -> dict[str, Tensor]:
        """A copy of the newest. Windows can't delete a file that a tensor keeps mapped."""
        path = checkpoints_in(self.out)[-1]
        with safe_open(path, "pt") as file:
            state = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            saved = file.metadata().get("crc32")  # The first release wrote none.
        if saved is not None and saved != _checksum(state):
            raise _damaged(path, "its checksum is wrong")
        return state


def _damaged(path: Path, reason: object) -> ModelError:
    return ModelError(f"{path} is damaged ({reason}). Delete it to resume from the one before.")


def _checksum(state: dict[str, Tensor]) -> str:
    checksum = 0
    for name in sorted(state):
        content = state[name].detach().cpu().contiguous().view(-1).view(torch.uint8)
        checksum = zlib.crc32(content.numpy().data, checksum)
    return str(checksum)


def was_saved_with(out: Path, recipe: Recipe) -> bool:
    """Whether a folder's newest checkpoint is from a run of this recipe."""
    if not (paths := checkpoints_in(out)):
        return False
    saved = _read_header(paths[-1])[1]["settings"]
    return bool(saved == _settings(recipe, saved["seed"]))


def _read_header(path: Path) -> tuple[int, dict[str, Any]]:
    """A checkpoint's step, and the settings and footage of its run."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
        version = int(metadata["format"])
        step = int(metadata["step"])
    except (SafetensorError, KeyError) as error:
        raise _damaged(path, error) from error
    if version > FORMAT:
        raise ModelError(f"{path} has format {version}. Upgrade pdiff to resume it.")
    run = json.loads(metadata["run"])
    # Read as a recipe, so that keys which have moved or been added since don't count.
    seed = run["settings"].pop("seed")
    run["settings"] = _settings(recipe_from(run["settings"]), seed)
    return step, run


def _settings(recipe: Recipe, seed: int) -> dict[str, Any]:
    return recipe.model_dump(mode="json", exclude=_FREE_TO_CHANGE) | {"seed": seed}  # type: ignore[arg-type]


def _differences(before: dict[str, Any], now: dict[str, Any]) -> Iterator[str]:
    yield from _changed_values(before["settings"], now["settings"], "")
    old, new = before["footage"], now["footage"]
    yield from (f"the video {name} is gone" for name in old if name not in new)
    yield from (f"the video {name} is new" for name in new if name not in old)
    yield from (
        f"the video {name} has changed" for name in new if name in old and new[name] != old[name]
    )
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
