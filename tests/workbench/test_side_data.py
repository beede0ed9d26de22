"""Arrays beside each video reach the right frame, place and patch, or are refused by name."""

import os
import re
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image

import pdiff
from pdiff.core.registry import Choice
from pdiff.sweeps.plan import Benchmark, load_sweep, plan
from videos import write_frames, write_video

COUNT, HEIGHT, WIDTH, SIDE = 30, 64, 128, 16
RECIPE = """
footage: {size: 64, fps: 10, history: 2}
models:
  main:
    type: patch-diffusion
    patch: 16
    target: {type: side-data, path: "{stem}.mask.npy", kind: mask}
    conditions:
      frames: {type: raw-frames, last: 1}
      mask: {type: side-data, path: "{stem}.mask.npy", kind: mask}
    denoiser: mlp
    schedule: log-normal
    sampler: denoise
train: {steps: 2, batch: 4}
"""


def masks(first=0):
    """A square that moves right by two pixels a frame."""
    drawn = np.zeros((COUNT, HEIGHT, WIDTH), np.uint8)
    for index, mask in enumerate(drawn):
        mask[16 : 16 + SIDE, first + 2 * index :][:, :SIDE] = 255
    return drawn


@pytest.fixture
def footage(tmp_path):
    """At twice the working size and three times the working rate."""
    for name, first in (("gate", 0), ("yard", 40)):
        write_video(tmp_path / f"normal/{name}.mp4", masks(first), fps=30)
        np.save(tmp_path / f"normal/{name}.mask.npy", masks(first))
    (tmp_path / "recipe.yaml").write_text(RECIPE)
    return tmp_path / "normal"


def train(footage, overrides=(), out="model", **options):
    folder = footage.parent
    return pdiff.train(
        folder / "recipe.yaml", footage, folder / out, overrides=overrides, **options
    )


def read(footage, frames=(9,), shift=(0, 0), elapsed=1.0, **options):
    """What the extractor gives for one run of the video `gate`."""
    setup = pdiff.Setup(channels=1, height=32, width=64, history=2)
    extractor = Choice.of(pdiff.Extractor, {"type": "side-data", **options}).build(setup)
    video = pdiff.Video("gate", footage / "gate.mp4")
    origins = [[pdiff.Origin("gate", frame, video, shift) for frame in frames]]
    blank = torch.zeros(1)
    window = pdiff.Window(blank, blank, torch.full((1, 2), elapsed), blank, blank, origins=origins)
    return extractor.prepare(window)[0]


def test_patches_of_a_mask_match_those_of_its_frames_in_training_and_scoring(
    footage, monkeypatch, capsys
):
    denoiser = pdiff.load_recipe(footage.parent / "recipe.yaml").models["main"].options.denoiser
    forward, gaps = denoiser.component.forward, {True: [], False: []}

    def spying(self, noisy, level, guidance):
        frames, mask = (given.channels for given in guidance)
        if mask.any():
            gaps[self.training].append(float(((frames + 1) / 2 - mask).abs().max()))
        return forward(self, noisy, level, guidance)

    monkeypatch.setattr(denoiser.component, "forward", spying)
    detector = train(footage)
    assert "Passed over" not in capsys.readouterr().err
    assert gaps[True] and max(gaps[True]) < 0.3  # One frame off would give about 1.
    gaps[False].clear()
    detector.score(footage / "yard.mp4")
    assert gaps[False] and max(gaps[False]) < 0.3
    seen = pdiff.inspect(detector, footage / "yard.mp4", 21).arrays
    assert np.abs(seen["main.target"] - seen["frames"][-1] / 255).max() < 0.3
    assert np.abs(seen["main.target"] - seen["frames"][-2] / 255).max() > 0.7


def test_a_plugin_is_told_the_video_and_the_frame(footage, isolated_registry):
    told = {"prepare": set(), "errors": set()}

    @pdiff.register
    class Curious(pdiff.Condition):
        def prepare(self, window):
            for (origin,) in window.origins:
                if not origin.is_generated:
                    told["prepare"].add((origin.video.path.name, origin.frame))
            return window.frames[:, -1]

    @pdiff.register
    class Nosy(pdiff.Model):
        def errors(self, clips, wanted):
            told["errors"] |= {tuple((o.name, o.frame) for o in clip) for clip in clips.origins}
            return {"error": clips.frames()[:, -1, 0].abs()}

    train(footage, ["models.main.conditions.mine=curious", "models.other=nosy"])
    assert told["prepare"] == {(f"{n}.mp4", i) for n in ("gate", "yard") for i in range(0, 27, 3)}
    assert (("yard", 6), ("yard", 9), ("yard", 12)) in told["errors"]


