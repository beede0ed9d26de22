"""Each benchmark's layout, with generated footage beside generated or real labels."""

import shutil
import subprocess
import sys
from itertools import cycle

import numpy as np
import pytest
from scipy.io import savemat

from pdiff import FootageError, LabelError, find_videos
from pdiff.evaluation.truth import GroundTruth
from pdiff.labels.annotations import Timeline, runs_of
from pdiff.labels.formats import read_labels
from pdiff.video.frames import Preprocessing
from pdiff.video.reader import FrameReader
from videos import write_frames, write_video


def blank(count):
    return [np.zeros((16, 16), np.uint8)] * count


def names(root, split):
    return [video.name for video in find_videos(root, split=split)]


def anomalies(data, labels=None):
    fitted = GroundTruth(labels, data).fit_footage()
    return {name: runs_of(flags) for name, flags in fitted.anomalous.items()}


def cells(*arrays):
    row = np.empty((1, len(arrays)), object)
    for place, array in enumerate(arrays):
        row[0, place] = array
    return row


@pytest.fixture
def ucsd(tmp_path):
    root = tmp_path / "UCSDped1"
    for clip in ("Train/Train001", "Test/Test001", "Test/Test002"):
        write_frames(root / clip, blank(10), "{:03}.tif", 1)
    write_frames(root / "Test/Test002_gt", blank(10), "frame{:03}.bmp", 1)
    (root / "Test/UCSDped1.m").write_text(
        "TestVideoFile = {};\r\nTestVideoFile{end+1}.gt_frame = [1:3, 7:10];\r\n"
        "% TestVideoFile{end+1}.gt_frame = [1:2];\r\nTestVideoFile{end+1}.gt_frame = [5:6];\r\n"
    )
    (root / "Test/UCSDped1.m~").write_text("gt_frame = [1:1];")
    (root / "Test/._UCSDped1.m").write_bytes(b"\x00\x05\xff\xfe")
    return root


def test_ucsd(ucsd):
    assert names(ucsd, "train") == ["Train001"]
    assert anomalies(ucsd) == {"Test001": [(0, 2), (6, 9)], "Test002": [(4, 5)]}


def test_part_of_a_benchmark_keeps_its_rate_and_labels(ucsd):
    assert names(ucsd / "Test", "test") == ["Test001", "Test002"]
    assert find_videos(ucsd / "Train/Train001", split="train")[0].fps == 10
    assert anomalies(ucsd / "Test/Test002") == {"Test002": [(4, 5)]}
    with pytest.raises(LabelError, match="not the benchmark's test videos"):
        anomalies(ucsd / "Train")


def test_a_folder_above_a_benchmark_is_not_trained_on(ucsd):
    with pytest.raises(FootageError, match=r"Give its root: .*UCSDped1"):
        names(ucsd.parent, "train")


@pytest.mark.parametrize(("number", "damaged"), [(142, False), (141, True)])
def test_only_ped1s_known_corrupt_frame_is_excused(ucsd, number, damaged):
    clip = write_frames(ucsd / "Test/Test017", blank(4), "{:03}.tif", 140)
    (clip / f"{number}.tif").write_bytes(b"II*\x00")
    reader = FrameReader(find_videos(ucsd, split="test")[-1], Preprocessing(width=8, height=8))
    assert [frame.index for frame in reader if frame.lost] == [number - 140]
    assert (len(reader.problems), reader.damaged) == (1, damaged)


@pytest.mark.parametrize("form", ["npy", "mat"])
def test_community_tree(tmp_path, form):
    root = tmp_path / "avenue"
    for clip, count in (
        ("training/frames/1", 3),
        ("testing/frames/2", 4),
        ("testing/frames/10", 5),
    ):
        write_frames(root / clip, blank(count), "{}.jpg", 1)
    if form == "npy":
        np.save(tmp_path / "frame_labels_avenue.npy", [[0, 0, 1, 1, 1, 0, 0, 1, 0]])
    else:
        savemat(
            root / "avenue.mat", {"gt": cells(np.array([[3], [4]]), np.array([[1, 4], [1, 4]]))}
        )
    assert anomalies(root) == {"2": [(2, 3)], "10": [(0, 0), (3, 3)]}
    assert [(v.name, v.fps) for v in find_videos(root, split="train")] == [("1", 25)]


def test_ucf_crime(tmp_path):
    for name in ("Abuse/Abuse001", "Abuse/Abuse002", "A/Normal_1", "B/Normal_1", "A/Normal_2"):
        write_video(tmp_path / f"Videos/{name}_x264.mp4", blank(10))
    (tmp_path / "Temporal_Anomaly_Annotation.txt").write_text(
        "Abuse002_x264.mp4  Abuse  2  3  8  12  \nNormal_1_x264.mp4  Normal  -1  -1  -1  -1  \n"
    )
    assert names(tmp_path, "train") == ["Normal_2_x264"]
    assert anomalies(tmp_path) == {"Abuse002_x264": [(1, 2), (7, 9)], "Normal_1_x264": []}


def test_xd_violence(tmp_path):
    for name in ("videos/A.1995__#1_label_B1", "videos/b_label_A", "1/c_label_A", "1/d_label_G"):
        write_video(tmp_path / f"{name}.mp4", blank(10))
    (tmp_path / "annotations.txt").write_text("A.1995__#1_label_B1.mp4 0 2 5 10")
    assert names(tmp_path, "train") == ["c_label_A"]
    assert anomalies(tmp_path) == {"A.1995__#1_label_B1": [(0, 1), (5, 9)], "b_label_A": []}


