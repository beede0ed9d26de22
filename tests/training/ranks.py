"""Run by `accelerate launch`, or alone: ranks.py FOOTAGE OUT RECIPE...

It trains each recipe, and saves what this very process held: its last weights, and the gradient
and the clips of its first step.
"""

import os
import sys
from pathlib import Path

import torch

import pdiff
from pdiff.training.trainer import Trainer

SETTINGS = {"train.steps": 3, "train.batch": 5, "train.micro_batch": 2, "train.precision": "fp32"}
seen = {}


def gradients(trainer, micro_batches, original=Trainer.gradients):
    if "gradient" in seen:
        return original(trainer, micro_batches)
    # Layers that start at zero would hide the gradient of all that comes before them.
    weights, generator = trainer.ensemble.trainable(), torch.Generator().manual_seed(0)
    for weight in weights.values():
        weight.data += 0.02 * torch.randn(weight.shape, generator=generator)
    losses = original(trainer, micro_batches)
    seen["gradient"] = {n: w.grad.clone() for n, w in weights.items() if w.grad is not None}
    seen["first"] = {name: weight.detach().clone() for name, weight in weights.items()}
    seen["pixels"] = torch.cat([loaded.pixels for loaded in micro_batches])
    return losses


def finish(trainer, original=Trainer.finish):
    seen["last"] = {n: w.detach().clone() for n, w in trainer.ensemble.trainable().items()}
    original(trainer)
    seen["averaged"] = trainer.ensemble.state_dict()


Trainer.gradients, Trainer.finish = gradients, finish
footage, out, *recipes = sys.argv[1:]
for recipe in recipes:
    seen.clear()
    pdiff.train(recipe, footage, Path(out, recipe), size="tiny", overrides=SETTINGS)
    torch.save(seen, Path(out, f"{recipe}-{os.environ.get('RANK', 0)}.pt"))
