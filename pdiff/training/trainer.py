"""The training loop, with its optimiser, its log and its handling of Ctrl-C."""

import json
import math
import os
import signal
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from pathlib import Path

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import broadcast
from torch import Tensor

from pdiff.console import progress
from pdiff.distributed import together
from pdiff.errors import RecipeError, TrainingError, suggest
from pdiff.files import write_text
from pdiff.model.ensemble import Ensemble
from pdiff.prefetch import prefetched
from pdiff.training.checkpoint import Checkpoints, last_good
from pdiff.training.data import ClipSource, Loaded

# Wrappers such as `timeout` deliver one Ctrl-C twice.
_SECONDS_OF_ECHO = 1


class Interrupted(TrainingError):
    """Training was asked to stop, and saved a checkpoint first."""


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """A step may take minutes, so a second Ctrl-C leaves at once."""
    requested, requested_at = threading.Event(), 0.0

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


LOG = "log.jsonl"
_PICTURES = 4


def require_trackers(names: Sequence[str]) -> None:
    """Accelerate would drop a tracker that isn't installed, and say nothing."""
    if not names:
        return
    from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

    for name in names:
        if name not in LOGGER_TYPE_TO_CLASS:
            advice = suggest(name, LOGGER_TYPE_TO_CLASS)
            raise RecipeError(f"train.trackers: unknown tracker '{name}'. {advice}")
        if name not in map(str, get_available_trackers()):
            raise RecipeError(f"train.trackers: '{name}' is not installed. Run: pip install {name}")


class TrainingLog:
    """Every process opens it, and only the main one writes."""

    def __init__(self, out: Path, accelerator: Accelerator, first_step: int) -> None:
        self._path, self._accelerator = out / LOG, accelerator
        if accelerator.is_main_process:
            # A killed run may have logged past its last checkpoint, or half a line.
            lines = self._path.read_text().splitlines(True) if self._path.exists() else []
            whole = [line for line in lines if first_step and line.endswith("\n")]
            write_text(self._path, "".join(x for x in whole if json.loads(x)["step"] <= first_step))
        forget_later_steps = {"tensorboard": {"purge_step": first_step + 1}}
        accelerator.init_trackers("trackers", init_kwargs=forget_later_steps)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        with self._path.open("a") as file:
            print(json.dumps({"step": step, **values}), file=file)
        self._accelerator.log(dict(values), step)

    def log_pictures(self, step: int, pictures: Mapping[str, Tensor]) -> None:
        images = {name: _viewable(values[:_PICTURES]).numpy() for name, values in pictures.items()}
        for tracker in self._accelerator.trackers:
            if tracker.name == "tensorboard":
                tracker.log_images(images, step, dataformats="NHWC")
            elif hasattr(tracker, "log_images"):
                tracker.log_images({name: list(batch) for name, batch in images.items()}, step)

    def close(self) -> None:
        for tracker in self._accelerator.trackers:
            tracker.finish()


def _viewable(values: Tensor) -> Tensor:
    """Any (B, K, h, w) as RGB bytes, stretched to the full range."""
    values = values.float().cpu()
    values = (values - values.min()) / (values.max() - values.min()).clamp(min=1e-12)
    channels = torch.arange(3).clamp(max=values.shape[1] - 1)
    return (values[:, channels] * 255).byte().permute(0, 2, 3, 1)


