"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def _load_plugins(paths: list[Path] | None) -> list[Path] | None:
    if paths:
        from pdiff.core.registry import load_plugin

        for path in paths:
            load_plugin(path)
    return paths


Plugins = Annotated[
    list[Path] | None,
    Option(
        "--plugin",
        metavar="FILE",
        callback=_load_plugins,
        help="Load the components in this Python file.",
    ),
]
"""The files are loaded as the command line is read, so a command need not use the value."""
RecipeName = Annotated[
    str, Argument(metavar="RECIPE", help="A built-in recipe, such as fast, or a YAML file.")
]
ModelFolder = Annotated[Path, Argument(metavar="MODEL", help="A model folder.")]
AnyModel = Annotated[
    Path, Argument(metavar="MODEL", help="A model folder, a checkpoint, or hf://OWNER/NAME.")
]
Data = Annotated[
    list[Path],
    Option(metavar="PATH", help="A video, a folder of frames, a folder of either, or a benchmark."),
]
DataOrCameras = Annotated[
    list[str],
    Option(
        "--data",
        metavar="PATH",
        help="A video, a folder of frames, a folder of either, a benchmark, or a live camera.",
    ),
]
Minutes = Annotated[
    float | None, Option(metavar="N", help="How long to record a live camera that --data names.")
]
Trust = Annotated[
    Path | None,
    Option(metavar="FILE", help="Trust the camera certificates in this PEM file."),
]
Sets = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change the recipe, as in train.steps=500."),
]
ScoringSets = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change a scoring setting, as in score.smoothing=2."),
]
Size = Annotated[
    str | None, Option(help="Use a preset size of the recipe, such as tiny for a quick trial.")
]
Fps = Annotated[
    float | None,
    Option(help="The frame rate, for folders of frames and raw streams such as .h264."),
]
Device = Annotated[str | None, Option(help="cpu or cuda. Default: a GPU if there is one.")]
Ignores = Annotated[
    list[str] | None,
    Option(
        "--ignore",
        metavar="REGION",
        help="Ignore a rectangle, X_MIN,Y_MIN,X_MAX,Y_MAX in pixels, or a mask image's white area.",
    ),
]
Threshold = Annotated[
    float | None, Option(metavar="X", help="Start events above this score. Default: the model's.")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what is in --out.")]
