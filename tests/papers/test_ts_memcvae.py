"""TS-MemCVAE against values worked out by other means."""

import numpy as np
import pytest
import torch
from torch.distributions import Normal, kl_divergence

import pdiff
from papers.helpers import build, clips_of, noise_frames, shipped_network, texture
from pdiff.core.clips import TrainingRandom


def tiny(name="ts-memcvae", **options):
    ensemble = shipped_network(name, {"models.main": options}, "tiny")
    return ensemble, ensemble.models["main"]


def watch(**modules):
    seen = {}
    for name, module in modules.items():
        module.register_forward_hook(lambda _, i, out, n=name: seen.update({n: (i[0], out)}))
    return seen


def test_the_memory_on_a_query_worked_by_hand():
    memory = build(pdiff.Memory, {"type": "prototype", "items": 3, "separateness": 2}, 2)
    memory.items.data = torch.tensor([[5.0, 0], [0, 2], [-1, 0]])
    recall = memory(torch.tensor([4.0, 3]).view(1, 2, 1, 1), None)
    # The query is (0.8, 0.6), at squared distances 0.4, 0.8 and 3.6 from the unit items.
    weights = np.exp([0.8, 0.6, -0.8]) / np.exp([0.8, 0.6, -0.8]).sum()
    read = [weights[0] - weights[2], weights[1]]
    assert recall.features.flatten().tolist() == pytest.approx([0.8, 0.6, *read])
    assert recall.distance.item() == pytest.approx(0.4)
    assert recall.loss.item() == pytest.approx(0.15 * 0.4 + 2 * (0.4**0.5 - 0.8**0.5 + 1))


def test_the_loss_is_the_papers_weighted_sum():
    ensemble, model = tiny(reconstructs="frames", kl_weight=0.5)
    frames, cvae, memories = noise_frames(ensemble), model.cvae, model.autoencoder.memories
    seen = watch(q=cvae.posterior, p=cvae.prior, next=cvae.decoder, ae=model.autoencoder.head)
    recalls = watch(**memories)
    total = sum(model.train().losses(clips_of(ensemble, frames)).values())

    pixels = (frames / 127.5 - 1).transpose(0, 3, 1, 2)
    history, target = np.stack([pixels[:4], pixels[1:5]]).reshape(2, 12, 32, 32), pixels[4:]
    rebuilt, predicted = (seen[name][1].detach().numpy() for name in ("ae", "next"))
    halves = (seen[name][1].chunk(2, 1) for name in "qp")
    kl = kl_divergence(*(Normal(mean, log.exp().sqrt()) for mean, log in halves)).mean().item()
    edges = sum(
        np.abs(np.abs(np.diff(predicted, axis=a)) - np.abs(np.diff(target, axis=a))).mean()
        for a in (2, 3)
    )
    memory = sum(recall.loss.item() for _, recall in recalls.values())
    expected = 0.4 * (np.mean((rebuilt - history) ** 2) + memory)
    expected += 0.6 * (0.5 * kl + np.mean((predicted - target) ** 2) + edges)
    assert len(recalls) == 3 and total.item() == pytest.approx(expected, rel=1e-5)
    total.backward()
    assert all(weight.grad.any() for weight in model.parameters())


@pytest.mark.parametrize("reconstructs", ["frames", "flow"])
def test_each_stream_goes_where_the_paper_says(reconstructs):
    ensemble, model = tiny(reconstructs=reconstructs)
    cvae, clips = model.cvae, clips_of(ensemble, noise_frames(ensemble))
    seen = watch(
        ae=model.autoencoder,
        both=cvae.encoder,
        flow=cvae.flow_encoder,
        q=cvae.posterior,
        out=cvae.decoder,
    )
    model.errors(clips, model.maps)
    streams = {
        "frames": clips.frames()[:, :4].flatten(1, 2),
        "flow": model.flow.guide(clips, None).channels,
    }
    assert streams["flow"].shape[1] == 6 and torch.equal(seen["ae"][0], streams[reconstructs])
    streams[reconstructs] = seen["ae"][1][0]
    assert torch.equal(seen["both"][0], torch.cat([streams["frames"], streams["flow"]], 1))
    assert torch.equal(seen["flow"][0], streams["flow"])
    assert torch.equal(seen["out"][0], torch.cat([seen["q"][1][:, :4], seen["flow"][1][-1]], 1))
    model.train().losses(clips)
    assert not torch.allclose(seen["out"][0][:, :4], seen["q"][1][:, :4], atol=0.1)


