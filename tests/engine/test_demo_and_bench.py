import json
import re
from pathlib import Path

import pytest

import pdiff
from commands import run_pdiff


@pytest.mark.slow
def test_the_demo_finds_its_incidents_and_names_its_report_last(tmp_path):
    output = run_pdiff("demo", "--out", tmp_path / "demo").stdout
    metrics = json.loads((tmp_path / "demo/results/metrics.json").read_text())
    assert float(re.search(r"AUC: (\S+)", output)[1]) == round(metrics["micro_auc"], 3) > 0.95
    assert (metrics["events"]["caught"], metrics["events"]["false_alarms"]) == (4, 0)
    plot, page = (Path(line.split(maxsplit=1)[1]) for line in output.splitlines()[-2:])
    assert plot.read_bytes().startswith(b"\x89PNG")
    assert "street" in page.read_text()


def test_the_demo_keeps_out_of_a_folder_that_is_not_its_own(cli, tmp_path):
    (tmp_path / "normal.mp4").write_text("mine")
    with pytest.raises(pdiff.PdiffError, match="not empty"):
        cli("demo", "--out", tmp_path)
    assert (tmp_path / "normal.mp4").read_text() == "mine"


@pytest.mark.slow
def test_bench_gives_ratios_to_the_baseline_of_the_same_run(fast_model, incident_video, tmp_path):
    given = ("--data", incident_video, "--model", fast_model, "--out", tmp_path / "figures.json")
    run_pdiff("bench", "--part", "fast", *given)
    rows = json.loads((tmp_path / "figures.json").read_text())
    figures = {(row["name"], row["unit"]): row["value"] for row in rows}
    name, baseline = "fast, from file to scores", figures["plain MA-PDM", "frames/s"]
    assert figures[name, "x plain MA-PDM"] == pytest.approx(figures[name, "frames/s"] / baseline)


def test_bench_ranks_each_tuned_path_against_the_plain_one(cli, normal_footage, tmp_path):
    pdiff.train("ma-pdm", normal_footage, tmp_path / "model", size="tiny")
    given = ("--data", normal_footage / "day0.mp4", "--reduced", tmp_path / "model")
    cli("bench", "--part", "agreement", *given, "--out", tmp_path / "figures.json")
    figures = {r["name"]: r["value"] for r in json.loads((tmp_path / "figures.json").read_text())}
    assert figures["reduced ma-pdm in fp32"] > 0.999
    assert 0.9 < figures["reduced ma-pdm in bf16"] <= 1


def test_bench_offers_the_nearest_part(cli):
    with pytest.raises(pdiff.PdiffError, match="Did you mean 'memory'"):
        cli("bench", "--part", "memroy")
