"""The training loop."""

import math
import time
from contextlib import closing

import torch

from pdiff.background import prefetched
from pdiff.console import progress
from pdiff.errors import TrainingError
from pdiff.processes import together
from pdiff.training.checkpoints import Checkpoints, last_good
from pdiff.training.interrupts import Interrupted, stop_requests
from pdiff.training.journal import Journal
from pdiff.training.trainer import Trainer


def run_steps(
    trainer: Trainer, first_step: int, checkpoints: Checkpoints, journal: Journal
) -> None:
    accelerator, settings, steps = trainer.accelerator, trainer.settings, trainer.steps
    main = accelerator.is_main_process
    if settings.compile:
        trainer.network.compile_stages()
    began = saved_at = time.monotonic()
    waited = 0.0
    with (
        stop_requests() as stop,
        progress("Training", steps, done=first_step, shown=main) as advance,
        closing(prefetched(map(trainer.load, range(first_step, steps)))) as loader,
    ):
        for step in range(first_step, steps):
            started = time.monotonic()
            micro_batches = next(loader)
            waited += time.monotonic() - started
            # For parts that draw from torch's own generator, such as dropout.
            torch.manual_seed(trainer.source.seed_of(step, accelerator.process_index))
            losses = trainer.gradients(micro_batches)

            # Every process must reach the same verdicts, so they travel with the losses.
            wishes = [stop.is_set(), started - saved_at >= settings.checkpoint_seconds]
            shared = torch.stack([*losses.values()]).float()
            shared = torch.cat([shared, shared.new_tensor(wishes)])
            *means, stopping, save_due = accelerator.reduce(shared, "mean").tolist()
            logged = dict(zip(losses, means, strict=True))
            _require_finite(logged, step, checkpoints)
            trainer.update(step)

            done = step + 1
            advance(1)
            last = done == steps
            log_due = done % settings.log_every == 0 or done == 1 or last
            pictures_due = settings.trackers and (done % settings.pictures_every == 0 or last)
            save_due = save_due or stopping or last
            if not (log_due or pictures_due or save_due):
                continue
            with together():
                if main and log_due:
                    rate, clips = trainer.learning_rate(step), done * settings.batch
                    totals = {"loss": sum(means), "learning_rate": rate, "clips": clips}
                    times = {
                        "seconds": round(time.monotonic() - began, 3),
                        "seconds_waiting_for_data": round(waited, 3),
                    }
                    journal.log(done, totals | logged | times)
                if main and save_due:
                    _save(trainer, done, checkpoints)
                if main and pictures_due:
                    journal.log_pictures(done, trainer.pictures())
                # A request that comes during the last step has no later one to be heard in.
                if stopping or (last and stop.is_set()):
                    raise Interrupted(f"Stopped and saved at step {done:,}. Add --resume to go on.")
            if save_due:
                saved_at = time.monotonic()


def _require_finite(losses: dict[str, float], step: int, checkpoints: Checkpoints) -> None:
    for name, value in losses.items():
        if not math.isfinite(value):
            raise TrainingError(
                f"The loss {name} became {value} at step {step + 1:,}. Try a lower "
                f"train.learning_rate, or train.clip. {last_good(checkpoints.out)}"
            )


def _save(trainer: Trainer, step: int, checkpoints: Checkpoints) -> None:
    state = trainer.state()
    if not all(tensor.isfinite().all() for tensor in state.values()):
        raise TrainingError(
            f"A weight is not finite at step {step:,}. {last_good(checkpoints.out)}"
        )
    checkpoints.save(step, state)
