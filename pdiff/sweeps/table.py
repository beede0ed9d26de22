"""A sweep's results, as Markdown and CSV."""

import csv
import io
import json
import statistics
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from pdiff.errors import PdiffError
from pdiff.evaluation.evaluate import Evaluator
from pdiff.files import write_text
from pdiff.manifest import drafting
from pdiff.results import EVENTS, SCORES, read_scores
from pdiff.sweeps.plan import Cell, Sweep
from pdiff.sweeps.worker import DONE, FAILURE
from pdiff.tables import as_text

MARKDOWN = "results.md"
CSV = "results.csv"
TABLES = (MARKDOWN, CSV)

# A scene's measures, each with the function that picks its worst value.
_WORST = {"auc": min, "caught": min, "flagged": max}


def tabulate(sweep: Sweep, cells: Iterable[Cell]) -> "Results":
    """Judge the cells' scores afresh, so that labels and protocols can change at no cost."""
    return SceneResults(sweep, cells) if sweep.scenes else RowResults(sweep, cells)


class Measure(dict[int, float]):
    """One figure's value for each seed."""

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.values()) if self else None

    @property
    def spread(self) -> float | None:
        return statistics.stdev(self.values()) if len(self) > 1 else None

    def __str__(self) -> str:
        if self.spread is None:
            return _shown(self.mean, ".1f")
        return f"{self.mean:.1f} ± {self.spread:.1f}"


@dataclass
class Entry:
    """One row under one view on one benchmark, over its seeds."""

    measures: dict[str, Measure] = field(default_factory=lambda: defaultdict(Measure))
    """In per cent. One that the labels leave undefined has no values."""
    fps: Measure = field(default_factory=Measure)
    failures: dict[int, str] = field(default_factory=dict)
    steps: int | None = None
    incidents: int | None = None

    def add(self, cell: Cell, protocol: str) -> None:
        if not (cell.results / DONE).exists():
            failure = cell.results / FAILURE
            reason = failure.read_text(encoding="utf-8") if failure.exists() else "Not run yet."
            self.failures[cell.seed] = " ".join(reason.split())
            return
        try:
            shares = self._evaluate(cell, protocol)
        except (PdiffError, OSError) as error:
            self.failures[cell.seed] = str(error)
            return
        for name, share in shares.items():
            if share is not None:
                self.measures[name][cell.seed] = 100 * share
        done = json.loads((cell.results / DONE).read_bytes())
        self.fps[cell.seed] = done["fps"]
        self.steps = done["steps"]

    def text(self, measure: str) -> str:
        """A measure as a table shows it, with how many seeds it rests on if some failed."""
        if not self.fps:
            return "failed"
        text = str(self.measures[measure])
        if text and self.failures:
            text += f" ({len(self.fps)} of {len(self.fps) + len(self.failures)})"
        return text

    def _evaluate(self, cell: Cell, protocol: str) -> dict[str, float | None]:
        scores = read_scores(cell.results / SCORES)
        evaluator = Evaluator(scores, cell.benchmark.truth, protocol, allow_gaps=True)
        if not cell.benchmark.is_scene:
            return {"auc": evaluator.frames.micro_auc()}
        events = evaluator.events(cell.results / EVENTS)
        self.incidents = events["labelled"]
        return {
            "auc": evaluator.frames.micro_auc() if evaluator.labels.has_both_classes else None,
            "caught": events["caught_share"],
            "flagged": events["normal_frames_inside"],
        }


class Key(NamedTuple):
    benchmark: str
    row: str
    view: str


class Results(ABC):
    """The entries of a sweep. A subclass lays them out."""

    def __init__(self, sweep: Sweep, cells: Iterable[Cell]) -> None:
        self.sweep = sweep
        self.entries: dict[Key, Entry] = {}
        for cell in cells:
            entry = self.entries.setdefault(Key(cell.benchmark.name, cell.row, cell.view), Entry())
            entry.add(cell, sweep.views[cell.view].protocol)
        self.benchmarks = list(dict.fromkeys(key.benchmark for key in self.entries))

    def failures(self) -> list[str]:
        lines = (
            f"{key.benchmark}, {key.row}, seed {seed}: {reason}"
            for key, entry in self.entries.items()
            for seed, reason in entry.failures.items()
        )
        return list(dict.fromkeys(lines))

    def write(self, out: Path) -> None:
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(self._csv_lines())
        with drafting(out, TABLES) as draft:
            write_text(draft / MARKDOWN, self.markdown())
            write_text(draft / CSV, text.getvalue())

    def markdown(self) -> str:
        parts = [f"# {self.sweep.description or 'Sweep'}", *self._sections()]
        if failures := self.failures():
            parts += ["## Failed", "\n".join(f"- {failure}" for failure in failures)]
        return "\n\n".join(parts) + "\n"

    def _conditions(self) -> str:
        sweep = self.sweep
        protocols = "; ".join(f"{title}: {view.protocol}" for title, view in sweep.views.items())
        seeds = ", ".join(map(str, sweep.seeds))
        return f"Size: {sweep.size or 'full'}. Seeds: {seeds}. Protocols: {protocols}."

    def _seed_columns(self) -> list[str]:
        return [f"seed_{seed}" for seed in self.sweep.seeds]

    def _by_seed(self, measure: Measure) -> list[str]:
        return [_shown(measure.get(seed)) for seed in self.sweep.seeds]

    @abstractmethod
    def _sections(self) -> Iterator[str]:
        """The blocks of Markdown under the title."""

    @abstractmethod
    def _csv_lines(self) -> Iterator[Sequence[Any]]:
        """The header, then each line."""


