"""`pdiff sweep`."""

import csv
import shutil
import statistics

import pytest

import pdiff
from commands import run_pdiff
from papers.helpers import texture
from pdiff.calibrating import open_recalibrated
from pdiff.files import write_json, write_text
from pdiff.inference.runtime import Runtime
from pdiff.results import Event, write_events
from pdiff.sweeps import run, worker
from pdiff.sweeps.plan import (
    Benchmark,
    benchmarks_for,
    find_scenes,
    load_sweep,
    plan,
    shipped_sweeps,
)
from pdiff.sweeps.table import tabulate
from pdiff_plugins.fusion import WeightedSum
from videos import write_video


@pytest.fixture(scope="module")
def footage(tmp_path_factory):
    """A picture that drifts, and in the test video races from frame 20."""
    folder = tmp_path_factory.mktemp("sweep")
    write_video(folder / "train/a.mp4", [texture(32, (i, 0)) for i in range(30)])
    write_video(
        folder / "test/b.mp4", [texture(32, (i if i < 20 else 3 * i, 0)) for i in range(30)]
    )
    (folder / "labels.csv").write_text("video,first_frame,last_frame\nb,20,29\n")
    return folder


def cells_of(sweep, footage, *overrides, benchmark="ped2"):
    if "\n" in sweep:
        (path := footage / "sweep.yaml").write_text(sweep)
        sweep = str(path)
    data = Benchmark(benchmark, footage / "train", footage / "test", footage / "labels.csv", None)
    return list(plan(*load_sweep(sweep), [data], footage / "out", overrides))


@pytest.mark.parametrize("name", shipped_sweeps())
def test_a_shipped_sweep_is_valid_on_each_of_its_benchmarks(name, footage, cli):
    sweep = load_sweep(name)[0]
    assert name in cli("sweep")
    for benchmark in sweep.benchmarks or ["any"]:
        cells = cells_of(name, footage, benchmark=benchmark)
        assert len(cells) == len(sweep.rows) * len(sweep.views) * len(sweep.seeds)


def test_a_benchmark_s_settings_join_each_row_s(footage):
    rows = {c.row: c.trained for c in cells_of("ma-pdm-table-4", footage, benchmark="avenue")}
    assert rows["P-M"].model_dump(exclude={"description"}) == pdiff.load_recipe(
        "ma-pdm/avenue"
    ).model_dump(exclude={"description"})
    assert rows["W/O"].train.epochs == 300 and rows["W/O"].models != rows["P-M"].models


def test_work_is_shared_only_where_it_is_the_same(footage):
    strides = cells_of("ma-pdm-strides", footage)
    assert len({c.folder for c in strides}) == 1 and len({c.results for c in strides}) == 3
    assert strides[0].results in {c.results for c in cells_of("ma-pdm-table-2", footage)}
    assert cells_of("ma-pdm-strides", footage, "train.steps=5")[0].folder != strides[0].folder
    swapped = Benchmark("ped2", footage / "test", footage / "test", footage / "labels.csv", None)
    other = next(plan(*load_sweep("ma-pdm-strides"), [swapped], footage / "out", ()))
    assert other.folder != strides[0].folder


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rows:\n  a: ma-pmd", "row 'a'.*Did you mean 'ma-pdm'"),
        ("rows:\n  a: {recipe: ma-pdm, set: {train.step: 1}}", "row 'a'.*Did you mean 'steps'"),
        ("rows:\n  a: {recipe: ma-pdm, rescore: {footage.size: 64}}", "can't differ"),
        ("rows:\n  a: {paper: 1}", "names no recipe"),
        ("rows: {a: ma-pdm}\nseed: [1]", r"sweep\.yaml:2.*Did you mean 'seeds'"),
        ("rows: {a: ma-pdm}\nviews: {v: {protocol: minmax}}", "Did you mean 'min-max'"),
    ],
)
def test_a_mistake_is_refused_before_any_work(text, message, footage):
    with pytest.raises(pdiff.RecipeError, match=message):
        cells_of(text, footage)


