"""UBnormal (Acsintoae et al., CVPR 2022)."""

from pathlib import Path

from pdiff import (
    Dataset,
    FootageError,
    Intervals,
    Labels,
    NamedLabels,
    Split,
    Video,
    read_annotation,
)


class UBnormal(Dataset):
    """UBnormal: `Scene1/<name>.mp4`, and the lists of its splits."""

    name = "ubnormal"
    homepage = "https://github.com/lilygeorgescu/UBnormal"

    @classmethod
    def recognises(cls, root: Path) -> bool:
        return any(root.glob("Scene[0-9]*/*normal_scene_*_scenario_*.mp4"))

    def videos(self, split: Split) -> list[Video]:
        if split == "train":
            return self._listed("normal_training")
        return self._listed("abnormal_test") + self._listed("normal_test")

    def labels(self) -> Labels:
        normal = [(video.name, Intervals()) for video in self._listed("normal_test")]
        abnormal = [
            read_annotation(video.path.parent / f"{video.name}_annotations/{video.name}_tracks.txt")
            for video in self._listed("abnormal_test")
        ]
        return NamedLabels(self.root, [*normal, *abnormal], complete=True)

    def _listed(self, part: str) -> list[Video]:
        wanted = f"{part}_video_names.txt"
        listing = min([*self.root.glob(wanted), *self.root.glob(f"*/{wanted}")], default=None)
        if listing is None:
            raise FootageError(
                f"{self.root} is UBnormal, but lacks {wanted}. "
                f"Copy the lists of its splits there from {self.homepage}."
            )
        files = {file.stem: file for file in self.root.glob("Scene*/*.mp4")}
        names = [name.removesuffix(".mp4") for name in listing.read_text("utf-8-sig").split()]
        if missing := [name for name in names if name not in files]:
            raise FootageError(
                f"{self.root} lacks {len(missing)} of the videos in {wanted}, such as {missing[0]}."
            )
        return [Video(name, files[name]) for name in names]
