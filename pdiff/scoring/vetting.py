"""Finding out, before a job starts, whether it could score anything."""

from collections.abc import Sequence

from pdiff.errors import FootageError
from pdiff.footage import FrameReader, Video
from pdiff.footage.pacing import FRAMES_TO_VET
from pdiff.scoring.detector import Detector

_REASONS_SHOWN = 10


def require_any_usable(detector: Detector, videos: Sequence[Video]) -> None:
    """Read the start of each video, until one suits the model."""
    detector.require_scales()
    reasons = []
    for video in videos:
        try:
            return _vet(detector, video)
        except FootageError as error:
            reasons.append(str(error))
    more = [f"And {len(reasons) - _REASONS_SHOWN:,} more."] * (len(reasons) > _REASONS_SHOWN)
    raise FootageError("\n".join([*reasons[:_REASONS_SHOWN], *more, "Nothing was scored."]))


def _vet(detector: Detector, video: Video) -> None:
    reader, history = FrameReader(video, detector.preparation), detector.recipe.footage.history
    for _ in reader:
        if reader.longest_run > max(history, FRAMES_TO_VET):
            break
    if reader.longest_run <= history and reader.damaged:
        reader.require_intact()
    detector.require_history(reader)
    if detector.ignored.regions:
        detector.ignored.mask(reader.size)
