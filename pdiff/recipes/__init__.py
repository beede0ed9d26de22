"""Recipes: YAML that composes components. This module finds their files, with no slow import."""

from importlib.resources import files
from pathlib import Path

from pdiff.errors import RecipeError, suggest


def shipped_recipes() -> dict[str, Path]:
    """The recipes that come with pdiff, by name."""
    root = Path(str(files("pdiff_recipes")))
    paths = (path for path in root.rglob("*.yaml") if path.parent != root / "sweeps")
    recipes = {path.relative_to(root).with_suffix("").as_posix(): path for path in paths}
    return dict(sorted(recipes.items()))


def recipe_path(name: str | Path, folder: Path = Path()) -> Path:
    """A shipped recipe's file, or else the YAML file at that path from `folder`."""
    shipped = shipped_recipes()
    if isinstance(name, str) and name in shipped:
        return shipped[name]
    if (folder / name).is_file():
        return folder / name
    if Path(name).suffix.lower() in (".yaml", ".yml"):
        raise RecipeError(f"The recipe file {folder / name} does not exist.")
    raise RecipeError(f"There is no recipe or file named '{name}'. {suggest(str(name), shipped)}")
