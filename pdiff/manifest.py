"""A results folder's manifest: the files that pdiff wrote there, and so may replace.

A run writes into a draft folder, and its files are moved into place only once they are all whole.
"""

import json
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from zipfile import BadZipFile, ZipFile

from pdiff.errors import PdiffError
from pdiff.files import locked, sha256_of, write_json, writing_to
from pdiff.results import EVENTS, METRICS, PAGE, REGIONS, SCORES, evaluation_files

MANIFEST = ".manifest.json"

Manifest = dict[str, str]
"""The SHA-256 of each file, by its path within the folder."""


@contextmanager
def drafting(
    out: Path,
    names: Iterable[str],
    *,
    outdates: Callable[[str], bool] | None = None,
    draft: str = ".draft",
) -> Iterator[Path]:
    """Lock `out`, and yield a folder whose files are moved into it if the block succeeds.

    `names` are checked at once, so that no work is wasted. Earlier results are deleted if a new
    file has their name, or if `outdates` says so of it.
    """
    with locked(out), writing_to(out):
        require_replaceable(out, names)
        if (out / draft).exists():
            shutil.rmtree(out / draft)
        (out / draft).mkdir()
        yield out / draft
        _publish(out / draft, out, outdates)


def require_replaceable(out: Path, names: Iterable[str]) -> None:
    """Refuse to write any of these files over one that is the user's, or that they have edited."""
    if out.is_file():
        raise PdiffError(f"{out} is a file. Results need a folder, so choose another --out.")
    manifest = read_manifest(out)
    for name in names:
        path = out / name
        blocker = path.parent if path.parent.is_file() else path
        if (blocker.exists() or blocker.is_symlink()) and not _is_unchanged(out, name, manifest):
            raise PdiffError(
                f"{blocker} is not as pdiff wrote it. Move it, or choose another --out."
            )


def read_manifest(out: Path) -> Manifest:
    if not (out / MANIFEST).exists():
        return _digests(out, _first_release_files(out))
    try:
        return dict(json.loads((out / MANIFEST).read_bytes())["files"])
    except (ValueError, KeyError, TypeError) as error:
        raise PdiffError(f"{out / MANIFEST} is damaged. Delete it.") from error


def _publish(draft: Path, out: Path, outdates: Callable[[str], bool] | None) -> None:
    new = _digests(draft, (path for path in draft.rglob("*") if path.is_file()))
    try:
        require_replaceable(out, new)
    except PdiffError as error:
        raise PdiffError(f"{error} The new results are in {draft}.") from None
    old = read_manifest(out)
    stale = [name for name in old if name in new or (outdates and outdates(name))]
    kept = {name: digest for name, digest in old.items() if name not in stale}
    write_json(draft / MANIFEST, {"files": kept | new})  # Nothing after this needs disk space.
    # scores.csv goes first and comes last, so it never stands beside another run's files.
    for name in sorted(stale, key=lambda name: name != SCORES):
        if _is_unchanged(out, name, old):
            (out / name).unlink()
    (draft / MANIFEST).replace(out / MANIFEST)
    for name in sorted(new, key=lambda name: name == SCORES):
        (out / name).parent.mkdir(exist_ok=True)
        shutil.move(draft / name, out / name)
    shutil.rmtree(draft)
    for folder in {(out / name).parent for name in stale} - {out}:
        with suppress(OSError):  # It still holds something.
            folder.rmdir()


def _is_unchanged(out: Path, name: str, manifest: Manifest) -> bool:
    path = out / name
    is_inside = not Path(name).is_absolute() and ".." not in Path(name).parts
    return is_inside and name in manifest and path.is_file() and sha256_of(path) == manifest[name]


def _digests(folder: Path, paths: Iterable[Path]) -> Manifest:
    return {path.relative_to(folder).as_posix(): sha256_of(path) for path in sorted(paths)}


def _first_release_files(out: Path) -> Iterator[Path]:
    """Version 0.1 kept no manifest. Its results are known by the marks that it left in them."""
    openings = {
        SCORES: rb"video,frame,time,score,raw",
        REGIONS: rb"video,frame,x_min,y_min,x_max,y_max,score",
        EVENTS: rb'\[(\]|\s*\{\s*"video":.*"first_frame")',
        PAGE: rb".*<title>Anomaly report</title>",
    }
    if _opens_with(out / SCORES, openings[SCORES]):
        yield from (out / name for name in openings if _opens_with(out / name, openings[name]))
        for path in out.glob("report_files/*"):
            if re.fullmatch(r"[0-9a-f]{16}(-\d+)?\.\w+|metrics\.js|\.nomedia", path.name):
                yield path
        for path in out.glob("maps/*.npz"):
            with suppress(BadZipFile), ZipFile(path) as file:
                if file.comment == b"pdiff heat maps":
                    yield path
    if _opens_with(out / "results.csv", rb"(benchmark,)?row,view,"):  # A sweep's tables.
        yield from (out / name for name in ("results.csv", "results.md") if (out / name).is_file())
    if _opens_with(out / METRICS, rb'\{\s*"protocol":.*"micro_auc"'):
        with suppress(ValueError, KeyError):
            names = evaluation_files(json.loads((out / METRICS).read_bytes())["videos"])
            yield from (out / name for name in names if (out / name).is_file())


def _opens_with(path: Path, pattern: bytes) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return re.match(pattern, file.read(4096), re.DOTALL) is not None