@pytest.mark.slow
def test_avenue_with_its_real_labels(tmp_path, test_data):
    shutil.copytree(test_data / "labels/avenue", tmp_path / "ground_truth_demo/testing_label_mask")
    for name, count in (
        ("training_videos/01", 2),
        ("testing_videos/08", 36),
        ("testing_videos/21", 76),
    ):
        pictures = [np.zeros((360, 640), np.uint8)] * count
        write_video(tmp_path / f"Avenue Dataset/{name}.avi", pictures, 25, codec="mpeg4")
    for root in (tmp_path, tmp_path / "Avenue Dataset"):
        truth = GroundTruth(data=root)
        fitted = truth.fit_footage()
        assert {name: flags.sum() for name, flags in fitted.anomalous.items()} == {
            "08": 36,
            "21": 53,
        }
        assert len(np.unique(truth.tracks(fitted.timelines)["21"][:, 1])) == 53
        assert names(root, "train") == ["01"]


@pytest.mark.slow
def test_shanghaitech_with_its_real_labels(tmp_path, test_data):
    shutil.copytree(test_data / "labels/shanghaitech", tmp_path / "testing/test_frame_mask")
    write_video(tmp_path / "training/videos/01_001.avi", blank(2))
    write_frames(tmp_path / "testing/frames/01_0025", blank(601), "{:03}.jpg")
    write_frames(tmp_path / "testing/frames/04_0011", blank(313), "{:03}.jpg")
    assert names(tmp_path, "train") == ["01_001"]
    flags = GroundTruth(data=tmp_path).fit_footage().anomalous
    assert {name: video.sum() for name, video in flags.items()} == {"01_0025": 55, "04_0011": 313}
    write_frames(tmp_path / "testing/frames/05_0001", blank(2), "{:03}.jpg")
    with pytest.raises(LabelError, match="no labels for '05_0001'"):
        anomalies(tmp_path)


@pytest.mark.slow
def test_ubnormal_with_its_real_labels(tmp_path, test_data):
    splits = {
        "abnormal_test": ["abnormal_scene_10_scenario_2", "abnormal_scene_10_scenario_9"],
        "abnormal_training": ["abnormal_scene_10_scenario_1"],
        "normal_test": ["normal_scene_10_scenario_1"],
        "normal_training": ["normal_scene_10_scenario_2"],
    }
    for name in (name for listed in splits.values() for name in listed):
        write_video(tmp_path / f"Scene10/{name}.mp4", blank(451), 30)
    for name in splits["abnormal_test"]:
        folder = write_frames(tmp_path / f"Scene10/{name}_annotations", blank(3), "{}_gt.png")
        shutil.copy(test_data / f"labels/ubnormal/{name}_tracks.txt", folder)
    with pytest.raises(FootageError, match="lacks normal_training_video_names"):
        names(tmp_path, "train")
    for split, listed in splits.items():
        (tmp_path / f"{split}_video_names.txt").write_text("\r\n".join(listed))
    assert names(tmp_path, "train") == splits["normal_training"]
    assert list(anomalies(tmp_path).values()) == [[(0, 450)], [(226, 450)], []]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "count", "video", "runs"),
    [
        ("ucf-crime/Temporal_Anomaly_Annotation.txt", 290, "Abuse028_x264", [(164, 239)]),
        (
            "xd-violence/annotations.txt",
            500,
            "v=S-7rRLrxnVQ__#1_label_B4-0-0",
            [(0, 1516), (1970, 3037)],
        ),
    ],
)
def test_real_annotation_lists(test_data, file, count, video, runs):
    path = test_data / "labels" / file
    listed = [line.split()[0].removesuffix(".mp4") for line in path.read_text().splitlines()]
    flags = read_labels(path).fit(dict.fromkeys(listed, Timeline(100_000)))
    assert (len(flags), runs_of(flags[video])) == (count, runs)


@pytest.mark.slow
def test_ped2_is_the_same_in_every_form(tmp_path, test_data):
    subprocess.run([sys.executable, test_data / "unpack_ped2.py", tmp_path], check=True)
    videos, official, community = test_data / "ped2/test", tmp_path / "UCSDped2", tmp_path / "ped2"
    truths = [
        GroundTruth(test_data / "ped2/labels.csv", videos, masks=test_data / "ped2/masks"),
        GroundTruth(data=official),
        GroundTruth(data=community),
        GroundTruth(test_data / "ped2/UCSDped2.m", videos),
        GroundTruth(test_data / "labels/community/frame_labels_ped2.npy", community),
    ]
    fits = [truth.fit_footage() for truth in truths]
    assert len({fitted.digest() for fitted in fits}) == 1
    flags = np.concatenate(list(fits[0].anomalous.values()))
    assert (flags.sum(), len(flags)) == (1648, 2010)
    np.testing.assert_equal(*(truth.tracks(fits[0].timelines) for truth in truths[:2]))
    kinds = cycle(({"channels": 1}, {"channels": 3}, {"resize": "bilinear"}))
    for file, folder in zip(truths[0].videos, truths[1].videos, strict=True):
        preprocessing = Preprocessing(width=256, height=176, fps=10, **next(kinds))
        readers = (FrameReader(video, preprocessing) for video in (file, folder))
        for a, b in zip(*readers, strict=True):
            assert np.array_equal(a.pixels, b.pixels)
            assert a._replace(pixels=None, source=None) == b._replace(pixels=None, source=None)