def test_footage_is_never_both_trained_and_tested_on(footage):
    sweep, train = load_sweep("ma-pdm-table-5")[0], footage / "train"
    with pytest.raises(pdiff.PdiffError, match="both trained and tested"):
        benchmarks_for(sweep, [f"ped2={train}"], None, None, None)
    with pytest.raises(pdiff.PdiffError, match="Say which benchmark"):
        benchmarks_for(sweep, [str(train)], footage / "test", None, None)


def test_another_pooling_is_scaled_as_if_it_had_been_trained_so(footage, tmp_path):
    def scales(detector):
        fusion = detector.ensemble.postprocessor
        return [fusion.centres.item(), fusion.spreads.item()]

    scaled = {"score.terms.main.scale": "range"}
    window, mean = (
        pdiff.train(
            "frame-difference", footage / "train", tmp_path / name, size="tiny", overrides=changes
        )
        for name, changes in [
            ("window", scaled),
            ("mean", scaled | {"score.terms.main.window": None}),
        ]
    )
    normal = pdiff.find_videos(footage / "train", split="train")
    opened = open_recalibrated(tmp_path / "window", mean.recipe, normal)
    assert scales(opened) == pytest.approx(scales(mean), rel=1e-4)
    assert scales(opened) != pytest.approx(scales(window), rel=1e-4)


def sweep_in_this_process(text, footage, monkeypatch):
    """Its cells, and how many clips the networks were run on after training."""
    clips, errors, train = [], Runtime.errors, worker.train
    monkeypatch.setattr(Runtime, "errors", lambda *a: clips.extend(a[2]) or errors(*a))
    monkeypatch.setattr(worker, "train", lambda *a, **k: (train(*a, **k), clips.clear()))
    monkeypatch.setattr(Runtime, "tune_process", lambda _: None)
    monkeypatch.setattr(run, "_launch", lambda job, _: worker.work(job))
    cells = cells_of(text, footage)
    run.run_cells(cells, jobs=1, device=None, plugins=[])
    return cells, len(clips)


def test_views_that_differ_in_pooling_share_a_pass_and_score_as_they_would_alone(
    footage, tmp_path, monkeypatch
):
    text = """
    size: tiny
    rows: {a: ts-memcvae}
    views: {mean: {window: null}, small: {window: 4}, large: {window: 16}}
    """
    cells, clips = sweep_in_this_process(text, footage, monkeypatch)
    assert clips == 26 + 26  # Once to measure the new scales, and once to score.
    normal, test = (pdiff.find_videos(footage / part, split=part) for part in ("train", "test"))
    tables = set()
    for cell in cells:
        alone = open_recalibrated(cell.folder / "model", cell.scored, normal)
        pdiff.score_and_report(alone, test, tmp_path, report=False)
        for name in ("scores.csv", "regions.csv"):
            assert (cell.results / name).read_text() == (tmp_path / name).read_text()
        tables.add((tmp_path / "scores.csv").read_text())
    assert len(tables) == 3
    assert len({(cell.results / "done.json").read_text() for cell in cells}) == 1


@pytest.mark.parametrize("broken", [4, 8])
def test_a_view_that_fails_takes_no_other_with_it(broken, footage, monkeypatch):
    pool = WeightedSum.pool

    def failing(self, *arguments):
        return 1 / 0 if self.settings["main"].window == broken else pool(self, *arguments)

    monkeypatch.setattr(WeightedSum, "pool", failing)
    views = "views: {a: {window: 4}, b: {window: 8}, c: {window: 12}}"
    text = f"size: tiny\nseeds: [{broken}]\nrows: {{a: frame-difference}}\n{views}"
    cells, _ = sweep_in_this_process(text, footage, monkeypatch)
    assert [run.is_done(cell) for cell in cells] == [broken != 4, broken != 8, True]


SWEEP = """
size: tiny
seeds: [0, 1]
views:
  mean: {window: null}
  smoothed: {window: null, protocol: ma-pdm}
  window: {window: 4}
rows:
  broken: {recipe: frame-difference, set: {footage.history: 40}}
  learned: {recipe: ma-pdm/no-diffusion, paper: 96.7}
  again: {recipe: ma-pdm/no-diffusion, rescore: {score.smoothing: 2}}
"""


