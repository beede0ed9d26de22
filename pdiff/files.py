"""Writing files safely: one run to a folder, and after a crash the old content or the new."""

import errno
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pdiff.errors import PdiffError

LOCK = ".lock"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make a folder, and keep other processes and threads from writing to it. Blocks may nest.

    The system releases the lock when its holder dies, so a killed run blocks nothing.
    """
    from filelock import FileLock, Timeout

    if folder.is_file():
        raise PdiffError(f"{folder} is a file, and a folder is needed. Choose another --out.")
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder.resolve() / LOCK, timeout=0, is_singleton=True)
    try:
        lock.acquire()
    except Timeout:
        raise PdiffError(
            f"Another run is writing to {folder}. Wait for it, or choose another folder."
        ) from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Name the path in the error of a full disk, which names none."""
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_ROOM or error.filename is not None:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path to write, which takes the place of `path` once the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with writing_to(path):
            yield scratch
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """As UTF-8. A stray byte of a file's name is written as `\\udce9`, which JSON reads back."""
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("PDIFF_CACHE") or Path(home) / "pdiff")
