"""Made-up frames that set a model's stages running, for warming up and for export."""

from collections.abc import Iterator

import numpy as np

from pdiff.model.ensemble import Ensemble
from pdiff.video.frames import Frame


def generated_frames(ensemble: Ensemble, speed: int, clips: int) -> Iterator[Frame]:
    """The first camera's background, crossed by things at so many pixels a frame."""
    scene = ensemble.scene.backgrounds[0].permute(1, 2, 0).cpu().numpy()
    height, width, _ = scene.shape
    coarse = np.random.default_rng(0).integers(0, 64, (height // 4 + 1, width // 4 + 1, 1))
    grain = coarse.repeat(4, 0).repeat(4, 1)[:height, :width]
    texture = np.where(scene > 127, grain, 255 - grain).astype(np.uint8)  # Unlike the scene.
    blocks = np.logical_and.outer(np.arange(height) % 32 < 16, np.arange(width) % 32 < 16)
    blocks[:, max(width // 4, 32) :] = False  # All over the picture, they would pass for light.
    # The bare scene comes first, for a model that keeps a running background.
    period = 1 / (ensemble.preprocessing.fps or 1)
    yield Frame(0, 0, np.ascontiguousarray(scene), discontinuity=True)
    for index in range(1, ensemble.setup.history + clips):
        shown, where = (np.roll(a, speed * index, axis=1) for a in (texture, blocks[..., None]))
        yield Frame(index, index * period, np.where(where, shown, scene))
