"""Keeping up with a model folder that `accept`, `calibrate` or `train` rewrites during a watch."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pdiff.errors import reason_for
from pdiff.inference.detector import Detector
from pdiff.model.io import METADATA, RECIPE, WEIGHTS
from pdiff.recipes.document import Overrides

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_CHECKS = 1.0


class ModelFolder:
    """A model folder, and the latest version of it that could be used."""

    def __init__(self, path: Path, overrides: Overrides = (), device: str | None = None) -> None:
        self.path, self._overrides, self._device = path, overrides, device
        self._tried = self._seen = self._signature()
        self.detector = self._load()

    def refresh(self, use: Callable[[Detector], object]) -> None:
        """Give `use` a new version, once its files have stayed as they are since the last call.

        If it doesn't open or `use` refuses it, the old one stays.
        """
        before, self._seen = self._seen, self._signature()
        if self._seen != before or self._seen == self._tried:
            return
        self._tried = self._seen
        try:
            use(detector := self._load())
        except Exception as error:
            logger.error(f"{self.path} has changed, but the old model stays: {reason_for(error)}")
        else:
            self.detector = detector
            logger.info(f"{self.path} has changed, and the new model is in use.")

    def _load(self) -> Detector:
        detector = Detector.load(self.path, device=self._device, overrides=self._overrides)
        detector.runtime.tune_process()
        return detector

    def _signature(self) -> list[tuple[int, int, int]]:
        try:
            files = [(self.path / name).stat() for name in (METADATA, WEIGHTS, RECIPE)]
        except OSError:
            return []
        return [(file.st_ino, file.st_size, file.st_mtime_ns) for file in files]


@contextmanager
def checking(check: Callable[[], None]) -> Iterator[None]:
    """Call this each second on another thread, so that opening a model holds no frame up."""
    over = threading.Event()

    def run() -> None:
        while not over.wait(_SECONDS_BETWEEN_CHECKS):
            check()

    thread = threading.Thread(target=run, name="pdiff-checks", daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()
