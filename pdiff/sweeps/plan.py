"""What a sweep file may say, and the models to train and the scores to take for it.

Each folder is named by a hash of all that decides its contents. So a restart finds what is done,
equal rows share their work, and a changed setting can never be shown an old result.
"""

import ast
import hashlib
import inspect
import json
import os
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.resources import files
from pathlib import Path
from typing import Any, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from pdiff.core.component import Options
from pdiff.core.registry import DISTRIBUTION, registry
from pdiff.errors import PdiffError, RecipeError, suggest
from pdiff.evaluation.protocols import PROTOCOLS
from pdiff.evaluation.truth import GroundTruth
from pdiff.model.ensemble import Ensemble, preprocessing_for, side_fingerprints
from pdiff.recipes import recipe_path
from pdiff.recipes.document import Document, Overrides, apply_overrides, read_document
from pdiff.recipes.load import load_recipe, validate
from pdiff.recipes.schema import Recipe
from pdiff.video.datasets import find_videos
from pdiff.video.listing import absolute
from pdiff.video.source import Video

Changes = dict[str, Any]
"""Dotted keys of a recipe and their values, as `--set` takes them."""

_SCENE_LABELS = "labels.csv"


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
    scenes: bool = False
    """Take `--data` as folders of scenes, and give each row a table with a line for each scene."""
    views: dict[str, View] = Field(default_factory=lambda: {"AUC": View()}, min_length=1)
    """The columns, by their headings."""
    rows: dict[str, Row] = Field(min_length=1)
    """The rows, by their names. A row may be just the name of a recipe."""

    @model_validator(mode="before")
    @classmethod
    def _expand_short_rows(cls, given: Any) -> Any:
        if not (isinstance(given, dict) and isinstance(given.get("rows"), dict)):
            return given
        rows = {
            name: {"recipe": row} if isinstance(row, str | None) else row
            for name, row in given["rows"].items()
        }
        return given | {"rows": rows}

    @model_validator(mode="after")
    def _rows_are_complete(self) -> Self:
        for name, row in self.rows.items():
            if not (row.recipe or self.recipe):
                raise ValueError(f"the row '{name}' names no recipe")
            if not isinstance(row.paper, dict):
                continue
            for benchmark in row.paper:
                if benchmark not in self.benchmarks:
                    advice = suggest(benchmark, self.benchmarks)
                    raise ValueError(f"the row '{name}': no benchmark '{benchmark}'. {advice}")
        return self

    def changed(self, recipes: Sequence[str], size: str | None, seeds: Sequence[int]) -> Self:
        """With what the command line replaces. Each of `recipes` becomes a row."""
        # A file is found from the current folder, and not from the sweep's.
        rows = {name: Row(recipe=str(recipe_path(name).absolute())) for name in recipes}
        changes = {
            "rows": rows or self.rows,
            "size": size or self.size,
            "seeds": tuple(dict.fromkeys(seeds or self.seeds)),
        }
        return self.model_copy(update=changes)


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


@dataclass(frozen=True)
class Benchmark:
    """Footage to train on, and labelled footage to test on."""

    name: str
    train: Path
    test: Path
    labels: Path | None
    fps: float | None
    is_scene: bool = False
    """A scene may have no incident, and is then judged by its false alarms alone."""

    @cached_property
    def truth(self) -> GroundTruth:
        truth = GroundTruth(self.labels, self.test, fps=self.fps, allow_one_class=self.is_scene)
        truth.fit_footage()
        return truth

    @cached_property
    def train_videos(self) -> list[Video]:
        return find_videos(self.train, split="train", fps=self.fps)

    @cached_property
    def train_key(self) -> str:
        return _key([video.fingerprint() for video in self.train_videos], self.fps)

    @cached_property
    def test_key(self) -> str:
        return _key({video.name: video.fingerprint() for video in self.truth.videos})


