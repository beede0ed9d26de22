"""The files and folders that real recorders leave."""

import logging
from fractions import Fraction
from itertools import chain

import av
import cv2
import numpy as np
import pytest

from pdiff import FootageError, find_videos
from pdiff.model.ensemble import preprocessing_for
from pdiff.recipes.schema import FootageSettings
from pdiff.video.coverage import Unscored
from pdiff.video.datasets import find_footage
from pdiff.video.frames import Preprocessing
from pdiff.video.reader import FrameReader, source_pictures
from pdiff.video.recordings import group_recordings, start_time
from pdiff.video.source import Video
from pdiff.video.writer import snapshot
from videos import number_shown, numbered_frames, remux, write_frames, write_video

AT_TEN = Preprocessing(width=40, height=24, channels=1, fps=10)
KEY_EVERY_TEN = {"g": "10", "sc_threshold": "0", "bf": "0"}


def read(path, fps=None, preprocessing=AT_TEN, history=0):
    (video,) = find_videos(path, split="test", fps=fps)
    reader = FrameReader(video, preprocessing, history=history)
    return list(reader), reader


def numbers(frames):
    return [None if frame.lost else number_shown(frame.pixels) for frame in frames]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    path = tmp_path_factory.mktemp("whole") / "whole.mp4"
    return write_video(path, numbered_frames(60), options=KEY_EVERY_TEN)


