"""For each interface, how to build a part and run it on generated frames as the engine would."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pdiff.core import interfaces
from pdiff.core.clips import Clips, FrameBuffer, Run, ScoringRandom, StreamState
from pdiff.core.interfaces import Condition, Declaration, Guidance
from pdiff.core.ops import Corners, Places, leaves
from pdiff.core.postprocessing import Errors, NormalScores, PostProcessor
from pdiff.core.registry import Choice, registry
from pdiff.core.scene import Scene, Segment
from pdiff.core.signals import Extractor, Part, Setup, parts_in
from pdiff.errors import PluginError, RecipeError

Outputs = Mapping[str, Tensor]
"""What a part gave for some clips. The first axis of each tensor is the clip."""

_ROUNDING = 1e-3


class ContractError(PluginError, AssertionError):
    """A component breaks its contract. The message says how, and what usually causes it."""


class FailedCheck(Exception):
    """The end of a sentence that starts with a component's name."""


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise FailedCheck(otherwise)


def require_same(given: Outputs, expected: Outputs, otherwise: str) -> None:
    """Equal but for rounding, which goes by each tensor's largest value."""
    require(given.keys() == expected.keys(), f"{otherwise} ({[*given]} against {[*expected]})")
    for name, values in expected.items():
        require(given[name].shape == values.shape, f"{otherwise} ({name}: another shape)")
        if values.numel():
            gap = float((given[name].float() - values.float()).abs().max())
            allowed = _ROUNDING * float(values.float().abs().max()) + 1e-7
            require(gap <= allowed, f"{otherwise} ({name}: off by {gap:.2g})")


CLIPS = 3
_FPS = 10


@dataclass(frozen=True)
class Footage:
    """Enough frames for `CLIPS` clips that overlap, as they do in scoring."""

    setup: Setup
    pixels: Tensor
    background: Tensor

    @classmethod
    def shoot(cls, setup: Setup, device: torch.device) -> "Footage":
        """A textured square that crosses a textured scene, and lights up as it goes."""
        generator, size = torch.Generator().manual_seed(0), (setup.height, setup.width)
        coarse = torch.rand(2, setup.channels, 12, 12, generator=generator)
        scene, texture = functional.interpolate(coarse, size, mode="bilinear") * 150
        frames = scene.repeat(setup.history + CLIPS, 1, 1, 1)
        side = min(size) // 3
        for index, frame in enumerate(frames):
            left, light = 2 * index % (setup.width - side), 100 * index / len(frames)
            frame[:, side : 2 * side, left : left + side] = texture[:, :side, :side] + light
        frames += 4 * torch.rand(frames.shape, generator=generator)
        return cls(setup, frames.byte().to(device), scene.byte().to(device))

    def buffer(self, rows: slice, state: StreamState) -> FrameBuffer:
        setup = self.setup
        numbers = torch.arange(len(self.pixels), device=self.pixels.device)[rows]
        return FrameBuffer(
            pixels=self.pixels[rows],
            elapsed=1 + numbers % 2 / 4,
            cameras=numbers % setup.cameras,
            times=numbers.cpu().numpy() / _FPS,
            backgrounds=self.background.repeat(setup.cameras, 1, 1, 1),
            runs=[Run(range(len(numbers)), state)],
        )

    def clips(self, chosen: Sequence[int] = range(CLIPS)) -> Clips:
        return self.clips_in(self.buffer(slice(None), StreamState()), chosen)

    def clips_in(self, buffer: FrameBuffer, chosen: Sequence[int], first_row: int = 0) -> Clips:
        """`first_row` is where the footage's first frame would lie in the buffer."""
        numbers = self.setup.history + np.array(chosen)
        random = ScoringRandom(0, buffer.index(numbers))
        return Clips(buffer, numbers + first_row, self.setup.history, random)

    def with_another_future(self) -> "Footage":
        """The first clip keeps its history. Its target frame and all later ones change."""
        past, future = self.pixels.split([self.setup.history, CLIPS])
        return replace(self, pixels=torch.cat([past, 255 - future.flip(-1)]))


_FEATURES = 16


class Harness(ABC):
    """`run` checks what is particular to an interface. What all share is checked on its outputs."""

    def __init__(self, context: Any = None) -> None:
        self.context = context
        """In a recipe: a denoiser's wiring, a sampler's schedule, or the maps that are on offer."""

    def build(self, choice: Choice[Any], setup: Setup) -> Any:
        return choice.build(setup)

    def fit(self, part: Any, footage: Footage) -> None:
        for inner in parts_in(part):
            inner.fit([footage.clips(), footage.clips([1])])

    @abstractmethod
    def run(self, part: Any, clips: Clips) -> Outputs: ...

    def objective(self, part: Any, clips: Clips) -> Tensor:
        """A number that every trainable weight should have a say in."""
        return _total(self.run(part, clips))


