"""The contracts that components are checked against."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import numpy as np
import safetensors.torch
import torch

from pdiff.core.clips import Clips, FrameBuffer, ScoringRandom, StreamState
from pdiff.core.component import Component, Options
from pdiff.core.interfaces import Condition
from pdiff.core.registry import Choice, explain, registry
from pdiff.core.signals import Part, Setup, Signal, parts_in
from pdiff.errors import PluginError
from pdiff.labels.annotations import Timeline
from pdiff.model.hardware import autocast, use_channels_last
from pdiff.model.io import tensor_bytes
from pdiff.recipes.document import Document, parse_document, yaml_text
from pdiff.recipes.load import validate
from pdiff.testing.harness import (
    CLIPS,
    HARNESSES,
    ContractError,
    FailedCheck,
    Footage,
    Harness,
    Outputs,
    require,
    require_same,
)
from pdiff.video.datasets import Dataset, Split
from pdiff.video.source import Video


def check_dataset(reader: type[Dataset], root: Path | None) -> None:
    with tempfile.TemporaryDirectory() as empty:
        require(not reader.recognises(Path(empty)), "claims an empty folder")
    if root is None:
        return
    require(reader.recognises(root), f"doesn't recognise {root}")
    dataset = reader(None, root)
    splits = {split: dataset.videos(split) for split in get_args(Split)}
    require(any(splits.values()), f"finds no video in {root}")
    for split, videos in splits.items():
        require(videos == dataset.videos(split), f"lists other {split} videos when asked again")
        require(len({v.name for v in videos}) == len(videos), f"names two {split} videos alike")
    training, testing = ({video.path for video in videos} for videos in splits.values())
    require(not training & testing, "puts a test video in the training split")
    if labels := dataset.labels():
        labels.fit({video.name: _timeline(video) for video in splits["test"]})


def _timeline(video: Video) -> Timeline:
    width, height, fps, frames, _ = video.probe()
    return Timeline(frames, np.arange(frames) / fps if fps else None, (width, height))


SETUPS = (
    Setup(channels=3, height=64, width=96, history=4, cameras=2, patch=32),
    Setup(channels=1, height=64, width=48, history=6, cameras=1, patch=16),
)


def check(
    component: type[Component],
    options: Mapping[str, Any] | None = None,
    *,
    setup: Setup | None = None,
    fit: bool = True,
    device: str = "cpu",
    root: str | Path | None = None,
) -> None:
    """Raise `ContractError` if a component, with these options, breaks its contract.

    A part is tried on generated colour and grey footage, or else on footage of this `setup`.
    `fit=False` spares a download of pretrained weights. `root` is a sample for a data set reader.
    """
    choice = Choice(component, validate(component.Options, Document(dict(options or {}))))
    check_choice(choice, [setup] if setup else SETUPS, fit=fit, device=device, root=root)


def check_choice(
    choice: Choice[Any],
    setups: Sequence[Setup],
    *,
    context: Any = None,
    fit: bool = True,
    device: str = "cpu",
    root: str | Path | None = None,
) -> None:
    """`context` is the harness's."""
    component = choice.component
    culprit = registry().describe(component)
    try:
        if issubclass(component, Part):
            _check_options(choice.options)
        if issubclass(component, Dataset):
            check_dataset(component, None if root is None else Path(root))
        harnesses = [
            harness(context)
            for interface, harness in HARNESSES.items()
            if issubclass(component, interface)
        ]
        for harness in harnesses:
            for own in setups:
                with torch.random.fork_rng(devices=[]):
                    _PartCheck(harness, choice, Footage.shoot(own, torch.device(device)), fit).run()
    except FailedCheck as failure:
        raise ContractError(f"As tried, {culprit} {failure}.") from None
    except PluginError as error:
        raise ContractError(str(error)) from error
    except Exception as error:
        raise ContractError(f"As tried, {culprit} failed: {explain(error)}") from error


def _check_options(options: Options) -> None:
    """A part's options are saved in the model's recipe, and read from it again."""
    text = yaml_text(options.model_dump(mode="json"))
    reread = validate(type(options), parse_document(text, "its saved options"))
    require(reread == options, "has options that change when they are saved as YAML")


