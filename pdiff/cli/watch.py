"""`pdiff watch`."""

import errno
import logging
import os
import signal
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO, TypeVar

from typer import Argument, Exit, Option

from pdiff.cli import options
from pdiff.errors import PdiffError
from pdiff.urls import resembles_url

if TYPE_CHECKING:
    from pdiff.live.sinks import Notice, Sink
    from pdiff.live.watcher import Watcher

logger = logging.getLogger(__name__)

T = TypeVar("T")


def watch(
    model: options.ModelFolder,
    sources: Annotated[
        list[str],
        Argument(metavar="SOURCE...", help="RTSP or HTTP URLs, webcam numbers, files or folders."),
    ],
    names: Annotated[
        list[str] | None,
        Option("--name", metavar="NAME", help="What to call a source. Give one each, in order."),
    ] = None,
    webhook: Annotated[
        str | None, Option(metavar="URL", envvar="PDIFF_WEBHOOK", help="Post each line here too.")
    ] = None,
    clips: Annotated[
        Path | None, Option(metavar="DIR", help="Save a clip of each anomaly here.")
    ] = None,
    sinks: Annotated[
        list[str] | None,
        Option("--sink", metavar="SINK", help="A sink's name, or '{type: NAME, OPTION: VALUE}'."),
    ] = None,
    ignore: options.Ignores = None,
    max_lag: Annotated[
        float, Option(help="Skip live frames that have waited so many seconds.")
    ] = 2,
    lost_after: Annotated[float, Option(help="Seconds of silence that mean a lost camera.")] = 5,
    frozen_after: Annotated[
        float, Option(help="Seconds with no new picture that mean frozen.")
    ] = 10,
    covered_after: Annotated[float, Option(help="Seconds with no detail that mean covered.")] = 2,
    unscored_after: Annotated[
        float, Option(help="Seconds of footage with no score that mean a fault.")
    ] = 3,
    sink_timeout: Annotated[
        float, Option(help="At the end, give up a sink that takes nothing for so many seconds.")
    ] = 60,
    trust: Annotated[
        Path | None,
        Option(metavar="FILE", help="Accept the certificates in this PEM file, from cameras."),
    ] = None,
    fps: options.Fps = None,
    sets: options.ScoringSets = None,
    threshold: options.Threshold = None,
    device: options.Device = None,
    plugins: options.Plugins = None,
) -> None:
    """Watch cameras, and print a line of JSON when an event starts and when it ends."""
    if names and not len(names) == len(set(names)) == len(sources):
        raise PdiffError(f"Give a different --name for each of the {len(sources)} sources.")
    if resembles_url(str(model)) and not model.exists():
        raise PdiffError("Give the model folder first, and then the sources.")

    from pdiff.inference.detector import Detector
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
    detector = Detector.load(
        model, device=device, overrides=sets or (), threshold=threshold
    ).ignoring(*shared)
    detector.runtime.limit_kernel_caches()
    wanted: list[Any] = [_with_secrets(_parsed(text)) for text in sinks or ()]
    if webhook:
        wanted.append({"type": "webhook", "url": _with_secrets(webhook)})
    if clips:
        wanted.append({"type": "clip", "folder": clips})
    given = dict(zip(names, sources, strict=True)) if names else sources

    def show(notice: "Notice") -> None:
        if _print_line(notice.to_json()):
            return
        if wanted:
            logger.warning("standard output has closed. The other sinks go on.")
        else:
            logger.info("Standard output has closed, and there is no other sink. Stopping.")
            watcher.stop()

    all_sinks: list[Sink | Callable[[Notice], None]] = [show, *map(_sink, wanted)]
    watcher = Watcher(detector, given, all_sinks, ignore=own, fps=fps, settings=settings)
    _stop_on_signals(watcher)
    logger.info(f"Watching {', '.join(watcher.tallies)}. Stop with Ctrl-C.")
    tallies = watcher.run()
    for name, tally in tallies.items():
        frames = f"scored {tally.scored:,}, unscored {tally.unscored:,}, dropped {tally.dropped:,}"
        logger.info(f"{name}: frames {frames}; anomalies {tally.anomalies:,}.")
    if watcher.undelivered or any(tally.error for tally in tallies.values()):
        raise Exit(1)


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


def _stop_on_signals(watcher: "Watcher") -> None:
    def interrupt(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)  # A second one doesn't wait for the sinks.
        watcher.stop()

    def hang_up(*_: object) -> None:  # A closing terminal may send this twice.
        if had_terminal and not sys.stderr.isatty():
            _discard(sys.stderr)
        watcher.stop()

    had_terminal = sys.stderr.isatty()
    signal.signal(signal.SIGINT, interrupt)
    signal.signal(signal.SIGTERM, interrupt)
    # Windows has no SIGHUP, and `nohup` asks for it to be ignored.
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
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