class Trainer:
    """Holds all that changes in training: weights, their average, and the optimiser's state."""

    def __init__(
        self,
        ensemble: Ensemble,
        source: ClipSource,
        accelerator: Accelerator,
        steps: int,
        micro_batch: int,
    ) -> None:
        self.ensemble, self.source, self.accelerator = ensemble, source, accelerator
        self.settings, self.steps = ensemble.recipe.train, steps
        self._weights = ensemble.trainable()
        self._groups = [list(model.parameters()) for model in ensemble.models.values()]
        share = np.arange(accelerator.process_index, self.settings.batch, accelerator.num_processes)
        passes = -(-len(share) // micro_batch)
        self._micro_batches = [indices.tolist() for indices in np.array_split(share, passes)]
        self._adam = torch.optim.AdamW(
            self._weights.values(), weight_decay=self.settings.weight_decay, fused=True
        )
        self._module, self._optimiser = accelerator.prepare(ensemble.train(), self._adam)
        # Only now has every process been given the main one's weights.
        self._average = {name: weight.detach().clone() for name, weight in self._weights.items()}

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
        if self.settings.clip:
            self.accelerator.unscale_gradients()
            for group in filter(None, self._groups):
                torch.nn.utils.clip_grad_norm_(group, self.settings.clip, foreach=True)
        self._optimiser.param_groups[0]["lr"] = self.learning_rate(step)
        self._optimiser.step()
        # A short run would otherwise end with an average that is still mostly its random start.
        decay = min(self.settings.ema, (1 + step) / (10 + step))
        with torch.no_grad():
            torch._foreach_lerp_([*self._average.values()], [*self._weights.values()], 1 - decay)

    def learning_rate(self, step: int) -> float:
        rising = (step + 1) / (self.settings.warmup + 1)
        falling = (self.steps - step) / max(self.settings.decay * self.steps, 1)
        return self.settings.learning_rate * min(rising, falling, 1)

    @torch.no_grad()
    def pictures(self) -> dict[str, Tensor]:
        clips, models = self.source.sample(2), self.ensemble.eval().models
        pictures = {
            f"{name}/{title}": picture
            for name, model in models.items()
            for title, picture in model.pictures(clips).items()
        }
        self.ensemble.train()
        return pictures

    def finish(self) -> None:
        """Leave the network with its averaged weights, as a plain module."""
        self.accelerator.unwrap_model(self._module, keep_fp32_wrapper=False)
        self.ensemble.load_state_dict(self._average, strict=False)
        self.ensemble.zero_grad()
        # Running statistics are shared before each step, so the last one's still differ.
        for buffer in self.ensemble.buffers() if self.accelerator.num_processes > 1 else ():
            buffer.copy_(broadcast(buffer.contiguous()))

    def state(self) -> dict[str, Tensor]:
        state = {f"network/{name}": value for name, value in self.ensemble.state_dict().items()}
        for name, weight in self._weights.items():
            state[f"average/{name}"] = self._average[name]
            state |= {f"{key}/{name}": v for key, v in self._adam.state.get(weight, {}).items()}
        if scaler := self.accelerator.scaler:
            state |= {f"scaler/{k}": torch.tensor(v) for k, v in scaler.state_dict().items()}
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        groups: dict[str, dict[str, Tensor]] = {}
        for key, value in state.items():
            group, _, name = key.partition("/")
            groups.setdefault(group, {})[name] = value
        self.ensemble.load_state_dict(groups.pop("network"))
        average, scaler = groups.pop("average"), groups.pop("scaler", None)
        if scaler and self.accelerator.scaler:
            self.accelerator.scaler.load_state_dict({k: v.item() for k, v in scaler.items()})
        for name, weight in self._weights.items():
            self._average[name].copy_(average[name])
            # The fused optimiser needs its moments in the weight's own memory layout.
            self._adam.state[weight] = {
                key: values[name].to(weight.device)
                if key == "step"
                else torch.empty_like(weight).copy_(values[name])
                for key, values in groups.items()
                if name in values
            }


def run_steps(
    trainer: Trainer, first_step: int, checkpoints: Checkpoints, log: TrainingLog
) -> None:
    accelerator, settings, steps = trainer.accelerator, trainer.settings, trainer.steps
    main = accelerator.is_main_process
    if settings.compile:
        trainer.ensemble.compile_stages()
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
                    log.log(done, totals | logged | times)
                if main and save_due:
                    _save(trainer, done, checkpoints)
                if main and pictures_due:
                    log.log_pictures(done, trainer.pictures())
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
