"""Choosing the device and the precision that suit this machine."""

import torch
from torch import nn

from pdiff.errors import PdiffError
from pdiff.recipes.schema import Precision

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def pick_device(name: str | torch.device | None) -> torch.device:
    """The named device, or else a GPU if there is one."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        if torch.device(name).type not in ("cpu", "cuda"):
            raise PdiffError(f"The device '{name}' can't be used: pdiff runs on cpu and cuda.")
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        reason = str(error).partition("\n")[0]
        raise PdiffError(f"The device '{name}' can't be used: {reason}") from error


def pick_precision(wanted: Precision, device: torch.device) -> str:
    """`auto` means bf16 only where it is native: emulated, it is slower than fp32."""
    if wanted != "auto":
        return wanted
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
    return "bf16" if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else "fp32"


def use_channels_last(network: nn.Module) -> None:
    """Store convolutions in the layout that CPUs and tensor cores are quickest in."""
    for module in network.modules():
        if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
            module.weight.data = module.weight.data.to(memory_format=torch.channels_last)


def autocast(precision: str, device: torch.device) -> torch.autocast:
    enabled = precision != "fp32"
    return torch.autocast(device.type, DTYPES[precision] if enabled else None, enabled)
