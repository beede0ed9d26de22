"""Opening a trained model under other scoring settings."""

from pathlib import Path

from pdiff.footage import find_videos
from pdiff.network.folder import fill, load_model
from pdiff.network.network import Network
from pdiff.recipes import load_recipe
from pdiff.scoring.calibration import fit_calibration
from pdiff.scoring.detector import Detector
from pdiff.scoring.normal import Normal, normal_videos


def open_as(
    recipe: Path, model: Path, normal: Path, fps: float | None, device: str | None
) -> Detector:
    """The model's weights in another recipe. Scales that no longer hold are measured again."""
    trained, card = load_model(model)
    network = Network(load_recipe(recipe), card.preparation, card.cameras)
    fill(network, trained.state_dict(), "rescore changes the network, so its weights don't fit")
    detector = Detector(network, card, device)
    if _scales_are_stale(network, trained):
        card.calibration = fit_calibration(detector.runtime, _first_videos(detector, normal, fps))
    return detector


def _scales_are_stale(network: Network, trained: Network) -> bool:
    for name, term in network.terms.items():
        before, model = trained.terms.get(name), str(term.model)
        same_term = before and before.model_copy(update={"weight": term.weight}) == term
        same_model = network.recipe.models[model] == trained.recipe.models.get(model)
        if term.scale != "none" and not (same_term and same_model):
            return True
    return False


def _first_videos(detector: Detector, normal: Path, fps: float | None) -> list[Normal]:
    """Whole training videos, up to the recipe's count of frames."""
    chosen: list[Normal] = []
    for video in normal_videos(detector, find_videos(normal, split="train", fps=fps)):
        if sum(earlier.frames for earlier in chosen) < detector.recipe.calibration.frames:
            chosen.append(video._replace(unseen=False))
    return chosen
