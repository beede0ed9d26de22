import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pdiff import Intervals, LabelError, read_labels
from pdiff.evaluation.truth import GroundTruth
from pdiff.labels.annotations import Periods, Timeline, runs_of
from videos import numbered_frames, write_video

SIX_SECONDS = Timeline(60, np.arange(60) / 10)
VIDEOS = dict.fromkeys(["01", "Café", "east/gate", "west/gate"], SIX_SECONDS)
seeded = settings(derandomize=True, database=None, deadline=None)


def fit(tmp_path, text, name="labels.csv", videos=VIDEOS):
    (tmp_path / name).write_bytes(text.encode())
    return {v: runs_of(flags) for v, flags in read_labels(tmp_path / name).fit(videos).items()}


@pytest.mark.parametrize(
    "text",
    [
        "video,first_frame,last_frame\n01,5,15\nCafé,30,59\n",
        "\ufeffVideo;First Frame;LAST_FRAME;note\r\n1;5;15;a, b\r\n;;;\r\ncafé.MP4;30;59\r\n",
        'Site survey\n\n"last_frame","video","first_frame"\n15.0,\'01,5\n\n59, Cafe\u0301 ,30',
        "video\tstart\tend\nclips\\01.avi\t0.5\t1.5\nCafé\t3\t6\n",
        "video;start;end\n01;0,5;1,5\nCafé;3,0;5,9\n",
        "video,start,end\n01,0:00:00.5,0:01.5\nCafé,00:03,0:00:05\nCafé,4,6\n",
        "File name,Start (s),End (s)\n01,0.5s,1.5 sec\nCafé,3 S,0m6s\n",
        "clip,start_time,endTime\n01,500ms,1s 500ms\nCafé,0.05 min,6 seconds\n",
        "video,Start [ms],End [ms]\n01,500,1500\nCafé,3000,6s\n",
        "video,From (mm:ss),To (mm:ss)\n01,0:00.5,0:01.5\nCafé,0:03,0:06\n",
        "video,file,Start frame,End frame\n01,a,5,15\nCafé,b,30,59\n",
        "video,first_frame,last_frame,start,end\n01,5,15,,\nCafé,,,3,6\n",
        '"Note, if any",video,start,end\n"a man,\nand a dog",01,.5,1.5\n"big" van,Café,3,6\n',
        "video,start,end,label\n01,.5,1.5,anomaly\n01,2,3,Normal\nCafé,3,6,van\nCafé,0,1,0\n",
        "video,start,end,Normal?\n01,.5,1.5,no\n01,2,3,yes\nCafé,3,6,\n",
        "video,start,end,type\n01,.5,1.5,runs\n01,2,3,false alarm\nCafé,3,6,not normal\n",
    ],
)
def test_a_spreadsheets_csv_gives_the_clean_result(tmp_path, text):
    assert fit(tmp_path, text) == {"01": [(5, 15)], "Café": [(30, 59)]}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("Cafe,1,2", "'Cafe' is not among.*Did you mean 'Café'"),
        ("gate,1,2", "could be 'east/gate' or 'west/gate'"),
        ("a/01,1,2\nb/01,3,4", "both 'b/01' and 'a/"),
        ("01,1,60", "last frame is 59"),
        ("01,9,2", "line 2: it runs from 9 to 2"),
        ("01,-1,2", "line 2: first_frame is '-1'"),
        ("01,1.5,2", "whole numbers"),
        ("01,1,1.000", "without separators"),
        ("01,1,", "last_frame is empty"),
        (",1,2", "video is empty"),
        ("01,1,5,2,5", "more cells than the header"),
    ],
)
def test_bad_rows_are_refused_with_the_file_and_cause(tmp_path, rows, message):
    with pytest.raises(LabelError, match=rf"labels\.csv.*{message}"):
        fit(tmp_path, f"video,first_frame,last_frame\n{rows}\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('video,start,end,note\n01,0,1,ok\n01,1,2,"runs\n01,3,4,bike\n', "line 3: a quote"),
        ('video,start,end,note\n01,1,2,"\n01,3,4,"\n01,5,6,cart\n', "line 2: a quote"),
        ("01,1,2\nvideo,start,end\nwest/gate,1,2\n", "line 1: this row is above the header"),
        ("video,start,end,first_frame\n01,,,5\n", "line 2: it gives first_frame"),
        ("video,start,end,label\n01,,,anomaly\n", "line 2: it marks an anomaly"),
        ("video,start,end,note\n01,1,2,normal\n", "line 2: note is 'normal'"),
        ("video,start,end,class\n01,1,2,0\n", "line 2: class is '0'"),
        ("video,start,end,anomaly,type\n01,1,2,1,normal\n", "line 2: one column calls it"),
        ("video,start,end\n01,1:05 PM,1:06 PM\n", "line 2: start is '1:05 PM'"),
        ("video;start;end\n01;0,5;1.043\n", "line 2: the mark in end '1.043'"),
        ("video,start (hh:mm),end (hh:mm)\n01,0:01,0:02\n", "needs a header"),
    ],
)
def test_a_row_that_would_be_dropped_or_misread_is_refused(tmp_path, text, message):
    with pytest.raises(LabelError, match=message):
        fit(tmp_path, text)