class ConditionHarness(Harness):
    def run(self, part: Condition, clips: Clips) -> Outputs:
        guidance = self._guide(part, clips)
        require(
            (guidance.residual is not None) == part.has_error_map,
            "must give a residual, when scored, if and only if it sets has_error_map",
        )
        require(guidance.channels is None or guidance.channels.ndim == 4, "gives flat channels")
        require(
            guidance.embedding is None or guidance.embedding.ndim == 2, "gives no (N, D) vector"
        )
        return _tensors(guidance._replace(loss=None))

    def objective(self, part: Condition, clips: Clips) -> Tensor:
        guidance = self._guide(part, clips)
        _require_mean(guidance.loss)
        return _total(_tensors(guidance))

    def _guide(self, part: Condition, clips: Clips) -> Guidance:
        _, top, left = _places(part.setup, clips)
        corners = Corners(torch.arange(len(clips), device=top.device), top, left)
        return part.guide(clips, corners if part.setup.patch else None, scored=True)


class TargetHarness(Harness):
    def run(self, part: interfaces.Target, clips: Clips) -> Outputs:
        observed = part.observe(clips)
        part.require_shape(observed, (len(clips), *part.shape))
        part.require_fit()
        activity = part.activity(observed)
        part.require_shape(activity, (len(clips), *part.shape[1:]))
        compared, reference = part.comparable(observed), part.reference(clips, observed)
        part.require_shape(compared, reference.shape)
        return {"observed": observed, "activity": activity, "compared": compared}


class MemoryHarness(Harness):
    def build(self, choice: Choice[Any], setup: Setup) -> Any:
        return choice.build(setup, _FEATURES)

    def run(self, part: interfaces.Memory, clips: Clips) -> Outputs:
        return _tensors(self._recall(part, clips)._replace(loss=None))

    def objective(self, part: interfaces.Memory, clips: Clips) -> Tensor:
        return _total(_tensors(self._recall(part, clips)))

    def _recall(self, part: interfaces.Memory, clips: Clips) -> interfaces.Recall:
        features = clips.random.normal(_FEATURES, 4, 6)
        recall: interfaces.Recall = _leaving_inputs(part, features, _places(part.setup, clips))
        part.require_shape(recall.features, (len(clips), part.out_channels, 4, 6))
        if recall.distance is not None:
            part.require_shape(recall.distance, (len(clips), 4, 6))
        _require_mean(recall.loss)
        return recall


class DenoiserHarness(Harness):
    def build(self, choice: Choice[Any], setup: Setup) -> Any:
        wiring = self.context or interfaces.Wiring(setup.channels, (setup.patch, setup.patch), ())
        conditions = (Declaration(channels=5), Declaration(skips=((6, 8, 8),), embedding=7))
        return choice.build(setup, replace(wiring, declarations=conditions))

    def run(self, part: interfaces.Denoiser, clips: Clips) -> Outputs:
        draw, size = clips.random.normal, part.wiring.size
        noisy, level = draw(part.wiring.channels, *size), clips.random.uniform(1)[:, 0] * 10
        guidance = (Guidance(draw(5, *size)), Guidance(skips=(draw(6, 8, 8),), embedding=draw(7)))
        output = _leaving_inputs(part, noisy, level, guidance)
        part.require_shape(output, noisy.shape)
        return {"output": output}


class ScheduleHarness(Harness):
    def run(self, part: interfaces.Schedule, clips: Clips) -> Outputs:
        levels = part.draw(clips.random, 5)
        part.require_shape(levels, (len(clips), 5))
        shares = part.signal_share(levels.flatten())
        require(((shares >= 0) & (shares <= 1)).all(), "gives a signal share outside [0, 1]")
        share = part.signal_share(levels.new_tensor([part.level_at(0.5)]))
        sigma = float((1 / share - 1).sqrt())
        # One that never keeps any signal, for a plain predictor, has no levels to choose among.
        require(
            abs(sigma - 0.5) < 0.05 or not shares.any(), f"has a σ of {sigma:.2g} at level_at(0.5)"
        )
        clean, noise, level = (
            clips.random.normal(2, 4, 4),
            clips.random.normal(2, 4, 4),
            levels[:, 0],
        )
        noisy = part.noisy(clean, noise, level)
        rebuilt = part.clean(noisy, part.goal(clean, noise, level), level)
        require(rebuilt.allclose(clean, atol=1e-2), "has a clean() that doesn't undo its goal()")
        return {"levels": levels, "noisy": noisy}


