"""A sweep's results, as Markdown and CSV."""

import csv
import io
import json
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pdiff.errors import PdiffError
from pdiff.evaluation.evaluate import Evaluator
from pdiff.files import write_text
from pdiff.results import SCORES, read_scores
from pdiff.sweeps.plan import Cell, Sweep
from pdiff.sweeps.worker import DONE, FAILURE
from pdiff.tables import as_text

MARKDOWN, CSV = "results.md", "results.csv"


@dataclass
class Entry:
    """One row under one view, over its seeds. AUCs are in per cent."""

    aucs: dict[int, float] = field(default_factory=dict)
    rates: list[float] = field(default_factory=list)
    failures: dict[int, str] = field(default_factory=dict)
    steps: int | None = None

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.aucs.values()) if self.aucs else None

    @property
    def spread(self) -> float | None:
        return statistics.stdev(self.aucs.values()) if len(self.aucs) > 1 else None

    @property
    def fps(self) -> float | None:
        return statistics.fmean(self.rates) if self.rates else None

    def add(self, cell: Cell, protocol: str) -> None:
        if not (cell.results / DONE).exists():
            failure = cell.results / FAILURE
            reason = failure.read_text(encoding="utf-8") if failure.exists() else "Not run yet."
            self.failures[cell.seed] = " ".join(reason.split())
            return
        try:
            scores = read_scores(cell.results / SCORES)
            evaluator = Evaluator(scores, cell.benchmark.truth, protocol, allow_gaps=True)
        except (PdiffError, OSError) as error:
            self.failures[cell.seed] = str(error)
            return
        done = json.loads((cell.results / DONE).read_bytes())
        self.aucs[cell.seed], self.steps = 100 * evaluator.frames.micro_auc(), done["steps"]
        self.rates.append(done["fps"])

    def __str__(self) -> str:
        if not self.aucs:
            return "failed"
        spread = "" if self.spread is None else f" ± {self.spread:.1f}"
        seeds = len(self.aucs) + len(self.failures)
        return f"{self.mean:.1f}{spread}" + f" ({len(self.aucs)} of {seeds})" * bool(self.failures)


class Results:
    """Judges the cells' scores afresh, so that labels and protocols can change at no cost."""

    def __init__(self, sweep: Sweep, cells: Iterable[Cell]) -> None:
        self.sweep = sweep
        self.entries: dict[tuple[str, str, str], Entry] = {}
        for cell in cells:
            entry = self.entries.setdefault((cell.benchmark.name, cell.row, cell.view), Entry())
            entry.add(cell, sweep.views[cell.view].protocol)

    def failures(self) -> list[str]:
        lines = (
            f"{benchmark}, {row}, seed {seed}: {reason}"
            for (benchmark, row, _), entry in self.entries.items()
            for seed, reason in entry.failures.items()
        )
        return list(dict.fromkeys(lines))

    def write(self, out: Path) -> None:
        write_text(out / MARKDOWN, self.markdown())
        write_text(out / CSV, self.csv())

    def markdown(self) -> str:
        sweep, views = self.sweep, self.sweep.views
        protocols = "; ".join(f"{title}: {view.protocol}" for title, view in views.items())
        parts = [
            f"# {sweep.description or 'Sweep'}",
            f"Micro AUC in per cent: mean ± standard deviation. Size: {sweep.size or 'full'}. "
            f"Seeds: {', '.join(map(str, sweep.seeds))}. Protocols: {protocols}. FPS runs from "
            "the files to the first column's scores, beside any other job that was running.",
        ]
        for benchmark in dict.fromkeys(key[0] for key in self.entries):
            lines = [["row", *views, "paper", "FPS", "steps"], ["---"] * (len(views) + 4)]
            for row in sweep.rows:
                first, *_ = entries = [self.entries[benchmark, row, view] for view in views]
                figures = (self._paper(benchmark, row), ""), (first.fps, ",.1f"), (first.steps, ",")
                lines.append([row, *map(str, entries), *(_shown(*figure) for figure in figures)])
            parts += [f"## {benchmark}", "\n".join(map(_markdown_line, lines))]
        if failures := self.failures():
            parts += ["## Failed", "\n".join(f"- {failure}" for failure in failures)]
        return "\n\n".join(parts) + "\n"

    def csv(self) -> str:
        text, seeds = io.StringIO(), list(dict.fromkeys(self.sweep.seeds))
        writer = csv.writer(text, lineterminator="\n")
        columns = [
            "benchmark",
            "row",
            "view",
            "protocol",
            "mean",
            "spread",
            "fps",
            "paper",
            "steps",
        ]
        writer.writerow([*columns, "failed", *(f"seed_{seed}" for seed in seeds)])
        for (benchmark, row, view), entry in self.entries.items():
            names = map(as_text, (benchmark, row, view, self.sweep.views[view].protocol))
            figures = (_shown(value, ".3f") for value in (entry.mean, entry.spread, entry.fps))
            facts = self._paper(benchmark, row), entry.steps, len(entry.failures)
            aucs = (_shown(entry.aucs.get(seed), ".3f") for seed in seeds)
            writer.writerow([*names, *figures, *facts, *aucs])
        return text.getvalue()

    def _paper(self, benchmark: str, row: str) -> float | None:
        paper = self.sweep.rows[row].paper
        return paper.get(benchmark) if isinstance(paper, dict) else paper


def _shown(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def _markdown_line(cells: Sequence[str]) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"
