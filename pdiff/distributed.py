"""The processes that `accelerate launch` starts, or this one alone."""

import atexit
import os
import random
import sys
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pdiff.errors import PdiffError

if TYPE_CHECKING:
    import torch
    from accelerate import Accelerator

# One process may spend hours on a long video or a cache while the others wait.
_TIMEOUT = timedelta(days=1)

_failed = threading.Event()  # Whether this process left its latest job by an error.


def launched_count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def is_main_process() -> bool:
    return int(os.environ.get("RANK", 0)) == 0


@contextmanager
def start_accelerator(
    device: str | None, precision: Any = "fp32", **options: Any
) -> Iterator["Accelerator"]:
    """Join the other processes, if there are any. `device` may be "cpu", "cuda" or "cuda:N".

    The host program's own Accelerate state, random state, threads and current GPU come back when
    the block ends.
    """
    import torch
    from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
    from accelerate.utils import GradientAccumulationPlugin

    chosen, mixed_precision = _choose_hardware(device, precision)
    with _own_accelerate_state(), _own_global_state(chosen):
        if chosen.type == "cuda" and launched_count() == 1:
            torch.cuda.set_device(chosen.index or 0)
        # A process group can't safely be made twice, so ours lasts as long as the process.
        if launched_count() > 1 and not torch.distributed.is_initialized():
            atexit.register(_leave_group)
        _failed.clear()
        try:
            accelerator = Accelerator(
                cpu=chosen.type == "cpu",
                mixed_precision=mixed_precision,
                # The recipe sets the batch. A plain number here would give way to the launcher's.
                gradient_accumulation_plugin=GradientAccumulationPlugin(num_steps=1),
                kwargs_handlers=[
                    DistributedDataParallelKwargs(find_unused_parameters=True),
                    InitProcessGroupKwargs(timeout=_TIMEOUT),
                ],
                **options,
            )
            if accelerator.num_processes != launched_count():
                raise PdiffError(
                    f"{launched_count()} processes were started, but they have not found each "
                    "other. Start them with `accelerate launch --multi_gpu`."
                )
            yield accelerator
        except BaseException:
            _failed.set()
            raise


@contextmanager
def process_device(device: str | None) -> Iterator["str | torch.device | None"]:
    """Join any other processes, and yield this one's device. A lone one imports nothing."""
    if launched_count() == 1:
        yield device
        return
    with start_accelerator(device) as accelerator:
        yield accelerator.device


@contextmanager
def together() -> Iterator[None]:
    """Wait for every process to end the block. If one has an error to report, they all raise it.

    The others would otherwise fail later, and blame the connection. The block must not itself
    wait for them.
    """
    if launched_count() == 1:
        yield
        return
    from accelerate.utils import gather_object

    try:
        yield
    except (PdiffError, OSError) as error:
        gather_object([error])
        raise
    failures = [error for error in gather_object([None]) if error is not None]
    if failures:
        raise failures[0]


def require_shared(folder: Path) -> None:
    """Check that every process sees the main one's folder, as separate machines may not."""
    if launched_count() == 1:
        return
    from accelerate.utils import broadcast_object_list

    marker = folder / broadcast_object_list([f".shared-{uuid.uuid4().hex}"])[0]
    with together():
        if is_main_process():
            folder.mkdir(parents=True, exist_ok=True)
            marker.touch()
    try:
        with together():
            if not marker.exists():
                raise PdiffError(
                    f"Process {os.environ['RANK']} does not see the same {folder} as process 0. "
                    "Put --out on a disk that all the machines share."
                )
    finally:
        if is_main_process():
            marker.unlink()


def _choose_hardware(device: str | None, precision: Any) -> tuple["torch.device", str]:
    """The device, and Accelerate's name for the precision. The launcher fills in what is open."""
    from pdiff.model.hardware import pick_device, pick_precision

    for sharding in ("FSDP", "DEEPSPEED"):
        if _switched_on(f"ACCELERATE_USE_{sharding}"):
            raise PdiffError(f"pdiff does not use {sharding}. Launch it with --multi_gpu instead.")
    if device is None and _switched_on("ACCELERATE_USE_CPU"):
        device = "cpu"
    chosen = pick_device(device)

    launched_with = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if precision == "auto" and launched_with != "no":
        precision = launched_with
    precision = pick_precision(precision, chosen)
    if precision == "fp16" and chosen.type == "cpu":
        raise PdiffError("Training in fp16 needs a GPU. Use bf16 or fp32.")
    return chosen, "no" if precision == "fp32" else precision


def _switched_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("true", "1")


@contextmanager
def _own_accelerate_state() -> Iterator[None]:
    """All Accelerators in a process share their settings, so set aside any that are there."""
    from accelerate.state import AcceleratorState, GradientState, PartialState

    states = [kind._shared_state for kind in (PartialState, AcceleratorState, GradientState)]
    saved = [dict(state) for state in states]
    for state in states:
        state.clear()
    try:
        yield
    finally:
        for state, before in zip(states, saved, strict=True):
            state.clear()
            state.update(before)


@contextmanager
def _own_global_state(device: "torch.device") -> Iterator[None]:
    import torch

    # Seeding reaches every GPU, whichever device is used.
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_available() else []
    current_gpu = torch.cuda.current_device() if device.type == "cuda" else None
    threads = torch.get_num_threads()
    random_state = random.getstate()
    try:
        with torch.random.fork_rng(gpus, device_type="cuda"):
            yield
    finally:
        random.setstate(random_state)
        torch.set_num_threads(threads)
        if current_gpu is not None:
            torch.cuda.set_device(current_gpu)


def _leave_group() -> None:
    """Under NCCL this waits for the other processes, which may be waiting for this one.

    So a process that has failed just exits, and the launcher stops the rest.
    """
    from torch import distributed

    crashed = _failed.is_set() or hasattr(sys, "last_value")
    if distributed.is_initialized() and not crashed:
        distributed.destroy_process_group()
