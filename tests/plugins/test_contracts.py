"""`pdiff.testing` catches each kind of fault, and says which it is."""

import random

import pytest
import torch
from torch import nn

import pdiff
from pdiff.testing import ContractError, check
from videos import numbered_frames, write_video


class Peeks(pdiff.Condition):
    def prepare(self, window):
        return window.frames[:, -1].roll(-1, 0)


class ReadsTheClip(pdiff.Condition):
    def guide(self, clips, corners, *, scored=False):
        return pdiff.Guidance(pdiff.crop(clips.frames()[:, -1], corners, self.setup.patch))


class Misdeclares(pdiff.Condition):
    declaration = pdiff.Declaration(channels=1)


class Rolls(pdiff.Condition):
    def forward(self, patches):
        return pdiff.Guidance(torch.randn_like(patches.values[:, 0]))


class Forgets(pdiff.Condition):
    mean = 0

    def fit(self, sample):
        self.mean = float(sample[0].frames().mean())

    def prepare(self, window):
        return window.frames[:, -1] - self.mean


class LearnsInPrepare(pdiff.Condition):
    def __init__(self, options, setup):
        super().__init__(options, setup)
        self.gain = nn.Parameter(torch.ones(1))

    def prepare(self, window):
        return window.frames[:, -1] * self.gain


class Unseeded(LearnsInPrepare):
    def __init__(self, options, setup):
        super().__init__(options, setup)
        self.gain.data += 1000 * random.random()


class ColourOnly(pdiff.Condition):
    def prepare(self, window):
        return window.frames[:, -1, 2, None]


class Normalises(pdiff.ErrorMap):
    def forward(self, estimate, observed):
        error = (estimate - observed).square().mean(1)
        return error / error.mean()


class Signed(pdiff.ErrorMap):
    def forward(self, estimate, observed):
        return (estimate - observed).mean(1)


class Scribbles(pdiff.ErrorMap):
    def forward(self, estimate, observed):
        return estimate.sub_(observed).square().mean(1)


class Shrinks(pdiff.Denoiser):
    def forward(self, noisy, level, guidance):
        return noisy[..., ::2, ::2]


class Narrows(pdiff.Memory):
    def forward(self, features, places):
        return pdiff.Recall(features[:, :3])


class Strays(pdiff.Cropper):
    def corners(self, activity, size, random):
        clip = torch.arange(len(activity))
        return pdiff.Corners(clip, clip * 0, clip * 0 + activity.shape[2] - size + 1)


class OwnNoise(pdiff.Sampler):
    def sample(self, predict, observed, random):
        return predict(torch.randn_like(observed), 1)


class Explodes(pdiff.Target):
    def prepare(self, window):
        return window.frames[:, -1].log()


class Withholds(pdiff.Model):
    def errors(self, clips, wanted):
        return {}


FAULTS = {
    Peeks: "sees the target frame",
    ReadsTheClip: "sees the target frame",
    Misdeclares: "but declared",
    Rolls: "another result when run again",
    Forgets: "once saved and loaded",
    LearnsInPrepare: "gain, that gets no gradient",
    Unseeded: "other weights with the same seed",
    ColourOnly: "IndexError",
    Normalises: "for a clip alone than in a batch",
    Signed: "negative error",
    Scribbles: "changes its input in place",
    Shrinks: "was declared",
    Narrows: "was declared",
    Strays: "outside the frames",
    OwnNoise: "another result when run again",
    Explodes: "aren't finite",
    Withholds: "offers the map 'error'",
}


@pytest.mark.parametrize("component", FAULTS, ids=lambda component: component.name)
def test_a_fault_is_caught_and_its_component_named(component):
    with pytest.raises(ContractError, match=FAULTS[component]) as caught:
        check(component)
    assert f"'{component.name}'" in str(caught.value)


def test_a_setup_narrows_the_trial_and_the_callers_generator_is_left():
    before = torch.get_rng_state()
    check(ColourOnly, setup=pdiff.Setup(3, 32, 32, history=2))
    assert torch.get_rng_state().equal(before)


class Campus(pdiff.Dataset):
    @classmethod
    def recognises(cls, root):
        return (root / "quiet").is_dir()

    def videos(self, split):
        return pdiff.videos_under(self.root / ("quiet" if split == "train" else "busy"), None)

    def labels(self):
        return pdiff.read_labels(self.root / "labels.csv")


class Leaks(Campus):
    def videos(self, split):
        return super().videos("test")


def test_a_data_set_reader_is_tried_on_a_sample(tmp_path):
    for file in ("quiet/a.mp4", "busy/b.mp4"):
        write_video(tmp_path / file, numbered_frames(10))
    (tmp_path / "labels.csv").write_text("video,first_frame,last_frame\nb,2,4\n")
    check(Campus, root=tmp_path)
    with pytest.raises(ContractError, match="test video in the training split"):
        check(Leaks, root=tmp_path)
    (tmp_path / "labels.csv").write_text("video,start,end\nb,0.2,0.4\n")
    check(Campus, root=tmp_path)
