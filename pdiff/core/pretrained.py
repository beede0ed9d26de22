"""Holding networks that were trained elsewhere, and loading their weights."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from pdiff.errors import ModelError, RecipeError, suggest


class Frozen(nn.Module):
    """Holds a network whose weights and batch statistics training must not change.

    Call it as you would the network, which is its `network`.
    """

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, *arguments: Any, **options: Any) -> Any:
        return self.network(*arguments, **options)


def read_weights(
    owner: str, file: str | None, download: Callable[[], Mapping[str, Tensor]]
) -> Mapping[str, Tensor]:
    """The tensors in a local file if one is named, and otherwise the published ones.

    `owner` is the component's name, for errors. A PyTorch file is read without running any code.
    """
    from safetensors.torch import load_file

    path = Path(file).expanduser() if file else None
    if path and not path.is_file():
        raise ModelError(f"The weights of '{owner}', {path}, do not exist.")
    # Each hub and each file format fails with exceptions of its own.
    try:
        if path is None:
            return download()
        if path.suffix == ".safetensors":
            return load_file(path)
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:
        if path:
            raise ModelError(f"{path} is not a safetensors or PyTorch file of weights.") from error
        reason = str(error).partition("\n")[0]
        raise ModelError(
            f"The weights of '{owner}' could not be downloaded: {reason}. "
            "Name a local file in its option 'weights'."
        ) from error


def load_weights(network: nn.Module, weights: Mapping[str, Tensor], wanted: str) -> None:
    """Fill every tensor of the network. Spare weights, such as a classifier's, are left.

    `wanted` names the network, for the error if the weights are another's.
    """
    own = network.state_dict()
    for name, tensor in own.items():
        optional = name.endswith("num_batches_tracked") and name not in weights
        if not optional and getattr(weights.get(name), "shape", None) != tensor.shape:
            raise ModelError(
                f"The weights are not those of {wanted}: '{name}' is missing or of another shape."
            )
    network.load_state_dict({name: weights.get(name, tensor) for name, tensor in own.items()})


def require_backbone(name: str) -> None:
    """Refuse a name that timm doesn't have, and suggest the nearest."""
    import timm

    if not timm.is_model(name):
        advice = suggest(name, timm.list_models())
        advice = advice if advice.startswith("Did") else "See timm.list_models()."
        raise RecipeError(f"timm has no backbone '{name}'. {advice}")
