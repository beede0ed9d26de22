"""Checks a component against its interface's contract: `pdiff.testing.check(MyCondition)`."""

from pdiff.testing.checks import check
from pdiff.testing.harness import ContractError
from pdiff.testing.recipes import check_recipe

__all__ = ["ContractError", "check", "check_recipe"]
