import numpy as np
import pytest
from PIL import Image

from pdiff import FootageError, find_videos
from pdiff.demo.scene import empty_street
from pdiff.video.frames import Preprocessing
from pdiff.video.preprocess import Resizer
from pdiff.video.reader import FrameReader, source_pictures
from pdiff.video.source import Video
from videos import number_shown, numbered_frames, write_frames, write_video

EVERY_FRAME = Preprocessing(width=80, height=48, channels=1)


def shown(folder):
    reader = FrameReader(Video("clip", folder), EVERY_FRAME)
    return [None if frame.lost else number_shown(frame.pixels) for frame in reader], reader


def names(*paths):
    return [video.name for video in find_videos(paths, split="test")]


@pytest.mark.parametrize(
    "pattern", ["{}.jpg", "{:04}.PNG", "frame {}.tif", "cam2_{}_v1.bmp", "é{}.JPEG"]
)
def test_frames_are_read_in_the_order_of_their_numbers(tmp_path, pattern):
    folder = write_frames(tmp_path / "café 1", numbered_frames(12), pattern, first=95)
    for stray in (".DS_Store", "Thumbs.db", "._100.jpg", "cover.jpg", "notes.txt"):
        (folder / stray).write_bytes(b"junk")
    numbers, reader = shown(folder)
    assert (numbers, reader.problems) == (list(range(12)), [])


@pytest.mark.parametrize("suffix", ["tif", "png"])
def test_sixteen_bit_frames_keep_their_brightness(tmp_path, suffix):
    pictures = list(numbered_frames(2))
    write_frames(tmp_path, [p.astype(np.uint16) * 257 for p in pictures], "{}." + suffix)
    frames = FrameReader(Video("clip", tmp_path), EVERY_FRAME)
    assert np.array_equal([frame.pixels[..., 0] for frame in frames], pictures)


def test_a_gap_in_the_numbers_is_reported_and_shifts_nothing(tmp_path):
    write_frames(tmp_path, numbered_frames(8), first=1)
    (tmp_path / "004.png").unlink()
    (tmp_path / "005.png").unlink()
    numbers, reader = shown(tmp_path)
    assert numbers == [0, 1, 2, None, None, 5, 6, 7]
    assert "between 003.png and 006.png" in reader.problems[0]


@pytest.mark.parametrize(
    "numbers", [(0, 5, 10, 15), (1700000000, 1700000041, 1700000079, 1700000120)]
)
def test_numbers_that_do_not_count_frames_lose_none(tmp_path, numbers):
    for number, picture in zip(numbers, numbered_frames(4), strict=True):
        write_frames(tmp_path, [picture], first=number)
    found, reader = shown(tmp_path)
    assert found == [0, 1, 2, 3]
    assert len(reader.problems) == 1


def test_a_corrupt_frame_is_lost_and_fails_the_run(tmp_path):
    write_frames(tmp_path, numbered_frames(4), "{}.jpg")
    (tmp_path / "3.jpg").write_bytes((tmp_path / "3.jpg").read_bytes()[:700])
    numbers, reader = shown(tmp_path)
    assert numbers == [0, 1, 2, None]
    assert reader.damaged
    assert "3.jpg" in reader.problems[0]


def test_two_sets_of_frames_in_one_folder_are_refused(tmp_path):
    write_frames(tmp_path, numbered_frames(3), "{}.jpg")
    write_frames(tmp_path, numbered_frames(3), "{}.png")
    with pytest.raises(FootageError, match=r"0\.jpg and 0\.png"):
        shown(tmp_path)


def test_a_working_rate_needs_the_folders_rate(tmp_path):
    write_frames(tmp_path, numbered_frames(7))
    at_ten = Preprocessing(width=80, height=48, fps=10)
    with pytest.raises(FootageError, match="--fps"):
        list(FrameReader(*find_videos(tmp_path, split="test"), at_ten))
    frames = FrameReader(*find_videos(tmp_path, split="test", fps=30), at_ten)
    assert [number_shown(frame.pixels) for frame in frames if frame.pixels is not None] == [0, 3, 6]


def test_names_grow_only_where_they_collide(tmp_path):
    for name in ("east/day.mp4", "west/day.mp4", "west/night.mp4", "west/night.avi", "clip10.ts"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    write_frames(tmp_path / "clip2.v1", numbered_frames(2))
    assert names(tmp_path, tmp_path / "west/../clip10.ts") == [
        "clip2.v1", "clip10", "east/day", "west/day", "night.avi", "night.mp4",
    ]  # fmt: skip


def test_thumbnails_and_looping_links_are_not_footage(tmp_path):
    for number in (1, 2):
        write_video(tmp_path / f"clip{number}.mp4", numbered_frames(1))
    write_frames(tmp_path, numbered_frames(2), "clip{}.jpg", first=1)
    (tmp_path / "again").symlink_to(tmp_path)
    assert names(tmp_path) == ["clip1", "clip2"]


def test_paths_without_footage_are_named(tmp_path):
    with pytest.raises(FootageError, match="absent does not exist"):
        names(tmp_path / "absent")
    with pytest.raises(FootageError, match="holds no video"):
        names(tmp_path)


@pytest.mark.parametrize(
    ("size", "turned"), [((1920, 1080), False), ((1922, 1081), False), ((1920, 1080), True)]
)
def test_large_jpegs_keep_their_size_and_their_picture(tmp_path, size, turned):
    image, exif = Image.fromarray(empty_street()).resize(size), Image.Exif()
    exif[0x0112] = 6 if turned else 1
    image.save(tmp_path / "1.jpg", exif=exif)
    video, wanted = Video("a", tmp_path), Preprocessing(width=256, height=144)
    ((_, _, whole),) = source_pictures(video)
    (frame,) = reader = FrameReader(video, wanted)
    assert reader.size == whole.shape[1::-1] == (size[::-1] if turned else size)
    assert abs(frame.pixels.astype(int) - Resizer(wanted, "a")(whole)).mean() < 1