def joined(folder, *parts):
    (folder / "joined.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    return folder / "joined.ts"


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_frames_before_the_first_key_frame_are_lost_where_they_are(whole, tmp_path, suffix):
    frames, reader = read(remux(whole, tmp_path / f"a.{suffix}", slice(4, None), shift=-0.4))
    assert numbers(frames) == [None] * 6 + list(range(10, 60))
    assert frames[6].time == pytest.approx(0.6)
    assert reader.unscored == [Unscored("a", 0, 5, 0, 0.6, "lost")]
    reader.require_intact()


@pytest.mark.parametrize("seconds", [3, 60])
def test_recordings_joined_some_time_apart_have_a_gap_and_no_damage(whole, tmp_path, seconds):
    first = remux(whole, tmp_path / "1.ts", slice(30))
    second = remux(whole, tmp_path / "2.ts", slice(30, None), shift=seconds)
    frames, reader = read(joined(tmp_path, first, second), history=2)
    assert numbers(frames) == list(range(60))
    assert not reader.damaged
    assert reader.unscored == [
        Unscored("joined", 0, 1, 0, 0.2, "warm-up"),
        Unscored("joined", None, None, 3, 3 + seconds, "gap"),
        Unscored("joined", 30, 31, 3 + seconds, 3.2 + seconds, "warm-up"),
    ]


def test_a_clock_that_is_set_back_an_hour_leaves_no_gap(whole, tmp_path):
    first = remux(whole, tmp_path / "1.ts", slice(30), shift=3600)
    frames, reader = read(joined(tmp_path, first, remux(whole, tmp_path / "2.ts", slice(30, None))))
    assert [frame.time for frame in frames] == pytest.approx(np.arange(60) / 10)
    assert reader.problems == []


def test_one_wild_stamp_among_b_frames_loses_no_frame(tmp_path):
    smooth = [cv2.blur(picture, (1, 9)) for picture in numbered_frames(60)]
    source = write_video(tmp_path / "a.mp4", smooth, options={"bf": "3", "b_strategy": "0"})
    with av.open(str(source)) as old, av.open(str(tmp_path / "a.ts"), "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        for number, packet in enumerate(list(old.demux())[:-1]):
            if number == 30:
                packet.pts += round(1000 / packet.time_base)
            packet.stream = stream
            new.mux(packet)
    frames, reader = read(tmp_path / "a.ts")
    assert (numbers(frames), reader.problems) == (list(range(60)), [])
    assert frames[-1].time == pytest.approx(5.9)


def test_packets_missing_from_a_transport_stream_are_still_damage(whole, tmp_path):
    data = remux(whole, tmp_path / "a.ts").read_bytes()
    count = len(data) // 188
    (tmp_path / "a.ts").write_bytes(
        data[: count * 52 // 100 * 188] + data[count * 58 // 100 * 188 :]
    )
    frames, reader = read(tmp_path / "a.ts")
    assert numbers(frames[40:]) == list(range(40, 60))
    assert reader.damaged


def test_pictures_are_followed_to_a_new_pid(whole, tmp_path):
    first = remux(whole, tmp_path / "1.ts", slice(30))
    second = remux(whole, tmp_path / "2.ts", slice(30, None), options={"mpegts_start_pid": "400"})
    frames, reader = read(joined(tmp_path, first, second))
    assert numbers(frames) == list(range(60))
    assert (frames[-1].time, reader.problems) == (pytest.approx(5.9), [])


def test_sound_that_starts_midway_is_no_obstacle(tmp_path):
    silent = write_video(tmp_path / "1.ts", numbered_frames(120, 320, 192), options=KEY_EVERY_TEN)
    later = write_video(tmp_path / "2.ts", numbered_frames(20, 320, 192), audio_seconds=2)
    path = joined(tmp_path, silent, later, silent, silent)
    with av.open(str(path)) as file:
        assert not file.streams.audio
    assert numbers(read(path)[0]) == [*range(120), *range(20), *range(120), *range(120)]


def test_a_bare_stream_takes_the_rate_that_is_given_and_asks_if_it_has_none(tmp_path):
    mjpeg = write_video(
        tmp_path / "a.mjpeg", numbered_frames(20), codec="mjpeg", pixel_format="yuvj420p"
    )
    h264 = write_video(tmp_path / "a.h264", numbered_frames(20), fps=25)
    for path in (mjpeg, h264):
        assert [frame.time for frame in read(path, 8)[0]] == pytest.approx(np.arange(20) / 8)
    with pytest.raises(FootageError, match=r"a\.mjpeg has no timestamps.*--fps"):
        read(mjpeg)
    assert Video("a", mjpeg, 8).fingerprint() != Video("a", mjpeg, 10).fingerprint()


def test_a_file_with_timestamps_keeps_its_own_rate(whole):
    assert read(whole, fps=8)[0][-1].time == pytest.approx(5.9)


def test_asf_with_b_frames_is_sound(tmp_path):
    still = [cv2.blur(picture, (1, 9)) for picture in numbered_frames(40)]
    path = write_video(tmp_path / "a.asf", still, options={"bf": "3", "b_strategy": "0"})
    frames, reader = read(path)
    assert (numbers(frames), reader.problems) == (list(range(40)), [])
    assert [frame.time for frame in frames] == pytest.approx(np.arange(40) / 10)


def test_matroska_that_starts_late_has_its_true_length(whole, tmp_path):
    path = remux(whole, tmp_path / "a.mkv", shift=100)
    frames, reader = read(path)
    assert (Video("a", path).probe().frames, len(frames), reader.problems) == (60, 60, [])


@pytest.mark.parametrize("matrix", ["ycgco", "bt2020c", "ictcp"])
def test_an_unusual_colour_matrix_tag_is_no_obstacle(tmp_path, matrix):
    path = write_video(tmp_path / "a.mp4", numbered_frames(3), options={"colorspace": matrix})
    in_colour = AT_TEN.model_copy(update={"channels": 3})
    assert numbers(read(path, preprocessing=in_colour)[0]) == [0, 1, 2]
    assert [number_shown(rgb) for *_, rgb in source_pictures(Video("a", path))] == [0, 1, 2]
    assert snapshot(next(Video("a", path).open().read()).picture, 160).width == 160


def test_anamorphic_video_has_the_shape_that_it_is_shown_in(tmp_path):
    pictures = list(numbered_frames(3, 88, 72))
    tagged = write_video(tmp_path / "a.mp4", pictures, pixel_aspect=Fraction(16, 11))
    wide = preprocessing_for(FootageSettings(), [Video("a", tagged).probe(as_shown=True)])
    assert (wide.width, wide.height) == (256, 144)
    frames, reader = read(tagged, preprocessing=wide)
    assert (numbers(frames), reader.size) == ([0, 1, 2], (88, 72))
    with pytest.raises(FootageError, match="88x72"):
        read(write_video(tmp_path / "untagged.mp4", pictures), preprocessing=wide)


def test_a_recorders_file_types_are_found_and_every_other_file_is_named(tmp_path, caplog):
    bare = write_video(tmp_path / "a.h264", numbered_frames(5)).read_bytes()
    for name in ("b.264", "c.dav", "hidden/d.h264"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(bare)
    write_video(tmp_path / "e.vob", numbered_frames(5), 25, codec="mpeg2video")
    write_video(tmp_path / "f.gif", numbered_frames(5), codec="gif", pixel_format="gray")
    write_video(tmp_path / "report_files/preview.mp4", numbered_frames(1))
    for name in ("hidden/.nomedia", "report_files/.nomedia", "index.idx", "g.xyz"):
        (tmp_path / name).touch()
    with caplog.at_level(logging.WARNING):
        videos = find_videos(tmp_path, split="test")
    assert [video.name for video in videos] == list("abcefd")
    assert {len(list(video.open().read())) for video in videos} == {5}
    _, passed_over = find_footage(tmp_path, split="test")
    assert [file.path.name for file in passed_over] == ["g.xyz", "index.idx"]


@pytest.mark.parametrize("pattern", ["snap{}.jpg", "snapshots/{}.jpg", "alarms/1714568{}.jpg"])
def test_snapshots_near_a_recording_are_left_out_and_named(tmp_path, pattern):
    write_video(tmp_path / "gate.mp4", numbered_frames(2))
    folder, _, name = pattern.rpartition("/")
    for number in (101, 102, 103, 104, 105) if "snap" in pattern else (100, 131, 270, 299, 875):
        write_frames(tmp_path / folder, numbered_frames(1), name, first=number)
    write_frames(tmp_path / "clip", numbered_frames(5))
    videos, passed_over = find_footage(tmp_path, split="test")
    assert [video.name for video in videos] == ["clip", "gate"]
    assert [file.reason for file in passed_over] == ["still pictures"] * 5


def test_fragments_are_one_video_and_a_missing_one_is_a_gap(whole, tmp_path):
    folder = tmp_path / "gate"
    folder.mkdir()
    options = {"hls_time": "1", "hls_segment_type": "fmp4", "hls_list_size": "0"}
    remux(whole, folder / "index.m3u8", options=options)
    frames, reader = read(tmp_path)
    assert (reader.video.name, numbers(frames), reader.problems) == ("gate", list(range(60)), [])
    before = reader.video.fingerprint()
    (folder / "index3.m4s").unlink()
    frames, reader = read(tmp_path)
    assert numbers(frames) == [*range(30), *range(40, 60)]
    assert [span[3:] for span in reader.unscored] == [(3, 4, "gap")]
    assert reader.video.fingerprint() != before
    with pytest.raises(FootageError, match="folder that holds all the fragments"):
        read(folder / "index2.m4s")


def grouped(folder):
    recordings = group_recordings(find_videos(folder, split="test"))
    return [
        [video.path.relative_to(folder).as_posix() for video in pieces] for pieces in recordings
    ]


@pytest.fixture(scope="module")
def still_piece(tmp_path_factory):
    """Four seconds in which nothing moves, so that only names and headers can join them."""
    return write_video(tmp_path_factory.mktemp("still") / "a.mp4", [*numbered_frames(1)] * 40)


@pytest.mark.parametrize(
    "recordings",
    [
        [["gate_2024-05-01_23-59-56.mp4", "gate_2024-05-02_00-00-00.mp4"]],
        [["ch1_20240501130500_20240501130504.mp4", "ch1_20240501130504_20240501130508.mp4"]],
        [["2024-05-01/13/front/59.57.mp4", "2024-05-01/14/front/00.01.mp4"]],
        [["20240501/cam2/235958.mp4", "20240502/cam2/000002.mp4"]],
        [["1714568700.mp4", "1714568704.mp4", "1714568709.mp4"], ["1714568720.mp4"]],
        [["cam1-13-05-58.mp4", "cam1-13-06-02.mp4"], ["cam2-13-06-06.mp4"]],
        [["05.00.mp4", "05.04.mp4"], ["05.20.mp4"]],
        [["20240501T130500_ch1.mp4", "20240501T130504_ch1.mp4"], ["20240501T130504_ch2.mp4"]],
        [["2024-05-01/13/back/05.00.mp4"], ["2024-05-01/13/front/05.04.mp4"]],
        [["gate_2024-05-01_13-05-00.mp4"], ["gate_2024-05-02_13-05-04.mp4"]],
        [["01.mp4"], ["02.mp4"], ["03.mp4"]],
        [["0001.mp4"], ["0005.mp4"]],
        [["training_videos/05.00.mp4"], ["training_videos/05.04.mp4"], ["testing_videos/1.mp4"]],
    ],
    ids=lambda recordings: recordings[0][0],
)
def test_pieces_are_joined_when_their_names_say_that_one_follows(still_piece, tmp_path, recordings):
    for name in chain(*recordings):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(still_piece.read_bytes())
    if (tmp_path / "testing_videos").exists():  # A benchmark's clips stay apart.
        assert grouped(tmp_path / "training_videos") == [["05.00.mp4"], ["05.04.mp4"]]
    else:
        assert grouped(tmp_path) == recordings


def test_pieces_are_joined_by_their_stamps_or_creation_times(still_piece, tmp_path):
    for number, shift in enumerate([0, 4, 20]):
        remux(still_piece, tmp_path / f"a{number}.ts", shift=shift)
        created = {"creation_time": f"2024-05-01T13:05:{shift:02}Z"}
        remux(still_piece, tmp_path / f"b{number}.mp4", metadata=created)
    assert grouped(tmp_path) == [["a0.ts", "a1.ts"], ["a2.ts"], ["b0.mp4", "b1.mp4"], ["b2.mp4"]]
    assert str(start_time(Video("b", tmp_path / "b1.mp4"))) == "2024-05-01 13:05:04+00:00"
    assert start_time(Video("a", tmp_path / "a0.ts")) is None


def test_numbered_pieces_are_joined_only_where_movement_carries_on(tmp_path):
    def picture(step):
        return np.tile(np.uint8(255 * np.exp(-(((np.arange(160) - step - 9) / 6) ** 2))), (32, 1))

    for number, first in enumerate([0, 30, 60, 100]):
        write_video(tmp_path / f"out{number:03}.mp4", map(picture, range(first, first + 30)))
    assert grouped(tmp_path) == [["out000.mp4", "out001.mp4", "out002.mp4"], ["out003.mp4"]]


@pytest.mark.parametrize("fps", [None, 10, 4])
def test_pieces_give_the_working_frames_of_the_whole(whole, tmp_path, fps):
    preprocessing = AT_TEN.model_copy(update={"fps": fps})
    pieces = [
        Video(f"p{n}", remux(whole, tmp_path / f"{n}.mp4", slice(n * 20, n * 20 + 20), -2 * n))
        for n in range(3)
    ]
    readers = FrameReader.for_pieces(pieces, preprocessing, history=2)
    frames, expected = list(chain(*readers)), read(whole, preprocessing=preprocessing)[0]
    for frame, same in zip(frames, expected, strict=True):
        assert (frame.index, frame.time) == pytest.approx((same.index % 20, same.time % 2))
        assert np.array_equal(frame.pixels, same.pixels)
        assert (frame.elapsed, frame.discontinuity) == pytest.approx(
            (same.elapsed, same.discontinuity)
        )
    assert [reader.offset for reader in readers] == pytest.approx([0, 2, 4])
    assert [len(reader.unscored) for reader in readers] == [1, 0, 0]


def test_a_piece_starts_afresh_after_one_that_cannot_be_read(whole, tmp_path):
    (tmp_path / "broken.mp4").write_bytes(bytes(48))
    pieces = [Video("a", whole), Video("b", tmp_path / "broken.mp4"), Video("c", whole)]
    first, broken, last = FrameReader.for_pieces(pieces, AT_TEN)
    list(first)
    with pytest.raises(FootageError, match=r"broken\.mp4"):
        list(broken)
    assert next(iter(last)).discontinuity


def test_data_check_accounts_for_every_second_and_every_file(whole, tmp_path, cli):
    first = remux(whole, tmp_path / "1.ts", slice(30))
    second = remux(whole, tmp_path / "2.ts", slice(30, None), shift=60)
    folder = tmp_path / "footage"
    folder.mkdir()
    joined(folder, first, second)
    remux(whole, folder / "late.mp4", slice(4, None), shift=-0.4)
    (folder / "night.xyz").touch()
    said = cli("data", "check", folder)
    assert "joined, 3.0 s to 63.0 s: nothing was recorded" in said
    assert "late, 0.0 s to 0.6 s (frames 0 to 5)" in said
    assert "Unscored   61 s in 2 spans" in said
    assert f"Passed over 1 file: {folder / 'night.xyz'}" in said