class _PartCheck:
    def __init__(self, harness: Harness, choice: Choice[Any], footage: Footage, fit: bool) -> None:
        self._harness, self._choice, self._footage, self._fit = harness, choice, footage, fit
        self._part = self._build(seed=0)

    def run(self) -> None:
        self._seed_decides_the_weights()
        self._train_a_little()
        outputs = self._outputs(self._part, self._footage)
        require(
            all(v.isfinite().all() for v in outputs.values()), "gives values that aren't finite"
        )
        require_same(
            self._outputs(self._part, self._footage),
            outputs,
            "gives another result when run again. Draw from `random`, and keep what a "
            "stream needs in `initial_state`",
        )
        if isinstance(self._part, Condition):
            self._blind_to_the_target(outputs)
        self._independent_of_the_batch(outputs)
        self._independent_of_other_streams(outputs)
        self._survives_saving(outputs)
        self._learns()
        # A CPU that emulates bf16 takes ten times as long in any other layout.
        use_channels_last(self._part)
        with autocast("bf16", self._footage.pixels.device):
            halved = self._outputs(self._part, self._footage, CLIPS - 1)
        require(all(v.isfinite().all() for v in halved.values()), "is not finite in bf16")

    def _build(self, seed: int) -> Part:
        torch.manual_seed(seed)
        part: Part = self._harness.build(self._choice, replace(self._footage.setup, extractors={}))
        return part.to(self._footage.pixels.device).eval()

    @torch.no_grad()
    def _outputs(self, part: Part, footage: Footage, *chosen: int) -> Outputs:
        outputs = self._harness.run(part.eval(), footage.clips(chosen or range(CLIPS)))
        for name, values in outputs.items():
            require(len(values) == (len(chosen) or CLIPS), f"gives {name} for another batch size")
        return outputs

    def _seed_decides_the_weights(self) -> None:
        again = self._build(seed=0).state_dict()
        require_same(again, self._part.state_dict(), "starts from other weights with the same seed")

    @torch.no_grad()
    def _train_a_little(self) -> None:
        """Fit it, and move its weights, since a layer that starts at zero would hide any fault."""
        if self._fit:
            self._harness.fit(self._part, self._footage)
        for weight in self._trainable().values():
            weight.add_(torch.randn_like(weight), alpha=0.02)
        if self._trainable():
            self._harness.objective(self._part.train(), self._footage.clips())

    def _blind_to_the_target(self, outputs: Outputs) -> None:
        other = self._outputs(self._part, self._footage.with_another_future())
        require_same(
            _of_clip(other, 0),
            _of_clip(outputs, 0),
            "sees the target frame. One clip's target is the next one's history, so never mix a "
            "batch's rows",
        )

    @torch.no_grad()
    def _independent_of_the_batch(self, outputs: Outputs) -> None:
        """Give it the clips one at a time, as a live stream does."""
        history, state = self._footage.setup.history, StreamState()
        sequential = [p for p in parts_in(self._part) if isinstance(p, Signal) and p.is_sequential]
        buffer = self._footage.buffer(slice(history), state)
        for clip in range(CLIPS):
            newest = self._footage.buffer(slice(history + clip, history + clip + 1), state)
            buffer = FrameBuffer.join([buffer.tail(buffer.runs[0], history), newest])
            for signal in sequential:
                buffer.values(signal)
            require_same(
                self._harness.run(self._part.eval(), self._footage.clips_in(buffer, [clip], -clip)),
                _of_clip(outputs, clip),
                "gives another result for a clip alone than in a batch",
            )

    @torch.no_grad()
    def _independent_of_other_streams(self, outputs: Outputs) -> None:
        streams = replace(self._footage, pixels=self._footage.pixels.flip(0, -1)), self._footage
        buffer = FrameBuffer.join([own.buffer(slice(None), StreamState()) for own in streams])
        numbers = self._footage.clips().ends
        ends = np.concatenate([numbers, numbers + len(self._footage.pixels)])
        random = ScoringRandom(0, buffer.index(np.tile(numbers, 2)))
        both = self._harness.run(
            self._part.eval(), Clips(buffer, ends, self._footage.setup.history, random)
        )
        require_same(
            {name: values[CLIPS:] for name, values in both.items()},
            outputs,
            "gives another result for a stream alone than in a batch with another",
        )

    def _survives_saving(self, outputs: Outputs) -> None:
        opened = self._build(seed=1)
        saved = safetensors.torch.load(tensor_bytes(self._part.state_dict()))
        sizes = [{k: v.shape for k, v in state.items()} for state in (saved, opened.state_dict())]
        require(sizes[0] == sizes[1], "makes or resizes weights outside its constructor")
        opened.load_state_dict(saved)
        require_same(
            self._outputs(opened, self._footage),
            outputs,
            "gives another result once saved and loaded. Keep all state in parameters and buffers",
        )

    def _learns(self) -> None:
        if not (weights := self._trainable()):
            return
        objective = self._harness.objective(self._part.train(), self._footage.clips())
        if objective.requires_grad:
            objective.backward()
        for name, weight in weights.items():
            require(
                weight.grad is not None,
                f"has a weight, {name}, that gets no gradient. Use it outside `prepare`, or freeze "
                "it with requires_grad_(False)",
            )
            require(weight.grad is None or weight.grad.isfinite().all(), f"makes {name} NaN")

    def _trainable(self) -> dict[str, torch.nn.Parameter]:
        return {name: p for name, p in self._part.named_parameters() if p.requires_grad}


def _of_clip(outputs: Outputs, clip: int) -> Outputs:
    return {name: values[clip : clip + 1] for name, values in outputs.items()}
