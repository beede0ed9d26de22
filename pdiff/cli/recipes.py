"""`pdiff recipes`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option, Typer

from pdiff.cli import options
from pdiff.errors import RecipeError

app = Typer(
    help="List, show, copy and validate recipes, or print their schema.", rich_markup_mode=None
)


@app.callback(invoke_without_command=True)
def _list_by_default(context: Context) -> None:
    if context.invoked_subcommand is None:
        list_recipes()


@app.command("list")
def list_recipes() -> None:
    """List the built-in recipes."""
    from pdiff.recipes import shipped_recipes
    from pdiff.recipes.document import read_document

    recipes = shipped_recipes()
    width = max(map(len, recipes))
    for name, path in recipes.items():
        print(f"{name:<{width}}  {read_document(path).value.get('description', '')}")


@app.command()
def show(
    recipe: options.RecipeName,
    sets: options.Sets = None,
    size: options.Size = None,
    plugins: options.Plugins = None,
) -> None:
    """Print a recipe with everything that it inherits, and every default."""
    from pdiff.recipes.load import load_recipe

    print(load_recipe(recipe, sets or (), size).to_yaml(), end="")


@app.command()
def copy(
    recipe: Annotated[str, Argument(help="A built-in recipe.")],
    file: Annotated[Path | None, Argument(help="The file to write. Default: RECIPE.yaml.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an existing file.")] = False,
) -> None:
    """Copy a built-in recipe to a file that you can edit."""
    from pdiff.files import write_text
    from pdiff.recipes import recipe_path

    source = recipe_path(recipe)
    file = file or Path()
    if file.is_dir():
        file = file / source.name
    if file.exists() and not overwrite:
        raise RecipeError(f"{file} already exists. Name another file, or add --overwrite.")
    write_text(file, source.read_text(encoding="utf-8"))
    print(file)


@app.command()
def validate(
    recipes: Annotated[list[str], Argument(metavar="RECIPE...", help="Names or YAML files.")],
    sets: options.Sets = None,
    size: options.Size = None,
    plugins: options.Plugins = None,
    quick: Annotated[
        bool, Option("--quick", help="Build the components, but don't run them or load weights.")
    ] = False,
) -> None:
    """Check that recipes are valid, and test each of their components."""
    from pdiff.model.ensemble import Ensemble, preprocessing_for
    from pdiff.recipes.load import load_recipe
    from pdiff.testing import check_recipe

    for name in recipes:
        recipe = load_recipe(name, sets or (), size)
        ensemble = Ensemble(recipe, preprocessing_for(recipe.footage))
        if not quick:
            check_recipe(recipe)
        print(f"{name} is valid: {ensemble.parameter_count():,} parameters")


@app.command()
def schema(plugins: options.Plugins = None) -> None:
    """Print a JSON schema for editors, with the options of every component on offer."""
    import json

    from pdiff.recipes.describe import recipe_schema

    print(json.dumps(recipe_schema(), indent=2))
