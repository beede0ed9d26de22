import os
import shutil
import wave

import av
import cv2
import numpy as np
import pytest

from pdiff import FootageError
from pdiff.demo.scene import film, record, walkers
from pdiff.video.frames import Preprocessing
from pdiff.video.preprocess import Preprocessor, Resizer
from pdiff.video.reader import FrameReader, source_pictures
from pdiff.video.source import Video
from videos import number_shown, numbered_frames, remux, write_frames, write_video

SMALL = Preprocessing(width=40, height=24, channels=1)


def read(path, preprocessing=SMALL, fps=None):
    reader = FrameReader(Video("clip", path, fps), preprocessing)
    return list(reader), reader


def colour_ramp(width, height):
    x, y = np.meshgrid(np.linspace(30, 220, width), np.linspace(30, 220, height))
    return np.dstack([x, y, 250 - x]).astype(np.uint8)


@pytest.mark.parametrize(
    ("name", "codec", "pixel_format"),
    [
        ("a.mp4", "libx264", "yuv420p"),
        ("b.avi", "libx264", "yuv420p"),
        ("c.avi", "mjpeg", "yuvj420p"),
        ("d.mkv", "libx265", "yuv420p10le"),
        ("e.MOV", "libx264", "gray"),
        ("f.ts", "libx264", "yuv420p"),
        ("g.h264", "libx264", "yuv420p"),
        ("caméra 1: hall.mkv", "mjpeg", "yuvj420p"),
    ],
)
def test_every_frame_comes_in_order_with_its_time(tmp_path, name, codec, pixel_format):
    path = write_video(tmp_path / name, numbered_frames(30), codec=codec, pixel_format=pixel_format)
    frames, reader = read(path)
    assert [number_shown(frame.pixels) for frame in frames] == list(range(30))
    assert [frame.index for frame in frames] == list(range(30))
    assert [frame.time for frame in frames] == pytest.approx(np.arange(30) / 10)
    assert (reader.problems, reader.damaged, reader.size) == ([], False, (80, 48))


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts", "avi"])
@pytest.mark.parametrize("fps", [10, 30000 / 1001])
def test_sound_that_outlasts_the_pictures_is_no_damage(tmp_path, suffix, fps):
    path = write_video(tmp_path / f"a.{suffix}", numbered_frames(20), fps, audio_seconds=4)
    frames, reader = read(path)
    assert [number_shown(frame.pixels) for frame in frames] == list(range(20))
    assert reader.problems == []


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts", "avi", "h264"])
def test_frames_that_are_passed_over_leave_the_others_in_their_places(tmp_path, suffix):
    options = {"g": "10", "bf": "2"}
    path = write_video(tmp_path / f"a.{suffix}", numbered_frames(60), options=options)
    reader = FrameReader(Video("clip", path), SMALL)
    reader.first_needed = 45
    frames = list(reader)
    assert [number_shown(frame.pixels) for frame in frames[45:]] == list(range(45, 60))
    assert [frame.time for frame in frames] == pytest.approx(np.arange(60) / 10)
    if suffix in ("mp4", "mkv", "ts"):
        assert all(frame.pixels is None for frame in frames[:30])


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_a_variable_rate_is_not_taken_for_lost_frames(tmp_path, suffix):
    times = np.cumsum([0, *[0.1, 0.04, 0.3, 0.1, 1.2] * 4])
    frames, reader = read(write_video(tmp_path / f"a.{suffix}", numbered_frames(21), times=times))
    assert [frame.time for frame in frames] == pytest.approx(times, abs=1e-3)
    assert reader.problems == []


@pytest.mark.parametrize("resize", ["area", "bilinear"])
@pytest.mark.parametrize("turns", [1, 2, 3])
def test_a_rotation_tag_is_applied(tmp_path, turns, resize):
    stored = colour_ramp(64, 32)
    path = write_video(tmp_path / "phone.mp4", [stored] * 2, rotation=90 * turns)
    shown = np.rot90(stored, turns)  # FFmpeg's angles are anticlockwise, as NumPy's are.
    height, width = shown.shape[:2]
    frames, reader = read(path, Preprocessing(width=width, height=height, resize=resize))
    assert np.abs(frames[0].pixels - shown.astype(int)).mean() < 3
    assert reader.size == Video("phone", path).probe()[:2] == (width, height)


