"""Imports run one way, in the order that docs/architecture.md gives."""

import ast
import re
from pathlib import Path

import pdiff

ROOT = Path(pdiff.__file__).parent


def documented_order():
    page = (Path(__file__).parents[2] / "docs/architecture.md").read_text(encoding="utf-8")
    table = page.partition("from the foundations up")[2].partition("\n## ")[0]
    return re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| (.*?) \|", table, re.MULTILINE)))


def imported_at_run_time(node):
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("pdiff."):
        yield node.module.split(".")[1]
    for child in ast.iter_child_nodes(node):
        yield from imported_at_run_time(child)


def test_each_package_imports_only_those_beneath_it():
    order, upward = documented_order(), []
    for path in ROOT.rglob("*.py"):
        own = Path(path.relative_to(ROOT).parts[0]).stem
        if not own.startswith("__"):
            used = set(imported_at_run_time(ast.parse(path.read_bytes())))
            upward += [(path.name, name) for name in used - {*order[: order.index(own) + 1]}]
    assert upward == []
