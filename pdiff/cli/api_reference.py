"""The text of docs/api.md: every public name, read from its source.

The source is parsed and not introspected, so the page is the same under any version of a library.
"""

import ast
import inspect
import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import pdiff
import pdiff.testing

_OPENING = """\
# Python API

Every name in `pdiff` and `pdiff.testing`. Other modules are private. `make reference` writes this
page from the code, so change the docstrings and not the page."""
_SECTIONS = {
    "Training": ("training", "recipes", "exporting", "model", "console"),
    "Scoring": ("inference", "inspection", "scoring", "results", "accepting"),
    "Evaluation": ("evaluation", "labels"),
    "Footage": ("video",),
    "Live cameras": ("live",),
    "Writing plugins": ("core", "testing"),
    "Errors": ("errors",),
}
_OTHERS = "Other names"
_LONGEST_LINE = 100


def api_reference() -> str:
    sections: dict[str, dict[str, list[str]]] = {title: {} for title in [*_SECTIONS, _OTHERS]}
    for package in (pdiff, pdiff.testing):
        stub = Path(inspect.getfile(package))
        for module, name in sorted(
            _imports(stub.with_suffix(".pyi") if package is pdiff else stub)
        ):
            title = next((t for t, own in _SECTIONS.items() if module[0] in own), _OTHERS)
            file = Path(inspect.getfile(pdiff)).parent.joinpath(*module).with_suffix(".py")
            dotted = f"{package.__name__}.{name}"
            sections[title][dotted] = list(_describe(dotted, ast.parse(file.read_bytes())))
    blocks = [_OPENING]
    for title, entries in sections.items():
        if entries:
            links = (
                f"[`{n.removeprefix('pdiff.')}`](#{n.replace('.', '').lower()})" for n in entries
            )
            blocks += [f"## {title}", ", ".join(links)]
            blocks += [block for entry in entries.values() for block in entry]
    return "\n\n".join(blocks) + "\n"


def _imports(file: Path) -> Iterator[tuple[list[str], str]]:
    """Each name that a file imports, after its module's path within pdiff."""
    for node in ast.parse(file.read_bytes()).body:
        if isinstance(node, ast.ImportFrom):
            module = str(node.module).removeprefix("pdiff.").split(".")
            yield from ((module, alias.name) for alias in node.names)


def _describe(dotted: str, module: ast.Module) -> Iterator[str]:
    node, text = _definitions(module.body)[dotted.rpartition(".")[2]]
    yield f"### {dotted}"
    yield f"```python\n{_signature(node)}\n```"
    if text:
        yield text
    if isinstance(node, ast.ClassDef):
        lines = [
            f"- `{_signature(member, is_member=True)}`"
            + (f": {' '.join(own.split())}" if own else "")
            for name, (member, own) in _definitions(node.body).items()
            if _is_shown(name, member, own)
        ]
        if lines:
            yield "\n".join(lines)


def _is_shown(name: str, member: ast.stmt, text: str) -> bool:
    if name.startswith("_") or isinstance(member, ast.ClassDef):
        return False
    return bool(text) or not isinstance(member, ast.Assign)


def _definitions(body: list[ast.stmt]) -> dict[str, tuple[ast.stmt, str]]:
    """What a module or a class defines, each with its docstring."""
    found: dict[str, tuple[ast.stmt, str]] = {}
    for node, following in pairwise([*body, None]):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found[node.name] = node, ast.get_docstring(node) or ""
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            match following:
                case ast.Expr(value=ast.Constant(value=str(text))):
                    found[ast.unparse(target)] = node, inspect.cleandoc(text)
                case _:
                    found[ast.unparse(target)] = node, ""
    return found


def _signature(node: ast.stmt, *, is_member: bool = False) -> str:
    if isinstance(node, ast.ClassDef):
        bases = ", ".join(map(ast.unparse, node.bases))
        return f"class {node.name}({bases})" if bases else f"class {node.name}"
    if isinstance(node, ast.AnnAssign):
        return f"{ast.unparse(node.target)}: {_text(node.annotation)}"
    if not isinstance(node, ast.FunctionDef):
        return ast.unparse(node)
    marks = {ast.unparse(mark) for mark in node.decorator_list}
    returns = _text(node.returns)
    if marks & {"property", "cached_property"}:
        return f"{node.name}: {returns}"
    if is_member and "staticmethod" not in marks:
        del node.args.args[0]
    for argument in [*node.args.args, *node.args.kwonlyargs]:
        argument.annotation = ast.Name(_text(argument.annotation))
    kinds = sorted(marks & {"abstractmethod", "classmethod", "staticmethod"})
    prefix = "".join(f"@{kind} " for kind in kinds)
    text = f"{prefix}{node.name}({ast.unparse(node.args)}) -> {returns}"
    if is_member:
        return text
    # Lines break only between arguments.
    pieces = re.split(r"(?<=,) (?=\*|\w+:)", text)
    return "\n    ".join(pieces) if len(text) > _LONGEST_LINE else text


def _text(annotation: ast.expr | None) -> str:
    """A forward reference loses its quotes."""
    if isinstance(annotation, ast.Constant) and isinstance(annotation.value, str):
        return annotation.value
    return ast.unparse(annotation) if annotation else "Any"
