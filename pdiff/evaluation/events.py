"""How alarms look to whoever has to answer them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pdiff.errors import LabelError
from pdiff.labels.annotations import runs_of
from pdiff.results import Event

_GRACE = 1.001  # Seconds round a labelled event, with room for rounded times.


def event_metrics(
    events: Mapping[str, Sequence[Event]],
    labels: Mapping[str, np.ndarray],
    times: Mapping[str, np.ndarray],
) -> dict[str, Any]:
    """A labelled event is a run of anomalous frames. An event that touches none is false."""
    labelled = false_alarms = 0
    normal_seconds = 0.0
    delays, on_anomalous, on_normal = [], [], []
    for name, anomalous in labels.items():
        time, inside = times[name], np.zeros_like(anomalous)
        for event in events.get(name, ()):
            if not 0 <= event.first_frame <= event.last_frame < len(anomalous):
                raise LabelError(
                    f"'{name}' has {len(anomalous):,} frames, but an event runs from frame "
                    f"{event.first_frame} to {event.last_frame}."
                )
            frames = slice(event.first_frame, event.last_frame + 1)
            inside[frames] = True
            false_alarms += not anomalous[frames].any()
        near = anomalous.copy()
        for first, last in runs_of(anomalous):
            labelled += 1
            if (during := inside[first : last + 1]).any():
                delays.append(time[first + during.argmax()] - time[first])
            near[slice(*np.searchsorted(time, (time[first] - _GRACE, time[last] + _GRACE)))] = True
        on_anomalous.append(inside[anomalous])
        on_normal.append(inside[~near])
        # Frames times their usual length, so that a pause in the recording adds no footage.
        if len(time) > 1:
            normal_seconds += float((~anomalous).sum() * np.median(np.diff(time)))
    return {
        "raised": sum(map(len, events.values())),
        "labelled": labelled,
        "caught": len(delays),
        "caught_share": len(delays) / labelled,
        "false_alarms": false_alarms,
        "normal_hours": normal_seconds / 3600,
        "false_alarms_per_hour": 3600 * false_alarms / normal_seconds if normal_seconds else None,
        "median_delay": float(np.median(delays)) if delays else None,
        "max_delay": float(max(delays)) if delays else None,
        "anomalous_frames_inside": _share(on_anomalous),
        "normal_frames_inside": _share(on_normal),
    }


def _share(flags: list[np.ndarray]) -> float | None:
    joined = np.concatenate(flags)
    return float(joined.mean()) if len(joined) else None
