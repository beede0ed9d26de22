"""Starting from another model's weights: which of its parts fit the recipe, and which don't."""

from collections.abc import Callable, Mapping
from pathlib import Path

from torch import Tensor

from pdiff.core.signals import Part, named_parts, parts_within
from pdiff.errors import ModelError
from pdiff.model.checkpoint import load_any
from pdiff.model.ensemble import Ensemble
from pdiff.model.hub import is_on_hub

Taken = dict[Part, dict[str, Tensor]]
"""Weights for parts, under the names in each part's own `state_dict`."""
Start = Callable[[Ensemble], Taken]

_NAMES_SHOWN = 3


def own_weights(part: Part) -> dict[str, Tensor]:
    """Its parameters and buffers, without those of the parts inside it."""
    inner = tuple(f"{path}." for path in parts_within(part))
    state = part.state_dict(keep_vars=True)
    return {name: value for name, value in state.items() if not name.startswith(inner)}


def resuming(weights: Mapping[str, Tensor]) -> Start:
    """Every model's weights as a checkpoint has them, so that the first model is needed no more."""

    def take(ensemble: Ensemble) -> Taken:
        paths = {module: path for path, module in ensemble.named_modules()}
        return {
            part: {name: weights[f"{paths[part]}.{name}"] for name in own_weights(part)}
            for part in ensemble.named_parts().values()
        }

    return take


class InitialModel:
    """Parts are matched by their names in the recipe, and weights by their names and shapes.

    What is only measured from footage, such as a background or a scale, is measured again.
    """

    def __init__(self, model: str | Path) -> None:
        self._source, self.metadata = load_any(model)
        self._given = model
        self.name = str(model) if is_on_hub(model) else Path(model).resolve().name
        """With no path, since it is saved in the new model."""
        self.report = ""

    def take(self, ensemble: Ensemble) -> Taken:
        offered = self._offered(ensemble)
        taken: Taken = {}
        lines = []
        own_parts = ensemble.named_parts()
        for name, part in own_parts.items():
            if _holds_a_network(part):
                taken[part], outcome = _fitting(part, offered.get(name))
                lines.append(f"\n  {name}: {outcome}")
        used = {offered.get(name) for name in own_parts}
        for name, part in offered.items():
            if part not in used and _holds_a_network(part):
                used.add(part)
                lines.append(f"\n  {name}: not used, since the recipe has no such part")
        if not any(taken.values()):
            raise ModelError(f"No part of {self._given} fits the recipe.{''.join(lines)}")
        self.report = f"Starting from {self._given}:{''.join(lines)}"
        return taken

    def _offered(self, ensemble: Ensemble) -> dict[str, Part]:
        """The parts of a lone model serve another lone one, whatever each is called."""
        models = self._source.models
        if len(models) == len(ensemble.models) == 1:
            models = dict(zip(ensemble.models, models.values(), strict=True))
        return {
            n: p for title, model in models.items() for n, p in named_parts(model, title).items()
        }


def _holds_a_network(part: Part) -> bool:
    return not own_weights(part).keys().isdisjoint(dict(part.named_parameters()))


def _fitting(part: Part, source: Part | None) -> tuple[dict[str, Tensor], str]:
    """The weights that a part can take, and what to say of it."""
    if source is None:
        return {}, "starts from scratch, since that model has no such part"
    if (source.kind, source.name) != (part.kind, part.name):
        return {}, f"starts from scratch, since it is '{part.name}' and was '{source.name}'"
    own, offered = own_weights(part), own_weights(source)
    wanted = own
    is_frozen = any(not w.requires_grad for name, w in part.named_parameters() if name in own)
    if is_frozen and part.options.model_dump() != source.options.model_dump():
        # Other options may name another pretrained network, of the same shapes.
        wanted = {name: weight for name, weight in own.items() if weight.requires_grad}
        if not wanted:
            return {}, "starts from scratch, since it is frozen and its options differ"
    taken = {
        name: offered[name].detach()
        for name, weight in wanted.items()
        if name in offered and offered[name].shape == weight.shape
    }
    if not taken:
        return {}, "starts from scratch, since none of its weights has the same shape"
    if not (rest := [name for name in own if name not in taken]):
        return taken, "loaded"
    share = sum(w.numel() for w in taken.values()) / sum(w.numel() for w in own.values())
    more = f" and {len(rest) - _NAMES_SHOWN} more" if len(rest) > _NAMES_SHOWN else ""
    names = ", ".join(rest[:_NAMES_SHOWN])
    return (
        taken,
        f"{int(100 * share)}% loaded. These don't fit, and start from scratch: {names}{more}",
    )
