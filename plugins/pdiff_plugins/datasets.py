"""Readers of the benchmarks' layouts."""

from dataclasses import replace
from pathlib import Path

from pdiff import (
    Archive,
    Dataset,
    FootageError,
    Intervals,
    Labels,
    NamedLabels,
    Split,
    Video,
    read_annotation,
    read_labels,
    videos_under,
)

_UCSD_FPS = 10.0
_AVENUE_SITE = "http://www.cse.cuhk.edu.hk/leojia/projects/detectabnormal"
_AVENUE_MASKS = "ground_truth_demo/testing_label_mask"
_SHANGHAITECH_FPS = 24.0
_SHANGHAITECH_LABELS = "testing/test_frame_mask"
_XD_ANNOTATIONS = "annotations.txt"
_COMMUNITY_FPS = {"ped1": 10.0, "ped2": 10.0, "avenue": 25.0, "shanghai": 24.0}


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
        clips = videos_under(self.root / split.title(), _UCSD_FPS)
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


class Avenue(Dataset):
    """CUHK Avenue: `Avenue Dataset/testing_videos/01.avi` and `ground_truth_demo`."""

    archives = (
        Archive(
            f"{_AVENUE_SITE}/Avenue_Dataset.zip",
            "fc9cb8432a11ca79c18aa180c72524011411b69d3b0ff27c8816e41c0de61531",
        ),
        Archive(
            f"{_AVENUE_SITE}/ground_truth_demo.zip",
            "60fec1728ec8f73a58aad3aeb5729d70a805a47e0b8eb4bf91ab67ef06386d77",
        ),
    )

    @classmethod
    def recognises(cls, root: Path) -> bool:
        # The folder that both archives were unpacked into is a root too, once the labels are there.
        return (root / "testing_videos").is_dir() or (
            (root / "Avenue Dataset/testing_videos").is_dir() and (root / _AVENUE_MASKS).is_dir()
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
        places = (self.root / _AVENUE_MASKS, self.root / ".." / _AVENUE_MASKS)
        return next((place for place in places if place.is_dir()), None)


class ShanghaiTech(Dataset):
    """ShanghaiTech: `training/videos`, `testing/frames` and `testing/test_frame_mask`."""

    name = "shanghaitech"
    homepage = "https://svip-lab.github.io/dataset/campus_dataset.html"

    @classmethod
    def recognises(cls, root: Path) -> bool:
        return (root / _SHANGHAITECH_LABELS).is_dir()

    def videos(self, split: Split) -> list[Video]:
        # Many copies hold the training videos a second time, as frames.
        order = ("videos", "frames") if split == "train" else ("frames", "videos")
        official, converted = (self.root / f"{split}ing" / folder for folder in order)
        return videos_under(official, _SHANGHAITECH_FPS) or videos_under(
            converted, _SHANGHAITECH_FPS
        )

    def labels(self) -> Labels:
        return read_labels(self.root / _SHANGHAITECH_LABELS)

    def masks(self) -> Path | None:
        folder = self.root / "testing/test_pixel_mask"
        return folder if folder.is_dir() else None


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


class UcfCrime(Dataset):
    """UCF-Crime: videos in folders by class, and `Temporal_Anomaly_Annotation.txt`."""

    homepage = "https://www.crcv.ucf.edu/projects/real-world/"

    @classmethod
    def recognises(cls, root: Path) -> bool:
        return bool(_ucf_annotations(root))

    def videos(self, split: Split) -> list[Video]:
        words = _ucf_annotations(self.root)[0].read_text("utf-8-sig", "replace").split()
        tested = {word.removesuffix(".mp4") for word in words}
        # Some normal videos are shipped twice, in different folders.
        videos = {video.name: video for video in videos_under(self.root)}.values()
        if split == "test":
            return [video for video in videos if video.name in tested]
        return [v for v in videos if v.name.startswith("Normal") and v.name not in tested]

    def labels(self) -> Labels:
        return read_labels(_ucf_annotations(self.root)[0])


def _ucf_annotations(root: Path) -> list[Path]:
    stem = "Temporal_Anomaly_Annotation*"
    return sorted(root.glob(f"{stem}.txt")) or sorted(root.glob(f"{stem}/**/{stem}.txt"))


class XdViolence(Dataset):
    """XD-Violence: `annotations.txt`, and test videos in a folder apart from the training ones."""

    homepage = "https://roc-ng.github.io/XD-Violence/"

    @classmethod
    def recognises(cls, root: Path) -> bool:
        file = root / _XD_ANNOTATIONS
        return file.is_file() and b"_label_" in file.read_bytes()

    def videos(self, split: Split) -> list[Video]:
        words = (self.root / _XD_ANNOTATIONS).read_text("utf-8-sig", "replace").split()
        annotated = {word.removesuffix(".mp4") for word in words}
        videos = videos_under(self.root)
        # Normal test videos are listed nowhere: only their folder marks them.
        folders = {video.path.parent for video in videos if video.name in annotated}

        def tested(video: Video) -> bool:
            above = video.path.relative_to(self.root).parts[:-1]
            return video.path.parent in folders or any(p.lower().startswith("test") for p in above)

        if split == "test":
            return [video for video in videos if tested(video)]
        return [video for video in videos if video.name.endswith("_label_A") and not tested(video)]

    def labels(self) -> Labels:
        return read_labels(self.root / _XD_ANNOTATIONS)


class Community(Dataset):
    """Extracted frames in `training/frames/01`, with `frame_labels_<set>.npy` or `<set>.mat`."""

    generic = True

    @classmethod
    def recognises(cls, root: Path) -> bool:
        return (root / "training/frames").is_dir() or (root / "testing/frames").is_dir()

    def videos(self, split: Split) -> list[Video]:
        return videos_under(self.root / f"{split}ing/frames", _COMMUNITY_FPS.get(self._set()))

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
        return next((name for name in _COMMUNITY_FPS if name in folder.lower()), folder)
