"""Watching a whole site from its file, and following changes to that file and to its models."""

import json
import logging
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from zoneinfo import ZoneInfo

from pdiff.core.registry import Choice
from pdiff.errors import PdiffError, reason_for
from pdiff.inference.detector import Detector
from pdiff.inference.masks import Outside, Polygon
from pdiff.live.cameras import CameraSetup, Period, Rules, group_sources
from pdiff.live.config import CameraConfig, SiteFile
from pdiff.live.models import ModelFolder, checking
from pdiff.live.monitor import monitoring
from pdiff.live.outbox import open_outbox
from pdiff.live.sinks import Sink
from pdiff.live.sources import LiveSource, find_sources
from pdiff.live.watcher import WatchLoop
from pdiff.video.preprocess import ASPECT_TOLERANCE
from pdiff.video.source import Video

logger = logging.getLogger(__name__)

_FIXED_WHILE_RUNNING = ("listen", "state")


@dataclass
class _Plan:
    """A site's file, with all that it names opened."""

    file: SiteFile
    models: dict[str, ModelFolder] = field(default_factory=dict)
    """By `_model_key`. Cameras that share a model are scored in shared batches."""
    sinks: dict[str, Sink] = field(default_factory=dict)
    sources: dict[str, list[LiveSource | Video]] = field(default_factory=dict)


class Site:
    """Relative paths in the file are taken from the working directory.

    `sinks` are given every camera's notices, besides those in the file.
    """

    def __init__(self, path: Path, sinks: Mapping[str, Sink], device: str | None = None) -> None:
        self._path, self._given_sinks, self._device = path, sinks, device
        self._reload_is_wanted, self._is_current = False, True
        self._plan = self._open(SiteFile(path), None)
        self.loop = WatchLoop(self._cameras(self._plan, {}))

    def reload(self) -> None:
        """Read the file again soon. Any thread may call this, and so may a signal handler."""
        self._reload_is_wanted = True

    def run(self) -> None:
        """Watch until every source has ended, or until `loop.stop`."""
        file, config = self._plan.file, self._plan.file.config
        with ExitStack() as stack:
            with file.blaming("state"):
                folder = (config.state or self._path.with_suffix(".state")).expanduser()
                names = {*self._given_sinks, *self._plan.sinks}
                self.loop.outbox = stack.enter_context(open_outbox(folder, names))
            with file.blaming("listen"):
                stack.enter_context(monitoring(self.loop, config.listen, lambda: self._is_current))
            stack.enter_context(checking(self._check))
            self.loop.run()

    def _check(self) -> None:
        if self._reload_is_wanted:
            self._reload_is_wanted = False
            self._reload()
        for key, model in self._plan.models.items():
            model.refresh(partial(self._use_model, key))

    def _use_model(self, key: str, detector: Detector) -> None:
        cameras = self._cameras(self._plan, {key: detector})
        self._require_fit(self._plan.file, cameras)
        self.loop.change(cameras)

    def _reload(self) -> None:
        try:
            file = SiteFile(self._path)
            for key in _FIXED_WHILE_RUNNING:
                if getattr(file.config, key) != getattr(self._plan.file.config, key):
                    with file.blaming(key):
                        raise PdiffError("changing this takes a restart.")
            plan = self._open(file, self._plan)
            cameras = self._cameras(plan, {})
            self._require_fit(file, cameras)
        except Exception as error:
            self._is_current = False
            logger.error(f"The old settings stay. {reason_for(error)}")
        else:
            self._plan, self._is_current = plan, True
            self.loop.change(cameras)
            logger.info(f"Reloaded {self._path}. Watching {', '.join(file.config.cameras)}.")

    def _open(self, file: SiteFile, before: _Plan | None) -> _Plan:
        """The models and sinks that `before` has as they are wanted now are not opened again."""
        plan = _Plan(file)
        for name, camera in file.config.cameras.items():
            with file.blaming("cameras", name, "source"):
                plan.sources[name] = find_sources({name: camera.source}, camera.fps)
        earlier = _sink_choices(before.file) if before else {}
        for name, (keys, choice) in _sink_choices(file).items():
            with file.blaming(*keys):
                if name in self._given_sinks:
                    raise PdiffError("this name is taken.")
                is_same = before and earlier.get(name) == (keys, choice)
                plan.sinks[name] = before.sinks[name] if before and is_same else choice.build()
        opened = dict(before.models) if before else {}
        for name, camera in file.config.cameras.items():
            if (key := _model_key(camera)) not in opened:
                with file.blaming("cameras", name, "model"):
                    folder = Path(camera.model).expanduser()
                    opened[key] = ModelFolder(folder, camera.set, self._device)
            plan.models[key] = opened[key]
        return plan

    def _cameras(self, plan: _Plan, newer: Mapping[str, Detector]) -> list[CameraSetup]:
        """`newer` has versions of models that are on trial."""
        site, cameras = plan.file.config, []
        timezone = ZoneInfo(site.timezone) if site.timezone else None
        for name, camera in site.cameras.items():
            key = _model_key(camera)
            watched = [Polygon(n, zone.watch) for n, zone in camera.zones.items() if zone.watch]
            ignored = [Polygon(n, zone.ignore) for n, zone in camera.zones.items() if zone.ignore]
            outside = [Outside(watched)] if watched else []
            with plan.file.blaming("cameras", name, "masks"):
                detector = newer.get(key, plan.models[key].detector)
                detector = detector.ignoring(
                    *ignored, *outside, *map(Path.expanduser, camera.masks)
                )
            if camera.threshold is not None:
                detector = detector.with_threshold(camera.threshold)
            if camera.least_seconds >= (settle := detector.recipe.events.settle_seconds):
                with plan.file.blaming("cameras", name, "least_seconds"):
                    raise PdiffError(
                        f"a thing that stays becomes part of the scene after {settle:g} s, so it "
                        "would never be announced. Give less, or raise events.settle_seconds "
                        "under this camera's `set`."
                    )

            shared = site.sinks if camera.shared_sinks is None else camera.shared_sinks
            names = [*shared, *(_own_sink(name, sink) for sink in camera.sinks)]
            sinks = {**self._given_sinks, **{sink: plan.sinks[sink] for sink in names}}
            changes = camera.settings.model_dump(exclude_unset=True)
            settings = site.settings.model_copy(update=changes)
            schedule = [Period.parse(text) for text in camera.schedule or ()]
            rules = Rules(camera.least_seconds, schedule, timezone, watched)
            with plan.file.blaming("cameras", name, "model"):
                for sources in group_sources(plan.sources[name]):
                    cameras.append(CameraSetup(sources, detector, sinks, settings, rules))
        return cameras

    def _require_fit(self, file: SiteFile, cameras: list[CameraSetup]) -> None:
        """Refuse zones and models that don't suit the picture that a camera is already sending."""
        running = {channel.name: channel for channel in self.loop.channels}
        for camera in cameras:
            channel = running.get(camera.name)
            if not channel or channel.camera.sources != camera.sources or not channel.scored_at:
                continue
            with file.blaming("cameras", camera.name, "zones"):
                if camera.detector.ignored.regions:
                    camera.detector.ignored.mask(channel.stream.size)
            with file.blaming("cameras", camera.name, "model"):
                _require_same_shape(channel.camera.detector, camera.detector, channel.stream.size)