class RowResults(Results):
    """A table for each benchmark, as in a paper: a line for each row, an AUC for each view."""

    def _sections(self) -> Iterator[str]:
        yield (
            f"Micro AUC in per cent: mean ± standard deviation. {self._conditions()} FPS runs from "
            "the files to the first column's scores, beside any other job that was running."
        )
        views = self.sweep.views
        for benchmark in self.benchmarks:
            lines = []
            for row in self.sweep.rows:
                entries = [self.entries[Key(benchmark, row, view)] for view in views]
                aucs = [entry.text("auc") for entry in entries]
                paper = _shown(self._paper(benchmark, row), "")
                fps = _shown(entries[0].fps.mean, ",.1f")
                lines.append([row, *aucs, paper, fps, _shown(entries[0].steps, ",")])
            yield f"## {benchmark}"
            yield _markdown_table(["row", *views, "paper", "FPS", "steps"], lines)

    def _csv_lines(self) -> Iterator[Sequence[Any]]:
        names = ["benchmark", "row", "view", "protocol"]
        yield [*names, "mean", "spread", "fps", "paper", "steps", "failed", *self._seed_columns()]
        for key, entry in self.entries.items():
            auc = entry.measures["auc"]
            yield [
                *map(as_text, (*key, self.sweep.views[key.view].protocol)),
                *map(_shown, (auc.mean, auc.spread, entry.fps.mean)),
                self._paper(key.benchmark, key.row),
                entry.steps,
                len(entry.failures),
                *self._by_seed(auc),
            ]

    def _paper(self, benchmark: str, row: str) -> float | None:
        paper = self.sweep.rows[row].paper
        return paper.get(benchmark) if isinstance(paper, dict) else paper


class SceneResults(Results):
    """A table for each row: a line for each scene, then their mean and their worst."""

    def _sections(self) -> Iterator[str]:
        yield (
            "In per cent, as the mean ± standard deviation over seeds: micro AUC, the incidents "
            "caught by an event, and the normal frames flagged by one. Scenes count equally. "
            f"{self._conditions()}"
        )
        for row, view, scenes in self._tables():
            lines = [
                [
                    scene,
                    *map(entry.text, _WORST),
                    _shown(entry.incidents, ","),
                    _shown(entry.fps.mean, ",.1f"),
                ]
                for scene, entry in scenes.items()
            ]
            judged = sum(1 for entry in scenes.values() if entry.fps)
            note = f" ({judged} of {len(scenes)} scenes)" if judged < len(scenes) else ""
            for title, values in _summary(scenes.values()).items():
                figures = [_shown(value, ".1f") for value in values.values()]
                lines.append([f"**{title}**{note}", *figures, "", ""])
            yield f"## {row}" if len(self.sweep.views) == 1 else f"## {row}, {view}"
            yield _markdown_table(["scene", "AUC", "caught", "flagged", "incidents", "FPS"], lines)

    def _csv_lines(self) -> Iterator[Sequence[Any]]:
        yield ["row", "view", "scene", "measure", "mean", "spread", "failed", *self._seed_columns()]
        for row, view, scenes in self._tables():
            names = [as_text(row), as_text(view)]
            for scene, entry in scenes.items():
                for name in _WORST:
                    measure = entry.measures[name]
                    figures = [_shown(measure.mean), _shown(measure.spread), len(entry.failures)]
                    yield [*names, as_text(scene), name, *figures, *self._by_seed(measure)]
            failed = sum(len(entry.failures) for entry in scenes.values())
            no_seeds = self._by_seed(Measure())
            for title, values in _summary(scenes.values()).items():
                for name, value in values.items():
                    yield [*names, f"({title})", name, _shown(value), "", failed, *no_seeds]

    def _tables(self) -> Iterator[tuple[str, str, dict[str, Entry]]]:
        """Each row and view, with its entry for each scene."""
        for row in self.sweep.rows:
            for view in self.sweep.views:
                scenes = {scene: self.entries[Key(scene, row, view)] for scene in self.benchmarks}
                yield row, view, scenes


def _summary(scenes: Collection[Entry]) -> dict[str, dict[str, float | None]]:
    """The mean and the worst of each measure, over the scenes that have it."""
    summary: dict[str, dict[str, float | None]] = {"mean": {}, "worst": {}}
    for name, worst in _WORST.items():
        means = [entry.measures[name].mean for entry in scenes]
        defined = [mean for mean in means if mean is not None]
        summary["mean"][name] = statistics.fmean(defined) if defined else None
        summary["worst"][name] = worst(defined, default=None)
    return summary


def _shown(value: float | None, form: str = ".3f") -> str:
    return "" if value is None else format(value, form)


def _markdown_table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    rows = [header, ["---"] * len(header), *lines]
    escaped = ([cell.replace("|", "\\|") for cell in row] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in escaped)
