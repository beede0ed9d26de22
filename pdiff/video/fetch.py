"""Downloading, verifying and unpacking a benchmark's archives."""

import logging
import shutil
import tarfile
import zipfile
from collections.abc import Sequence
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from pdiff.console import progress
from pdiff.errors import FootageError
from pdiff.files import sha256_of
from pdiff.video.datasets import Archive, Dataset, dataset_at
from pdiff.video.listing import entries

logger = logging.getLogger(__name__)

_TIMEOUT = 60
_MEGABYTE = 1_000_000


def fetch(dataset: type[Dataset], out: Path, on_disk: Sequence[Path] = ()) -> list[Path]:
    """Unpack a benchmark into `out`, downloading what is not `on_disk`. Returns its roots."""
    if not dataset.archives:
        where = f"Get it from {dataset.homepage}" if dataset.homepage else "Get it from its authors"
        raise FootageError(
            f"pdiff can't download {dataset.name}. {where}, unpack it, and give its root as --data."
        )
    given = {sha256_of(path): path for path in on_disk}
    for digest, path in given.items():
        if all(digest != archive.sha256 for archive in dataset.archives):
            raise FootageError(
                f"{path} is none of {dataset.name}'s archives: its SHA-256 is {digest}. "
                "It may be incomplete. If you trust it, unpack it yourself."
            )
    out.mkdir(parents=True, exist_ok=True)
    unpacked = []
    for archive in dataset.archives:
        unpacked += _unpack(given.get(archive.sha256) or _download(archive, out), out)
    folders = [top for top in unpacked if top.is_dir()]
    places = [place for top in folders for place in (top, *entries(top))]
    return [place for place in places if isinstance(dataset_at(place), dataset)] or [out]


def _download(archive: Archive, folder: Path) -> Path:
    file = folder / archive.url.rpartition("/")[2]
    if file.exists():
        if sha256_of(file) != archive.sha256:
            raise FootageError(f"{file} is in the way, and is not the archive. Move or delete it.")
        return file
    partial = file.with_name(f"{file.name}.partial")
    try:
        _transfer(archive.url, partial)
    except (OSError, HTTPException) as error:
        raise FootageError(
            f"Downloading {archive.url} failed: {error}. Run the command again to resume, "
            "or get the file another way and give it with --archive."
        ) from error
    if (digest := sha256_of(partial)) != archive.sha256:
        partial.unlink()
        raise FootageError(
            f"The download from {archive.url} was discarded: its SHA-256 is {digest}, "
            f"not {archive.sha256}."
        )
    return partial.replace(file)


def _transfer(url: str, file: Path) -> None:
    """Fetch what the file still lacks."""
    have = file.stat().st_size if file.exists() else 0
    request = Request(url, headers={"Range": f"bytes={have}-"} if have else {})
    try:
        response = urlopen(request, timeout=_TIMEOUT)
    except HTTPError as error:
        if have and error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return
        raise
    if response.status != HTTPStatus.PARTIAL_CONTENT:
        have = 0
    length = int(response.headers.get("Content-Length", 0))
    total = (have + length) / _MEGABYTE if length else None
    with (
        response,
        file.open("ab" if have else "wb") as output,
        progress(f"{file.stem} (MB)", total, done=have / _MEGABYTE) as advance,
    ):
        while block := response.read(_MEGABYTE):
            advance(output.write(block) / _MEGABYTE)
        if output.tell() < have + length:
            raise ConnectionError(f"the connection closed after {output.tell():,} bytes")


def _unpack(archive: Path, out: Path) -> list[Path]:
    """Unpack out of sight, so that a folder appears whole or not at all. Overwrites nothing."""
    logger.info(f"Unpacking {archive.name}")
    with TemporaryDirectory(prefix=".unpacking-", dir=out) as scratch:
        try:
            if tarfile.is_tarfile(archive):
                _extract_tar(archive, Path(scratch))
            else:
                with zipfile.ZipFile(archive) as zipped:
                    zipped.extractall(scratch)  # It keeps paths inside, and makes no links.
        except (tarfile.TarError, zipfile.BadZipFile) as error:
            raise FootageError(f"{archive} can't be unpacked safely: {error}") from error
        moves = {top: out / top.name for top in entries(Path(scratch))}
        for top, place in moves.items():
            if place.exists():
                logger.info(f"{place} is already there, and was left as it is.")
            else:
                top.rename(place)
    return list(moves.values())


def _extract_tar(archive: Path, folder: Path) -> None:
    """Write only folders and plain files, inside `folder`. A link becomes a copy of its file.

    `extractall` has no filter for this before Python 3.11.4, and Debian 12 has 3.11.2.
    """
    folder = folder.resolve()
    with tarfile.open(archive) as tar:
        for member in tar:
            path = (folder / member.name).resolve()
            if not path.is_relative_to(folder):
                raise tarfile.TarError(f"'{member.name}' would lie outside its folder")
            if member.isdir():
                path.mkdir(parents=True, exist_ok=True)
                continue
            try:
                content = tar.extractfile(member)
            except (KeyError, RecursionError):  # A link to nothing in the archive, or to itself.
                content = None
            if content is None:
                raise tarfile.TarError(f"'{member.name}' is neither a file nor a link to one")
            path.parent.mkdir(parents=True, exist_ok=True)
            with content, path.open("wb") as file:
                shutil.copyfileobj(content, file)
