"""The commands that write a model: `train`, `calibrate`, `import` and `export`."""

import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from pdiff.cli import options
from pdiff.errors import PdiffError

logger = logging.getLogger(__name__)


def train(
    recipe: options.RecipeName,
    given: options.DataOrCameras,
    out: Annotated[Path | None, Option(metavar="MODEL", help="The model folder to write.")] = None,
    minutes: options.Minutes = None,
    trust: options.Trust = None,
    seed: Annotated[int, Option(min=0, help="The random seed.")] = 0,
    sets: options.Sets = None,
    size: options.Size = None,
    fps: options.Fps = None,
    device: options.Device = None,
    plugins: options.Plugins = None,
    init: Annotated[
        Path | None,
        Option(metavar="MODEL", help="Fine-tune: start from this model's weights, where they fit."),
    ] = None,
    validate: Annotated[
        Path | None, Option(metavar="PATH", help="Log the AUC on this footage during training.")
    ] = None,
    labels: Annotated[
        Path | None,
        Option(metavar="FILE", help="The labels for --validate, unless it is a benchmark."),
    ] = None,
    protocol: Annotated[
        str, Option(metavar="NAME", help="The protocol for --validate, as in eval.")
    ] = "default",
    validate_every: Annotated[
        int | None,
        Option(
            min=1, metavar="STEPS", help="How often to validate. Default: ten times in the run."
        ),
    ] = None,
    keep_every: Annotated[
        int | None,
        Option(
            min=1, metavar="STEPS", help="Keep a checkpoint in MODEL/kept, every so many steps."
        ),
    ] = None,
    resume: Annotated[
        bool,
        Option("--resume", help="Continue from the last checkpoint, or extend a finished run."),
    ] = False,
    overwrite: options.Overwrite = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print the recipe and a time estimate, and don't train.")
    ] = False,
) -> None:
    """Train on normal footage, and write a model folder."""
    from pdiff.distributed import is_main_process
    from pdiff.recipes.load import load_recipe

    if not resume:
        load_recipe(recipe, sets or (), size)  # A mistake is reported before the slow imports.
    from pdiff.live.recorder import footage_for_training
    from pdiff.model.checkpoint import find_model
    from pdiff.training import train as training
    from pdiff.training.trainer import Interrupted
    from pdiff.training.validation import Validation

    if minutes and not resume:  # A mistake in these must not wait for the recording.
        if init:
            find_model(init)
        if validate:
            Validation(load_recipe(recipe, sets or (), size), validate, labels, protocol, None, fps)
    data = footage_for_training(
        given,
        minutes,
        None if dry_run else out,
        lambda: load_recipe(recipe, sets or (), size).footage,
        trust=trust,
        resume=resume,
        overwrite=overwrite,
    )
    if dry_run:
        result = training.dry_run(
            load_recipe(recipe, sets or (), size), data, fps=fps, device=device
        )
    elif out is None:
        raise PdiffError("Give the model folder to write with --out.")
    else:
        try:
            training.train(
                recipe,
                data,
                out,
                seed=seed,
                overrides=sets or (),
                size=size,
                fps=fps,
                device=device,
                resume=resume,
                init=init,
                validate=validate,
                labels=labels,
                protocol=protocol,
                validate_every=validate_every,
                keep_every=keep_every,
                overwrite=overwrite,
            )
        except Interrupted as stop:
            logger.info(str(stop))
            raise Exit(130) from None
        result = str(out)
    if is_main_process():
        print(result)


def calibrate(
    model: options.ModelFolder,
    data: options.Data,
    false_alarms_per_hour: Annotated[
        float | None,
        Option(
            metavar="N",
            help="Set the lowest threshold that keeps false alarms under this rate. "
            "Default: set it above the normal scores.",
        ),
    ] = None,
    afresh: Annotated[
        bool,
        Option(
            "--afresh", help="Calibrate on this footage alone, forgetting the training footage."
        ),
    ] = False,
    keep_outliers: Annotated[
        bool,
        Option(
            "--keep-outliers",
            help="Treat all the footage as normal, even parts that look anomalous.",
        ),
    ] = False,
    sets: options.ScoringSets = None,
    fps: options.Fps = None,
    device: options.Device = None,
    plugins: options.Plugins = None,
) -> None:
    """Set a model's threshold from more normal footage."""
    from pdiff import calibrating
    from pdiff.inference.calibration import describe

    result = calibrating.calibrate(
        model,
        data,
        false_alarms_per_hour=false_alarms_per_hour,
        afresh=afresh,
        keep_outliers=keep_outliers,
        overrides=sets or (),
        fps=fps,
        device=device,
    )
    print(describe(result, false_alarms_per_hour))


def import_(
    checkpoint: Annotated[Path, Argument(help="A checkpoint of MA-PDM's authors' code.")],
    out: Annotated[Path, Option(metavar="MODEL", help="The model folder to write.")],
    overwrite: options.Overwrite = False,
    plugins: options.Plugins = None,
) -> None:
    """Turn another project's checkpoint into a model folder."""
    from pdiff.model.importing import import_checkpoint

    import_checkpoint(checkpoint, out, overwrite=overwrite)
    logger.info("It gives scores now. For events, set a threshold with `pdiff calibrate`.")
    print(out)


def export(
    model: options.ModelFolder,
    out: Annotated[Path, Option(metavar="MODEL", help="The model folder to write.")],
    sets: options.ScoringSets = None,
    plugins: options.Plugins = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Export a model's networks to ONNX. score, eval and watch can run the new folder."""
    from pdiff import exporting

    errors = exporting.export(model, out, overrides=sets or (), overwrite=overwrite)
    for name, error in errors.items():
        print(f"{name}: agrees with PyTorch to {error:.1g}")
    print(out)
