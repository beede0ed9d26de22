"""The training loop."""

import math
import time
from contextlib import closing

import torch

from pdiff.background import prefetched
from pdiff.console import progress
from pdiff.errors import TrainingError
from pdiff.training.checkpoints import Checkpoints
from pdiff.training.interrupts import Interrupted, stop_requests
from pdiff.training.journal import Journal
from pdiff.training.trainer import Trainer

_WORTH_COMPILING = 15 * 60
_SECONDS_TO_JUDGE_SPEED = 15


def run_steps(
    trainer: Trainer, first_step: int, checkpoints: Checkpoints, journal: Journal
) -> None:
    accelerator, settings, steps = trainer.accelerator, trainer.settings, trainer.steps
    main = accelerator.is_main_process
    pace = Pace(trainer, first_step)
    saved_at = time.monotonic()
    with (
        stop_requests() as stop,
        progress("Training", steps, done=first_step, shown=main) as advance,
        closing(prefetched(map(trainer.load, range(first_step, steps)))) as loader,
    ):
        for step in range(first_step, steps):
            started = time.monotonic()
            micro_batches = next(loader)
            pace.waited += time.monotonic() - started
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
            pace.note(done)
            advance(1)
            if done % settings.log_every == 0 or done in (1, steps):
                rate = trainer.learning_rate(step)
                totals = {"loss": sum(means), "learning_rate": rate, "clips": done * settings.batch}
                journal.log(done, totals | logged | pace.figures())
            if journal.wants_pictures and (done % settings.pictures_every == 0 or done == steps):
                journal.log_pictures(done, trainer.pictures())
            if stopping or save_due or done == steps:
                if main:
                    _save(trainer, done, checkpoints)
                saved_at = time.monotonic()
            if stopping:
                accelerator.wait_for_everyone()
                raise Interrupted(f"Stopped and saved at step {done:,}. Add --resume to go on.")


class Pace:
    """Times the run, and compiles the network once that is sure to pay."""

    def __init__(self, trainer: Trainer, first_step: int) -> None:
        self._trainer, self._first_step = trainer, first_step
        self._started = time.monotonic()
        self._first_done: float | None = None
        self._judged = False
        self.waited = 0.0
        if trainer.settings.compile is True:
            self._compile()

    def figures(self) -> dict[str, float]:
        seconds = time.monotonic() - self._started
        return {"seconds": round(seconds, 3), "seconds_waiting_for_data": round(self.waited, 3)}

    def note(self, done: int) -> None:
        now, trainer = time.monotonic(), self._trainer
        # The first step pays for start-up, so it says little of the rest.
        self._first_done = self._first_done or now
        timed, seconds = done - self._first_step - 1, now - self._first_done
        if self._judged or not timed or seconds < _SECONDS_TO_JUDGE_SPEED:
            return
        self._judged, left = True, seconds / timed * (trainer.steps - done)
        on_gpu = trainer.accelerator.device.type == "cuda"
        if trainer.settings.compile == "auto" and on_gpu and left > _WORTH_COMPILING:
            self._compile()

    def _compile(self) -> None:
        for stage in self._trainer.network.learned_stages():
            stage.compile()


def _require_finite(losses: dict[str, float], step: int, checkpoints: Checkpoints) -> None:
    for name, value in losses.items():
        if not math.isfinite(value):
            raise TrainingError(
                f"The loss {name} became {value} at step {step + 1:,}. Try a lower "
                f"train.learning_rate, or train.clip. {_last_good(checkpoints)}"
            )


def _save(trainer: Trainer, step: int, checkpoints: Checkpoints) -> None:
    state = trainer.state()
    if not all(tensor.isfinite().all() for tensor in state.values()):
        raise TrainingError(f"A weight is not finite at step {step:,}. {_last_good(checkpoints)}")
    try:
        checkpoints.save(step, state)
    except OSError as error:
        raise TrainingError(
            f"Step {step:,} could not be saved in {checkpoints.folder}: {error.strerror}. "
            + _last_good(checkpoints)
        ) from error


def _last_good(checkpoints: Checkpoints) -> str:
    paths = checkpoints.paths()
    return f"The last good checkpoint is {paths[-1]}." if paths else "There is no checkpoint yet."
