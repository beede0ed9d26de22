"""ShanghaiTech Campus (Liu, Luo, Lian and Gao, CVPR 2018)."""

from pathlib import Path

from pdiff import Dataset, Labels, Split, Video, read_labels, videos_under

_FPS = 24.0
_LABELS = "testing/test_frame_mask"


class ShanghaiTech(Dataset):
    """ShanghaiTech: `training/videos`, `testing/frames` and `testing/test_frame_mask`."""

    name = "shanghaitech"
    homepage = "https://svip-lab.github.io/dataset/campus_dataset.html"

    @classmethod
    def recognises(cls, root: Path) -> bool:
        return (root / _LABELS).is_dir()

    def videos(self, split: Split) -> list[Video]:
        # Many copies hold the training videos a second time, as frames.
        order = ("videos", "frames") if split == "train" else ("frames", "videos")
        official, converted = (self.root / f"{split}ing" / folder for folder in order)
        return videos_under(official, _FPS) or videos_under(converted, _FPS)

    def labels(self) -> Labels:
        return read_labels(self.root / _LABELS)

    def masks(self) -> Path | None:
        folder = self.root / "testing/test_pixel_mask"
        return folder if folder.is_dir() else None
