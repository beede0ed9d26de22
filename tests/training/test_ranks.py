"""Two CPU processes under `accelerate launch`, against one."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import pdiff
from commands import run_pdiff
from launching import environment, finish, free_port, launch, start_launcher

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
DIFFUSION = ["ma-pdm", "fast"]
RECIPES = [*DIFFUSION, "ts-memcvae"]


@pytest.fixture(scope="module")
def seen(normal_footage, tmp_path_factory):
    """What each of two ranks held, by recipe, and then what a lone process held."""
    two, one = tmp_path_factory.mktemp("two"), tmp_path_factory.mktemp("one")
    # The launcher's own accumulation setting must not rescale the gradient.
    launch("--gradient_accumulation_steps", 4, HERE / "ranks.py", normal_footage, two, *RECIPES)
    alone = [sys.executable, HERE / "ranks.py", normal_footage, one, *DIFFUSION]
    subprocess.run(alone, check=True, env=environment())
    files = {r: [two / f"{r}-0.pt", two / f"{r}-1.pt", *one.glob(f"{r}-0.pt")] for r in RECIPES}
    return {recipe: [torch.load(file) for file in files[recipe]] for recipe in RECIPES}


def test_two_ranks_agree_with_each_other_and_with_one_process(seen):
    for recipe in RECIPES:
        first, second = seen[recipe][:2]
        for weights in ("last", "averaged"):
            torch.testing.assert_close(first[weights], second[weights], rtol=0, atol=0)
        assert any(not w.equal(first["first"][name]) for name, w in first["last"].items())
        assert not first["pixels"][: len(second["pixels"])].equal(second["pixels"])
    for recipe in DIFFUSION:
        first, second, alone = seen[recipe]
        assert len(first["pixels"]) + len(second["pixels"]) == len(alone["pixels"])
        assert first["gradient"].keys() == alone["gradient"].keys()
        two, one = (
            torch.cat([g.flatten() for g in s["gradient"].values()]) for s in (first, alone)
        )
        error = float((two - one).norm() / one.norm())
        print(f"{recipe}: the gradients differ by {error:.1e}")
        assert error < 1e-5


def test_ranks_score_and_evaluate_as_one_process_does(normal_footage, incident_video, tmp_path):
    model, footage, labels = tmp_path / "model", tmp_path / "footage", tmp_path / "labels.csv"
    pdiff.train("fast", normal_footage, model, size="tiny")
    shutil.copytree(normal_footage, footage)
    shutil.copy(incident_video, footage / "day2.mp4")
    labels.write_text("video,start,end\nday2,4,6\n")
    # A recorder's pieces, which an even split of the files would part.
    for day, second in ((0, 0), (1, 4)):
        shutil.copy(footage / f"day{day}.mp4", footage / f"day1_2024-05-01_13-05-0{second}.mp4")
    three = ["eval", model, "--data", footage, "--labels", labels, "--no-report"]
    for name, arguments in (("three", three), ("single", ["score", model, incident_video])):
        one, two = tmp_path / f"{name}-one", tmp_path / f"{name}-two"
        run_pdiff(*arguments, "--out", one, env=environment())
        launch("-m", "pdiff", *arguments, "--out", two)
        assert sorted(p.name for p in two.iterdir()) == sorted(p.name for p in one.iterdir())
        for file in ("scores.csv", "regions.csv", "events.json", "coverage.json"):
            assert (two / file).read_bytes() == (one / file).read_bytes()
    one, two = (json.loads(p.read_text()) for p in tmp_path.glob("three-*/metrics.json"))
    assert one["micro_auc"] == two["micro_auc"]


def launch_twice(folders, *arguments, ok=True, **variables):
    """One launcher for each folder, as on separate machines."""
    port = free_port()
    launchers = [
        start_launcher(
            *("--num_machines", 2, "--machine_rank", rank, "-m", "pdiff", "train", "fast"),
            *("--size", "tiny", "--out", "model", *arguments),
            port=port,
            cwd=folder,
            **variables,
        )
        for rank, folder in enumerate(folders)
    ]
    return [finish(launcher, ok) for launcher in launchers]


def test_two_launchers_fill_the_cache_once_and_one_writes(normal_footage, tmp_path):
    slow = ["--plugin", HERE / "mishaps.py", "--set", "models.pixels.conditions.slow=slow"]
    slow += ["--set", "train.steps=8"]
    sets = ["--set", "train.precision=bf16", "--set", "train.trackers=[tensorboard]"]
    variables = {"TALLY": tmp_path / "tally", "PDIFF_CACHE": tmp_path / "cache"}
    main, other = launch_twice([tmp_path] * 2, "--data", normal_footage, *slow, *sets, **variables)
    assert "cpu x 2, bf16" in main.stderr
    assert (main.stdout, other.stdout) == ("model\n", "")
    assert len((tmp_path / "tally").read_text()) == 120
    assert len((tmp_path / "model/log.jsonl").read_text().splitlines()) == 2
    assert len(list(tmp_path.glob("model/trackers/events*"))) == 1


def test_two_ranks_extend_a_run_and_validate_it(normal_footage, incident_video, tmp_path):
    data, out, labels = normal_footage / "day0.mp4", tmp_path / "model", tmp_path / "labels.csv"
    labels.write_text("video,first_frame,last_frame\nincident,40,59\n")
    pdiff.train("fast", data, out, size="tiny")
    arguments = ["--data", data, "--out", out, "--resume", "--set", "train.steps=8"]
    arguments += ["--validate", incident_video, "--labels", labels, "--validate-every", 6]
    launch("-m", "pdiff", "train", "fast", "--size", "tiny", *arguments)
    aucs = {line["step"]: line.get("validation/micro_auc") for line in pdiff.read_log(out)}
    scores = {"incident": pdiff.Detector.load(out).score(incident_video).score}
    assert list(aucs) == [1, 4, 6, 8]
    assert aucs[8] == pytest.approx(pdiff.micro_auc(scores, labels), abs=1e-3)


def test_machines_that_do_not_share_the_output_folder_are_told_so(normal_footage, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    both = launch_twice([tmp_path, tmp_path / "elsewhere"], "--data", normal_footage, ok=False)
    assert all("a disk that all the machines share" in done.stderr for done in both)