def test_odd_sizes_match_opencv_in_colour(tmp_path):
    picture = colour_ramp(101, 77)
    path = write_video(tmp_path / "odd.mkv", [picture], pixel_format="yuv444p")
    frames, _ = read(path, Preprocessing(width=33, height=25))
    expected = cv2.resize(picture, (33, 25), interpolation=cv2.INTER_AREA)
    assert np.abs(frames[0].pixels - expected.astype(int)).mean() < 1.5


def test_bilinear_is_exactly_opencvs(tmp_path):
    picture = np.random.default_rng(0).integers(0, 256, (60, 90, 3), np.uint8)
    folder = write_frames(tmp_path / "clip", [picture] * 2)
    frames, _ = read(folder, Preprocessing(width=32, height=32, resize="bilinear"))
    assert np.array_equal(frames[0].pixels, cv2.resize(picture, (32, 32)))


@pytest.mark.parametrize("channels", [1, 3])
def test_arrays_match_files_to_rounding(tmp_path, channels):
    path = write_video(tmp_path / "a.mp4", [colour_ramp(128, 96)])
    preprocessing = Preprocessing(width=48, height=36, channels=channels)
    ((_, _, array),) = source_pictures(Video("a", path))
    from_array = Preprocessor(preprocessing, "a").push(array, 0, 0).pixels
    assert np.abs(from_array.astype(int) - read(path, preprocessing)[0][0].pixels).max() <= 2


def test_a_change_of_size_restarts_history_and_time_goes_on(tmp_path):
    first = write_video(tmp_path / "1.ts", numbered_frames(30))
    second = write_video(tmp_path / "2.ts", list(numbered_frames(60, 160, 96))[30:])
    joined = tmp_path / "joined.ts"
    joined.write_bytes(first.read_bytes() + second.read_bytes())
    frames, reader = read(joined)
    assert [number_shown(frame.pixels) for frame in frames] == list(range(60))
    assert [frame.index for frame in frames if frame.discontinuity] == [0, 30]
    assert frames[-1].time == pytest.approx(5.9)
    assert not reader.damaged


DAMAGEABLE = [
    ("a.mp4", "libx264", "yuv420p", {"movflags": "faststart"}),
    ("a.mkv", "libx264", "yuv420p", {"cluster_time_limit": "1000"}),
    ("a.avi", "libx264", "yuv420p", {}),
    ("a.avi", "mjpeg", "yuvj420p", {}),
    ("a.ts", "libx264", "yuv420p", {}),
]


@pytest.fixture(params=DAMAGEABLE, ids=lambda case: f"{case[0]}-{case[1]}")
def long_file(request, tmp_path):
    name, codec, pixel_format, container = request.param
    return write_video(
        tmp_path / name,
        numbered_frames(120),
        codec=codec,
        pixel_format=pixel_format,
        options={"g": "10"},
        container_options=container,
    )


def test_a_hole_never_shifts_later_frames(long_file):
    data = bytearray(long_file.read_bytes())
    middle, size = len(data) // 2, len(data) // 12
    data[middle : middle + size] = bytes(size)
    long_file.write_bytes(data)
    frames, reader = read(long_file)
    assert len(frames) == 120
    assert [number_shown(frame.pixels) for frame in frames[95:]] == list(range(95, 120))
    first_lost = next(frame.index for frame in frames if frame.lost)
    assert reader.damaged
    assert long_file.name in reader.problems[0]
    assert f" {first_lost}" in reader.problems[0].partition("lost")[2]


