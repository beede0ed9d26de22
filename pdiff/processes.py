"""The processes that `accelerate launch` starts, or this one alone."""

import os
from datetime import timedelta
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

    from pdiff.network.hardware import pick_device, pick_precision

    asked_for_cpu = os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("true", "1")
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
        gradient_accumulation_steps=1,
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
    return accelerator