@pytest.mark.parametrize(
    ("row", "sides"),
    [("", [4, 8, 16]), ("/bottleneck-memory", [4]), ("/decoder-memory", [8]), ("/no-memory", [])],
)
def test_the_ablations_place_their_memories(row, sides):
    ensemble, model = tiny(f"ts-memcvae{row}")
    seen = watch(**model.autoencoder.memories)
    model.errors(clips_of(ensemble, noise_frames(ensemble)), model.maps)
    assert [features.shape[-1] for features, _ in seen.values()] == sides


@pytest.mark.parametrize(("widths", "side"), [([4, 8], 16), ([4, 8, 8], 8), (None, 4)])
def test_the_predictor_has_a_depth_of_its_own(widths, side):
    ensemble, model = tiny(cvae_widths=widths)
    seen = watch(q=model.cvae.posterior, bottleneck=model.autoencoder.memories["0"])
    model.errors(clips_of(ensemble, noise_frames(ensemble)), model.maps)
    assert (seen["q"][1].shape[-1], seen["bottleneck"][0].shape[-1]) == (side, 4)


@pytest.mark.slow
def test_the_frames_reach_the_prediction():
    """With a heavy KL term z collapses to the prior, and every still scene is predicted alike."""

    def error_left(**options):
        ensemble, model = tiny(**options)
        stills = [np.stack([texture(32, seed=seed)] * 5) for seed in range(2)]
        clips = clips_of(ensemble, np.concatenate(stills))
        clips.ends = np.array([4, 9])
        optimiser = torch.optim.Adam(model.parameters(), 1e-2)
        for step in range(150):
            clips.random = TrainingRandom(0, step, range(2), torch.device("cpu"))
            losses = model.train().losses(clips)
            optimiser.zero_grad()
            sum(losses.values()).backward()
            optimiser.step()
        return losses["prediction"].item()

    assert error_left() < 0.7 * error_left(kl_weight=1)


def test_the_score_is_the_papers_and_scoring_changes_nothing(normal_footage, tmp_path):
    changes, video = {"score.precision": "fp32"}, normal_footage / "day0.mp4"
    detector = pdiff.train("ts-memcvae", video, tmp_path / "m", size="tiny", overrides=changes)
    ensemble, fusion = detector.ensemble, detector.ensemble.postprocessor
    frames, model = noise_frames(ensemble, clips=1), ensemble.models["main"]
    errors = {n: e.mean().item() for n, e in model.errors(clips_of(ensemble, frames), ()).items()}

    def min_max(name, value, transform=lambda value: value):
        index = detector.terms.index(name)
        centre, spread = fusion.centres[0, index].item(), fusion.spreads[0, index].item()
        ends = transform(centre), transform(centre + spread)
        return (value - min(ends)) / (max(ends) - min(ends))

    psnr = 10 * np.log10(4 / errors["reconstruction"])
    good = min_max("reconstruction", psnr, lambda log_mse: 10 * np.log10(4 / np.exp(log_mse)))
    rebuilt = 0.9 * (1 - good) + 0.1 * min_max("memory", errors["memory"])
    expected = 0.5 * rebuilt + 0.5 * min_max("prediction", errors["error"])
    first = detector.score(frames).score[-1]
    detector.score(video)
    assert detector.score(frames).score[-1] == first == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory_depths": [3]}, "under 3"),
        ({"flow": None, "reconstructs": "flow"}, "flow: give"),
        ({"cvae_widths": [4] * 7}, "divide by 64"),
    ],
)
def test_settings_that_do_not_fit_are_refused(options, message):
    with pytest.raises(pdiff.RecipeError, match=message):
        tiny(**options)
