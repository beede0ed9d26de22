"""From scores and anomaly maps to events: one for each place where something happens."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import cv2
import numpy as np
from torch import Tensor

from pdiff.core.postprocessing import TermInfo
from pdiff.results import Event

Box = tuple[int, int, int, int]
"""(x_min, y_min, x_max, y_max) in source pixels. It ends just before the maxima."""

_MOST_REGIONS = 6
_BLUR = 0.8
"""In cells. It joins the parts of one object, such as a rider and the wheels."""
_EXTENT, _WEAKEST = 0.3, 0.02
"""A box holds what is above the first share of its peak, and a peak the second of the highest."""

_QUIET_SECONDS = 1.0
"""How much scored footage must show nothing at an event's place before it ends."""
_LONGEST_GAP = 10.0
"""An event carries on over so many seconds with no score."""
_CONFIRM_SECONDS = 0.5
"""How long a second place must stay above the threshold to be announced."""
_SECONDS_TO_HOLD, _LEAST_MOVE = 1.5, 0.01
"""A camera has moved once it has held a new position so long, this share of its width away."""
_REACH, _SPEED = 0.06, 0.4
"""How far an event looks for its thing, in picture widths, and how much further each second."""
_SECONDS_TO_STAND = 3.0
_NEARLY_SETTLED = 0.9
_MOST_TRACK_POINTS = 256
_ROUNDING = 1e-6

GONE = "It was no longer seen."
SETTLED = "It became part of the scene."
INTERRUPTED = "The footage was interrupted."
ENDED = "The footage ended."


class Region(NamedTuple):
    box: Box
    score: float


def find_regions(anomaly_map: np.ndarray, size: tuple[int, int]) -> list[Region]:
    """Boxes round a map's peaks, highest first, for a source of (width, height)."""
    blurred = cv2.GaussianBlur(anomaly_map, (0, 0), _BLUR)
    across, down = size[0] / blurred.shape[1], size[1] / blurred.shape[0]
    regions: list[Region] = []
    while len(regions) < _MOST_REGIONS:
        _, peak, _, place = cv2.minMaxLoc(blurred)
        if peak <= (_WEAKEST * regions[0].score if regions else 0):
            break
        flags = 8 | cv2.FLOODFILL_FIXED_RANGE
        *_, (x, y, w, h) = cv2.floodFill(
            blurred, None, place, (0,), (peak * (1 - _EXTENT),), (0,), flags
        )
        # The peak's slopes would otherwise come back as regions of their own.
        blurred[max(y - 2, 0) : y + h + 2, max(x - 2, 0) : x + w + 2] = 0
        box = round(x * across), round(y * down), round((x + w) * across), round((y + h) * down)
        regions.append(Region(box, peak))
    return regions


class Change(NamedTuple):
    """The start or the end of an event."""

    kind: Literal["start", "end"]
    event: Event
    key: int = 0
    """Shared by the two, and by no other event of the stream."""


class Moment(NamedTuple):
    """A frame's place in its video, and in the stream, which may run over several videos."""

    video: str
    frame: int
    time: float
    stream_frame: int
    stream_time: float


Gate = Callable[[Moment, Moment], bool]
"""Whether an event is to be announced yet, given its first moment and its latest."""


class Evidence(NamedTuple):
    """What one scored frame shows."""

    score: float
    terms: np.ndarray
    anomaly_map: np.ndarray
    term_maps: Tensor | None = None


@dataclass
class _Span:
    """An event in the making."""

    key: int
    first: Moment
    last: Moment
    pieces: list[tuple[str, int, int]] = field(default_factory=list)

    def extend(self, now: Moment) -> None:
        if now.video != self.last.video:
            if not self.pieces:
                self.pieces = [(self.first.video, self.first.frame, self.last.frame)]
            self.pieces.append((now.video, now.frame, now.frame))
        elif self.pieces:
            self.pieces[-1] = (*self.pieces[-1][:2], now.frame)
        self.last = now

    def frame_of(self, moment: Moment) -> int:
        return self.first.frame + moment.stream_frame - self.first.stream_frame

    def event(self) -> Event:
        first = self.first
        end = first.time + self.last.stream_time - first.stream_time
        return Event(
            video=first.video,
            start=round(first.time, 3),
            end=round(end, 3),
            first_frame=first.frame,
            last_frame=self.frame_of(self.last),
            peak=0.0,
            pieces=tuple(self.pieces),
        )


