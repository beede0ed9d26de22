"""Library calls leave the program that makes them as it was."""

import logging
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import ExitStack

import cv2
import numpy as np
import pytest
import torch
import torch._dynamo  # The first use of any optimiser imports it, and it sets a variable.
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState

import pdiff
from pdiff.distributed import start_accelerator
from pdiff.model.hardware import fewer_threads


@pytest.fixture
def host():
    """A program with an Accelerator and logging settings of its own. Call it for its state."""
    accelerator = Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=4)
    logging.disable(logging.DEBUG)

    def state():
        return {
            "accelerate": (accelerator.mixed_precision, accelerator.gradient_accumulation_steps),
            "environment": dict(os.environ),
            "threads": (torch.get_num_threads(), cv2.getNumThreads()),
            "torch's generator": torch.get_rng_state().tolist(),
            "numpy's generator": np.random.get_state()[1].tolist(),
            "python's generator": random.getstate(),
            "logging": (logging.root.manager.disable, logging.root.level, [*logging.root.handlers]),
            "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        }

    yield state
    logging.disable(logging.NOTSET)
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def test_an_accelerator_has_its_own_settings_even_if_its_block_fails(host):
    before = host()
    with pytest.raises(KeyError), start_accelerator("cpu", "fp32") as accelerator:
        assert (accelerator.mixed_precision, accelerator.gradient_accumulation_steps) == ("no", 1)
        torch.manual_seed(5)
        raise KeyError
    assert host() == before


@pytest.mark.parametrize("recipe", ["fast", "ma-pdm"])
def test_training(recipe, host, normal_footage, tmp_path):
    before = host()
    pdiff.train(recipe, normal_footage, tmp_path, size="tiny", overrides=["train.precision=fp32"])
    assert host() == before


@pytest.mark.slow
def test_exporting(host, normal_footage, tmp_path):
    pdiff.train("ma-pdm/diffusion-only", normal_footage, tmp_path / "model", size="tiny")
    before = host()
    pdiff.export(tmp_path / "model", tmp_path / "export")
    assert host() == before


def test_threads_give_way_to_busy_cores_unless_their_number_is_set(monkeypatch):
    def threads():
        with fewer_threads():
            return torch.get_num_threads()

    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(2)
        for _ in range(os.cpu_count()):
            busy = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(busy.kill)
        monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
        deadline = time.monotonic() + 30
        while threads() != 1:
            assert time.monotonic() < deadline
            time.sleep(0.1)
        assert torch.get_num_threads() == 2
        monkeypatch.setenv("OMP_NUM_THREADS", "2")
        assert threads() == 2
