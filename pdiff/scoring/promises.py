"""What so much normal footage can promise of false alarms."""

import math

from pdiff.console import duration
from pdiff.network.card import Calibration

_CONFIDENCE = 0.95


def upper_rate(events: int, seconds: float) -> float:
    """The highest hourly rate of a Poisson process that this count leaves plausible."""
    from scipy.special import gammaincinv

    return float(gammaincinv(events + 1, _CONFIDENCE)) * 3600 / seconds


def describe(calibration: Calibration, wanted: float | None = None) -> str:
    """What the threshold is, and what its footage can and can't promise."""
    if calibration.threshold is None:
        return "There is no threshold yet. Set one with `pdiff calibrate`."
    opening = f"Threshold {calibration.threshold:.4g}."
    if calibration.highest is not None:
        opening += f" The highest score in the normal footage was {calibration.highest:.4g}."
    if (rate := calibration.alarms_per_hour) is None:
        return (
            f"{opening} It rests on footage that training saw, so it promises no false-alarm "
            "rate. Run `pdiff calibrate` on other normal footage for one."
        )
    shown = f"{math.ceil(rate):,}" if rate >= 10 else f"{rate:.2g}"
    promise = (
        f"{opening} {duration(calibration.unseen_seconds)} of normal footage that training never "
        f"saw supports at most {shown} false alarms an hour, at 95% confidence."
    )
    goal = wanted or 1
    if rate <= goal:
        return promise
    needed = duration(upper_rate(0, 3600) * 3600 / goal)
    unmet = " That is more than you asked for." if wanted else ""
    return f"{promise}{unmet} To promise {goal:g} an hour, run `pdiff calibrate` on {needed} of it."
