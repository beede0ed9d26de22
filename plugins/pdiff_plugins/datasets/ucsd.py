"""UCSD Ped1 and Ped2 (Mahadevan, Li, Bhalodia and Vasconcelos, CVPR 2010)."""

from dataclasses import replace
from pathlib import Path

from pdiff import Archive, Dataset, Labels, Split, Video, read_labels, videos_under

_FPS = 10.0


class Ucsd(Dataset):
    """UCSD Ped1 or Ped2: `Train/Train001/001.tif` and `Test/UCSDped2.m`."""

    archives = (
        Archive(
            "http://www.svcl.ucsd.edu/projects/anomaly/UCSD_Anomaly_Dataset.tar.gz",
            "2329af326951f5097fdd114c50e853957d3e569493a49d22fc082a9fd791915b",
        ),
    )

    @classmethod
    def recognises(cls, root: Path) -> bool:
        return (root / "Train/Train001").is_dir() or (root / "Test/Test001").is_dir()

    def videos(self, split: Split) -> list[Video]:
        clips = videos_under(self.root / split.title(), _FPS)
        return [
            replace(clip, known_corrupt=frozenset({"142.tif"})) if clip.name == "Test017" else clip
            for clip in clips
            if not clip.name.endswith("_gt")
        ]

    def labels(self) -> Labels | None:
        file = min(self.root.glob("Test/UCSDped?.m"), default=None)
        return read_labels(file) if file else None

    def masks(self) -> Path | None:
        return self.root / "Test" if any(self.root.glob("Test/*_gt")) else None
