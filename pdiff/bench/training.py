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
    name = f"ma-pdm training{', compiled' * compiled}"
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
    accelerator = start_accelerator(str(work.device), "fp32" if plain else recipe.train.precision)
    video = find_videos(work.normal, split="train")[0]
    store = work.folder / "store"
    prepared = prepare(recipe, {video: video.fingerprint()}, 0, store, accelerator.device, 32)
    prepared.cache_signals()
    if plain:
        prepared.ensemble.to(memory_format=torch.contiguous_format)
    if compiled:
        prepared.ensemble.compile_stages()
    trainer = Trainer(prepared.ensemble, prepared.source, accelerator, steps, recipe.train.batch)
    loader, waits, ends = prefetched(map(trainer.load, range(steps))), [], []
    for step in range(steps):
        asked = time.perf_counter()
        micro_batches = next(loader)
        waits.append(time.perf_counter() - asked)
        torch.stack([*trainer.gradients(micro_batches).values()]).tolist()
        trainer.update(step)
        ends.append(time.perf_counter())
    seconds = ends[-1] - ends[warm_up - 1]
    return (steps - warm_up) * recipe.train.batch / seconds, sum(waits[warm_up:]) / seconds
