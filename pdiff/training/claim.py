"""Taking the output folder for one run, and tidying it after."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from pdiff.errors import ModelError, TrainingError
from pdiff.network.folder import CARD, require_vacant
from pdiff.processes import is_main_process, require_shared, together
from pdiff.training.checkpoints import checkpoints_in, last_good
from pdiff.training.journal import LOG

STORE = ".frames"


@contextmanager
def claim(out: Path, *, resume: bool, overwrite: bool) -> Iterator[None]:
    """Keep other runs out of the folder. Every process hears of a refusal."""
    with ExitStack() as stack:
        with together():
            if is_main_process():
                _lock(out, stack)
                _require_usable(out, resume, overwrite)
                for left_by_a_kill in [*out.glob(".*.partial"), *out.glob("*/.step-*.partial")]:
                    left_by_a_kill.unlink()
                stack.callback(_drop_store, out)
        require_shared(out)
        try:
            yield
        except OSError as error:
            raise TrainingError(f"The run in {out} stopped: {error}. {last_good(out)}") from error


def _lock(out: Path, stack: ExitStack) -> None:
    if out.is_file():
        raise ModelError(f"{out} is a file. A model is a folder, so choose another --out.")
    out.mkdir(parents=True, exist_ok=True)
    try:
        # The system lets go of it when its holder dies, so a killed run blocks nothing.
        stack.enter_context(FileLock(out / ".lock", timeout=0))
    except Timeout:
        raise TrainingError(f"Another run is training in {out}.") from None


def _require_usable(out: Path, resume: bool, overwrite: bool) -> None:
    unfinished = bool(checkpoints_in(out))
    if overwrite or (resume and unfinished):
        return
    if resume and (out / CARD).exists():
        raise ModelError(f"{out} holds a finished model, so there is nothing to resume.")
    if unfinished:
        require_vacant(out, "Add --resume to go on with its run, or --overwrite to start again.")
    elif not (resume and (out / LOG).exists()):
        require_vacant(out)


def _drop_store(out: Path) -> None:
    """The decoded frames are worth their disk space only to a run that can be resumed."""
    if not checkpoints_in(out):
        shutil.rmtree(out / STORE, ignore_errors=True)
