"""The training loop. Below it are the optimiser's step and the handling of Ctrl-C."""

import math
import os
import signal
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import broadcast
from torch import Tensor

from pdiff.console import progress
from pdiff.distributed import together
from pdiff.errors import TrainingError
from pdiff.model import upgrade
from pdiff.model.ensemble import Ensemble
from pdiff.model.hardware import fewer_threads
from pdiff.prefetch import prefetched
from pdiff.training.checkpoint import Checkpoints, last_good
from pdiff.training.data import ClipSource, Loaded
from pdiff.training.log import TrainingLog
from pdiff.training.prepare import Prepared
from pdiff.training.validation import Validation

_SECONDS_OF_ECHO = 1  # Wrappers such as `timeout` deliver one Ctrl-C twice.


class Interrupted(TrainingError):
    """Training was asked to stop, and saved a checkpoint first."""


def training_loop(
    prepared: Prepared,
    accelerator: Accelerator,
    checkpoints: Checkpoints,
    first_step: int,
    micro_batch: int,
    validation: Validation | None = None,
    keep_every: int | None = None,
) -> None:
    """Train from `first_step` to the end, and leave the ensemble with its EMA weights."""
    # Set up.
    ensemble = prepared.ensemble
    settings = ensemble.recipe.train
    steps = prepared.steps
    is_main = accelerator.is_main_process
    trainer = Trainer(ensemble, prepared.source, accelerator, steps, micro_batch)
    if settings.compile:
        ensemble.compile_stages()

    # Resume, or drop an older run's checkpoints.
    if first_step > 0:
        trainer.restore(checkpoints.load())
    if is_main:
        checkpoints.drop_after(first_step)

    with (
        closing(TrainingLog(checkpoints.out, accelerator, first_step)) as log,
        _stop_requests() as stop,
        progress("Training", steps, done=first_step, shown=is_main) as advance,
        closing(prefetched(map(trainer.load, range(first_step, steps)))) as loader,
    ):
        began = saved_at = time.monotonic()
        waited = 0.0
        for step in range(first_step, steps):
            # Take the batch, and accumulate its gradients.
            started = time.monotonic()
            micro_batches = next(loader)
            waited += time.monotonic() - started
            # For parts that draw from torch's own generator, such as dropout.
            torch.manual_seed(trainer.source.seed_of(step, accelerator.process_index))
            with fewer_threads(settings.threads):
                own_losses = trainer.gradients(micro_batches)

            # Every process must stop and save at the same step.
            time_to_save = started - saved_at >= settings.checkpoint_seconds
            losses, (stopping, time_to_save) = _all_reduce(
                accelerator, own_losses, [stop.is_set(), time_to_save]
            )
            _require_finite(losses, step, checkpoints)

            # Update the weights and their EMA.
            with fewer_threads(settings.threads):
                trainer.update(step)
            advance(1)

            # Log, and save a checkpoint.
            done = step + 1
            is_last = done == steps
            validation_due = validation is not None and validation.is_due(done, steps)
            keep_due = keep_every is not None and done % keep_every == 0
            log_due = done % settings.log_every == 0 or done == 1 or is_last or validation_due
            pictures_due = settings.trackers and (done % settings.pictures_every == 0 or is_last)
            save_due = time_to_save or stopping or is_last
            if not (log_due or pictures_due or save_due or keep_due):
                continue
            with together():
                if is_main and log_due:
                    line = {
                        "loss": sum(losses.values()),
                        "learning_rate": trainer.learning_rate(step),
                        "clips": done * settings.batch,
                        **losses,
                        "seconds": round(time.monotonic() - began, 3),
                        "seconds_waiting_for_data": round(waited, 3),
                    }
                    # Someone who has asked to stop is not kept waiting for it.
                    if validation and validation_due and not stopping:
                        line |= validation.measure(done, trainer.averaged())
                    log.log(done, line)
                if is_main and keep_due:
                    checkpoints.keep(done, trainer.averaged())
                if is_main and save_due:
                    checkpoints.save(done, trainer.state())
                if is_main and pictures_due:
                    log.log_pictures(done, trainer.pictures())
                # A request that comes during the last step has no later one to be heard in.
                if stopping or (is_last and stop.is_set()):
                    raise Interrupted(f"Stopped and saved at step {done:,}. Add --resume to go on.")
            if save_due:
                saved_at = time.monotonic()
    trainer.finish()


def _all_reduce(
    accelerator: Accelerator, losses: Mapping[str, Tensor], flags: Sequence[bool]
) -> tuple[dict[str, float], list[bool]]:
    """Each loss's mean over the processes, and whether any has each flag, in one exchange."""
    values = torch.stack(list(losses.values())).float()
    means = accelerator.reduce(torch.cat([values, values.new_tensor(flags)]), "mean").tolist()
    mean_losses = dict(zip(losses, means[: len(losses)], strict=True))
    return mean_losses, [share > 0 for share in means[len(losses) :]]


def _require_finite(losses: dict[str, float], step: int, checkpoints: Checkpoints) -> None:
    for name, value in losses.items():
        if not math.isfinite(value):
            raise TrainingError(
                f"The loss {name} became {value} at step {step + 1:,}. Try a lower "
                f"train.learning_rate, or train.clip. {last_good(checkpoints.out)}"
            )


