"""Which labelled incidents an event catches. An incident is a run of anomalous frames."""

from collections.abc import Mapping, Sequence

import numpy as np

from pdiff.results import Event

_MAX_LEAD = 5.001
"""How many seconds an event may run on normal footage, and still catch what follows."""


def caught_by(
    event: Event,
    incidents: Mapping[str, Sequence[tuple[int, int]]],
    times: Mapping[str, np.ndarray],
) -> dict[tuple[str, int], float]:
    """The delay for each incident that an event overlaps, by its video and first frame.

    An event goes stale once it has run on normal footage for `_MAX_LEAD` on end. An alarm that
    never stops would otherwise catch everything.
    """
    delays: dict[tuple[str, int], float] = {}
    lead = 0.0  # Spent on normal footage at the end of earlier pieces of the recording.
    for video, first_frame, last_frame in event.parts:
        time = times[video]
        normal_since = time[first_frame] - lead
        for first, last in incidents[video]:
            if last < first_frame or first > last_frame:
                continue
            if time[first] - normal_since > _MAX_LEAD:
                return delays
            delays[video, first] = float(max(time[first_frame] - time[first], 0))
            normal_since = time[last]
        lead = max(time[last_frame] - normal_since, 0)
    return delays
