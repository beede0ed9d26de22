"""UCF-Crime (Sultani, Chen and Shah, CVPR 2018)."""

from pathlib import Path

from pdiff import Dataset, Labels, Split, Video, read_labels, videos_under


class UcfCrime(Dataset):
    """UCF-Crime: videos in folders by class, and `Temporal_Anomaly_Annotation.txt`."""

    homepage = "https://www.crcv.ucf.edu/projects/real-world/"

    @classmethod
    def recognises(cls, root: Path) -> bool:
        return bool(_annotations(root))

    def videos(self, split: Split) -> list[Video]:
        words = _annotations(self.root)[0].read_text("utf-8-sig", "replace").split()
        tested = {word.removesuffix(".mp4") for word in words}
        # Some normal videos are shipped twice, in different folders.
        videos = {video.name: video for video in videos_under(self.root)}.values()
        if split == "test":
            return [video for video in videos if video.name in tested]
        return [v for v in videos if v.name.startswith("Normal") and v.name not in tested]

    def labels(self) -> Labels:
        return read_labels(_annotations(self.root)[0])


def _annotations(root: Path) -> list[Path]:
    stem = "Temporal_Anomaly_Annotation*"
    return sorted(root.glob(f"{stem}.txt")) or sorted(root.glob(f"{stem}/**/{stem}.txt"))
