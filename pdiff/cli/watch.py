"""`pdiff watch`."""

import errno
import json
import logging
import os
import signal
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import chdir
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO, TypeVar

from typer import Argument, Context, Exit, Option

from pdiff.cli import options
from pdiff.errors import PdiffError
from pdiff.urls import resembles_url

if TYPE_CHECKING:
    from pdiff.inference.detector import Detector
    from pdiff.live.sinks import Notice, Sink
    from pdiff.live.watcher import WatchLoop

logger = logging.getLogger(__name__)

T = TypeVar("T")

_BESIDE_CONFIG = ("config", "check", "device", "plugins")


def watch(
    context: Context,
    model: Annotated[Path | None, Argument(metavar="[MODEL]", help="A model folder.")] = None,
    sources: Annotated[
        list[str] | None,
        Argument(
            metavar="[SOURCE...]", help="RTSP or HTTP URLs, webcam numbers, files or folders."
        ),
    ] = None,
    config: Annotated[
        Path | None,
        Option(metavar="FILE", help="Watch the site in this YAML file. SIGHUP reloads it."),
    ] = None,
    check: Annotated[
        bool, Option("--check", help="Only check the site's file and its models.")
    ] = False,
    schema: Annotated[
        bool, Option("--schema", help="Only print the JSON schema of a site's file.")
    ] = False,
    names: Annotated[
        list[str] | None,
        Option("--name", metavar="NAME", help="A name for a source. Give one for each, in order."),
    ] = None,
    webhook: Annotated[
        str | None,
        Option(
            metavar="URL", envvar="PDIFF_WEBHOOK", help="Also post each line of JSON to this URL."
        ),
    ] = None,
    clips: Annotated[
        Path | None, Option(metavar="DIR", help="Save a clip of each anomaly here.")
    ] = None,
    snapshots: Annotated[
        Path | None,
        Option(metavar="DIR", help="Save a picture of each anomaly here, with its box."),
    ] = None,
    listen: Annotated[
        str | None,
        Option(metavar="[HOST:]PORT", help="Serve /healthz and /metrics. Default host: loopback."),
    ] = None,
    sinks: Annotated[
        list[str] | None,
        Option(
            "--sink",
            metavar="SINK",
            help="Also send alarms to a sink: NAME, or '{type: NAME, OPTION: VALUE}'.",
        ),
    ] = None,
    ignore: options.Ignores = None,
    max_lag: Annotated[
        float, Option(metavar="SECONDS", help="Skip live frames that have waited this long.")
    ] = 2,
    lost_after: Annotated[
        float,
        Option(metavar="SECONDS", help="Report a camera as lost after this long with no frame."),
    ] = 5,
    frozen_after: Annotated[
        float,
        Option(metavar="SECONDS", help="Report a camera as frozen after this long with no change."),
    ] = 10,
    covered_after: Annotated[
        float,
        Option(
            metavar="SECONDS", help="Report a camera as covered after this long with no detail."
        ),
    ] = 2,
    unscored_after: Annotated[
        float,
        Option(metavar="SECONDS", help="Report a fault after this much footage gets no score."),
    ] = 3,
    sink_timeout: Annotated[
        float,
        Option(metavar="SECONDS", help="At the end, wait this long for a sink that is stuck."),
    ] = 60,
    trust: options.Trust = None,
    fps: options.Fps = None,
    sets: options.ScoringSets = None,
    threshold: options.Threshold = None,
    device: options.Device = None,
    plugins: options.Plugins = None,
) -> None:
    """Watch live cameras. Print a line of JSON when an event starts and when it ends."""
    if schema:
        from pdiff.live.config import site_schema

        print(json.dumps(site_schema(), indent=2))
        return
    if config:
        _refuse_options_beside_config(context)
        _watch_site(config, device, check)
        return
    if check:
        raise PdiffError("--check needs --config.")
    if model is None or not sources:
        raise PdiffError("Give a model folder and then the sources, or --config.")
    if names and not len(names) == len(set(names)) == len(sources):
        raise PdiffError(f"Give a different --name for each of the {len(sources)} sources.")
    if resembles_url(str(model)) and not model.exists():
        raise PdiffError("Give the model folder first, and then the sources.")

    from pdiff.live.models import ModelFolder, checking
    from pdiff.live.monitor import monitoring
    from pdiff.live.sources import WatchSettings
    from pdiff.live.watcher import Watcher

    settings = _validated(
        "watch",
        lambda: WatchSettings(
            max_lag=max_lag,
            lost_after=lost_after,
            frozen_after=frozen_after,
            covered_after=covered_after,
            unscored_after=unscored_after,
            sink_timeout=sink_timeout,
            trust=trust,
        ),
    )
    shared, own = _regions(ignore or (), names or ())
    folder = ModelFolder(model, sets or (), device)
    wanted: list[Any] = [_with_secrets(_parsed(text)) for text in sinks or ()]
    if webhook:
        wanted.append({"type": "webhook", "url": _with_secrets(webhook)})
    if clips:
        wanted.append({"type": "clip", "folder": clips})
    if snapshots:
        wanted.append({"type": "snapshot", "folder": snapshots})
    given = dict(zip(names, sources, strict=True)) if names else sources

    def adjusted(detector: "Detector") -> "Detector":
        detector = detector.ignoring(*shared)
        return detector if threshold is None else detector.with_threshold(threshold)

    def stop_alone() -> None:
        logger.info("Standard output has closed, and there is no other sink. Stopping.")
        watcher.stop()

    all_sinks = [_standard_output(None if wanted else stop_alone), *map(_sink, wanted)]
    detector = adjusted(folder.detector)
    watcher = Watcher(detector, given, all_sinks, ignore=own, fps=fps, settings=settings)
    _stop_on_signals(watcher)
    # `nohup` asks for SIGHUP to be ignored.
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        _on_hang_up(watcher.stop)
    refresh = partial(folder.refresh, lambda newer: watcher.use(adjusted(newer)))
    with monitoring(watcher, listen), checking(refresh):
        logger.info(f"Watching {', '.join(watcher.tallies)}. Stop with Ctrl-C.")
        watcher.run()
    _conclude(watcher)


