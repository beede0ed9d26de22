"""Conditional patch diffusion, composed from a recipe's parts."""

from collections.abc import Collection
from dataclasses import replace

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional

import pdiff
from pdiff import Choice, choose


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
        return self._estimate(clips, wanted)[2]

    def observed(self, clips: pdiff.Clips) -> Tensor:
        return self.target.observe(clips)

    def pictures(self, clips: pdiff.Clips) -> dict[str, Tensor]:
        observed, estimate, errors = self._estimate(clips, self.maps)
        maps = {name: error[:, None] for name, error in errors.items()}
        return {"target": observed, "estimate": estimate, **maps}

    def _estimate(
        self, clips: pdiff.Clips, wanted: Collection[str]
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        observed, corners = self._observe(clips, self.score_cropper)
        reference = self.target.reference(clips, observed)
        self.record("target", reference[0])
        if not len(corners.clip):
            return reference, reference, {n: torch.zeros_like(reference[:, 0]) for n in wanted}
        guidance = self._guide(clips, corners, wanted)
        shape = (len(clips), *self.target.shape[1:])
        tiling = pdiff.Tiling(corners, self.size, shape)

        steps: list[tuple[float, Tensor, Tensor]] = []

        def predict(noisy: Tensor, level: float) -> Tensor:
            """Eq. 12 and 13."""
            levels = noisy.new_full((len(corners.clip),), level)
            output = tiling.merge(self._denoise(tiling.split(noisy), levels, guidance))
            if self.is_inspected:
                steps.append((level, noisy.clone(), self.schedule.clean(noisy, output, levels[:1])))
            return output

        estimate = self.sampler.sample(predict, observed, clips.random)
        self.sampler.require_shape(estimate, observed.shape)
        estimate = self.target.comparable(estimate)
        self.target.require_shape(estimate, reference.shape)
        if self.is_inspected:
            self._record_sampling(estimate, steps, corners, tiling)
        maps = {}
        for name, compare in self.error_maps.items():
            if name in wanted:
                compare.require_shape(error := compare(estimate, reference), reference[:, 0].shape)
                maps[name] = self._where_covered(error, tiling)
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
        in_pixels = self._in_pixels(corners)
        return {
            name: condition.guide(clips, in_pixels, scored=name in scored)
            for name, condition in self.conditions.items()
        }

    def _in_pixels(self, corners: pdiff.Corners) -> pdiff.Corners:
        # Rounded up, so that a condition on the same grid finds the same cell again.
        _, rows, columns = self.target.shape
        top = (corners.top * self.setup.height + rows - 1) // rows
        left = (corners.left * self.setup.width + columns - 1) // columns
        return pdiff.Corners(corners.clip, top, left)

    def _denoise(self, noisy: Tensor, level: Tensor, guidance: dict[str, pdiff.Guidance]) -> Tensor:
        output = self.denoiser(noisy, level, tuple(guidance.values()))
        self.denoiser.require_shape(output, noisy.shape)
        return output.float()