@dataclass
class _Track:
    """One place above the threshold, followed from frame to frame."""

    span: _Span
    box: Box
    state: Literal["tentative", "open", "settled"] = "tentative"
    is_announced: bool = False
    is_located: bool = True
    """False while only the score is high, and no place on the map is yet."""
    quiet: float = 0.0
    """Seconds of scored footage since it was last seen."""
    unwatched: float = 0.0
    """Seconds with no score since then, in which it may have gone further."""
    peak: float = -np.inf
    peak_frame: int = 0
    peak_box: Box = (0, 0, 0, 0)
    cause: TermInfo = field(default_factory=lambda: TermInfo(""))
    path: list[tuple[int, int, int, int, int]] = field(default_factory=list)
    path_step: int = 1
    anchor: Box | None = None
    """Where it has been since `anchored_at`."""
    anchored_at: float = 0.0

    @property
    def is_still(self) -> bool:
        return self.span.last.stream_time - self.anchored_at >= _SECONDS_TO_STAND

    def follow(self, box: Box, now: Moment) -> None:
        self.box = box
        if self.anchor is None or _gap(self.anchor, box) > 0:
            x, y = (box[0] + box[2]) // 2, (box[1] + box[3]) // 2
            self.anchor, self.anchored_at = (x, y, x, y), now.stream_time
        frame = self.span.frame_of(now)
        if not self.path or (
            self.path[-1][1:] != box and frame >= self.path[-1][0] + self.path_step
        ):
            self.path.append((frame, *box))
        if len(self.path) > _MOST_TRACK_POINTS:
            self.path, self.path_step = self.path[::2], 2 * self.path_step

    def change(self, kind: Literal["start", "end"], reason: str | None = None) -> Change:
        event = replace(
            self.span.event(),
            peak=round(self.peak, 6),
            peak_frame=self.peak_frame,
            box=self.peak_box,
            model=self.cause.model,
            description=self.cause.description or "Something departs from the normal footage.",
            reason=reason,
            track=tuple(self.path),
        )
        return Change(kind, event, self.span.key)

    def end(self, reason: str) -> list[Change]:
        """Nothing, unless its start was announced and its end was not."""
        return [self.change("end", reason)] if self.state == "open" and self.is_announced else []