@pytest.mark.parametrize(
    "form", ["bool", "first", "last", "npz", "fortran", "png", "rgb", "npys", "small"]
)
def test_each_way_of_saving_a_mask_gives_the_same(form, footage):
    options, saved = {"path": "{stem}.m.npy"}, masks()
    arrays = {
        "bool": saved > 0,
        "first": saved[:, None] / 255,
        "last": np.asfortranarray(saved[..., None].astype(">i4")),
        "small": saved[:, ::2, ::2],
    }
    if form in arrays:
        np.save(footage / "gate.m.npy", arrays[form])
    elif form == "npz":
        np.savez_compressed(footage / "gate.npz", other=saved[:1], masks=saved)
        options = {"path": "{stem}.npz", "key": "masks"}
    elif form == "fortran":
        np.savez(footage / "gate.npz", np.asfortranarray(saved))
        options = {"path": "{stem}.npz"}
    else:
        options, folder = {"path": "../masks/{stem}"}, footage.parent / "masks/gate"
        folder.mkdir(parents=True)
        (folder / "Thumbs.db").touch()
        for number, mask in enumerate(saved, 1):
            if form == "npys":
                np.save(folder / f"{number}.npy", mask)
            else:
                colour = np.dstack([mask * 0, mask, mask * 0]) if form == "rgb" else mask
                Image.fromarray(colour).save(folder / f"frame_{number}.png")
    expected = torch.from_numpy(saved[9, ::2, ::2] > 0)
    assert torch.equal(read(footage, kind="mask", **options)[0] > 0.5, expected)


def test_it_is_moved_back_with_a_camera_that_has_moved(footage):
    still, moved = (read(footage, path="{stem}.mask.npy", shift=s) for s in ((0, 0), (3, -2)))
    torch.testing.assert_close(moved, still.roll((2, -3), (1, 2)), atol=0.01, rtol=0)


def test_flow_is_followed_across_skipped_frames_and_never_reaches_past_its_frame(footage):
    flow = np.zeros((COUNT - 1, HEIGHT, WIDTH, 2), np.float32)
    flow[..., 0] = 2 * (masks()[:-1] > 0)
    flow[9:] = 99  # From frame 9 onwards, which is the future.
    np.save(footage / "gate.flow.npy", flow)
    found = read(footage, frames=(6, 9), elapsed=1.5, path="{stem}.flow.npy", kind="flow")
    # Six source pixels are three working ones, in a period and a half. The square starts at 6.
    assert found[0, 12, 7:13] == pytest.approx(2, abs=0.01)
    assert found.max() < 2.01 and not found[1].any() and not found[:, :, 19:].any()


def test_keypoints_and_classes_get_a_channel_each(footage):
    points = np.full((COUNT, 2, 3, 3), np.nan)
    points[9, 0] = [[40.5, 20.5, 0.5], [100.5, 50.5, 1], [0, 0, 1]]
    np.save(footage / "gate.pose.npy", points)
    heat = read(footage, path="{stem}.pose.npy", kind="keypoints", channels=3)
    assert heat.amax((1, 2)).tolist() == pytest.approx([0.5, 1, 0])
    assert [divmod(int(joint.argmax()), 64) for joint in heat[:2]] == [(10, 20), (25, 50)]
    np.save(footage / "gate.classes.npy", masks() // 255 * 2)
    classes = read(footage, path="{stem}.classes.npy", kind="classes", channels=3)
    assert classes[:, 12, 12].tolist() == [0, 0, 1] and classes[:, 0, 0].tolist() == [1, 0, 0]
    with pytest.raises(pdiff.FootageError, match="holds 2, and 'channels' allows 0 to 1"):
        read(footage, path="{stem}.classes.npy", kind="classes", channels=2)


def test_values_are_standardised_by_the_training_footage(footage):
    for name in ("gate", "yard"):
        depth = np.random.default_rng(0).normal(5000, 300, (COUNT, 4, 8, 8))
        np.savez(footage / f"{name}.depth.npz", depth)
    options = {"path": "{stem}.depth.npz", "kind": "values", "channels": 4, "stretched": True}
    detector = train(footage, {"models.main.target": options | {"grid": [8, 8]}, "train.steps": 4})
    target = pdiff.inspect(detector, footage / "gate.mp4", 12).arrays["main.target"]
    assert target.shape == (4, 8, 8)
    assert (target.mean(), target.std()) == pytest.approx((0, 1), abs=0.2)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "is missing"),
        (masks()[1:], "has 29 arrays, but .* has 30 frames"),
        (masks()[::3], "has 10 arrays"),
        (masks().swapaxes(1, 2), "has shape .128, 64., but .* is 128 wide"),
        (np.stack([masks()] * 2, 1), "ask for 1"),
        (masks() * np.nan, "aren't finite"),
        (np.array([{}] * COUNT), "can't be read"),
        (b"", "can't be read"),
    ],
)
def test_a_bad_file_is_named_before_anything_is_decoded(content, message, footage, monkeypatch):
    (file := footage / "yard.mask.npy").unlink()
    if isinstance(content, bytes):
        file.write_bytes(content)
    elif content is not None:
        np.save(file, content)
    monkeypatch.setattr("pdiff.training.data._decode", None)
    with pytest.raises(pdiff.FootageError, match=f"{re.escape(str(file))}.*{message}"):
        train(footage)


