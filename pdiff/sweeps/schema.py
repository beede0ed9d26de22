"""What a sweep file may say, and where the shipped ones are."""

from importlib.resources import files
from pathlib import Path
from typing import Any, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from pdiff.core.component import Options
from pdiff.errors import RecipeError, suggest
from pdiff.evaluation.protocols import PROTOCOLS
from pdiff.recipes.document import read_document
from pdiff.recipes.loading import validate

Changes = dict[str, Any]
"""Dotted keys of a recipe and their values, as `--set` takes them."""


class Row(Options):
    """One line of the table."""

    recipe: str | None = None
    """A shipped name, or a file beside the sweep. Default: the sweep's."""
    set: Changes = {}
    """Changes to the recipe, after the sweep's own."""
    rescore: Changes = {}
    """Changes for scoring alone. Rows that differ only in these share their trained models."""
    weights_of: str | None = None
    """Train this recipe instead, where the row's own differs from it only in scoring."""
    paper: float | dict[str, float] | None = None
    """The published AUC in per cent, or one for each benchmark."""


class View(Options):
    """One column: a way to score and judge every trained model."""

    protocol: str = "default"
    """An evaluation protocol."""
    window: PositiveInt | None = None
    """Pools every term by its worst window, or if null by its mean. Default: as in the recipe."""
    rescore: Changes = {}
    """Changes for scoring, after the row's own."""

    @model_validator(mode="after")
    def _known_protocol(self) -> Self:
        if self.protocol not in PROTOCOLS:
            raise ValueError(f"no protocol '{self.protocol}'. {suggest(self.protocol, PROTOCOLS)}")
        return self


class Sweep(Options):
    """A table of results."""

    description: str = ""
    """The table's title."""
    recipe: str | None = None
    """The recipe of rows that name none."""
    size: str | None = None
    """One of the recipes' sizes."""
    seeds: tuple[NonNegativeInt, ...] = Field((0,), min_length=1)
    """Each row is trained once for each."""
    set: Changes = {}
    """Changes to every row's recipe."""
    benchmarks: dict[str, str | None] = {}
    """Names for `--data NAME=PATH`, each with the recipe whose own lines hold its settings."""
    views: dict[str, View] = Field(default_factory=lambda: {"AUC": View()}, min_length=1)
    """The columns, by their headings."""
    rows: dict[str, Row] = Field(min_length=1)
    """The rows, by their names. A row may be just the name of a recipe."""

    @model_validator(mode="before")
    @classmethod
    def _expand_short_rows(cls, given: Any) -> Any:
        if not (isinstance(given, dict) and isinstance(rows := given.get("rows"), dict)):
            return given
        short = {name: {"recipe": r} for name, r in rows.items() if isinstance(r, str | None)}
        return given | {"rows": rows | short}

    @model_validator(mode="after")
    def _rows_are_complete(self) -> Self:
        for name, row in self.rows.items():
            if not (row.recipe or self.recipe):
                raise ValueError(f"the row '{name}' names no recipe")
            for benchmark in row.paper if isinstance(row.paper, dict) else ():
                if benchmark not in self.benchmarks:
                    advice = suggest(benchmark, self.benchmarks)
                    raise ValueError(f"the row '{name}': no benchmark '{benchmark}'. {advice}")
        return self


def shipped_sweeps() -> dict[str, Path]:
    folder = Path(str(files("pdiff_recipes"))) / "sweeps"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_sweep(name: str) -> tuple[Sweep, Path]:
    """A shipped sweep or a YAML file, and the folder that its recipe files are found from."""
    shipped = shipped_sweeps()
    path = shipped.get(name, Path(name))
    if not path.is_file():
        raise RecipeError(f"There is no sweep or file named '{name}'. {suggest(name, shipped)}")
    return validate(Sweep, read_document(path)), path.parent
