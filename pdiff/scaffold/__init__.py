"""Starting a plugin package. `kinds/` holds a small working component of each kind."""

import keyword
import re
from importlib.util import find_spec
from pathlib import Path

from pdiff.core.registry import registry
from pdiff.errors import PluginError, suggest
from pdiff.files import write_text
from pdiff.scaffold import templates


def scaffold(name: str, kind: str, folder: Path) -> list[Path]:
    """Write the package into a new or empty folder, and give its files."""
    module, title = f"pdiff_{name.replace('-', '_')}", name.title().replace("-", "")
    if kind not in templates.RECIPES:
        raise PluginError(f"There is no template for '{kind}'. {suggest(kind, templates.RECIPES)}")
    if not re.fullmatch(r"[a-z][a-z0-9]*(-[a-z0-9]+)*", name) or keyword.iskeyword(title):
        raise PluginError(f"'{name}' won't do. Use lower-case words and hyphens, as in my-edges.")
    for entry in registry().by_kind().get(kind, []):
        if entry.component.name == name:
            raise PluginError(f"{entry.origin} has a {kind} '{name}' already. Choose another name.")
    if name == "vad" or (find_spec(module) and not Path(f"{module}.py").exists()):
        raise PluginError(f"The package pdiff-{name} exists already. Choose another name.")
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise PluginError(f"{folder} already exists and is not empty. Choose another --out.")

    source = (Path(__file__).parent / "kinds" / f"{kind}.py").read_text(encoding="utf-8")
    words = {"name": name, "kind": kind, "module": module, "title": title}
    files = {
        f"{module}.py": source.replace("Example", title).replace('"example"', f'"{name}"'),
        "recipe.yaml": templates.RECIPES[kind].substitute(words),
        "pyproject.toml": templates.PYPROJECT.substitute(words),
        "README.md": templates.README.substitute(words),
        f"tests/test_{module}.py": templates.TEST.substitute(words),
    }
    for file, text in files.items():
        write_text(folder / file, text)
    return [folder / file for file in files]