class SamplerHarness(Harness):
    def build(self, choice: Choice[Any], setup: Setup) -> Any:
        """With the first installed schedule that the sampler accepts."""
        if self.context:
            return choice.build(setup, self.context.build(setup))
        refusal = RecipeError("no schedule is installed")
        for schedule in registry().all(interfaces.Schedule):
            try:
                return choice.build(setup, schedule(schedule.Options(), setup))
            except RecipeError as error:
                refusal = error
        raise refusal

    def run(self, part: interfaces.Sampler, clips: Clips) -> Outputs:
        observed = clips.frames()[:, -1]

        def predict(noisy: Tensor, level: float) -> Tensor:
            part.require_shape(noisy, observed.shape)
            return 0.5 * noisy.tanh()

        estimate = _leaving_inputs(part.sample, predict, observed, clips.random)
        part.require_shape(estimate, observed.shape)
        return {"estimate": estimate}


class CropperHarness(Harness):
    def run(self, part: interfaces.Cropper, clips: Clips) -> Outputs:
        activity, size = clips.frames()[:, -1].square().mean(1), part.setup.patch
        clip, top, left = corners = _leaving_inputs(part.corners, activity, size, clips.random)
        for values in corners:
            require(values.dtype == torch.long, "must give corners as torch.long")
            part.require_shape(values, (len(clip),))
        ends = (len(clips), part.setup.height - size + 1, part.setup.width - size + 1)
        inside = all(((v >= 0) & (v < end)).all() for v, end in zip(corners, ends, strict=True))
        require(inside, "gives a patch that lies outside the frames")
        require((clip.diff() >= 0).all(), "must give corners in order of clip")
        counts = clip.new_zeros(ends).index_put((clip, top, left), clip.new_ones(()), True)
        suits_training = len(counts.sum((1, 2)).unique()) == 1
        require(
            suits_training or counts.max() <= 1,
            "suits neither training (the same number for each clip) nor scoring (no corner twice)",
        )
        return {"corners": counts}


class ErrorMapHarness(Harness):
    def run(self, part: interfaces.ErrorMap, clips: Clips) -> Outputs:
        estimate, observed = ((clips.frames(slice(-2, None)) + 1) / 2).unbind(1)
        error = _leaving_inputs(part, estimate, observed)
        part.require_shape(error, observed[:, 0].shape)
        require(not (error < 0).any(), "gives a negative error")
        return {"error": error}


class ModelHarness(Harness):
    def build(self, choice: Choice[Any], setup: Setup) -> Any:
        return choice.build(replace(setup, patch=0))

    def run(self, part: interfaces.Model, clips: Clips) -> Outputs:
        require(part.maps, "offers no error map")
        maps = part.errors(clips, part.maps)
        for name in part.maps:
            require(name in maps, f"offers the map '{name}', and doesn't give it")
            require(maps[name].ndim in (1, 3), f"must give '{name}' as (B, h, w) or (B,)")
        return maps

    def objective(self, part: interfaces.Model, clips: Clips) -> Tensor:
        losses = part.losses(clips)
        require(losses, "has weights to train, and no loss")
        for loss in losses.values():
            _require_mean(loss)
        return torch.stack([*losses.values()]).sum()


class ExtractorHarness(Harness):
    def run(self, part: Extractor, clips: Clips) -> Outputs:
        return {"features": clips.latest(part)[:, 0]}


class SceneHarness(Harness):
    def fit(self, part: Scene, footage: Footage) -> None:
        def segment(camera: int) -> Segment:
            pixels = footage.pixels.roll(16 * camera, dims=3).cpu()
            return Segment(np.arange(len(pixels)) / _FPS, lambda rows: pixels[list(rows)])

        cameras = part.group([segment(0), segment(1)])
        require(len(cameras) == 2 and min(cameras) == 0, "must number segments' cameras from 0")
        for camera in range(part.setup.cameras):
            part.estimate(camera, [segment(camera)])

    def run(self, part: Scene, clips: Clips) -> Outputs:
        frames, cameras = [], []
        shifts: list[tuple[float, float]] = []
        for rows, state in _streams(part, clips):
            pixels = clips.buffer.take(clips.buffer.pixels, clips.ends[rows])
            views = _leaving_inputs(part.locate, pixels, clips.times[rows].tolist(), state)
            part.require_shape(views.pixels, pixels.shape)
            require(views.pixels.dtype == torch.uint8, "must give frames as bytes")
            for given in (views.cameras, views.shifts, views.unknown):
                require(given is None or len(given) == len(pixels), "must give a view a frame")
            known = range(part.setup.cameras)
            require(all(c in known for c in views.cameras), "gives a camera that doesn't exist")
            frames.append(views.pixels)
            cameras += views.cameras
            shifts += views.shifts or [(0, 0)] * len(pixels)
        return {
            "frames": torch.cat(frames),
            "cameras": torch.tensor(cameras),
            "shifts": torch.tensor(shifts),
            "backgrounds": part.backgrounds[cameras],
        }