@dataclass(frozen=True)
class Cell:
    """One row, under one view, with one seed, on one benchmark."""

    benchmark: Benchmark
    row: str
    view: str
    seed: int
    trained: Recipe
    scored: Recipe
    folder: Path
    """Holds the model, and a folder for each way that it is scored."""

    @cached_property
    def results(self) -> Path:
        benchmark = self.benchmark
        key = _work_key(self.scored, benchmark.test_key, benchmark.truth.videos)
        return self.folder / f"scores-{key}"


def benchmarks_for(
    sweep: Sweep, data: Sequence[str], test: Path | None, labels: Path | None, fps: float | None
) -> list[Benchmark]:
    """Each of `data` is NAME=PATH, or where the sweep has at most one benchmark, a path."""
    if sweep.scenes:
        if test or labels:
            raise PdiffError("Each scene holds its own test footage and labels. Give only --data.")
        return find_scenes([Path(given).expanduser() for given in data], fps)
    if len(data) > 1 and (test or labels):
        raise PdiffError("--test and --labels go with one --data. Give several as benchmark roots.")
    found: dict[str, Benchmark] = {}
    for given in data:
        name, equals, path = given.partition("=")
        if not equals or Path(given).exists():
            if len(sweep.benchmarks) > 1:
                raise PdiffError(
                    f"Say which benchmark {given} is, with --data NAME={given}. "
                    f"The names are: {', '.join(sweep.benchmarks)}."
                )
            name = next(iter(sweep.benchmarks), Path(given).resolve().name)
            path = given
        elif sweep.benchmarks and name not in sweep.benchmarks:
            raise PdiffError(f"There is no benchmark '{name}'. {suggest(name, sweep.benchmarks)}")
        if name in found:
            raise PdiffError(f"Two of --data are called '{name}'. Name them, as NAME=PATH.")
        root = Path(path).expanduser()
        found[name] = Benchmark(name, root, test or root, labels, fps)
        _require_apart(found[name])
    return list(found.values())


def find_scenes(roots: Sequence[Path], fps: float | None) -> list[Benchmark]:
    """Every folder at or below the roots that holds `train/`, `test/` and `labels.csv`."""
    folders: dict[Path, Path] = {}
    for root in roots:
        if not root.is_dir():
            raise PdiffError(f"{root} is not a folder.")
        found = list(_scene_folders(absolute(root), set()))
        if not found:
            raise PdiffError(
                f"{root} holds no scene: a folder with train/, test/ and {_SCENE_LABELS}."
            )
        for folder in found:
            folders.setdefault(folder.resolve(), folder)

    uses = Counter(folder.name for folder in folders.values())
    common = os.path.commonpath(list(folders.values()))
    scenes = []
    for folder in folders.values():
        name = folder.name if uses[folder.name] == 1 else folder.relative_to(common).as_posix()
        labels = folder / _SCENE_LABELS
        scene = Benchmark(name, folder / "train", folder / "test", labels, fps, is_scene=True)
        _require_apart(scene)
        scenes.append(scene)
    return scenes


def _scene_folders(folder: Path, visited: set[Path]) -> Iterator[Path]:
    """Links are followed, so that a folder of them can choose some scenes."""
    if folder.resolve() in visited:
        return
    visited.add(folder.resolve())
    if (folder / "train").is_dir() and (folder / "test").is_dir():
        if not (folder / _SCENE_LABELS).is_file():
            raise PdiffError(
                f"The scene {folder} has no {_SCENE_LABELS}. If nothing happens in it, write just "
                "the header: video,first_frame,last_frame."
            )
        yield folder
        return
    for child in sorted(folder.iterdir()):
        if child.is_dir() and not child.name.startswith("."):
            yield from _scene_folders(child, visited)


