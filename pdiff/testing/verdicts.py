"""How a check says that a contract is broken."""

from collections.abc import Mapping

from torch import Tensor

from pdiff.errors import PluginError

Outputs = Mapping[str, Tensor]
"""What a part gave for some clips. The first axis of each tensor is the clip."""

_ROUNDING = 1e-3


class ContractError(PluginError, AssertionError):
    """A component breaks its contract. The message says how, and what usually causes it."""


class Breach(Exception):
    """The end of a sentence that starts with a component's name."""


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise Breach(otherwise)


def require_same(given: Outputs, expected: Outputs, otherwise: str) -> None:
    """Equal but for rounding, which goes by each tensor's largest value."""
    require(given.keys() == expected.keys(), f"{otherwise} ({[*given]} against {[*expected]})")
    for name, values in expected.items():
        require(given[name].shape == values.shape, f"{otherwise} ({name}: another shape)")
        if values.numel():
            gap = float((given[name].float() - values.float()).abs().max())
            allowed = _ROUNDING * float(values.float().abs().max()) + 1e-7
            require(gap <= allowed, f"{otherwise} ({name}: off by {gap:.2g})")
