"""How quickly MA-PDM trains."""

import time
from collections.abc import Iterator

import torch

from pdiff.bench.workload import Figure, Workload
from pdiff.distributed import start_accelerator
from pdiff.prefetch import prefetched
from pdiff.recipes.load import load_recipe
from pdiff.training.prepare import prepare
from pdiff.training.trainer import Trainer
from pdiff.video.datasets import find_videos

_WAITING = "% of a step spent waiting for data"


def paper(work: Workload, compiled: bool = False) -> Iterator[Figure]:
    plain, _ = _step(work, "ma-pdm", plain=True)
    yield Figure("ma-pdm training, plain", plain, "clips/s")
    name = "ma-pdm training, compiled" if compiled else "ma-pdm training"
    rate, waiting = _step(work, "ma-pdm", compiled=compiled)
    yield Figure(name, rate, "clips/s")
    yield Figure(name, rate / plain, "x plain")
    yield Figure(name, 100 * waiting, _WAITING)


def waiting(work: Workload) -> Iterator[Figure]:
    for recipe in ("fast", "ts-memcvae"):
        yield Figure(f"{recipe} training", 100 * _step(work, recipe)[1], _WAITING)


def _step(
    work: Workload, name: str, *, plain: bool = False, compiled: bool = False
) -> tuple[float, float]:
    """Clips a second, and the share of the time that went in waiting for them."""
    is_slow = name != "fast" and not work.on_gpu
    recipe = load_recipe(name, ["train.batch=1"] if is_slow else [])
    warm_up, steps = (1, 3) if is_slow else (4, 16)
    precision = "fp32" if plain else recipe.train.precision
    video = find_videos(work.normal, split="train")[0]
    with start_accelerator(str(work.device), precision) as accelerator:
        store = work.folder / "store"
        prepared = prepare(recipe, {video: video.fingerprint()}, 0, store, accelerator.device, 32)
        prepared.cache_signals()
        ensemble = prepared.ensemble
        if plain:
            ensemble.to(memory_format=torch.contiguous_format)
        if compiled:
            ensemble.compile_stages()
        trainer = Trainer(ensemble, prepared.source, accelerator, steps, recipe.train.batch)
        waits, ends = _time_steps(trainer)
    seconds = ends[-1] - ends[warm_up - 1]
    return (steps - warm_up) * recipe.train.batch / seconds, sum(waits[warm_up:]) / seconds


def _time_steps(trainer: Trainer) -> tuple[list[float], list[float]]:
    """How long each step waited for its clips, and when it ended."""
    loader = prefetched(map(trainer.load, range(trainer.steps)))
    waits, ends = [], []
    for step in range(trainer.steps):
        asked = time.perf_counter()
        micro_batches = next(loader)
        waits.append(time.perf_counter() - asked)
        losses = trainer.gradients(micro_batches)
        torch.stack(list(losses.values())).tolist()  # Waits for the GPU, as training does.
        trainer.update(step)
        ends.append(time.perf_counter())
    return waits, ends
