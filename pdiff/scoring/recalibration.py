"""Calibrating a saved model again, on more footage."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from pdiff.errors import PdiffError
from pdiff.footage import Frame, FrameReader, Video, find_videos
from pdiff.network.card import Calibration
from pdiff.network.folder import save_card
from pdiff.scoring.calibration import Normal, fit_calibration
from pdiff.scoring.detector import Detector


def calibrate(
    model: str | Path,
    data: str | Path | Iterable[str | Path],
    *,
    false_alarms_per_hour: float | None = None,
    fps: float | None = None,
    device: str | None = None,
) -> Calibration:
    """Set a model's scales and threshold from normal footage, and save them in its folder."""
    if false_alarms_per_hour is not None and not false_alarms_per_hour > 0:
        raise PdiffError(f"The false-alarm rate must be above 0, not {false_alarms_per_hour:g}.")
    videos = find_videos(data, split="train", fps=fps)
    detector = Detector.load(model, device=device)
    footage = normal_videos(detector, videos)
    detector.card.calibration = fit_calibration(detector.runtime, footage, false_alarms_per_hour)
    save_card(Path(model), detector.card)
    return detector.card.calibration


def normal_videos(detector: Detector, videos: Iterable[Video]) -> list[Normal]:
    seen, footage = set(detector.card.trained_on.values()), []
    for video in videos:
        fingerprint = video.fingerprint()
        read = _WholeVideo(detector, video).read
        footage.append(Normal(read, video.open().frames, unseen=fingerprint not in seen))
        seen.add(fingerprint)  # A second copy is no more evidence.
    return footage


class _WholeVideo:
    """A video that is vetted the first time that it is read."""

    def __init__(self, detector: Detector, video: Video) -> None:
        self._detector, self._video, self._vetted = detector, video, False

    def read(self) -> Iterator[Frame]:
        detector, run, longest = self._detector, 0, 0
        for frame in (reader := FrameReader(self._video, detector.preparation)):
            run = (0 if frame.fresh else run) + (frame.pixels is not None)
            longest = max(longest, run)
            yield frame
        if not self._vetted:
            reader.require_intact()
            detector.require_scored(longest > detector.recipe.footage.history, self._video.path)
            self._vetted = True
