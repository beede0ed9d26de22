"""Measuring each term's scale on normal footage."""

from array import array
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pdiff.console import progress
from pdiff.network.card import Scale
from pdiff.recipes.schema import ScoreSettings, Term
from pdiff.scoring.fusion import Fusion, transformed
from pdiff.scoring.normal import Normal
from pdiff.scoring.runtime import Runtime
from pdiff.scoring.scorer import Scorer

_QUANTILES = {"quantile": (0.5, 0.95), "range": (0, 1), "peak": (0, 0.99)}
_LEAST_RATIO = 1.3


def fit_scales(runtime: Runtime, footage: Sequence[Normal]) -> dict[str, Scale]:
    terms = runtime.network.terms
    if all(term.scale == "none" for term in terms.values()):
        return {}
    # With no scale, window or filter, a term's part of the score is its own peak.
    unfused = Fusion(dict.fromkeys(terms, Term()), ScoreSettings(), {})
    peaks, latest = array("d"), None
    with progress("Measuring scales", sum(normal.frames for normal in footage)) as advance:
        for normal in footage:
            for result in Scorer(runtime, unfused).run(normal.read()):
                if result.terms is not None and result.terms is not latest:
                    peaks.extend(latest := result.terms)
                advance(1)
    columns = torch.from_numpy(np.array(peaks)).view(-1, len(terms)).T
    return {name: _scale(values, terms[name]) for name, values in zip(terms, columns, strict=True)}


def _scale(values: Tensor, term: Term) -> Scale:
    if term.scale == "none":
        return Scale()
    # Frames in which nothing was scored would otherwise set the scale of an empty scene.
    active = transformed(values[values > 0] if values.any() else values, term).numpy()
    low, high = np.quantile(active, _QUANTILES[term.scale])
    if term.scale == "peak":
        low = 0
    elif term.scale == "quantile":
        # In a very regular scene, a slight change of noise or codec would pass for an anomaly.
        high = max(high, low * _LEAST_RATIO)
    return Scale(centre=low, spread=max(high - low, term.least_spread))