class Trainer:
    """Holds all that changes in training: weights, their EMA, and the optimiser's state."""

    def __init__(
        self,
        ensemble: Ensemble,
        source: ClipSource,
        accelerator: Accelerator,
        steps: int,
        micro_batch: int,
    ) -> None:
        self.ensemble = ensemble
        self.source = source
        self.accelerator = accelerator
        self.settings = ensemble.recipe.train
        self.steps = steps
        self._weights = ensemble.trainable()
        self._weights_by_model = [list(model.parameters()) for model in ensemble.models.values()]
        share = np.arange(accelerator.process_index, self.settings.batch, accelerator.num_processes)
        passes = math.ceil(len(share) / micro_batch)
        self._micro_batches = [indices.tolist() for indices in np.array_split(share, passes)]
        self._adamw = torch.optim.AdamW(
            self._weights.values(), weight_decay=self.settings.weight_decay, fused=True
        )
        self._module, self._optimiser = accelerator.prepare(ensemble.train(), self._adamw)
        # Only now has every process been given the main one's weights.
        self._ema = {name: weight.detach().clone() for name, weight in self._weights.items()}

    def load(self, step: int) -> list[Loaded]:
        """This process's micro-batches for a step."""
        return [self.source.load(step, indices) for indices in self._micro_batches]

    def gradients(self, micro_batches: Sequence[Loaded]) -> dict[str, Tensor]:
        """Leave the global batch's gradient on the weights, and give this process's losses."""
        self._optimiser.zero_grad()
        totals: dict[str, Tensor] = {}
        for loaded in micro_batches:
            # Processes average their gradients, so each weighs its clips by their number.
            share = len(loaded.indices) * self.accelerator.num_processes / self.settings.batch
            is_last = loaded is micro_batches[-1]
            with nullcontext() if is_last else self.accelerator.no_sync(self._module):
                losses = self._module(self.source.clips(loaded))
                self.accelerator.backward(sum(losses.values()) * share)
            for name, loss in losses.items():
                totals[name] = loss.detach() * share + totals.get(name, 0)
        return totals

    def update(self, step: int) -> None:
        """Clip each model's gradient, take the optimiser's step, and move the EMA."""
        if self.settings.clip:
            self.accelerator.unscale_gradients()
            for weights in self._weights_by_model:
                if weights:
                    torch.nn.utils.clip_grad_norm_(weights, self.settings.clip, foreach=True)
        self._optimiser.param_groups[0]["lr"] = self.learning_rate(step)
        self._optimiser.step()
        # A short run would otherwise end with an average that is still mostly its random start.
        decay = min(self.settings.ema, (1 + step) / (10 + step))
        with torch.no_grad():
            torch._foreach_lerp_([*self._ema.values()], [*self._weights.values()], 1 - decay)

    def learning_rate(self, step: int) -> float:
        """A linear warm-up, a plateau, and a linear decay."""
        warmup = (step + 1) / (self.settings.warmup + 1)
        decay = (self.steps - step) / max(self.settings.decay * self.steps, 1)
        return self.settings.learning_rate * min(warmup, decay, 1)

    @torch.no_grad()
    def pictures(self) -> dict[str, Tensor]:
        clips = self.source.sample(2)
        self.ensemble.eval()
        pictures = {
            f"{name}/{title}": picture
            for name, model in self.ensemble.models.items()
            for title, picture in model.pictures(clips).items()
        }
        self.ensemble.train()
        return pictures

    def finish(self) -> None:
        """Leave the ensemble with its EMA weights, as a plain module."""
        self.accelerator.unwrap_model(self._module, keep_fp32_wrapper=False)
        self.ensemble.load_state_dict(self._ema, strict=False)
        self.ensemble.zero_grad()
        # Running statistics are shared before each step, so the last one's still differ.
        if self.accelerator.num_processes > 1:
            for buffer in self.ensemble.buffers():
                buffer.copy_(broadcast(buffer.contiguous()))

    def averaged(self) -> dict[str, Tensor]:
        """The weights that the model would have if the run ended now."""
        return self.ensemble.weights() | self._ema

    def state(self) -> dict[str, Tensor]:
        """What a checkpoint holds, under keys of the form GROUP/NAME."""
        state = {f"network/{name}": value for name, value in self.ensemble.weights().items()}
        for name, weight in self._weights.items():
            state[f"average/{name}"] = self._ema[name]
            for key, value in self._adamw.state.get(weight, {}).items():
                state[f"{key}/{name}"] = value
        if scaler := self.accelerator.scaler:
            for name, value in scaler.state_dict().items():
                state[f"scaler/{name}"] = torch.tensor(value)
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        groups: dict[str, dict[str, Tensor]] = {}
        for key, value in state.items():
            group, _, name = key.partition("/")
            groups.setdefault(group, {})[name] = value
        weights = upgrade.weights(groups.pop("network"))
        self.ensemble.load_weights(weights, "The checkpoint doesn't fit the recipe")
        ema = groups.pop("average")
        scaler = groups.pop("scaler", None)
        if scaler and self.accelerator.scaler:
            self.accelerator.scaler.load_state_dict({k: v.item() for k, v in scaler.items()})
        for name, weight in self._weights.items():
            self._ema[name].copy_(ema[name])
            for key, values in groups.items():
                if name not in values:
                    continue
                if key == "step":
                    value = values[name].to(weight.device)
                else:  # The fused optimiser needs its moments in the weight's own memory layout.
                    value = torch.empty_like(weight).copy_(values[name])
                self._adamw.state[weight][key] = value


@contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """A step may take minutes, so a second Ctrl-C leaves at once."""
    requested = threading.Event()
    requested_at = 0.0

    def request(number: int, _: object) -> None:
        nonlocal requested_at
        if not requested.is_set():
            requested_at = time.monotonic()
            requested.set()
            # Not `print`, which the signal may have interrupted. The reader may be gone too.
            with suppress(OSError):
                os.write(2, b"\nSaving after this step. Press Ctrl-C again to leave without.\n")
        elif number == signal.SIGINT and time.monotonic() - requested_at > _SECONDS_OF_ECHO:
            raise KeyboardInterrupt

    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()
    before = {number: signal.signal(number, request) for number in numbers}
    try:
        yield requested
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