@pytest.mark.slow
def test_it_carries_on_reports_and_skips_what_is_done(footage, tmp_path):
    (tmp_path / "sweep.yaml").write_text(SWEEP)
    out, labels = tmp_path / "out", footage / "labels.csv"
    data = ("--data", f"drift={footage / 'train'}", "--test", footage / "test", "--labels", labels)
    done = run_pdiff("sweep", tmp_path / "sweep.yaml", *data, "--out", out, "--jobs", 2, ok=False)
    assert done.stdout == (out / "results.md").read_text(encoding="utf-8")
    assert "| broken | failed |" in done.stdout and "a.mp4 is too short" in done.stdout

    with (out / "results.csv").open() as file:
        table = {(line["row"], line["view"]): line for line in csv.DictReader(file)}
    models = sorted(out.glob("*/model/weights.safetensors"))
    assert len(table) == 9 and len(models) == 2
    video = footage / "test/b.mp4"
    scores = [{"b": pdiff.Detector.load(model.parent).score(video).score} for model in models]
    for view, protocol in [("mean", "default"), ("smoothed", "ma-pdm")]:
        aucs = [100 * pdiff.micro_auc(s, labels, protocol=protocol) for s in scores]
        line = table["learned", view]
        expected = [*aucs, statistics.mean(aucs), statistics.stdev(aucs), 96.7]
        columns = ("seed_0", "seed_1", "mean", "spread", "paper")
        assert [float(line[c]) for c in columns] == pytest.approx(expected, abs=1e-3)
        assert float(line["fps"]) > 0

    written = {path: path.stat().st_mtime_ns for path in [*models, *out.glob("*/*/scores.csv")]}
    (tmp_path / "sweep.yaml").write_text(SWEEP.replace(", set: {footage.history: 40}", ""))
    done = run_pdiff("sweep", tmp_path / "sweep.yaml", *data, "--out", out, "--seed", 1)
    assert "1 of 2 models are already" in done.stderr and "| broken | 100.0 |" in done.stdout
    assert written == {path: path.stat().st_mtime_ns for path in written}


@pytest.fixture
def scenes(footage, tmp_path):
    """Two scenes with one incident each, and a third, further down, with none."""
    for name in ("gate", "yard", "more/quiet"):
        for part in ("train", "test"):
            shutil.copytree(footage / part, tmp_path / "scenes" / name / part)
        shutil.copy(footage / "labels.csv", tmp_path / "scenes" / name)
    (tmp_path / "scenes/more/quiet/labels.csv").write_text("video,first_frame,last_frame\n")
    return tmp_path / "scenes"


def test_scenes_are_found_at_any_depth_and_none_is_passed_over(scenes):
    shutil.copytree(scenes / "gate", scenes / "more/gate")
    (scenes / "more/loop").symlink_to(scenes)
    names = [scene.name for scene in find_scenes([scenes, scenes / "yard"], None)]
    assert names == ["gate", "more/gate", "quiet", "yard"]
    with pytest.raises(pdiff.PdiffError, match="holds no scene"):
        find_scenes([scenes / "gate/train"], None)
    (scenes / "yard/labels.csv").unlink()
    with pytest.raises(pdiff.PdiffError, match=r"yard has no labels\.csv"):
        find_scenes([scenes], None)


def test_a_user_s_own_table_is_not_overwritten(scenes, cli, tmp_path):
    (tmp_path / "results.md").write_text("Mine.")
    with pytest.raises(pdiff.PdiffError, match=r"results\.md is not as pdiff wrote it"):
        cli("sweep", "scenes", "--data", scenes, "--out", tmp_path)
    assert (tmp_path / "results.md").read_text() == "Mine."
    assert not list(tmp_path.glob("*seed0"))


