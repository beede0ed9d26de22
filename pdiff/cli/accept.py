"""The command `accept`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from pdiff.cli import options
from pdiff.console import counted, printable
from pdiff.errors import PdiffError

if TYPE_CHECKING:
    from pdiff.model.io import Acceptance


def accept(
    model: options.ModelFolder,
    videos: Annotated[
        list[Path] | None,
        Argument(metavar="[VIDEO]...", help="Normal footage, or a clip that watch saved."),
    ] = None,
    results: Annotated[
        Path | None,
        Option(
            "--results",
            "--clips",
            metavar="DIR",
            help="The folder that score or eval wrote, or the one that holds watch's clips.",
        ),
    ] = None,
    event: Annotated[
        list[str] | None, Option(metavar="ID", help="The id of an event in that folder.")
    ] = None,
    marked: Annotated[
        Path | None, Option(metavar="FILE", help="The normal.json that you saved from the report.")
    ] = None,
    list_: Annotated[bool, Option("--list", help="Show what has been accepted.")] = False,
    undo: Annotated[
        list[int] | None,
        Option(metavar="NUMBER", help="Undo the entry with this number in --list."),
    ] = None,
    fps: options.Fps = None,
    device: options.Device = None,
    plugins: options.Plugins = None,
) -> None:
    """Mark videos or events as normal, without training again."""
    from pdiff import accepting
    from pdiff.report.marked import read_marked

    adds = bool(videos or results or event or marked)
    if adds + list_ + bool(undo) != 1:
        raise PdiffError("Give one of: videos or events to accept, --list, or --undo.")
    if list_:
        lines = [_line(each) for each in accepting.accepted(model)] or ["Nothing is accepted."]
    elif undo:
        lines = [f"Took back {_line(each)}" for each in accepting.undo_accept(model, undo)]
    else:
        ids = [*(event or ()), *(read_marked(marked) if marked else ())]
        if marked and not ids:
            raise PdiffError(f"{marked} marks no event.")
        added = accepting.accept(
            model, videos or (), results=results, events=ids, fps=fps, device=device
        )
        lines = [f"Accepted {_line(each)}" for each in added]
    print("\n".join(lines))


def _line(each: "Acceptance") -> str:
    what = each.video
    if each.event:
        what = f"the event {each.event}, from {each.start:.1f} s to {each.end:.1f} s of {what}"
    kept = counted(each.patterns, "pattern") if each.patterns else "nothing in it raised an alarm"
    return printable(f"{each.number}: {what} ({kept}; {each.when})")
