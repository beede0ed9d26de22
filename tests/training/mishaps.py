"""A plugin whose condition brings about a mishap at a chosen step, so that no test races a clock.

The variable MISHAP holds "WHAT@STEP". With several processes, it befalls the last one.
"""

import os
import resource
import signal
import sys
import time
import traceback
from pathlib import Path

import torch
from torch import nn

import pdiff
from pdiff.training.trainer import Trainer

WHAT, _, STEP = os.environ.get("MISHAP", "@0").partition("@")
LAST = int(os.environ.get("WORLD_SIZE", 1)) - 1 == int(os.environ.get("RANK", 0))


class Restless(pdiff.Condition):
    """Holds every kind of state that a resumed run must get right: dropout, and running means."""

    steps = slice(-1, None)

    def __init__(self, options, setup):
        super().__init__(options, setup)
        self.layers = nn.Sequential(
            nn.Conv2d(setup.channels, 2, 3, padding=1), nn.BatchNorm2d(2), nn.Dropout(0.3)
        )

    def forward(self, patches):
        return pdiff.Guidance(channels=self.layers(patches.values[:, 0]))


class Slow(pdiff.Condition):
    """A cached signal. The file TALLY gets a dot for each frame worked out for training."""

    cached = True

    class Options(pdiff.Options):
        gain: float = 1

    def prepare(self, window):
        callers = {frame.name for frame in traceback.extract_stack()}
        if not (torch.is_inference_mode_enabled() or callers & {"shape", "_trial"}):
            with Path(os.environ["TALLY"]).open("a") as tally:
                tally.write("." * len(window.frames))
        return window.frames[:, -1] * self.options.gain


def _signal_self(number):
    os.kill(os.getpid(), number)


def _fill_disk():
    """No file can grow past the size of a log, as if there were no room for a checkpoint."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, resource.RLIM_INFINITY))


def _strike(trainer):
    if WHAT.startswith("SIG"):
        _signal_self(signal.Signals[WHAT])
    elif WHAT == "kill-in-save":
        # The system raises SIGXFSZ in the very write that passes the limit.
        signal.signal(signal.SIGXFSZ, lambda *_: _signal_self(signal.SIGKILL))
        _fill_disk()
    elif WHAT == "nan":
        trainer.ensemble.members[0].denoiser.register_forward_hook(lambda *call: call[2] / 0)
    elif WHAT == "crash":
        # Under NCCL, this call would never return.
        torch.distributed.destroy_process_group = lambda: print("Waiting for the others")
        raise pdiff.PluginError("Only this rank fails.")
    elif WHAT == "hang":
        print("hanging", flush=True)
        sys.stdin.readline()
    elif WHAT == "impatient":
        _signal_self(signal.SIGINT)
        time.sleep(1.1)
        _signal_self(signal.SIGINT)


def _update(trainer, step, update=Trainer.update):
    update(trainer, step)
    if step + 1 == int(STEP):
        if WHAT == "full-disk":
            _fill_disk()
        elif LAST:
            _strike(trainer)


if WHAT:
    Trainer.update = _update
