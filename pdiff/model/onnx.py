"""Running a model's learned stages from ONNX files, in place of their PyTorch code.

An export is a model folder with an `onnx` folder inside. Everything around the networks (flow,
cropping, sampling, pooling) stays as it is.
"""

import hashlib
from pathlib import Path
from typing import Any
from urllib.parse import quote

import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor

from pdiff.core.interfaces import Guidance
from pdiff.core.ops import leaves
from pdiff.core.signals import Extractor, Part
from pdiff.errors import ModelError
from pdiff.model.ensemble import Ensemble

ONNX, MANIFEST = "onnx", "stages.json"
NEEDS_EXTRA = "ONNX needs the extra [onnx]: pip install onnx onnxruntime onnxscript"
_ARGUMENTS = {
    "condition": ("patches",),
    "denoiser": ("noisy", "level", "guidance"),
    "extractor": ("frames",),
}
_AGAIN = "Run `pdiff export` again, with any --set that you score with."


class StageMetadata(BaseModel):
    """One ONNX file. Shapes leave out the first axis, which counts patches and may vary."""

    fingerprint: str
    """Of the options and weights that it was made from."""
    inputs: dict[str, list[int]]
    outputs: dict[str, list[int]]
    constants: dict[str, Any]
    """The arguments that are not tensors, which the graph has built in."""
    error: float
    """The largest difference from PyTorch in the check, over the output's largest value."""


class Manifest(BaseModel):
    stages: dict[str, StageMetadata]


def named_stages(ensemble: Ensemble) -> dict[str, Part]:
    """The networks of the models that are scored, as `MODEL.COMPONENT`."""
    extractors = [e for e in ensemble.parts(Extractor) if type(e).forward is not Extractor.forward]
    waiting = [*ensemble.learned_stages(), *extractors]
    stages: dict[str, Part] = {}
    for title in ensemble.wanted_maps():
        for stage in ensemble.models[title].modules():
            if isinstance(stage, Part) and stage in waiting:
                waiting.remove(stage)
                name = f"{title}.{stage.name}"
                stages[f"{name}.{len(stages)}" if name in stages else name] = stage
    return stages


def stage_path(folder: Path, name: str) -> Path:
    return folder / ONNX / f"{quote(name, safe='')}.onnx"


def fingerprint(stage: Part) -> str:
    digest = hashlib.sha256(stage.options.model_dump_json().encode())
    for tensor in stage.state_dict().values():
        digest.update(tensor.cpu().numpy().tobytes())
    return digest.hexdigest()[:32]


def split_arguments(stage: Part, arguments: tuple) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """A call's tensors and its constants."""
    names = _ARGUMENTS[stage.kind]
    found = {
        n: v for n, v in leaves(dict(zip(names, arguments, strict=True))).items() if v is not None
    }
    # A condition's loss and residual ride along in its guidance, and no denoiser reads them.
    found = {n: v for n, v in found.items() if not n.endswith((".loss", ".residual"))}
    tensors = {name: value for name, value in found.items() if isinstance(value, Tensor)}
    return tensors, {name: value for name, value in found.items() if name not in tensors}


def output_tensors(output: Tensor | Guidance) -> dict[str, Tensor]:
    named = leaves(output) if isinstance(output, Guidance) else {"output": output}
    return {name: value for name, value in named.items() if value is not None and name != "loss"}


class OnnxStage:
    """Stands in for a stage's `forward`, on the CPU."""

    def __init__(self, path: Path, stage: Part, constants: dict[str, Any]) -> None:
        try:
            import onnxruntime
        except ImportError as error:
            raise ModelError(NEEDS_EXTRA) from error
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        # Idle threads that spin would take the cores from PyTorch, which runs in between.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.log_severity_level = 3
        try:
            self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        except Exception as error:  # Its errors share no narrower class.
            raise ModelError(f"{path} is missing or damaged: {error}") from error
        self._path, self._stage, self._constants = path, stage, constants
        self._inputs = [given.name for given in self._session.get_inputs()]
        self._outputs = [given.name for given in self._session.get_outputs()]

    def __call__(self, *arguments: Any) -> Tensor | Guidance:
        tensors, constants = split_arguments(self._stage, arguments)
        if constants != self._constants or not tensors.keys() >= set(self._inputs):
            raise ModelError(f"{self._path} was exported for other score terms. {_AGAIN}")
        device = next(iter(tensors.values())).device
        feed = {name: tensors[name].contiguous().numpy(force=True) for name in self._inputs}
        arrays = self._session.run(None, feed)
        found = {
            n: torch.from_numpy(a).to(device) for n, a in zip(self._outputs, arrays, strict=True)
        }
        if "output" in found:
            return found["output"]
        skips = tuple(found.pop(name) for name in self._outputs if name.startswith("skips."))
        return Guidance(skips=skips, **found)


def use_export(ensemble: Ensemble, folder: Path) -> None:
    """If the folder is an export, make the network run its ONNX files."""
    path = folder / ONNX / MANIFEST
    if not path.parent.exists():
        return
    try:
        cards = Manifest.model_validate_json(path.read_bytes()).stages
    except (FileNotFoundError, ValidationError) as error:
        raise ModelError(f"{path} is missing or damaged. {_AGAIN}") from error
    for name, stage in named_stages(ensemble).items():
        if name not in cards or cards[name].fingerprint != fingerprint(stage):
            raise ModelError(f"{folder} has no export of '{name}' as it is now. {_AGAIN}")
        stage.forward = OnnxStage(stage_path(folder, name), stage, cards[name].constants)
    ensemble.runs_onnx = True
