"""One step of optimisation, for one process or many."""

from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import broadcast
from torch import Tensor

from pdiff.network.network import Network
from pdiff.training.batches import ClipSource, Loaded


class Trainer:
    """Holds all that changes in training: weights, their average, and the optimiser's state."""

    def __init__(
        self,
        network: Network,
        source: ClipSource,
        accelerator: Accelerator,
        steps: int,
        micro_batch: int,
    ) -> None:
        self.network, self.source, self.accelerator = network, source, accelerator
        self.settings, self.steps = network.recipe.train, steps
        self._weights = network.trainable()
        self._groups = [list(model.parameters()) for model in network.models.values()]
        share = np.arange(accelerator.process_index, self.settings.batch, accelerator.num_processes)
        passes = -(-len(share) // micro_batch)
        self._micro_batches = [indices.tolist() for indices in np.array_split(share, passes)]
        self._adam = torch.optim.AdamW(
            self._weights.values(), weight_decay=self.settings.weight_decay, fused=True
        )
        self._module, self._optimiser = accelerator.prepare(network.train(), self._adam)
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
        clips, models = self.source.sample(2), self.network.eval().models
        pictures = {
            f"{name}/{title}": picture
            for name, model in models.items()
            for title, picture in model.pictures(clips).items()
        }
        self.network.train()
        return pictures

    def finish(self) -> None:
        """Leave the network with its averaged weights, as a plain module."""
        self.accelerator.unwrap_model(self._module, keep_fp32_wrapper=False)
        self.network.load_state_dict(self._average, strict=False)
        self.network.zero_grad()
        # Running statistics are shared before each step, so the last one's still differ.
        for buffer in self.network.buffers() if self.accelerator.num_processes > 1 else ():
            buffer.copy_(broadcast(buffer.contiguous()))

    def state(self) -> dict[str, Tensor]:
        state = {f"network/{name}": value for name, value in self.network.state_dict().items()}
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
        self.network.load_state_dict(groups.pop("network"))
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