def test_scoring_never_goes_on_without_it(footage, tmp_path):
    detector = train(footage)
    np.save(footage / "yard.mask.npy", masks()[:-1])
    os.utime(footage / "yard.mask.npy", (0, 0))
    videos = pdiff.find_videos(footage, split="test")
    outcome = pdiff.score_and_report(detector, videos, tmp_path / "out", report=False)
    assert outcome.failed == ["yard"] and "yard.mask.npy has 29" in outcome.videos[1].problems[0]
    with pytest.raises(pdiff.FootageError, match="not a video on disk"):
        detector.score(masks(), fps=30)


def test_a_folder_of_masks_with_a_gap_or_among_the_footage_is_explained(footage):
    for name in ("gate", "yard"):
        write_frames(footage / f"{name}_masks", masks())
    pattern = {f"models.main.{p}.path": "{stem}_masks" for p in ("target", "conditions.mask")}
    with pytest.raises(pdiff.FootageError, match="itself side data"):
        train(footage, pattern, fps=30)
    (footage / "gate_masks/004.png").unlink()
    with pytest.raises(pdiff.FootageError, match=r"003\.png is followed by 005\.png"):
        read(footage, path="{stem}_masks")


def test_a_run_does_not_go_on_with_other_side_data(footage):
    train(footage)
    np.save(footage / "yard.mask.npy", masks())
    with pytest.raises(pdiff.TrainingError, match="the side data of yard has changed"):
        train(footage, ["train.steps=4"], resume=True)


def test_a_sweep_shows_no_result_from_other_side_data(footage):
    home = footage.parent
    (home / "sweep.yaml").write_text("rows: {a: recipe.yaml}")
    (home / "labels.csv").write_text("video,first_frame,last_frame\nyard,20,29\n")
    data = Benchmark("b", footage / "gate.mp4", footage / "yard.mp4", home / "labels.csv", None)
    places = []
    for changed in (None, "yard", "gate"):
        if changed:
            np.save(footage / f"{changed}.mask.npy", masks(7))
        (cell,) = plan(*load_sweep(str(home / "sweep.yaml")), [data], home / "out", ())
        places.append((cell.folder, cell.results))
    assert places[0][0] == places[1][0] != places[2][0] and places[0][1] != places[1][1]


def test_flow_goes_on_across_the_pieces_of_a_recording(tmp_path):
    (tmp_path / "recipe.yaml").write_text(RECIPE)
    for name, frames in (("gate_2024-05-01_13-05-00", 60), ("gate_2024-05-01_13-05-02", 60)):
        write_video(tmp_path / f"normal/{name}.mp4", [masks()[0]] * frames, fps=30)
        np.save(tmp_path / f"normal/{name}.flow.npy", np.ones((frames - 1, 8, 16, 2)) * [1, 0])
    flow = {"path": "{stem}.flow.npy", "kind": "flow"}
    detector = train(
        tmp_path / "normal", {"models.main.target": flow, "models.main.conditions.mask": None}
    )
    (extractor,) = detector.ensemble.parts(pdiff.Extractor)
    prepare, seen = extractor.prepare, {}

    def spying(window):
        values = prepare(window)
        for run, own in zip(window.origins, values, strict=True):
            seen[run[0].name != run[1].name, run[1].frame] = float(own[0].mean())
        return values

    extractor.prepare = spying
    videos = pdiff.find_videos(tmp_path / "normal", split="test")
    assert pdiff.score_and_report(detector, videos, tmp_path / "out", report=False).ok
    assert seen[True, 0] == pytest.approx(seen[False, 30], rel=1e-3) and seen[True, 0] > 1


def test_archives_are_unpacked_only_a_few_times_however_many_there_are(footage, monkeypatch):
    (footage / "lane.mp4").write_bytes((footage / "gate.mp4").read_bytes())
    for name in ("gate", "yard", "lane"):
        np.save(footage / f"{name}.mask.npy", masks())
        np.savez_compressed(footage / f"{name}.npz", a=masks(), b=masks(1), c=masks(2))
    side = {"type": "side-data", "path": "{stem}.npz"}
    unpack, sizes = zipfile.ZipExtFile._read1, []

    def counting(self, count):
        sizes.append(len(data := unpack(self, count)))
        return data

    monkeypatch.setattr(zipfile.ZipExtFile, "_read1", counting)
    detector = train(footage, {"models.main.conditions": {k: side | {"key": k} for k in "abc"}})
    assert sum(sizes) < 5 * 9 * masks().nbytes  # To measure, to cache and to calibrate.
    sizes.clear()
    detector.score(footage / "yard.mp4")
    assert 0 < sum(sizes) < 1.2 * 3 * masks().nbytes
