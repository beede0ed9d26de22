"""Writing a model's learned stages as ONNX, and checking them against PyTorch."""

import logging
import shutil
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from pdiff.core.signals import Part
from pdiff.errors import ModelError
from pdiff.files import locked, write_json
from pdiff.inference.generated import generated_frames
from pdiff.inference.runtime import Runtime
from pdiff.inference.stream import Stream
from pdiff.model.checkpoint import find_model
from pdiff.model.ensemble import Ensemble
from pdiff.model.io import Calibration, load_model, require_vacant, save_model
from pdiff.model.onnx import (
    MANIFEST,
    NEEDS_EXTRA,
    ONNX,
    Manifest,
    OnnxStage,
    StageMetadata,
    fingerprint,
    named_stages,
    output_tensors,
    split_arguments,
    stage_path,
)
from pdiff.recipes.document import Overrides

logger = logging.getLogger(__name__)

TOLERANCE = 1e-3
"""The largest difference from PyTorch that passes, as a share of an output's largest value."""
_SPEEDS = (2, 0, 6)  # Pixels a frame.
_SAMPLE_FRAMES = 40
_TRACED_PATCHES, _CHECKED_PATCHES = 3, (1, 8)


def export(
    model: str | Path, out: str | Path, *, overrides: Overrides = (), overwrite: bool = False
) -> dict[str, float]:
    """Write a copy of a model that runs on ONNX Runtime, and give each stage's error.

    Nothing is written unless every stage agrees with PyTorch.
    """
    model, out = find_model(model), Path(out)
    if not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise ModelError(NEEDS_EXTRA)
    if out.resolve() == model.resolve():
        raise ModelError("An export needs a folder of its own. Choose another --out.")
    if not overwrite:
        require_vacant(out)
    ensemble, metadata = load_model(model, overrides)
    if not (stages := named_stages(ensemble)):
        raise ModelError(f"{model} has no learned denoiser or condition to export.")
    calls = _sample_calls(ensemble, stages)
    out.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=out.parent, prefix=".export-") as name:
        scratch = Path(name)
        (scratch / ONNX).mkdir()
        exported = {n: _export_stage(n, stage, calls[n], scratch) for n, stage in stages.items()}
        write_json(scratch / ONNX / MANIFEST, Manifest(stages=exported).model_dump())
        with locked(out):
            save_model(out, ensemble, metadata)
            if (out / ONNX / MANIFEST).exists():
                shutil.rmtree(out / ONNX)
            shutil.copytree(scratch / ONNX, out / ONNX, dirs_exist_ok=True)
    return {name: stage.error for name, stage in exported.items()}


def _sample_calls(ensemble: Ensemble, stages: Mapping[str, Part]) -> dict[str, tuple]:
    """Each stage's arguments, from scoring the background with blocks on it."""
    calls: dict[str, tuple] = {}

    def keep(name: str, arguments: tuple) -> None:
        calls.setdefault(name, arguments)

    hooks = [
        stage.register_forward_pre_hook(lambda _, arguments, name=name: keep(name, arguments))
        for name, stage in stages.items()
    ]
    runtime = Runtime(ensemble, 0, torch.device("cpu"), plain=False)
    runtime.precision = "fp32"
    with torch.compiler.set_stance("force_eager"):
        for speed in _SPEEDS:  # A gated stage runs only where its own kind of thing happens.
            stream = Stream(runtime, Calibration(), "sample", is_generated=True)
            for frame in generated_frames(ensemble, speed, _SAMPLE_FRAMES):
                if calls.keys() != stages.keys():
                    stream.feed([frame])
    for hook in hooks:
        hook.remove()
    if idle := stages.keys() - calls.keys():
        raise ModelError(
            f"'{min(idle)}' did not run on the sample frames, so it can't be exported."
        )
    return calls


class _Flat(nn.Module):
    """A stage with plain tensors in and out, as ONNX has them."""

    def __init__(self, stage: Part, arguments: tuple) -> None:
        super().__init__()
        self.stage, self._arguments = stage, arguments
        self.tensors, self.constants = split_arguments(stage, arguments)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given = dict(zip(map(id, self.tensors.values()), tensors, strict=True))
        arguments = tree_map_only(Tensor, lambda old: given.get(id(old)), self._arguments)
        return tuple(output_tensors(self.stage(*arguments)).values())


def _export_stage(name: str, stage: Part, call: tuple, folder: Path) -> StageMetadata:
    logger.info(f"Exporting {name}")
    path, arguments = stage_path(folder, name), _with_patches(call, _TRACED_PATCHES)
    flat, patches = _Flat(stage, arguments).eval(), torch.export.Dim("patches")
    with torch.no_grad():
        outputs = output_tensors(stage(*arguments))
    try:
        with _quietly():
            torch.onnx.export(
                flat,
                tuple(flat.tensors.values()),
                path,
                input_names=list(flat.tensors),
                output_names=list(outputs),
                dynamic_shapes=(tuple({0: patches} for _ in flat.tensors),),
                dynamo=True,
                external_data=False,
                verbose=False,
            )
        exported = OnnxStage(path, stage, flat.constants)
        errors = [_difference(stage, exported, _with_patches(call, n)) for n in _CHECKED_PATCHES]
    except Exception as error:  # A plugin's code may do anything that ONNX can't.
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ModelError(f"'{name}' can't be exported: {reason}") from error
    if not (worst := float(np.max(errors))) <= TOLERANCE:
        raise ModelError(
            f"'{name}' differs from PyTorch by {worst:.2g} in ONNX, over the limit of "
            f"{TOLERANCE:g}. Nothing was written."
        )
    return StageMetadata(
        fingerprint=fingerprint(stage),
        inputs={key: list(tensor.shape[1:]) for key, tensor in flat.tensors.items()},
        outputs={key: list(tensor.shape[1:]) for key, tensor in outputs.items()},
        constants=flat.constants,
        error=worst,
    )


def _with_patches(call: tuple, count: int) -> Any:
    """The same call for another number of patches, which are spread over the frame."""

    def pick(tensor: Tensor) -> Tensor:
        if tensor.ndim == 0:
            return tensor
        rows = (torch.arange(count) + 0.5) * len(tensor) / count
        return tensor[rows.long()].clone(memory_format=torch.contiguous_format)

    return tree_map_only(Tensor, pick, call)


@torch.no_grad()
def _difference(stage: Part, exported: OnnxStage, arguments: tuple) -> float:
    expected, found = (output_tensors(run(*arguments)) for run in (stage, exported))
    shares = [
        float((found[name] - tensor).abs().max() / tensor.abs().max().clamp(min=1e-6))
        if found[name].shape == tensor.shape
        else np.inf
        for name, tensor in expected.items()
    ]
    return float(np.max(shares))


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns at length of things that the check makes moot."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
