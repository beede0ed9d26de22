import numpy as np
import pytest
import torch
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from scipy import ndimage

import pdiff
from pdiff_plugins.blocks import group_norm


@st.composite
def layouts(draw):
    size = draw(st.integers(1, 12))
    sides = st.integers(size, 40)
    return draw(sides), draw(sides), size, draw(st.integers(1, size))


def grid(height, width, size, stride, clips=2):
    axes = range(clips), pdiff.starts(height, size, stride), pdiff.starts(width, size, stride)
    return pdiff.Corners(*torch.cartesian_prod(*map(torch.tensor, axes)).T)


@seed(0)
@settings(deadline=None, max_examples=60, database=None)
@given(layouts())
def test_splitting_then_merging_gives_the_images_back(layout):
    height, width, size, _ = layout
    images = torch.arange(2.0 * 3 * height * width).view(2, 3, height, width)
    tiling = pdiff.Tiling(grid(*layout), size, (2, height, width))
    assert torch.equal(tiling.where_covered(images[:, 0]), images[:, 0])
    torch.testing.assert_close(tiling.merge(tiling.split(images)), images)


@seed(1)
@settings(deadline=None, max_examples=60, database=None)
@given(layouts(), st.integers(1, 3))
def test_merging_averages_whichever_patches_cover_a_pixel(layout, every):
    height, width, size, _ = layout
    corners = pdiff.Corners(*(values[::every] for values in grid(*layout)))
    patches = torch.randn(len(corners.clip), 1, size, size, generator=torch.manual_seed(0))
    total, count = torch.zeros(2, 2, 1, height, width)
    for patch, clip, top, left in zip(patches, *corners, strict=True):
        total[clip, :, top : top + size, left : left + size] += patch
        count[clip, :, top : top + size, left : left + size] += 1
    tiling = pdiff.Tiling(corners, size, (2, height, width))
    torch.testing.assert_close(tiling.merge(patches), total / count.clamp(min=1))
    assert torch.equal(tiling.where_covered(torch.ones(2, height, width)), count[:, 0].sign())


@pytest.mark.parametrize("side", [1, 3, 5])
def test_filters_match_scipy(side):
    image = torch.randn(1, 1, 15, 30, generator=torch.manual_seed(0))
    plane = image[0, 0].numpy()
    expected = {
        pdiff.box_mean: ndimage.uniform_filter(plane, side, mode="constant"),
        pdiff.dilate: ndimage.maximum_filter(plane, side, mode="nearest"),
        pdiff.shrink: plane.reshape(15 // side, side, -1, side).mean((1, 3)),
    }
    for function, values in expected.items():
        np.testing.assert_allclose(function(image, side)[0, 0], values, atol=1e-5)
    kernel = np.outer([1, 2, 1], [1, 2, 1]) / 16
    blurred = ndimage.convolve(plane, kernel, mode="nearest")
    np.testing.assert_allclose(pdiff.blur(image)[0, 0], blurred, atol=1e-5)


def test_enlarging_matches_torch():
    image = torch.randn(2, 3, 5, 7, generator=torch.manual_seed(0))
    expected = torch.nn.functional.interpolate(image, (20, 25), mode="bilinear")
    torch.testing.assert_close(pdiff.enlarge(image, 20, 25), expected)


def test_bytes_shrink_as_their_floats_do():
    pixels = torch.full((1, 48, 48), 255, dtype=torch.uint8).tril()
    for factor in (1, 2, 8, 12, 16):
        assert torch.equal(pdiff.shrink(pixels, factor), pdiff.shrink(pixels.float(), factor))


def test_group_norm_from_moments_matches_torch():
    norm = group_norm(64)
    for parameter in norm.parameters():
        torch.nn.init.normal_(parameter)
    features = 2 + 3 * torch.randn(2, 64, 8, 8)
    torch.testing.assert_close(norm.from_moments(features), norm(features), atol=1e-4, rtol=1e-4)