def _refuse_options_beside_config(context: Context) -> None:
    for parameter in context.command.params:
        source = context.get_parameter_source(parameter.name or "")
        if source and source.name == "COMMANDLINE" and parameter.name not in _BESIDE_CONFIG:
            shown = parameter.opts[0] if parameter.opts[0].startswith("-") else "a model or source"
            raise PdiffError(f"With --config, {shown} belongs in the site's file.")


def _watch_site(path: Path, device: str | None, only_check: bool) -> None:
    # First of all, since by default a reload that is asked for during start-up would kill it.
    early: list[None] = []
    _on_hang_up(lambda: early.append(None))
    from pdiff.live.site import Site

    if not path.is_file():
        raise PdiffError(f"The site's file {path} does not exist.")
    with chdir(path.parent):
        site = Site(Path(path.name), {"standard output": _standard_output(None)}, device)
        names = ", ".join(site.loop.tallies)
        if only_check:
            print(f"{path} is valid: {names}")
            return
        _stop_on_signals(site.loop)
        _on_hang_up(site.reload)
        if early:
            site.reload()
        logger.info(f"Watching {names}. Stop with Ctrl-C, and reload with SIGHUP.")
        site.run()
    _conclude(site.loop)


def _conclude(loop: "WatchLoop") -> None:
    for name, tally in loop.tallies.items():
        frames = f"scored {tally.scored:,}, unscored {tally.unscored:,}, dropped {tally.dropped:,}"
        logger.info(f"{name}: frames {frames}; anomalies {tally.anomalies:,}.")
    if loop.undelivered or any(tally.error for tally in loop.tallies.values()):
        raise Exit(1)


def _standard_output(when_closed: Callable[[], None] | None) -> "Sink":
    from pdiff.live.watcher import FunctionSink

    def show(notice: "Notice") -> None:
        if _print_line(notice.to_json()):
            return
        if when_closed:
            when_closed()
        else:
            logger.warning("standard output has closed. The other sinks go on.")

    return FunctionSink(show)


def _print_line(line: str) -> bool:
    """False, once, when the reader has gone: `head` has finished, or the terminal has hung up."""
    try:
        print(line, flush=True)
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.EIO):
            raise
        _discard(sys.stdout)
        return False
    return True


def _discard(stream: TextIO) -> None:
    """Send a dead stream's output nowhere, or Python would fail to flush it as it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _stop_on_signals(loop: "WatchLoop") -> None:
    def interrupt(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)  # A second one doesn't wait for the sinks.
        loop.stop()

    signal.signal(signal.SIGINT, interrupt)
    signal.signal(signal.SIGTERM, interrupt)


def _on_hang_up(action: Callable[[], None]) -> None:
    def hang_up(*_: object) -> None:  # A closing terminal may send this twice.
        if had_terminal and not sys.stderr.isatty():
            _discard(sys.stderr)
        action()

    had_terminal = sys.stderr.isatty()
    if sys.platform != "win32":
        signal.signal(signal.SIGHUP, hang_up)


def _regions(
    given: Sequence[str], names: Collection[str]
) -> tuple[list[str], dict[str, list[str]]]:
    """Those for every source, and those given as NAME=REGION."""
    shared, own = [], defaultdict[str, list[str]](list)
    for text in given:
        name, equals, region = text.partition("=")
        if equals and (name in names or not Path(text).is_file()):
            own[name].append(region)
        else:
            shared.append(text)
    return shared, own


def _parsed(text: str) -> Any:
    from pdiff.recipes.document import parse_document

    try:
        return parse_document(text, "--sink").value
    except PdiffError:  # Its message may quote the text, which may hold a secret.
        raise PdiffError(
            "--sink takes a name, or YAML such as '{type: clip, folder: x}'."
        ) from None


def _with_secrets(given: Any) -> Any:
    from pdiff.live.sources import with_secrets

    if isinstance(given, dict):
        return {key: _with_secrets(value) for key, value in given.items()}
    return with_secrets(given) if isinstance(given, str) else given


def _sink(given: Any) -> "Sink":
    from pdiff.core.registry import Choice
    from pdiff.live.sinks import Sink

    return _validated("--sink", lambda: Choice.of(Sink, given)).build()


def _validated(subject: str, make: Callable[[], T]) -> T:
    from pydantic import ValidationError

    try:
        return make()
    except ValidationError as error:  # Its full text quotes the values.
        first = error.errors()[0]
        raise PdiffError(": ".join(map(str, (subject, *first["loc"], first["msg"])))) from None
    except ValueError as error:
        raise PdiffError(f"{subject}: {error}") from None
