"""Networks, clips and checkpoints for the tests of the papers' parts."""

from argparse import Namespace

import cv2
import numpy as np
import torch

import pdiff
from pdiff.core.clips import Run, StreamState, TrainingRandom
from pdiff.model.ensemble import Ensemble, preprocessing_for


def shipped_network(name, overrides=(), size=None):
    recipe = pdiff.load_recipe(name, overrides, size)
    torch.manual_seed(0)
    return Ensemble(recipe, preprocessing_for(recipe.footage)).eval()


def clips_of(ensemble, frames, random=None):
    """Every clip in a run of uint8 frames (F, H, W, C)."""
    history = ensemble.setup.history
    pixels, count = ensemble.on_device(torch.as_tensor(frames)), len(frames)
    runs = [Run(range(count), StreamState())]
    buffer = ensemble.buffer(pixels, [1] * count, [0] * count, range(count), runs)
    ends = np.arange(history, len(frames))
    random = random or TrainingRandom(0, 0, range(len(ends)), torch.device("cpu"))
    return pdiff.Clips(buffer, ends, history, random)


def noise_frames(ensemble, clips=2, seed=0):
    setup = ensemble.setup
    shape = (setup.history + clips, setup.height, setup.width, setup.channels)
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def authors_checkpoint(averaged, **changes):
    """What MA-PDM's code saves. Its raw weights, which nobody should score with, are zeros."""
    config = Namespace(
        device=torch.device("cuda"),
        data=Namespace(image_size=256, patch_size=64, time_step=6),
        model=Namespace(
            ch=64, ch_mult=[1, 2, 2, 4], num_res_blocks=1, attn_resolutions=[16], m_size=8
        ),
        diffusion=Namespace(
            beta_schedule="linear", beta_start=1e-4, beta_end=0.02, num_diffusion_timesteps=1000
        ),
    )
    for key, value in changes.items():
        (section,) = (s for s in vars(config).values() if hasattr(s, key))
        setattr(section, key, value)
    return {
        "epoch": 3,
        "step": 480,
        "state_dict": {f"module.{name}": torch.zeros_like(v) for name, v in averaged.items()},
        "ema_helper": averaged,
        "optimizer": {"state": {}, "param_groups": [{"lr": 2e-4, "betas": (0.9, 0.999)}]},
        "params": Namespace(seed=61),
        "config": config,
    }


def build(interface, choice, *context, size=32, patch=0, channels=3):
    """One part on its own."""
    torch.manual_seed(0)
    setup = pdiff.Setup(channels, size, size, history=1, patch=patch)
    return pdiff.Choice.of(interface, choice).build(setup, *context).eval()


def texture(size, shift=(0, 0), seed=0):
    """A smooth random picture (H, W, 3), moved right and down by `shift`."""
    coarse = np.random.default_rng(seed).integers(0, 256, (size // 4, size // 4, 3), np.uint8)
    picture = cv2.resize(coarse, (size, size), interpolation=cv2.INTER_CUBIC)
    return np.roll(picture, shift, axis=(1, 0))
