from itertools import pairwise

import numpy as np
import pytest

import pdiff
from pdiff import LabelError
from pdiff.evaluation.metrics import RegionMetrics
from pdiff.labels.annotations import Timeline
from pdiff.labels.regions import link_components, read_tracks, tracks_from_masks
from pdiff.results import RegionsWriter, ScoresWriter
from videos import write_frames, write_video

LEFT, RIGHT, NOWHERE = (0, 0, 10, 10), (20, 0, 30, 10), (0, 20, 10, 30)


def painted(*boxes):
    mask = np.zeros((32, 32), np.uint8)
    for left, top, right, bottom in boxes:
        mask[top:bottom, left:right] = 255
    return mask


MASKS = [painted(), painted(LEFT), painted(LEFT), painted(LEFT, RIGHT)]
TRACKS = [[0, 1, *LEFT], [0, 2, *LEFT], [0, 3, *LEFT], [1, 3, *RIGHT]]


def test_a_case_worked_by_hand_through_the_files(tmp_path):
    """Four frames and four true regions, with a second video that has no masks."""
    with ScoresWriter(tmp_path / "scores.csv") as scores:
        for video, frame in np.ndindex(2, 4):
            scores.write("ab"[video], frame, frame / 10, frame)
    with RegionsWriter(tmp_path / "regions.csv") as regions:
        regions.write("a", 1, (0, 0, 10, 1), 9)  # Overlaps by exactly a tenth.
        regions.write("a", 1, LEFT, 8.5)  # A second detection of one region is not false.
        regions.write("a", 0, LEFT, 8)  # False: the wrong frame.
        regions.write("a", 2, LEFT, 7)
        regions.write("a", 3, (20, 0, 29, 1), 6)  # False: too small.
        regions.write("a", 3, RIGHT, 5)
        regions.write("b", 3, NOWHERE, 10)
    (tmp_path / "labels.csv").write_text("video,first_frame,last_frame\na,1,3\nb,3,3\n")
    write_frames(tmp_path / "masks/a_gt", MASKS)
    metrics = pdiff.evaluate(
        tmp_path / "scores.csv", tmp_path / "labels.csv", masks=tmp_path / "masks"
    )
    # Up to 1/4, 1/2 and 1 false a frame: 1, 2 and 3 regions of 4, and 1, 1 and 2 tracks of 2.
    assert metrics["rbdc"] == pytest.approx(1 / 4 * 1 / 4 + 1 / 4 * 2 / 4 + 1 / 2 * 3 / 4)
    assert metrics["tbdc"] == pytest.approx(1 / 2 * 1 / 2 + 1 / 2)
    assert [metrics["regions"][key] for key in ("videos", "regions", "tracks")] == [1, 4, 2]


def by_definition(detections, truth, frames):
    """Try every threshold, with boxes as sets of pixels."""

    def touches(detection, region):
        a, b = painted(detection[1:5].astype(int)) > 0, painted(region[2:].astype(int)) > 0
        return detection[0] == region[1] and 10 * (a & b).sum() >= (a | b).sum()

    hits = np.array([[touches(d, region) for region in truth] for d in detections])
    points = [(0, 0, 0)]
    for threshold in sorted(detections[:, 5], reverse=True):
        kept = hits[detections[:, 5] >= threshold]
        found = kept.any(axis=0)
        tracks = [found[truth[:, 0] == track].mean() >= 0.1 for track in set(truth[:, 0])]
        points.append(((~kept.any(axis=1)).sum() / frames, found.mean(), np.mean(tracks)))
    points.append((np.inf, *points[-1][1:]))
    return sum((min(b[0], 1) - min(a[0], 1)) * np.array(a[1:]) for a, b in pairwise(points))


@pytest.mark.parametrize(("seed", "count"), [(0, 25), (1, 60), (2, 150)])
def test_random_cases_match_the_definition(seed, count):
    random = np.random.default_rng(seed)

    def boxes(count):
        corners = random.integers(0, 16, (count, 2))
        return np.hstack([corners, corners + random.integers(4, 16, (count, 2))])

    lengths = (30, 21, 10, 3)
    places = [(track, frame) for track, length in enumerate(lengths) for frame in range(length)]
    truth = np.hstack([places, boxes(len(places))]).astype(float)
    found = np.column_stack([random.integers(0, 35, count), boxes(count), random.random(count)])
    metrics = RegionMetrics({"a": found}, {"a": truth}, {"a": 35}).measure(np.ones(1))
    assert [metrics["rbdc"], metrics["tbdc"]] == pytest.approx(by_definition(found, truth, 35))


def test_no_detections_score_nothing():
    metrics = RegionMetrics({}, {"a": np.array(TRACKS)}, {"a": 4}).measure(np.ones(1))
    assert metrics == {"rbdc": 0, "tbdc": 0}


def test_a_track_ends_at_a_gap_and_follows_one_branch_of_a_split():
    masks = [painted((0, 0, 30, 10)), painted((0, 0, 4, 10), RIGHT), painted(), painted(RIGHT)]
    assert link_components(masks)[:, :3].tolist() == [[0, 0, 0], [1, 1, 0], [0, 1, 20], [2, 3, 20]]


@pytest.mark.parametrize("form", ["folder", "video", "blue video", "red folder", "array"])
def test_masks_in_any_form_give_the_same_tracks(tmp_path, form):
    if form == "folder":
        write_frames(tmp_path / "a", [mask // 255 for mask in MASKS])
    elif form == "red folder":
        write_frames(tmp_path / "a", [np.dstack([mask, 0 * mask, 0 * mask]) for mask in MASKS])
    elif form == "blue video":
        blue = [np.dstack([0 * mask, 0 * mask, mask]) for mask in MASKS]
        write_video(tmp_path / "a.mp4", blue, pixel_format="yuv444p")
    elif form == "video":
        write_video(tmp_path / "a.mp4", MASKS)
    else:
        np.save(tmp_path / "a.npy", MASKS)
    assert tracks_from_masks(tmp_path, {"a": Timeline(4)})["a"].tolist() == TRACKS
    with pytest.raises(LabelError, match="4 masks, but 'a' has 5"):
        tracks_from_masks(tmp_path, {"a": Timeline(5)})
    with pytest.raises(LabelError, match=r"\(32, 32\), but 'a' is \(64, 64\)"):
        tracks_from_masks(tmp_path, {"a": Timeline(4, size=(64, 64))})


def test_track_files_with_a_video_column_or_named_after_their_video(tmp_path):
    rows = [",".join(map(str, row)) for row in TRACKS]
    (tmp_path / "each").mkdir()
    (tmp_path / "each/b.txt").write_text("\n".join(rows))
    header = "video,track,frame,x_min,y_min,x_max,y_max"
    (tmp_path / "all.csv").write_text("\n".join([header, *(f"b,{row}" for row in rows)]))
    for name in ("each", "all.csv"):
        tracks = read_tracks(tmp_path / name, {"a": Timeline(4), "b": Timeline(4)})
        assert {video: rows.tolist() for video, rows in tracks.items()} == {"b": TRACKS}


def test_the_aed_repositorys_boxes_include_their_last_pixel(tmp_path):
    (tmp_path / "readme.txt").write_text("Each line is a track, a frame and a box.")
    (tmp_path / "01_0014.txt").write_text("0,1,0,0,9,9\n0,2,0,0,9,9\n0,3,0,0,9,9\n1,3,20,0,29,9")
    assert read_tracks(tmp_path, {"01_0014": Timeline(4)})["01_0014"].tolist() == TRACKS