def test_the_scenes_table_worked_by_hand(scenes, tmp_path):
    sweep, home = load_sweep("scenes")
    sweep = sweep.changed(["frame-difference"], "tiny", [0, 1])
    cells = list(plan(sweep, home, find_scenes([scenes], None), tmp_path / "out", ()))
    # The frames that score 1 and raise an event. The incident is frames 20 to 29, at 10 fps.
    raised = {
        ("gate", 0): range(20, 30),
        ("gate", 1): range(25, 30),
        ("yard", 0): range(5),
        ("quiet", 0): range(3),
        ("quiet", 1): range(9),
    }
    for cell in cells:
        if frames := raised.get((cell.benchmark.name, cell.seed)):
            rows = "".join(f"b,{i},{i / 10},{int(i in frames)}\n" for i in range(30))
            write_text(cell.results / "scores.csv", f"video,frame,time,score\n{rows}")
            write_events(cell.results / "events.json", [Event("b", 0, 0, frames[0], frames[-1], 1)])
            write_json(cell.results / "done.json", {"fps": 5, "steps": 0})
    tabulate(sweep, cells).write(tmp_path / "out")
    assert (
        "| gate | 87.5 ± 17.7 | 100.0 ± 0.0 | 0.0 ± 0.0 | 1 | 5.0 |\n"
        "| quiet |  |  | 20.0 ± 14.1 | 0 | 5.0 |\n"
        "| yard | 37.5 (1 of 2) | 0.0 (1 of 2) | 50.0 (1 of 2) | 1 | 5.0 |\n"
        "| **mean** | 62.5 | 50.0 | 23.3 |  |  |\n"
        "| **worst** | 37.5 | 0.0 | 50.0 |  |  |\n"
    ) in (tmp_path / "out/results.md").read_text(encoding="utf-8")
    lines = (tmp_path / "out/results.csv").read_text().splitlines()
    assert "frame-difference,AUC,quiet,flagged,20.000,14.142,0,10.000,30.000" in lines
    assert "frame-difference,AUC,(worst),auc,37.500,,1,," in lines


@pytest.mark.slow
def test_a_recipe_file_runs_on_every_scene_and_a_failed_one_is_counted(scenes, tmp_path):
    write_video(scenes / "yard/train/a.mp4", [texture(32, (0, 0))])
    write_video(scenes / "more/quiet/test/b.mp4", [texture(32, (i, 0)) for i in range(30)])
    (tmp_path / "mine.yaml").write_text("extends: frame-difference")
    arguments = (
        "--data",
        scenes,
        "--recipe",
        tmp_path / "mine.yaml",
        "--size",
        "tiny",
        "--seed",
        0,
    )
    done = run_pdiff("sweep", "scenes", *arguments, "--out", tmp_path / "out", ok=False)
    assert "| gate | 100.0 | 100.0 | 0.0 | 1 |" in done.stdout
    assert "| quiet |  |  | 0.0 | 0 |" in done.stdout
    assert "| yard | failed |" in done.stdout
    assert "| **worst** (2 of 3 scenes) | 100.0 | 100.0 | 0.0 |" in done.stdout


PLUGIN = """
import pdiff

GAIN = 1

def scaled(frames):
    return GAIN * frames

class Mine(pdiff.Model):
    def errors(self, clips, wanted):
        return {"error": scaled(clips.frames()[:, -1, 0])}
"""


def test_an_edited_plugin_is_trained_again_unless_only_the_rest_of_its_file_changed(
    footage, tmp_path, isolated_registry
):
    folders = []
    for code in (PLUGIN, f"# Ours.{PLUGIN}class Other(Mine): ...", PLUGIN.replace("= 1", "= 22")):
        (tmp_path / "mine.py").write_text(code)
        pdiff.load_plugin(tmp_path / "mine.py")
        (cell,) = cells_of("rows: {a: frame-difference}\n", footage, "models.main=mine")
        folders.append(cell.folder)
    assert folders[0] == folders[1] != folders[2]


def test_new_scales_are_measured_on_videos_from_all_over_the_footage(
    footage, tmp_path, monkeypatch
):
    pdiff.train("frame-difference", footage / "train", tmp_path, size="tiny")
    normal = [pdiff.Video(name, footage / "train/a.mp4") for name in "abcde"]
    read = []
    monkeypatch.setattr(
        "pdiff.calibrating.fit_calibration", lambda _, clips, **__: read.extend(clips)
    )
    open_recalibrated(tmp_path, ["calibration.frames=90"], normal)
    assert [clip.video for clip in read] == ["a", "c", "e"]
