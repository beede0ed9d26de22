"""Conditional patch diffusion, composed from a recipe's parts."""

from collections.abc import Collection
from dataclasses import replace
from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional

import pdiff
from pdiff import Choice, choose


class _Uncut:
    """Stands in for a tiling, and leaves images as they are."""

    def split(self, images: Tensor) -> Tensor:
        return images

    merge = split


class _PatchRandom(pdiff.Random):
    """Each patch's noise is cut from its frame's, and any other draw is its clip's."""

    def __init__(
        self, random: pdiff.Random, corners: pdiff.Corners, tiling: pdiff.Tiling, frames: Tensor
    ) -> None:
        self._random, self._corners, self._tiling, self._frames = random, corners, tiling, frames

    def normal(self, *shape: int) -> Tensor:
        if shape[1:] == (self._tiling.size,) * 2:
            return self._tiling.split(self._random.normal(shape[0], *self._frames.shape[2:]))
        return self._random.normal(*shape)[self._corners.clip]


class PatchDiffusion(pdiff.Model):
    """Conditional diffusion on patches of a target. Its error is how far the estimate is off."""

    class Options(pdiff.Options):
        patch: PositiveInt = 64
        """The side of a patch, in frame pixels."""
        target: Choice[pdiff.Target] = choose("next-frame")
        """What is diffused."""
        conditions: pdiff.Named[Choice[pdiff.Condition]] = {}
        """The denoiser's conditions, by names of your choosing."""
        denoiser: Choice[pdiff.Denoiser] = choose("unet")
        """The network."""
        schedule: Choice[pdiff.Schedule] = choose("linear")
        """How noise is added."""
        sampler: Choice[pdiff.Sampler] = choose("ddim")
        """How an estimate is made."""
        train_cropper: Choice[pdiff.Cropper] = choose("random")
        """Where training patches are taken."""
        score_cropper: Choice[pdiff.Cropper] = choose("sliding-window")
        """Where patches are scored."""
        errors: pdiff.Named[Choice[pdiff.ErrorMap]] = {"error": choose("squared")}
        """The error maps, by the names that score terms use."""
        merge: Literal["steps", "errors"] = "steps"
        """Merge the patches into a frame at each of the sampler's steps (Eq. 13), or sample and
        compare each patch by itself and merge only the errors, which is quicker."""

    def __init__(self, options: Options, setup: pdiff.Setup) -> None:
        super().__init__(options, setup := replace(setup, patch=options.patch))
        if options.patch > min(setup.height, setup.width):
            frame = f"{setup.width}x{setup.height}"
            raise pdiff.RecipeError(f"a patch of {options.patch} is larger than the {frame} frame")
        self.target = options.target.build(setup)
        self.target.require_fit()
        self.size = self.target.patch_size()
        self.conditions = {name: c.build(setup) for name, c in options.conditions.items()}
        self.guides = nn.ModuleList(self.conditions.values())
        declarations = tuple(condition.declaration for condition in self.conditions.values())
        wiring = pdiff.Wiring(self.target.shape[0], (self.size, self.size), declarations)
        self.denoiser = options.denoiser.build(setup, wiring)
        self.schedule = options.schedule.build(setup)
        self.sampler = options.sampler.build(setup, self.schedule)
        self.train_cropper = options.train_cropper.build(setup)
        self.score_cropper = options.score_cropper.build(setup)
        if not self.train_cropper.suits_training:
            raise pdiff.RecipeError(f"train_cropper: '{self.train_cropper.name}' is for scoring")
        if not self.score_cropper.suits_scoring:
            raise pdiff.RecipeError(f"score_cropper: '{self.score_cropper.name}' is for training")
        self.error_maps = {name: error.build(setup) for name, error in options.errors.items()}
        self.comparisons = nn.ModuleList(self.error_maps.values())

    @property
    def maps(self) -> tuple[str, ...]:
        return (*self.options.errors, *(n for n, c in self.conditions.items() if c.has_error_map))

    def losses(self, clips: pdiff.Clips) -> dict[str, Tensor]:
        """Eq. 6 and 11."""
        observed, corners = self._observe(clips, self.train_cropper)
        clean = pdiff.crop(observed, corners, self.size)
        count, uneven = divmod(len(clean), len(clips))
        if uneven or not count:
            name = self.train_cropper.name
            raise pdiff.RecipeError(f"train_cropper: '{name}' must give every clip as many patches")
        level = self.schedule.draw(clips.random, count).flatten()
        noise = clips.random.normal(count, *clean.shape[1:]).flatten(0, 1)
        guidance = self._guide(clips, corners)
        output = self._denoise(self.schedule.noisy(clean, noise, level), level, guidance)
        added = {name: given.loss for name, given in guidance.items() if given.loss is not None}
        goal = self.schedule.goal(clean, noise, level)
        return {"diffusion": functional.mse_loss(output, goal), **added}

    def errors(self, clips: pdiff.Clips, wanted: Collection[str]) -> dict[str, Tensor]:
        return self._estimate(clips, wanted, is_shown=self.is_inspected)[2]

    def observed(self, clips: pdiff.Clips) -> Tensor:
        return self.target.observe(clips)

    def pictures(self, clips: pdiff.Clips) -> dict[str, Tensor]:
        observed, estimate, errors = self._estimate(clips, self.maps, is_shown=True)
        maps = {name: error[:, None] for name, error in errors.items()}
        return {"target": observed, "estimate": estimate, **maps}

    def _estimate(
        self, clips: pdiff.Clips, wanted: Collection[str], is_shown: bool
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """What was observed, the estimate if it `is_shown`, and the error maps."""
        observed, corners = self._observe(clips, self.score_cropper)
        reference = self.target.reference(clips, observed)
        if self.is_inspected:
            self.record("target", reference[0])
        if not len(corners.clip):
            return reference, reference, {n: torch.zeros_like(reference[:, 0]) for n in wanted}
        guidance = self._guide(clips, corners, wanted)
        tiling = pdiff.Tiling(corners, self.size, (len(clips), *self.target.shape[1:]))

        # Patches are cut and merged either round the denoiser, or round the sampler.
        inner: pdiff.Tiling | _Uncut = tiling
        outer: pdiff.Tiling | _Uncut = _Uncut()
        random = clips.random
        if self.options.merge == "errors":
            if reference.shape[2:] != observed.shape[2:]:
                raise pdiff.RecipeError(f"merge: '{self.target.name}' is compared as whole frames")
            inner, outer = outer, inner
            random = _PatchRandom(random, corners, tiling, observed)
        sampled = outer.split(observed)
        compared = sampled if reference is observed else outer.split(reference)

        steps: list[tuple[float, Tensor, Tensor]] = []

        def predict(noisy: Tensor, level: float) -> Tensor:
            """Eq. 12 and 13."""
            levels = noisy.new_full(corners.clip.shape, level)
            output = inner.merge(self._denoise(inner.split(noisy), levels, guidance))
            if self.is_inspected:
                clean = self.schedule.clean(noisy, output, levels[:1])
                steps.append((level, outer.merge(noisy.clone()), outer.merge(clean)))
            return output

        estimate = self.sampler.sample(predict, sampled, random)
        self.sampler.require_shape(estimate, sampled.shape)
        estimate = self.target.comparable(estimate)
        self.target.require_shape(estimate, compared.shape)
        maps = {}
        for name, compare in self.error_maps.items():
            if name in wanted:
                error = compare(estimate, compared)
                compare.require_shape(error, (len(compared), *compared.shape[2:]))
                error = outer.merge(error[:, None])[:, 0]
                maps[name] = self._where_covered(error, tiling) if inner is tiling else error
        if is_shown:
            estimate = outer.merge(estimate)
        if self.is_inspected:
            self._record_sampling(estimate, steps, corners, tiling)
        for name, given in guidance.items():
            if name in wanted and given.residual is not None:
                residual = functional.interpolate(given.residual.float(), self.size, mode="area")
                maps[name] = tiling.merge(residual).square().mean(1)
        return reference, estimate, maps

    def _where_covered(self, maps: Tensor, tiling: pdiff.Tiling) -> Tensor:
        """The maps may be on another grid than the target's."""
        if maps.shape[1:] == self.target.shape[1:]:
            return tiling.where_covered(maps)
        covered = tiling.where_covered(maps.new_ones(len(maps), *self.target.shape[1:]))
        return maps * functional.interpolate(covered[:, None], maps.shape[1:])[:, 0]

    def _record_sampling(
        self,
        estimate: Tensor,
        steps: list[tuple[float, Tensor, Tensor]],
        corners: pdiff.Corners,
        tiling: pdiff.Tiling,
    ) -> None:
        # Where there is no patch the denoiser has said nothing, so nothing is shown.
        unscored = self._where_covered(torch.ones_like(estimate[:, 0]), tiling) == 0
        self.record("estimate", estimate[0].masked_fill(unscored, torch.nan))
        self.record("corners", torch.stack(self._in_pixels(corners)[1:], dim=1))
        if steps:
            levels, noisy, clean = zip(*steps, strict=True)
            estimates = torch.cat([self.target.comparable(each) for each in clean])
            self.record("steps.level", torch.tensor(levels))
            self.record("steps.input", torch.cat(noisy))
            self.record("steps.estimate", estimates.masked_fill(unscored, torch.nan))

    def _observe(self, clips: pdiff.Clips, cropper: pdiff.Cropper) -> tuple[Tensor, pdiff.Corners]:
        observed = self.target.observe(clips)
        corners = cropper.corners(self.target.activity(observed), self.size, clips.random)
        for values in corners:
            cropper.require_shape(values, corners.clip.shape[:1])
        return observed, corners

    def _guide(
        self, clips: pdiff.Clips, corners: pdiff.Corners, scored: Collection[str] = ()
    ) -> dict[str, pdiff.Guidance]:
        if not self.conditions:
            return {}
        in_pixels = self._in_pixels(corners)
        return {
            name: condition.guide(clips, in_pixels, scored=name in scored)
            for name, condition in self.conditions.items()
        }

    def _in_pixels(self, corners: pdiff.Corners) -> pdiff.Corners:
        _, rows, columns = self.target.shape
        top = _scaled_up(corners.top, self.setup.height, rows)
        return pdiff.Corners(corners.clip, top, _scaled_up(corners.left, self.setup.width, columns))

    def _denoise(self, noisy: Tensor, level: Tensor, guidance: dict[str, pdiff.Guidance]) -> Tensor:
        output = self.denoiser(noisy, level, tuple(guidance.values()))
        self.denoiser.require_shape(output, noisy.shape)
        return output.float()


def _scaled_up(starts: Tensor, pixels: int, cells: int) -> Tensor:
    """Rounded up, so that a condition on the same grid finds the same cell again."""
    if pixels % cells:
        return (starts * pixels + cells - 1) // cells
    return starts * (pixels // cells)