class PostProcessorHarness(Harness):
    def build(self, choice: Choice[Any], setup: Setup) -> Any:
        return choice.build(replace(setup, patch=0), self.context or {"main": ("error",)})

    def fit(self, part: PostProcessor, footage: Footage) -> None:
        errors = self._errors(part, footage.clips())
        part.calibrate([part.pool(errors, None)])
        usual, threshold = part.levels(NormalScores(1.0, [3.0, 2.0], 10.0), 0.2)
        require(usual < threshold, "gives a threshold that is not above the usual score")
        inverted = errors.with_values({name: 1 - error for name, error in errors.maps.items()})
        self._check_masking(part, errors, inverted)
        self._check_fusion(part, errors, inverted)

    def run(self, part: PostProcessor, clips: Clips) -> Outputs:
        pooled = part.pool(self._errors(part, clips), None)
        scaled = Errors.cat([part.scale(pooled[rows], s) for rows, s in _streams(part, clips)])
        return _tensors((scaled.maps, scaled.scalars))

    def _errors(self, part: PostProcessor, clips: Clips) -> Errors:
        error = clips.frames(slice(-2, None)).diff(dim=1)[:, 0].square().mean(1)
        elapsed = error.new_ones(len(clips), clips.history)
        return Errors(dict.fromkeys(part.wanted, error), {}, clips.cameras, clips.times, elapsed)

    def _check_masking(self, part: PostProcessor, errors: Errors, others: Errors) -> None:
        nowhere = torch.zeros(1, 1, part.setup.height, part.setup.width).to(errors.cameras.device)
        first, second = part.pool(errors, nowhere), part.pool(others, nowhere)
        require_same(
            _tensors((first.maps, first.scalars)),
            _tensors((second.maps, second.scalars)),
            "counts pixels that are not `watched`",
        )

    def _check_fusion(self, part: PostProcessor, errors: Errors, others: Errors) -> None:
        within_reach = [errors[i % CLIPS : i % CLIPS + 1] for i in range(2 * part.lookahead + 1)]
        results = []
        for beyond in (errors, others):
            run = Errors.cat([*within_reach, beyond])
            run = replace(run, times=np.arange(len(run)) / _FPS)
            fused = part.fuse(part.scale(part.pool(run, None), part.initial_state()))
            part.require_shape(fused.terms, (len(run), len(part.terms)))
            part.require_shape(fused.anomaly_map, (len(run), *fused.anomaly_map.shape[-2:]))
            require(fused.terms.isfinite().all(), "gives a score that isn't finite")
            require((fused.anomaly_map >= 0).all(), "gives a negative anomaly map")
            results.append({name: v[part.lookahead] for name, v in _tensors(fused).items()})
        require_same(results[0], results[1], "looks further ahead than its `lookahead`")


HARNESSES: dict[type[Part], type[Harness]] = {
    Extractor: ExtractorHarness,
    Scene: SceneHarness,
    PostProcessor: PostProcessorHarness,
    Condition: ConditionHarness,
    interfaces.Target: TargetHarness,
    interfaces.Memory: MemoryHarness,
    interfaces.Denoiser: DenoiserHarness,
    interfaces.Schedule: ScheduleHarness,
    interfaces.Sampler: SamplerHarness,
    interfaces.Cropper: CropperHarness,
    interfaces.ErrorMap: ErrorMapHarness,
    interfaces.Model: ModelHarness,
}


def _streams(part: Part, clips: Clips) -> Iterator[tuple[slice, Any]]:
    """The clips of each stream in a batch, with a part's state for it."""
    for run in clips.buffer.runs:
        start, stop = np.searchsorted(clips.ends, [run.rows.start, run.rows.stop])
        if stop > start:
            yield slice(start, stop), run.state.of(part)


def _places(setup: Setup, clips: Clips) -> Places:
    room = (side - setup.patch if setup.patch else 0 for side in (setup.height, setup.width))
    top, left = (clips.random.integers(pixels + 1, 1)[:, 0] for pixels in room)
    return Places(clips.cameras, top, left)


def _tensors(values: tuple[Any, ...]) -> Outputs:
    return {name: value for name, value in leaves(values).items() if isinstance(value, Tensor)}


def _total(outputs: Outputs) -> Tensor:
    return sum((values.float().sin().mean() for values in outputs.values()), torch.zeros(()))


def _require_mean(loss: Tensor | None) -> None:
    require(loss is None or loss.ndim == 0, "must give each loss as one number")


def _leaving_inputs(function: Any, *arguments: Any) -> Any:
    """Call a function that may not change its arguments, since other parts read them too."""
    before = {name: values.clone() for name, values in _tensors(arguments).items()}
    result = function(*arguments)
    kept = all(values.equal(before[name]) for name, values in _tensors(arguments).items())
    require(kept, "changes its input in place")
    return result