class EventTracker:
    """Follows one stream. An event starts above the threshold, and goes on above `release`.

    The frame's score decides whether anything is happening, and the anomaly map where. Each region
    of the map continues the nearest event, and one that is far from all of them starts its own.
    """

    def __init__(
        self,
        threshold: float,
        release: float,
        terms: Sequence[TermInfo],
        settle_seconds: float,
        *,
        by_place: bool = True,
        gate: Gate | None = None,
    ) -> None:
        self._gate = gate
        self._threshold, self._release, self._terms = threshold, release, terms
        self._settle_seconds, self._by_place = settle_seconds, by_place
        self._tracks: list[_Track] = []
        self._keys = itertools.count()
        self._size = (0, 0)
        self._previous_time = self._scored_at = -np.inf

    def push(self, now: Moment, evidence: Evidence | None, size: tuple[int, int]) -> list[Change]:
        """Take the next frame, which has no evidence if it has no score."""
        step = min(now.stream_time - self._previous_time, _QUIET_SECONDS / 2)
        self._previous_time, self._size = now.stream_time, size
        changes = []
        if not 0 <= now.stream_time - self._scored_at <= _LONGEST_GAP:
            changes = self.close(INTERRUPTED)
        if evidence is None:
            for track in self._tracks:
                track.unwatched += step
            return changes
        self._scored_at = now.stream_time
        for track in self._tracks:
            track.quiet += step
        if evidence.score > (self._release if self._tracks else self._threshold):
            self._observe(now, evidence)
            changes += self._announce()
        for track in list(self._tracks):
            changes += self._review(track, now)
        return changes

    def close(self, reason: str = ENDED) -> list[Change]:
        """End every open event."""
        tracks, self._tracks = self._tracks, []
        return [change for track in tracks for change in track.end(reason)]

    def set_levels(self, threshold: float, release: float) -> None:
        self._threshold, self._release = threshold, release

    def ongoing(self) -> list[Event]:
        """The events so far of every place that is being followed, announced or not."""
        return [track.change("start").event for track in self._tracks if track.state != "settled"]

    def _announce(self) -> list[Change]:
        changes = []
        for track in self._tracks:
            is_due = track.state == "open" and not track.is_announced
            if is_due and (self._gate is None or self._gate(track.span.first, track.span.last)):
                track.is_announced = True
                changes.append(track.change("start"))
        return changes

    def _observe(self, now: Moment, evidence: Evidence) -> None:
        regions = self._regions(evidence)
        hottest = regions[0]
        seen, unclaimed = self._associate([r for r in regions if r.score > self._release])
        for track, region in seen:
            self._update(track, region, now, evidence, is_worst=region.score >= hottest.score)

        is_alarm = evidence.score > self._threshold
        is_first = all(track.state == "tentative" for track in self._tracks)
        if is_first and is_alarm:
            self._tracks = [self._start(hottest, now, evidence, is_worst=True)]
            self._tracks[0].is_located = self._by_place and hottest.score > self._release
            self._tracks[0].state = "open"
            return
        for region in unclaimed if is_alarm else ():
            if region.score > self._threshold:
                self._tracks.append(self._start(region, now, evidence, is_worst=False))
        for track, region in seen:
            if track.state != "tentative":
                continue
            if region.score <= self._threshold or not is_alarm:
                self._tracks.remove(track)
            elif now.stream_time - track.span.first.stream_time >= _CONFIRM_SECONDS - _ROUNDING:
                track.state = "open"

        # Smoothing holds the score up while the map shows nothing, and so the latest event.
        held = [track for track in self._tracks if track.state == "open"]
        if held and all(track.quiet for track in self._tracks):
            latest = min(held, key=lambda track: track.quiet)
            box = latest.box if latest.is_located else hottest.box
            self._update(latest, Region(box, 0), now, evidence, is_worst=True)

    def _regions(self, evidence: Evidence) -> list[Region]:
        """At least one, each with the map's own value at its peak."""
        found = find_regions(evidence.anomaly_map, self._size)
        if not found:
            return [Region((0, 0, *self._size), 0)]
        if not self._by_place:
            return [Region(found[0].box, evidence.score)]
        peaks = (evidence.anomaly_map[self._cells(r.box, evidence)].max() for r in found)
        regions = [Region(r.box, float(peak)) for r, peak in zip(found, peaks, strict=True)]
        return sorted(regions, key=lambda region: -region.score)

    def _cells(self, box: Box, evidence: Evidence) -> tuple[slice, slice]:
        rows, columns = evidence.anomaly_map.shape
        left, right = (round(x * columns / self._size[0]) for x in box[::2])
        top, bottom = (round(y * rows / self._size[1]) for y in box[1::2])
        return slice(min(top, rows - 1), max(bottom, top + 1)), slice(
            min(left, columns - 1), max(right, left + 1)
        )

    def _associate(self, regions: list[Region]) -> tuple[list[tuple[_Track, Region]], list[Region]]:
        """Each track that is seen, with its region, and the regions that belong to none."""
        pairs = [
            (self._distance(track, region.box), index, region)
            for index, track in enumerate(self._tracks)
            for region in regions
            if self._reaches(track, region.box)
        ]
        claimed: dict[int, Region] = {}
        unclaimed = list(regions)
        # One region for each track first, so that two things that meet can part again.
        for _, index, region in sorted(pairs):
            if index not in claimed and region in unclaimed:
                claimed[index] = region
                unclaimed.remove(region)
        for _, index, region in sorted(pairs):
            track = self._tracks[index]
            if region in unclaimed and self._may_grow(track, region.box):
                claimed[index] = _union(claimed[index], region)
                unclaimed.remove(region)
            elif (
                index not in claimed
                and track.state != "tentative"
                and not _gap(track.box, region.box)
            ):
                # It is hidden in another's region, whose height says nothing of its own.
                claimed[index] = Region(track.box, self._release)
        parts: list[Region] = []
        for region in unclaimed:
            near = (i for i, p in enumerate(parts) if _gap(p.box, region.box) <= self._reach(0))
            if (index := next(near, -1)) < 0:
                parts.append(region)
            else:
                parts[index] = _union(parts[index], region)
        return [(self._tracks[index], region) for index, region in claimed.items()], parts

    def _reach(self, seconds: float) -> float:
        return (_REACH + _SPEED * seconds) * max(self._size)

    def _reaches(self, track: _Track, box: Box) -> bool:
        if track.state == "settled":  # Whatever outgrows it is something new.
            return not _gap(track.box, box) and _area(box) <= 2 * _area(track.box)
        reach = self._reach(track.quiet + track.unwatched)
        return not track.is_located or _gap(track.box, box) <= reach

    def _may_grow(self, track: _Track, box: Box) -> bool:
        """Whether a second region is part of it. Beside what stands still, it is something new."""
        if track.state == "settled":
            return False
        return not track.is_still or _gap(track.box, box) <= self._reach(0) / 2

    def _distance(self, track: _Track, box: Box) -> float:
        if not track.is_located:
            return np.inf
        if track.is_still and track.anchor and not _gap(track.anchor, box):
            return 0  # Its box may have grown round a passer-by, who must not lead it away.
        return float(np.abs(np.subtract(track.box, box)).sum())

    def _start(self, region: Region, now: Moment, evidence: Evidence, is_worst: bool) -> _Track:
        track = _Track(_Span(next(self._keys), now, now), region.box)
        self._update(track, region, now, evidence, is_worst)
        return track

    def _update(
        self, track: _Track, region: Region, now: Moment, evidence: Evidence, is_worst: bool
    ) -> None:
        track.quiet = track.unwatched = 0.0
        if track.state == "settled":
            return
        if self._by_place and not track.is_located and region.score > self._release:
            # Until now its box was on whatever happened to be highest.
            track.is_located, track.path, track.peak = True, [], -np.inf
        track.span.extend(now)
        track.follow(region.box, now)
        level = evidence.score if is_worst else min(evidence.score, region.score)
        if level > track.peak:
            track.peak, track.peak_box = level, region.box
            track.peak_frame = track.span.frame_of(now)
            shares = evidence.terms
            if evidence.term_maps is not None and not is_worst:
                rows, columns = self._cells(region.box, evidence)
                shares = evidence.term_maps[:, rows, columns].amax((1, 2)).cpu().numpy()
            track.cause = self._cause(shares)

    def _cause(self, shares: np.ndarray) -> TermInfo:
        """The largest term of the model whose terms add up to the most."""
        totals = dict.fromkeys((term.model for term in self._terms), 0.0)
        for term, share in zip(self._terms, shares, strict=True):
            totals[term.model] += share
        ranks = [(totals[t.model], share) for t, share in zip(self._terms, shares, strict=True)]
        return self._terms[ranks.index(max(ranks))]

    def _review(self, track: _Track, now: Moment) -> list[Change]:
        """End a track that has gone quiet, or has stayed in one place for long enough."""
        stayed = (track.span.last.stream_time - track.anchored_at) / self._settle_seconds
        if track.quiet >= _QUIET_SECONDS - _ROUNDING or (
            track.state == "tentative" and track.quiet
        ):
            self._tracks.remove(track)
            # A running background may absorb it a moment before it would have settled here.
            reason = SETTLED if stayed >= _NEARLY_SETTLED else GONE
            return track.end(reason)
        if track.state == "open" and self._by_place and stayed >= 1:
            changes = track.end(SETTLED)
            track.state = "settled"
            return changes
        return []


