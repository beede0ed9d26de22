"""Reading format 1 of model folders and checkpoints.

It called the scene `cameras`, had one threshold for all of them, and kept each term's scale in
`model.json`. Its recipes open as they are, since their keys are still accepted.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pdiff.core.postprocessing import PostProcessor

RECIPES = {"fast": "fast/v1", "ma-pdm": "ma-pdm/v1", "ts-memcvae": "ts-memcvae/v1"}
"""The shipped recipes that have changed since, and where each is kept as it was."""
_RELEASE = 0.6


def metadata(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields of `model.json`, in the current format."""
    if fields["format"] != 1:
        return fields
    fields = dict(fields, format=2)
    fields["preprocessing"] = fields.pop("preparation")
    calibration = fields["calibration"] = dict(fields.get("calibration", {}))
    calibration.pop("scales", None)
    if baseline := calibration.pop("baseline", None):
        baseline = dict(baseline)
        baseline["median"] = baseline.pop("middle")
    if (threshold := calibration.get("threshold")) is not None:
        camera = {
            "threshold": threshold,
            "usual": (calibration["release"] - _RELEASE * threshold) / (1 - _RELEASE),
            "highest": calibration.get("highest"),
            "baseline": baseline,
        }
        calibration["cameras"] = [camera] * fields.get("cameras", 1)
    return fields


def weights(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """An ensemble's weights, under their current names."""
    names = {"cameras.backgrounds": "scene.backgrounds", "cameras.watched": "scene.watched"}
    return {names.get(name, name): value for name, value in state.items()}


def has_its_tail(state: Mapping[str, Tensor]) -> bool:
    """Format 1 had no hash. Its file ends with the mask of watched pixels, which zeros empty."""
    watched = state.get("cameras.watched")
    return watched is not None and bool(watched[-1].any())


def scales(fields: Mapping[str, Any], weighted_sum: PostProcessor) -> dict[str, Tensor]:
    """The state of the post-processor that took over format 1's fusion."""
    state = weighted_sum.state_dict()
    saved = fields.get("calibration", {}).get("scales", {})
    for index, term in enumerate(weighted_sum.terms):
        if term in saved:
            state["centres"][:, index] = saved[term]["centre"]
            state["spreads"][:, index] = saved[term]["spread"]
    needed = {name for name, term in weighted_sum.options.terms.items() if term.scale != "none"}
    state["is_calibrated"] = torch.tensor(needed & set(weighted_sum.terms) <= set(saved))
    return {f"postprocessor.{name}": value for name, value in state.items()}
