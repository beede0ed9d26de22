"""Named ways of treating scores before they are judged.

The default changes nothing. The others repeat habits of published code, which flatter, so that
figures can be compared with papers.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pdiff.errors import PdiffError, suggest
from pdiff.results import VideoScores


@dataclass(frozen=True)
class Protocol:
    description: str
    treat: Callable[[VideoScores], np.ndarray]
    """One video's scores as they are judged, with NaN for a frame that is left out."""
    pads_macro: bool = False


def _as_written(video: VideoScores) -> np.ndarray:
    return video.score


def _ma_pdm(video: VideoScores) -> np.ndarray:
    history = 6
    taps = 37
    peak = 17  # One tap short of the middle, as in the authors' code.
    sigma = 11
    raw = (video.score if video.raw is None else video.raw)[history:]
    treated = np.full(len(video), np.nan)
    if len(scored := np.flatnonzero(~np.isnan(raw))):
        # A frame with no score stays left out, and must not pull its neighbours down.
        filled = np.interp(np.arange(len(raw)), scored, raw[scored])
        kernel = np.exp(-0.5 * ((np.arange(taps) - peak) / sigma) ** 2)
        smooth = np.correlate(np.pad(filled, taps // 2), kernel / kernel.sum(), "valid")
        treated[history + scored] = smooth[scored]
    return treated


def _min_max(video: VideoScores) -> np.ndarray:
    low, high = np.nanmin(video.score), np.nanmax(video.score)
    return (video.score - low) / (high - low or 1)


PROTOCOLS = {
    "default": Protocol("the scores as written", _as_written),
    "ma-pdm": Protocol("six frames dropped, then zero-padded Gaussian smoothing", _ma_pdm),
    "min-max": Protocol("each video's scores stretched from 0 to 1", _min_max),
    "padded-macro": Protocol(
        "two made-up frames added to each video for macro AUC", _as_written, pads_macro=True
    ),
}


def find_protocol(name: str) -> Protocol:
    if name not in PROTOCOLS:
        raise PdiffError(f"There is no protocol '{name}'. {suggest(name, PROTOCOLS)}")
    return PROTOCOLS[name]
