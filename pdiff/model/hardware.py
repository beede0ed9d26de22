"""Choosing the device, the precision and the threads that suit this machine."""

import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import psutil
import torch
from torch import nn

from pdiff.errors import PdiffError
from pdiff.recipes.schema import Precision

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_SECONDS_TO_MEASURE = 0.5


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


def autocast(precision: str, device: torch.device) -> AbstractContextManager:
    enabled = precision != "fp32"
    if not (enabled or torch.is_autocast_enabled(device.type)):
        return nullcontext()
    return torch.autocast(device.type, DTYPES[precision] if enabled else None, enabled)


def keep_freed_memory() -> None:
    """Spare each batch the page faults of getting its memory back from the system.

    glibc keeps freed blocks up to the size of the largest that it has seen, to at most 32 MiB.
    """
    torch.empty(31 << 20, dtype=torch.uint8)


class _FreeCores:
    """How many cores other programs have lately left to this one."""

    def __init__(self) -> None:
        self._count = 0
        self._last: tuple[float, float] | None = None

    def count(self) -> int | None:
        """None until it has been measured."""
        now = time.monotonic()
        if self._last is None or now - self._last[0] >= _SECONDS_TO_MEASURE:
            idle = [core.idle for core in psutil.cpu_times(percpu=True)]
            allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
            ours = time.process_time() + sum(
                seconds for core, seconds in enumerate(idle) if allowed is None or core in allowed
            )
            if self._last:
                self._count = max(round((ours - self._last[1]) / (now - self._last[0])), 1)
            self._last = now, ours
        return self._count or None


_free_cores = _FreeCores()


@contextmanager
def fewer_threads(most: int | None = None) -> Iterator[None]:
    """Give torch at most so many threads, and no more than there are free cores.

    Its threads spin while they wait for each other, so one that shares a core holds them all up.
    `OMP_NUM_THREADS` is kept to however busy the cores are, so that a run can be repeated exactly.
    """
    before = torch.get_num_threads()
    count = min(before, most or before)
    if count > 1 and "OMP_NUM_THREADS" not in os.environ:
        count = min(count, _free_cores.count() or count)
    if count == before:
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
