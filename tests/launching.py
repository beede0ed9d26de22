"""Starting several CPU processes with `accelerate launch`, on loopback."""

import os
import socket
import subprocess
import sys


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def environment(**variables):
    """One thread, because the order of sums changes with their number."""
    return os.environ | {"OMP_NUM_THREADS": "1"} | {k: str(v) for k, v in variables.items()}


def start_launcher(*arguments, port=None, cwd=None, **variables):
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu"]
    address = ["--main_process_ip", "127.0.0.1", "--main_process_port", port or free_port()]
    return subprocess.Popen(
        [*map(str, [*launcher, "--num_processes", 2, *address, *arguments])],
        env=environment(ACCELERATE_USE_CPU="true", GLOO_SOCKET_IFNAME=_loopback(), **variables),
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, ok=True):
    try:
        stdout, stderr = process.communicate(timeout=600)
    finally:
        process.terminate()
    assert (process.returncode == 0) == ok, stderr
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def launch(*arguments, ok=True, **options):
    return finish(start_launcher(*arguments, **options), ok)


def _loopback():
    return next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