@pytest.mark.parametrize(
    ("data", "given", "is_same"),
    [
        ("nvr", "05-01/front/05.30.mp4", True),
        ("nvr", r"D:\export\05-01\Front\05.30.mp4", True),
        ("nvr", "05-01/back/05.30.mp4", False),
        ("nvr", "back/05.30", False),
        ("nvr/05-01/front", "clips/05.30.avi", True),
        ("nvr/05-01/front", "05-01/back/05.30", False),
        ("nvr/05-01/front", "05-02/front/05.30", False),
        ("nvr/05-01/front", "side/05.30", False),
    ],
)
def test_a_label_for_another_cameras_video_is_refused(tmp_path, data, given, is_same):
    write_video(tmp_path / "nvr/05-01/front/05.30.mp4", numbered_frames(10))
    (tmp_path / "nvr/05-01/side").mkdir()
    (tmp_path / "labels.csv").write_text(f"video,first_frame,last_frame\n{given},2,4\n")
    truth = GroundTruth(tmp_path / "labels.csv", tmp_path / data)
    if is_same:
        assert [runs_of(flags) for flags in truth.fit_footage().anomalous.values()] == [[(2, 4)]]
    else:
        with pytest.raises(LabelError, match="another camera"):
            truth.fit_footage()


def test_frames_given_as_seconds_and_a_missing_header_are_refused(tmp_path):
    with pytest.raises(LabelError, match="first_frame and last_frame"):
        fit(tmp_path, "video,start,end\n01,5,15\n")
    with pytest.raises(LabelError, match="needs a header"):
        fit(tmp_path, "01,5,15\n")


def test_hours_count(tmp_path):
    videos = {"day": Timeline(4000, np.arange(4000.0))}
    assert fit(tmp_path, "video,start,end\nday,59:59,1:01:02", videos=videos) == {
        "day": [(3599, 3662)]
    }


def test_ubnormal_tracks_may_be_floats(tmp_path):
    text = "1.0e+00,2.0e+00,4.0e+00\r\n2,10,11\r\n"
    assert fit(tmp_path, text, "01_tracks.txt") == {"01": [(2, 4), (10, 11)]}


@pytest.mark.parametrize(
    ("array", "message"),
    [(np.zeros(239), "239 frames"), (np.full(240, 0.5), "0 or a 1"), ([{}], "not a plain")],
)
def test_arrays_that_do_not_fit_are_refused(tmp_path, array, message):
    np.save(tmp_path / "labels.npy", array)
    with pytest.raises(LabelError, match=message):
        read_labels(tmp_path / "labels.npy").fit(VIDEOS)


def test_frames_are_counted_when_a_headers_length_disagrees(tmp_path):
    times = [*np.arange(10) / 10, *np.arange(30, 40) / 10]
    write_video(tmp_path / "a.mkv", numbered_frames(20), times=times)
    np.save(tmp_path / "labels.npy", np.arange(20) > 14)
    truth = GroundTruth(tmp_path / "labels.npy", tmp_path / "a.mkv")
    assert truth.videos[0].probe().frames != 20
    assert runs_of(truth.fit_footage().anomalous["a"]) == [(15, 19)]


runs = st.lists(st.tuples(st.integers(0, 199), st.integers(0, 199)).map(sorted), max_size=6)


@seeded
@given(runs)
def test_intervals_mark_their_union_and_come_back_as_runs(runs):
    flags = Intervals(runs).mask("a", Timeline(200))
    assert set(np.flatnonzero(flags)) == {i for first, last in runs for i in range(first, last + 1)}
    assert np.array_equal(Intervals(runs_of(flags)).mask("a", Timeline(200)), flags)


@seeded
@given(runs, st.sampled_from([5, 12.5, 30000 / 1001, 60]))
def test_times_rounded_to_milliseconds_mark_the_same_frames(runs, fps):
    timeline = Timeline(200, np.arange(200) / fps)
    periods = Periods([(round(first / fps, 3), round(last / fps, 3)) for first, last in runs])
    assert np.array_equal(periods.mask("a", timeline), Intervals(runs).mask("a", timeline))
