"""A trial pass before training, which tells what fits in memory and how long a step takes."""

import time
from typing import NamedTuple

import torch
from torch import Tensor

from pdiff.network.hardware import autocast
from pdiff.network.network import Network
from pdiff.training.batches import ClipSource

# Larger passes are no quicker on a CPU. A fixed figure also keeps a resumed run's sums the same.
_CPU_BYTES = 2 * 2**30
_SHARE_OF_A_GPU = 0.5
_SLOW_PASS = 2.0


class Trial(NamedTuple):
    micro_batch: int
    seconds_per_clip: float


def run_trial(network: Network, source: ClipSource, precision: str, share: int) -> Trial:
    """Try passes of up to `share` clips. The network is left as it was."""
    device = network.cameras.watched.device
    buffers = [buffer.clone() for buffer in network.buffers()]

    def timed_pass(count: int) -> float:
        started = time.monotonic()
        with autocast(precision, device):
            loss = torch.stack([*network.train()(source.sample(count)).values()]).sum()
        loss.backward()
        loss.item()
        return (time.monotonic() - started) / count

    weights = {parameter.data_ptr() for parameter in network.parameters()}
    kept: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        if (storage := tensor.untyped_storage()).data_ptr() not in weights:
            kept[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        seconds = timed_pass(1)
    budget = _CPU_BYTES
    if device.type == "cuda":
        budget = int(torch.cuda.get_device_properties(device).total_memory * _SHARE_OF_A_GPU)
    setup = network.setup
    frames = 4 * (setup.history + 1) * setup.channels * setup.height * setup.width
    fitting = max(budget // (sum(kept.values()) + frames), 1)
    micro_batch = min(network.recipe.train.micro_batch or fitting, share)
    if seconds < _SLOW_PASS or device.type == "cuda":
        seconds = min(timed_pass(micro_batch) for _ in range(2))

    network.zero_grad()
    for buffer, before in zip(network.buffers(), buffers, strict=True):
        buffer.copy_(before)
    return Trial(micro_batch, seconds)
