"""XD-Violence (Wu et al., ECCV 2020)."""

from pathlib import Path

from pdiff import Dataset, Labels, Split, Video, read_labels, videos_under

_ANNOTATIONS = "annotations.txt"


class XdViolence(Dataset):
    """XD-Violence: `annotations.txt`, and test videos in a folder apart from the training ones."""

    homepage = "https://roc-ng.github.io/XD-Violence/"

    @classmethod
    def recognises(cls, root: Path) -> bool:
        file = root / _ANNOTATIONS
        return file.is_file() and b"_label_" in file.read_bytes()

    def videos(self, split: Split) -> list[Video]:
        words = (self.root / _ANNOTATIONS).read_text("utf-8-sig", "replace").split()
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
        return read_labels(self.root / _ANNOTATIONS)