def _require_same_shape(old: Detector, new: Detector, size: tuple[int, int]) -> None:
    wanted = new.preprocessing
    shapes = (size[0] / size[1], old.preprocessing.aspect)
    if wanted.stretch or wanted.aspect is None:
        return
    if all(not shape or abs(shape / wanted.aspect - 1) > ASPECT_TOLERANCE for shape in shapes):
        raise PdiffError(
            f"its footage is {wanted.aspect:.2f}:1, and the camera's is {size[0]}x{size[1]}."
        )


def _model_key(camera: CameraConfig) -> str:
    return json.dumps([str(Path(camera.model)), camera.set], sort_keys=True)


def _own_sink(camera: str, sink: str) -> str:
    return f"{camera}/{sink}"


def _sink_choices(file: SiteFile) -> dict[str, tuple[tuple[str, ...], Choice[Sink]]]:
    """Every sink by its name in messages, with the keys under which it stands."""
    found: dict[str, tuple[tuple[str, ...], Choice[Sink]]] = {
        name: (("sinks", name), choice) for name, choice in file.config.sinks.items()
    }
    for camera, config in file.config.cameras.items():
        for name, choice in config.sinks.items():
            keys = ("cameras", camera, "sinks", name)
            if _own_sink(camera, name) in found:
                with file.blaming(*keys):
                    raise PdiffError(f"another sink is already called {_own_sink(camera, name)}.")
            found[_own_sink(camera, name)] = keys, choice
    return found
