"""Calibrating a saved model again, on more footage."""

from collections.abc import Iterable
from pathlib import Path

from pdiff.console import progress, say
from pdiff.errors import FootageError, PdiffError
from pdiff.footage import FrameReader, find_videos
from pdiff.network.card import Calibration
from pdiff.network.folder import save_card
from pdiff.scoring.calibration import Stretch, fit_calibration, measure_stretches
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
    seen = set(detector.card.trained_on.values())
    stretches: list[Stretch] = []
    with progress("Calibrating", sum(video.probe().frames for video in videos)) as advance:
        for video in videos:
            reader, fingerprint = FrameReader(video, detector.preparation), video.fingerprint()
            found = list(
                measure_stretches(detector.runtime, reader, fingerprint not in seen, advance)
            )
            seen.add(fingerprint)  # A second copy is no more evidence.
            if reader.damaged:
                raise FootageError(" ".join([*reader.problems, "The model is unchanged."]))
            for problem in reader.problems:
                say(f"Warning: {problem}")
            detector.require_scored(bool(found), video.path)
            stretches += found
    detector.card.calibration = fit_calibration(detector.network, stretches, false_alarms_per_hour)
    save_card(Path(model), detector.card)
    return detector.card.calibration
