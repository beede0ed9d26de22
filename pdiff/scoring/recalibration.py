"""Calibrating a saved model again, on more footage."""

from collections.abc import Iterable
from pathlib import Path

from pdiff.errors import PdiffError
from pdiff.footage import find_videos
from pdiff.network.card import Calibration
from pdiff.network.folder import save_card
from pdiff.scoring.calibration import fit_calibration
from pdiff.scoring.detector import Detector
from pdiff.scoring.normal import normal_videos


def calibrate(
    model: str | Path,
    data: str | Path | Iterable[str | Path],
    *,
    false_alarms_per_hour: float | None = None,
    afresh: bool = False,
    fps: float | None = None,
    device: str | None = None,
) -> Calibration:
    """Set a model's threshold from more normal footage, and save it in its folder.

    `afresh` measures the terms' scales again too, and forgets how the training footage scored.
    """
    if false_alarms_per_hour is not None and not false_alarms_per_hour > 0:
        raise PdiffError(f"The false-alarm rate must be above 0, not {false_alarms_per_hour:g}.")
    videos = find_videos(data, split="train", fps=fps)
    detector = Detector.load(model, device=device)
    footage = normal_videos(detector, videos)
    card, runtime = detector.card, detector.runtime
    earlier = None if afresh or detector.unscaled_terms else card.calibration
    card.calibration = fit_calibration(runtime, footage, false_alarms_per_hour, earlier)
    save_card(Path(model), card)
    return card.calibration
