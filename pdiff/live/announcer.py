"""Turning one source's events and faults into notices."""

import re
import secrets
from collections.abc import Callable
from dataclasses import asdict, replace
from datetime import datetime

from pdiff.live.health import Symptom
from pdiff.live.sink import Fault, Notice
from pdiff.scoring.events import Change


class Announcer:
    """A source has at most one anomaly and one fault at a time. Every start gets its end."""

    def __init__(self, video: str, send: Callable[[Notice], None]) -> None:
        self._video, self._send = video, send
        self._anomaly_id = ""
        self._fault: Notice | None = None

    @property
    def fault(self) -> Fault | None:
        return self._fault.kind if self._fault and self._fault.kind != "anomaly" else None

    def anomaly(self, change: Change) -> None:
        fields = asdict(change.event)
        if change.kind == "start":
            self._anomaly_id = self._new_id()
            fields |= {"end": None, "last_frame": None}
        self._send(Notice("anomaly", change.kind, self._anomaly_id, _now(), **fields))

    def health(self, symptom: Symptom | None, time: float, reason: str | None = None) -> None:
        """Say how the source is now. `reason` is for a fault that ends with no recovery."""
        if self.fault == (symptom.fault if symptom else None):
            return
        if ended := self._fault:
            self._fault, end = None, max(round(time, 3), ended.start)
            why = f"The camera is now {symptom.fault}." if symptom else reason
            self._send(replace(ended, state="end", at=_now(), end=end, reason=why))
        if symptom:
            fault, since, why = symptom
            self._fault = Notice(
                fault, "start", self._new_id(), _now(), self._video, round(since, 3), reason=why
            )
            self._send(self._fault)

    def _new_id(self) -> str:
        name = "-".join(re.findall(r"[A-Za-z0-9]+", self._video.rpartition("://")[2]))[-40:]
        return f"{datetime.now():%Y%m%d-%H%M%S}-{name}-{secrets.token_hex(4)}"


def _now() -> str:
    return datetime.now().astimezone().isoformat(timespec="milliseconds")