class ViewTracker:
    """Turns what the scene says of a stream's frames into the faults `moved` and `unknown-view`."""

    def __init__(self) -> None:
        self._keys = itertools.count(-1, -1)
        self._unknown: _Span | None = None
        self._announced = self._shift = (0.0, 0.0)
        self._shifted_at: Moment | None = None

    def push(
        self, now: Moment, shift: tuple[float, float], is_unknown: bool, width: int
    ) -> list[Change]:
        """`shift` and the picture's `width` are in source pixels."""
        changes = []
        if is_unknown and self._unknown:
            self._unknown.extend(now)
        elif is_unknown:
            self._unknown = _Span(next(self._keys), now, now)
            changes.append(Change("start", _unknown_view(self._unknown), self._unknown.key))
        else:
            changes += self.close("The view is known again.")

        if shift != self._shift:
            self._shift, self._shifted_at = shift, now
        since = self._shifted_at
        # A camera that shakes has not moved: only a shift that holds counts.
        if since and now.stream_time - since.stream_time >= _SECONDS_TO_HOLD:
            right, down = np.subtract(shift, self._announced).round().astype(int)
            self._shifted_at = None
            if np.hypot(right, down) >= _LEAST_MOVE * width:
                self._announced = shift
                changes += self._moved(since, right, down)
        return changes

    def close(self, reason: str = ENDED) -> list[Change]:
        span, self._unknown = self._unknown, None
        if span is None:
            return []
        return [Change("end", replace(_unknown_view(span), reason=reason), span.key)]

    def _moved(self, when: Moment, right: int, down: int) -> list[Change]:
        span = _Span(next(self._keys), when, when)
        steps = ((right, "right", "left"), (down, "down", "up"))
        words = [f"{abs(n)} {ahead if n > 0 else back}" for n, ahead, back in steps if n]
        description = f"The camera has moved. In pixels, its picture is {' and '.join(words)}."
        event = replace(span.event(), kind="moved", description=description)
        ended = replace(event, reason="The new position is being followed.")
        return [Change("start", event, span.key), Change("end", ended, span.key)]


def _unknown_view(span: _Span) -> Event:
    description = "This is not a view that the model knows."
    return replace(span.event(), kind="unknown-view", description=description)


def _gap(first: Box, second: Box) -> int:
    """The distance between two boxes along the axis where they are furthest apart."""
    across = max(first[0] - second[2], second[0] - first[2])
    down = max(first[1] - second[3], second[1] - first[3])
    return max(across, down, 0)


def _area(box: Box) -> int:
    return (box[2] - box[0]) * (box[3] - box[1])


def _union(first: Region, second: Region) -> Region:
    left, top = np.minimum(first.box[:2], second.box[:2]).tolist()
    right, bottom = np.maximum(first.box[2:], second.box[2:]).tolist()
    return Region((left, top, right, bottom), max(first.score, second.score))