def test_reading_goes_on_after_a_long_hole_in_a_transport_stream(tmp_path):
    path = write_video(tmp_path / "a.ts", numbered_frames(60), options={"g": "10"})
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2] + bytes(188 * 2000) + data[len(data) // 2 + 188 * 30 :])
    frames, reader = read(path)
    assert (len(frames), number_shown(frames[-1].pixels), reader.damaged) == (60, 59, True)


def test_a_truncated_file_keeps_its_start_and_is_reported(long_file):
    data = long_file.read_bytes()
    long_file.write_bytes(data[: len(data) * 6 // 10 | 1])
    frames, reader = read(long_file)
    assert [number_shown(frame.pixels) for frame in frames[:55]] == list(range(55))
    assert reader.damaged
    assert "cut short" in reader.problems[-1]
    if long_file.suffix != ".ts":  # A transport stream doesn't state its length.
        assert len(frames) == 120
        assert frames[-1].lost


def test_a_recording_that_starts_between_key_frames_is_sound(tmp_path):
    whole = write_video(
        tmp_path / "a.ts", numbered_frames(40), options={"g": "10", "sc_threshold": "0"}
    )
    with av.open(str(whole)) as source, av.open(str(tmp_path / "late.ts"), "w") as late:
        stream = late.add_stream_from_template(source.streams.video[0])
        for packet in list(source.demux())[4:-1]:
            packet.stream = stream
            late.mux(packet)
    frames, reader = read(tmp_path / "late.ts")
    assert [number_shown(frame.pixels) for frame in frames] == list(range(10, 40))
    assert not reader.damaged


def test_what_is_not_a_video_is_refused_by_name(tmp_path):
    (tmp_path / "notes.mp4").write_text("not a video")
    with wave.open(str(tmp_path / "sound.mp4"), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(1600))
    for name in ("notes.mp4", "sound.mp4", "absent.mp4"):
        with pytest.raises(FootageError, match=name):
            read(tmp_path / name)


def test_oversized_footage_is_refused_before_decoding(tmp_path):
    wide = [np.zeros((2, 8200), np.uint8)] * 2
    for path in (write_video(tmp_path / "a.mp4", wide), write_frames(tmp_path / "a", wide)):
        with pytest.raises(FootageError, match=r"8200x2.*8192"):
            Video("a", path).probe()


def test_probe_looks_at_pixels_past_a_blank_start(tmp_path):
    blank = [np.zeros((48, 80, 3), np.uint8)] * 5
    grey = write_video(tmp_path / "grey.mp4", numbered_frames(6), fps=12.5)
    colour = write_video(tmp_path / "colour.mp4", [*blank, colour_ramp(80, 48)])
    assert Video("grey", grey).probe() == (80, 48, 12.5, 6, False)
    assert Video("colour", colour).probe().colour


def test_fingerprints_follow_content_alone(tmp_path):
    pictures = list(numbered_frames(4))
    folder = write_frames(tmp_path / "a", pictures, "{}.bmp")
    file = write_video(tmp_path / "a.mp4", pictures)
    copies = [shutil.copytree(folder, tmp_path / "b"), shutil.copy(file, tmp_path / "b.mp4")]
    os.utime(copies[1], (0, 0))
    before = [Video("a", path).fingerprint() for path in (folder, file)]
    assert [Video("b", path).fingerprint() for path in copies] == before
    pictures[2] = 255 - pictures[2]
    edited = write_frames(folder, pictures, "{}.bmp"), write_video(file, pictures)
    assert not {Video("a", path).fingerprint() for path in edited} & set(before)


def test_source_pictures_are_whole_and_in_order(tmp_path):
    pictures = list(numbered_frames(9))
    for path in (write_frames(tmp_path / "a", pictures), write_video(tmp_path / "a.mp4", pictures)):
        found = source_pictures(Video("a", path))
        shown = [(index, number_shown(rgb), rgb.shape) for index, _, rgb in found]
        assert shown == [(index, index, (48, 80, 3)) for index in range(9)]


@pytest.mark.parametrize(("resize", "share"), [("area", 0.05), ("bilinear", 0)])
def test_lighter_decoding_errs_far_less_than_the_compression(tmp_path, resize, share):
    large = [cv2.resize(frame, (1920, 1080)) for frame in film(walkers(2, 0), 2)]
    video = Video("a", record(tmp_path / "a.mp4", large, crf="30"))
    wanted = Preprocessing(width=256, height=144, resize=resize)
    small = Resizer(wanted, "a")
    whole = np.stack([small(slot.picture) for slot in video.open().read()]).astype(int)
    lighter = [frame.pixels for frame in FrameReader(video, wanted)]
    assert abs(whole - lighter).mean() <= share * abs(whole - [*map(small, large)]).mean()


def test_a_title_that_is_not_utf_8_is_no_obstacle(tmp_path):
    plain = write_video(tmp_path / "plain.mp4", numbered_frames(30))
    path = remux(plain, tmp_path / "titled.mkv", metadata={"title": "camXra"})
    path.write_bytes(path.read_bytes().replace(b"camXra", "caméra".encode("latin-1")))
    assert len(read(path)[0]) == 30
