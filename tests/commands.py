"""Running the command line as a user does."""

import subprocess
import sys


def command(*arguments):
    return [sys.executable, "-m", "pdiff", *map(str, arguments)]


def run_pdiff(*arguments, ok=True, **options):
    """Run in a new process, check the exit status, and check that there is no traceback."""
    done = subprocess.run(command(*arguments), capture_output=True, text=True, **options)
    assert (done.returncode == 0) == ok, done.stderr
    assert "Traceback" not in done.stderr
    return done
