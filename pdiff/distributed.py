"""The processes that `accelerate launch` starts, or this one alone."""

import atexit
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pdiff.errors import PdiffError

if TYPE_CHECKING:
    from accelerate import Accelerator


# One process may spend hours on a long video or a cache while the others wait.
_PATIENCE = timedelta(days=1)


def launched_count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def is_main_process() -> bool:
    return int(os.environ.get("RANK", 0)) == 0


def start_accelerator(device: str | None, precision: Any = "fp32", **options: Any) -> "Accelerator":
    """Join the other processes, if there are any. `device` may be "cpu", "cuda" or "cuda:N"."""
    import torch
    from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
    from accelerate.state import AcceleratorState
    from accelerate.utils import GradientAccumulationPlugin

    from pdiff.model.hardware import pick_device, pick_precision

    for sharding in ("FSDP", "DEEPSPEED"):
        if _switched_on(f"ACCELERATE_USE_{sharding}"):
            raise PdiffError(f"pdiff does not use {sharding}. Launch it with --multi_gpu instead.")
    asked_for_cpu = _switched_on("ACCELERATE_USE_CPU")
    chosen = pick_device("cpu" if asked_for_cpu and device is None else device)
    if chosen.type == "cuda" and launched_count() == 1:
        torch.cuda.set_device(chosen.index or 0)
    launched = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    precision = launched if precision == "auto" and launched != "no" else precision
    precision = pick_precision(precision, chosen)
    if precision == "fp16" and chosen.type == "cpu":
        raise PdiffError("Training in fp16 needs a GPU. Use bf16 or fp32.")
    # Accelerate keeps its settings for the life of the process, and a program may train twice.
    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = Accelerator(
        cpu=chosen.type == "cpu",
        mixed_precision="no" if precision == "fp32" else precision,
        # The recipe sets the batch. A plain number here would give way to the launcher's.
        gradient_accumulation_plugin=GradientAccumulationPlugin(num_steps=1),
        kwargs_handlers=[
            DistributedDataParallelKwargs(find_unused_parameters=True),
            InitProcessGroupKwargs(timeout=_PATIENCE),
        ],
        **options,
    )
    if accelerator.num_processes != launched_count():
        raise PdiffError(
            f"{launched_count()} processes were started, but they have not found each other. "
            "Start them with `accelerate launch --multi_gpu`."
        )
    if launched_count() > 1:
        atexit.register(_leave)
    return accelerator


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
    if failure := next(filter(None, gather_object([None])), None):
        raise failure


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


def _switched_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("true", "1")


def _leave() -> None:
    from torch import distributed

    if distributed.is_initialized():
        distributed.destroy_process_group()
