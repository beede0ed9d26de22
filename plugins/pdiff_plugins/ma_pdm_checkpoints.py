"""The checkpoints that MA-PDM's authors' code writes."""

import re
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from torch import Tensor

import pdiff

_APPEARANCE = "guides.1"
_MEMORY_GRID = 4
_SUPPORTED = {"model.num_res_blocks": 1, "diffusion.beta_schedule": "linear"}
_RENAMES = {
    r"^diffUNet\.temb\.": "denoiser.embed.",
    r"^diffUNet\.conv_in\.": "denoiser.down.stem.",
    r"^diffUNet\.down\.": "denoiser.down.blocks.",
    r"^diffUNet\.mid\.block_1\.": "denoiser.middle.0.",
    r"^diffUNet\.mid\.attn_1\.": "denoiser.middle.0.attention.",
    r"^diffUNet\.mid\.block_2\.": "denoiser.middle.1.",
    r"^diffUNet\.": "denoiser.",
    r"^apEncoder\.conv_in\.": f"{_APPEARANCE}.encoder.stem.",
    r"^apEncoder\.down\.": f"{_APPEARANCE}.encoder.blocks.",
    r"^apEncoder\.ap_mem\.": f"{_APPEARANCE}.memory.",
    r"^apEncoder\.mem_pool\.": f"{_APPEARANCE}.semantic.",
    r"^apDecoder\.up\.": f"{_APPEARANCE}.decoder.blocks.",
    r"^apDecoder\.": f"{_APPEARANCE}.",
    r"\.block\.0\.": ".",
    r"\.attn\.0\.": ".attention.",
    r"\.temb_proj\.": ".modulation.",
    r"\.nin_shortcut\.": ".shortcut.",
    r"\.proj_out\.": ".out.",
    r"\.norm_out\.": ".head.0.",
    r"\.conv_out\.": ".head.2.",
    r"\.memMatrix$": ".banks",
}
_UP_PATH = re.compile(r"^(diffUNet|apDecoder)\.up\.(\d+)\.(block|attn)\.(\d+)\.")
_PROJECTION = re.compile(r"\.(q|k|v|out)\.weight$")


class MAPDMImporter(pdiff.Importer):
    """Imports the EMA weights, which the authors score with, into the recipe `ma-pdm`."""

    name = "ma-pdm"

    def recognises(self, checkpoint: Mapping[str, Any]) -> bool:
        return any("diffUNet." in str(name) for name in _tensors(checkpoint))

    def recipe(self, checkpoint: Mapping[str, Any]) -> pdiff.Recipe:
        def setting(path: str) -> Any:
            return _setting(checkpoint, path)

        for path, supported in _SUPPORTED.items():
            if setting(path) != supported:
                raise pdiff.ModelError(f"config.{path} is {setting(path)!r}, not {supported!r}.")
        try:
            size = setting("data.image_size")
            patch = setting("data.patch_size")
            widths = [setting("model.ch") * factor for factor in setting("model.ch_mult")]
            slots = setting("model.m_size") ** 2
            fits_grid = size == _MEMORY_GRID * patch
        except TypeError as error:
            raise pdiff.ModelError(f"a size in its config is not a number: {error}.") from error
        if not fits_grid:
            raise pdiff.ModelError(
                f"its 4×4 memory banks don't match patches of {patch} in a frame of {size}."
            )
        weights = _tensors(checkpoint)
        # The tensors say for certain what the config's resolutions and time step only imply.
        found = (re.match(r"diffUNet\.down\.(\d+)\.attn\.", name) for name in weights)
        attention = sorted({int(match[1]) for match in found if match})
        sizes = {"widths": widths, "attention": attention, "groups": 32}
        stem = weights.get("diffUNet.conv_in.weight")
        if stem is None or stem.ndim != 4:
            raise pdiff.ModelError("it lacks the convolution diffUNet.conv_in.")
        changes = {
            "description": "MA-PDM, imported from a checkpoint of its authors' code",
            "footage": {"size": size, "history": stem.shape[1] // 3},
            "models.main": {
                "patch": patch,
                "conditions": {"appearance": {**sizes, "memory": {"slots": slots}}},
                "denoiser": sizes,
                "schedule": {
                    "beta_start": setting("diffusion.beta_start"),
                    "beta_end": setting("diffusion.beta_end"),
                    "timesteps": setting("diffusion.num_diffusion_timesteps"),
                },
            },
        }
        return pdiff.load_recipe("ma-pdm", changes)

    def weights(self, checkpoint: Mapping[str, Any]) -> dict[str, Tensor]:
        levels = len(_setting(checkpoint, "model.ch_mult"))
        renamed = {_our_name(name, levels): v for name, v in _tensors(checkpoint).items()}
        return {name: _our_layout(name, tensor) for name, tensor in renamed.items()}

    def steps(self, checkpoint: Mapping[str, Any]) -> int:
        step = checkpoint.get("step")
        return step if isinstance(step, int) else 0


def _tensors(checkpoint: Mapping[str, Any]) -> dict[str, Tensor]:
    """The EMA weights where there are any, without the prefix that DataParallel adds."""
    groups = (checkpoint.get(key) for key in ("state_dict", "ema_helper"))
    return {
        str(name).removeprefix("module."): tensor
        for group in groups
        if isinstance(group, Mapping)
        for name, tensor in group.items()
        if isinstance(tensor, Tensor)
    }


def _setting(checkpoint: Mapping[str, Any], path: str) -> Any:
    value: Any = checkpoint
    for key in ("config", *path.split(".")):
        fields = vars(value) if isinstance(value, Namespace) else value
        if not isinstance(fields, Mapping) or key not in fields:
            raise pdiff.ModelError(f"it has no config.{path}.")
        value = fields[key]
    return value


def _our_name(name: str, levels: int) -> str:
    def in_running_order(match: re.Match[str]) -> str:
        """Their up paths count levels from the finest, which runs last."""
        network, level, kind, index = match.groups()
        blocks_a_level = 2 if network == "diffUNet" else 1
        return f"{network}.up.{(levels - 1 - int(level)) * blocks_a_level + int(index)}.{kind}.0."

    name = _UP_PATH.sub(in_running_order, name)
    for theirs, ours in _RENAMES.items():
        name = re.sub(theirs, ours, name)
    return name


def _our_layout(name: str, tensor: Tensor) -> Tensor:
    if tensor.ndim == 4 and name.endswith(".banks"):
        return tensor.flatten(2).transpose(1, 2)
    # Their attention projects with 1×1 convolutions, and ours with linear layers.
    return tensor.flatten(1) if tensor.ndim == 4 and _PROJECTION.search(name) else tensor
