"""CUHK Avenue (Lu, Shi and Jia, ICCV 2013)."""

from pathlib import Path

from pdiff import Archive, Dataset, Labels, Split, Video, read_labels, videos_under

_SITE = "http://www.cse.cuhk.edu.hk/leojia/projects/detectabnormal"
_MASKS = "ground_truth_demo/testing_label_mask"


class Avenue(Dataset):
    """CUHK Avenue: `Avenue Dataset/testing_videos/01.avi` and `ground_truth_demo`."""

    archives = (
        Archive(
            f"{_SITE}/Avenue_Dataset.zip",
            "fc9cb8432a11ca79c18aa180c72524011411b69d3b0ff27c8816e41c0de61531",
        ),
        Archive(
            f"{_SITE}/ground_truth_demo.zip",
            "60fec1728ec8f73a58aad3aeb5729d70a805a47e0b8eb4bf91ab67ef06386d77",
        ),
    )

    @classmethod
    def recognises(cls, root: Path) -> bool:
        # The folder that both archives were unpacked into is a root too, once the labels are there.
        return (root / "testing_videos").is_dir() or (
            (root / "Avenue Dataset/testing_videos").is_dir() and (root / _MASKS).is_dir()
        )

    def videos(self, split: Split) -> list[Video]:
        folder = f"{split}ing_videos"
        return videos_under(self.root / folder) or videos_under(
            self.root / "Avenue Dataset" / folder
        )

    def labels(self) -> Labels | None:
        masks = self.masks()
        return read_labels(masks) if masks else None

    def masks(self) -> Path | None:
        places = (self.root / _MASKS, self.root / ".." / _MASKS)
        return next((place for place in places if place.is_dir()), None)
