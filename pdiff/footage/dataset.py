"""The interface of benchmark readers, and finding the benchmark that a path belongs to."""

from abc import abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

from pdiff.core.component import Component
from pdiff.core.registry import registry
from pdiff.errors import FootageError
from pdiff.footage.listing import absolute
from pdiff.footage.video import Video

if TYPE_CHECKING:
    from pdiff.labels import Labels

Split = Literal["train", "test"]

_DEEPEST_VIDEO = 3  # Folders below a root, as in testing/frames/01.


class Archive(NamedTuple):
    url: str
    sha256: str


class Dataset(Component):
    """Reads a benchmark as it was downloaded."""

    kind = "dataset"
    archives: ClassVar[tuple[Archive, ...]] = ()
    """What `pdiff data fetch` downloads and unpacks side by side."""
    homepage: ClassVar[str] = ""
    """Where people get it, if it can't be fetched."""
    generic: ClassVar[bool] = False
    """Whether the layout is a loose one, which gives way to any other reader that fits."""

    def __init__(self, options: Any, root: Path) -> None:
        super().__init__(options)
        self.root = root

    @classmethod
    @abstractmethod
    def recognises(cls, root: Path) -> bool:
        """Whether a folder has this layout. It is asked of many folders, so keep it quick."""

    @abstractmethod
    def videos(self, split: Split) -> list[Video]:
        """The videos of a split. Those for training must all be normal."""

    @abstractmethod
    def labels(self) -> "Labels | None":
        """The labels of the test videos, if they are there."""

    def masks(self) -> Path | None:
        """The folder of the test videos' pixel masks, if it is there."""
        return None


def dataset_at(root: Path) -> Dataset | None:
    """The benchmark whose root this is."""
    if not root.is_dir():
        return None
    fitting = [reader for reader in registry().all(Dataset) if reader.recognises(root)]
    fitting = [reader for reader in fitting if not reader.generic] or fitting
    if len(fitting) > 1:
        names = " and of ".join(reader.name for reader in fitting)
        raise FootageError(f"{root} has the layout of {names}. Keep each in its own folder.")
    return fitting[0](None, root) if fitting else None


def dataset_around(path: Path) -> Dataset | None:
    """The benchmark that a path is the root of, or lies in."""
    if dataset := dataset_at(path):
        return dataset
    for parent in absolute(path).parents[:_DEEPEST_VIDEO]:
        try:
            if dataset := dataset_at(parent):
                return dataset
        except PermissionError:  # The user's footage may lie in someone else's folder.
            break
    return None
