"""The tree of extracted frames that most research code passes around."""

from pathlib import Path

from pdiff import Dataset, Labels, Split, Video, read_labels, videos_under

_FPS = {"ped1": 10.0, "ped2": 10.0, "avenue": 25.0, "shanghai": 24.0}


class Community(Dataset):
    """Extracted frames in `training/frames/01`, with `frame_labels_<set>.npy` or `<set>.mat`."""

    generic = True

    @classmethod
    def recognises(cls, root: Path) -> bool:
        return (root / "training/frames").is_dir() or (root / "testing/frames").is_dir()

    def videos(self, split: Split) -> list[Video]:
        return videos_under(self.root / f"{split}ing/frames", _FPS.get(self._set()))

    def labels(self) -> Labels | None:
        name = self._set()
        places = (f"frame_labels_{name}.npy", f"{name}.mat", f"../frame_labels_{name}.npy")
        file = next((self.root / p for p in places if (self.root / p).is_file()), None)
        return read_labels(file) if file else None

    def _set(self) -> str:
        """Which benchmark it is, by the name of a label file or else of the folder."""
        folder = self.root.resolve().name
        files = [*self.root.glob("frame_labels_*.npy"), *self.root.glob("[!.]*.mat")]
        named = {file.stem.removeprefix("frame_labels_") for file in files}
        if len(named) == 1:
            return named.pop()
        return next((name for name in _FPS if name in folder.lower()), folder)
