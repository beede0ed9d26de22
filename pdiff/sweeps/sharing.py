"""One pass of the networks for several views, which differ only in what follows the error maps."""

import pickle
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import IO

from torch import Tensor

from pdiff.core.clips import FrameBuffer
from pdiff.core.postprocessing import Errors
from pdiff.errors import FootageError, PdiffError
from pdiff.inference.detector import Detector
from pdiff.inference.runtime import Runtime


def can_share(first: Detector, second: Detector) -> bool:
    """Views that read other maps don't, since each one's frame rate is reported."""
    return _network_settings(first) == _network_settings(second)


def _network_settings(detector: Detector) -> object:
    recipe = detector.recipe.model_dump(exclude={"score", "description"})
    return recipe, set(detector.ensemble.postprocessor.wanted)


@contextmanager
def sharing_a_pass(detectors: Sequence[Detector]) -> Iterator[None]:
    """Within the block, run each in turn over the same footage. Only the first runs its networks.

    It pools its errors for the others too, and keeps what they get in temporary files.
    """
    own = [detector.runtime for detector in detectors]
    with ExitStack() as files:
        followers = [_Follower(r, files.enter_context(tempfile.TemporaryFile())) for r in own[1:]]
        leaders = [_Leader(runtime, followers) for runtime in own[:1]]
        try:
            for detector, runtime in zip(detectors, [*leaders, *followers], strict=True):
                detector.runtime = runtime
            yield
        finally:
            for detector, plain in zip(detectors, own, strict=True):
                detector.runtime = plain


class _Follower(Runtime):
    def __init__(self, runtime: Runtime, file: IO[bytes]) -> None:
        vars(self).update(vars(runtime))
        self._file, self._read_to = file, 0

    def keep(
        self, errors: Errors | None, numbers: Sequence[int], watched: Sequence[Tensor | None]
    ) -> None:
        """A fault in this view's pooling is kept too, so that it fails in its own turn."""
        try:
            pickle.dump((list(numbers), self.pool_errors(errors, watched)), self._file)
        except PdiffError as error:
            pickle.dump((list(numbers), error), self._file)

    def pool(
        self, buffer: FrameBuffer, numbers: Sequence[int], watched: Sequence[Tensor | None]
    ) -> Errors | None:
        self._file.seek(self._read_to)
        try:
            kept_for, pooled = pickle.load(self._file)
        except EOFError:
            kept_for = None
        self._read_to = self._file.tell()
        if kept_for != list(numbers):
            raise FootageError("The footage changed while it was being scored.")
        if isinstance(pooled, PdiffError):
            raise pooled
        return pooled


class _Leader(Runtime):
    def __init__(self, runtime: Runtime, followers: Sequence[_Follower]) -> None:
        vars(self).update(vars(runtime))
        self._followers = followers

    def pool(
        self, buffer: FrameBuffer, numbers: Sequence[int], watched: Sequence[Tensor | None]
    ) -> Errors | None:
        errors = self.errors(buffer, numbers)
        for follower in self._followers:
            follower.keep(errors, numbers, watched)
        return self.pool_errors(errors, watched)