def plan(
    sweep: Sweep, home: Path, benchmarks: Sequence[Benchmark], out: Path, overrides: Overrides
) -> Iterator[Cell]:
    """Every cell. A row that is malformed is refused here, before any work starts."""
    for benchmark in benchmarks:
        settings = _own_lines(sweep.benchmarks.get(benchmark.name), home)
        for name, row in sweep.rows.items():
            changes = (settings, sweep.set, row.set, overrides)
            try:
                own_path = recipe_path(str(row.recipe or sweep.recipe), home)
                trained_path = recipe_path(row.weights_of, home) if row.weights_of else own_path
                own = _changed(load_recipe(own_path, size=sweep.size), *changes)
                trained = _changed(load_recipe(trained_path, size=sweep.size), *changes)
                views = {title: _scored(own, row, view) for title, view in sweep.views.items()}
                for scored in views.values():
                    _require_same_training(trained, scored)
            except RecipeError as error:
                raise RecipeError(f"The row '{name}': {error}") from error
            key = _work_key(trained, benchmark.train_key, benchmark.train_videos)
            slug = re.sub(r"\W+", "-", f"{benchmark.name} {trained_path.stem}")
            for seed in dict.fromkeys(sweep.seeds):
                folder = out / f"{slug}-{key}-seed{seed}"
                for title, scored in views.items():
                    yield Cell(benchmark, name, title, seed, trained, scored, folder)


def _require_same_training(trained: Recipe, scored: Recipe) -> None:
    if scored.footage != trained.footage or scored.train != trained.train:
        raise RecipeError("footage and train can't differ between training and scoring.")


def _require_apart(benchmark: Benchmark) -> None:
    train = find_videos(benchmark.train, split="train", fps=benchmark.fps)
    test = find_videos(benchmark.test, split="test", fps=benchmark.fps)
    trained_on = {video.path.resolve() for video in train}
    if both := sorted(trained_on.intersection(video.path.resolve() for video in test)):
        raise PdiffError(
            f"{both[0]} would be both trained and tested on. Give the training footage as --data "
            "and the test footage as --test, or a benchmark's root as --data."
        )


def _own_lines(recipe: str | None, home: Path) -> Changes:
    """What a recipe changes in the one that it extends."""
    if not recipe:
        return {}
    lines = read_document(recipe_path(recipe, home)).value
    for key in ("extends", "description", "sizes"):
        lines.pop(key, None)
    return lines


def _changed(recipe: Recipe, *changes: Overrides) -> Recipe:
    document = Document(recipe.model_dump(mode="json"))
    for change in changes:
        document = apply_overrides(document, change)
    return validate(Recipe, document)


def _scored(own: Recipe, row: Row, view: View) -> Recipe:
    recipe = _changed(own, row.rescore, view.rescore)
    if "window" not in view.model_fields_set:
        return recipe
    terms = recipe.score.dump().get("terms")
    if terms is None:
        raise RecipeError(
            f"a view's window needs terms, and '{recipe.score.component.name}' has none."
        )
    if not terms:
        models = Ensemble(recipe, preprocessing_for(recipe.footage)).models
        terms = {name: {"map": model.maps[0]} for name, model in models.items()}
    pooled = {name: term | {"window": view.window} for name, term in terms.items()}
    return _changed(recipe, {"score.terms": pooled})


def _work_key(recipe: Recipe, footage_key: str, videos: Sequence[Video]) -> str:
    settings = recipe.model_dump(mode="json", exclude={"description"})
    components = dict.fromkeys(choice.component for choice in recipe.choices())
    code = [_code_of(own) for own in components if registry().origin(own) != DISTRIBUTION]
    return _key(settings, footage_key, *side_fingerprints(recipe, videos).values(), *code)


def _code_of(component: type) -> list[str]:
    """The statements of its module that define a class, and all that it uses.

    A comment or another class in the same file is no reason to train again.
    """
    unused = ast.parse(inspect.getsource(sys.modules[component.__module__])).body
    used: list[ast.stmt] = []
    names = {component.__name__}
    while found := [statement for statement in unused if names & _defined_by(statement)]:
        used += found
        unused = [statement for statement in unused if statement not in found]
        names = {node.id for own in used for node in ast.walk(own) if isinstance(node, ast.Name)}
    return [ast.unparse(statement) for statement in used]


def _defined_by(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.ClassDef | ast.FunctionDef):
        return {statement.name}
    names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


def _key(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:10]
