"""Real runs that are killed, interrupted and starved, and what resuming them gives."""

import json
import signal
import subprocess
from pathlib import Path

import pytest
import safetensors.torch

from commands import command, run_pdiff
from launching import environment, finish, launch

pytestmark = pytest.mark.slow

SETTINGS = [
    "models.pixels.conditions.restless=restless",
    "train.steps=12",
    "train.warmup=3",
    "train.micro_batch=1",
    "train.checkpoint_seconds=0",
    "train.log_every=1",
]


@pytest.fixture(scope="module")
def training(normal_footage):
    def arguments(out, *more):
        sets = [word for setting in SETTINGS for word in ("--set", setting)]
        recipe = ["fast", "--size", "tiny", "--plugin", Path(__file__).with_name("mishaps.py")]
        return ["train", *recipe, *sets, "--data", normal_footage, "--out", out, *more]

    return arguments


@pytest.fixture(scope="module")
def unbroken(training, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    run_pdiff(*training(out), env=environment())
    return out


def suffer(mishap, arguments):
    return run_pdiff(*arguments, ok=False, env=environment(MISHAP=mishap))


def saved_steps(out):
    """Each checkpoint is read to its end, so this also shows that they are whole."""
    paths = sorted(out.glob("checkpoints/step-*"))
    for path in paths:
        assert all(t.isfinite().all() for t in safetensors.torch.load_file(path).values())
    return [int(path.stem.removeprefix("step-")) for path in paths]


def result(out):
    log = [json.loads(line) for line in (out / "log.jsonl").read_text().splitlines()]
    files = [(out / name).read_bytes() for name in ("weights.safetensors", "model.json")]
    return files, [(line["step"], line["loss"]) for line in log]


def test_a_run_killed_at_several_moments_ends_as_an_unbroken_one(training, unbroken, tmp_path):
    assert suffer("SIGKILL@1", training(tmp_path)).returncode == -signal.SIGKILL
    assert saved_steps(tmp_path) == []
    suffer("SIGKILL@5", training(tmp_path, "--resume"))
    assert saved_steps(tmp_path) == [3, 4]
    assert suffer("kill-in-save@8", training(tmp_path, "--resume")).returncode == -signal.SIGKILL
    assert [p.stat().st_size for p in tmp_path.glob("checkpoints/.*.partial")] == [50_000]
    assert saved_steps(tmp_path) == [6, 7]
    done = run_pdiff(*training(tmp_path, "--resume"), env=environment())
    assert "Resuming from step 7" in done.stderr
    assert result(tmp_path) == result(unbroken)
    left = {path.name for path in tmp_path.iterdir()} - {".lock"}
    model = {"README.md", "model.json", "recipe.yaml", "weights.safetensors"}
    assert left == {*model, "log.jsonl", "optimiser.safetensors"}


def test_signals_save_before_exiting(training, unbroken, tmp_path):
    rarely = ["--set", "train.checkpoint_seconds=3600", "--resume"]
    for mishap, steps in (("SIGINT@2", [3]), ("SIGTERM@12", [3, 12])):
        done = suffer(mishap, training(tmp_path, *rarely))
        assert done.returncode == 130
        assert f"Stopped and saved at step {steps[-1]}. Add --resume" in done.stderr
        assert saved_steps(tmp_path) == steps
    run_pdiff(*training(tmp_path, "--resume"), env=environment())
    assert result(tmp_path) == result(unbroken)


def test_failures_leave_the_last_checkpoint_whole(training, tmp_path):
    full = suffer("full-disk@4", training(tmp_path)).stderr
    assert "File too large" in full
    assert "step-000000003.safetensors" in full
    assert saved_steps(tmp_path) == [2, 3]
    assert not list(tmp_path.glob("checkpoints/.*"))
    diverged = suffer("nan@6", training(tmp_path, "--resume")).stderr
    assert "The loss pixels/diffusion became" in diverged
    assert "at step 7" in diverged
    assert saved_steps(tmp_path) == [5, 6]
    suffer("impatient@7", training(tmp_path, "--resume"))
    assert saved_steps(tmp_path) == [5, 6]


def test_two_runs_cannot_share_a_folder(training, unbroken, tmp_path):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    env = environment(MISHAP="hang@3")
    with subprocess.Popen(command(*training(tmp_path)), env=env, text=True, **pipes) as first:
        assert first.stdout.readline() == "hanging\n"
        second = run_pdiff(*training(tmp_path, "--overwrite"), ok=False)
        assert f"Another run is writing to {tmp_path}" in second.stderr
        finish(first)
    assert result(tmp_path) == result(unbroken)


def test_two_ranks_survive_a_signal_a_kill_and_a_full_disk(training, tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    assert launch("-m", "pdiff", *training(whole)).stdout == f"{whole}\n"
    resuming = ["-m", "pdiff", *training(broken, "--resume")]
    assert "saved at step 3" in launch(*resuming, ok=False, MISHAP="SIGTERM@2").stderr
    launch(*resuming, ok=False, MISHAP="SIGKILL@6")
    full = launch(*resuming, ok=False, MISHAP="full-disk@9").stderr
    assert "step-000000008.safetensors" in full
    assert "Connection" not in full
    launch(*resuming)
    assert result(broken) == result(whole)


def test_a_rank_that_fails_exits_without_waiting_for_the_others(training, tmp_path):
    done = launch("-m", "pdiff", *training(tmp_path), ok=False, MISHAP="crash@2")
    assert "Only this rank fails" in done.stderr
    assert "Waiting for the others" not in done.stdout
