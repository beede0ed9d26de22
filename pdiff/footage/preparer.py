"""The step that every file, array and live stream goes through."""

from pdiff.footage.pacing import Pacer
from pdiff.footage.preparation import Frame, Preparation
from pdiff.footage.resizing import Picture, Resizer, picture_size


class Preparer:
    """Prepares one stream's pictures, in order. `name` is what errors call the stream."""

    def __init__(self, preparation: Preparation, name: str) -> None:
        self.pacer = Pacer(preparation.fps, name)
        self.resize = Resizer(preparation, name)
        self._size: tuple[int, int] | None = None

    def push(self, picture: Picture, index: int, time: float) -> Frame:
        tick = self.pacer.take(index, time)
        if tick is None:
            return Frame(index, time)
        pixels = self.resize(picture)
        # A change of resolution alters every pixel a little, which would pass for motion.
        before, self._size = self._size, picture_size(picture)
        fresh = tick.fresh or before != self._size
        return Frame(index, time, pixels, elapsed=tick.elapsed, fresh=fresh)
