"""One INT8 product, as a bundle has it, on ONNX Runtime."""

import numpy as np
import pytest
import torch

from benchmarks.int8_accuracy import int8_product, q8_0_product
from s1rt.export.lowering import quantise
from s1rt.export.lowering.quantise import channel_energy, rotation, smoothing_factors


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def product_of(matrix, sample):
    product = int8_product(torch.tensor(matrix), smoothing_factors(channel_energy(sample), [matrix]))
    return lambda rows: product(torch.tensor(rows)).numpy()


def error(actual, rows, matrix):
    exact = rows @ matrix.T
    return np.linalg.norm(actual - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize("channels", [1, 7, 64, 100, 1024])
def test_any_width_loses_about_a_sixtieth(channels):
    rows, matrix = normal(50, channels), normal(33, channels, seed=1)
    assert error(product_of(matrix, rows)(rows), rows, matrix) < 0.02


def test_huge_channels_cost_less_than_in_q8_0():
    sizes = np.where(np.arange(256) % 50, 1, 300).astype(np.float32)
    rows, matrix = normal(50, 256) * sizes, normal(40, 256, seed=1) / sizes
    ours = error(product_of(matrix, normal(50, 256, seed=2) * sizes)(rows), rows, matrix)
    theirs = error(q8_0_product(torch.tensor(matrix))(torch.tensor(rows)).numpy(), rows, matrix)
    assert ours < 0.02 < theirs


def test_the_largest_codes_of_both_sides_do_not_saturate():
    flat = np.tile(np.ones(64, np.float32) @ rotation(), 4)  # the rotation makes every value the largest
    rows = matrix = np.stack([flat, -flat])
    product = int8_product(torch.tensor(matrix), np.ones(256, np.float32))
    np.testing.assert_allclose(product(torch.tensor(rows)), rows @ matrix.T, rtol=1e-6)
    assert np.iinfo(np.int16).max >= 2 * 255 * quantise.LARGEST_WEIGHT_CODE  # on CPUs that this one is not


def test_no_token_sets_anothers_scale():
    rows = normal(6, 128)
    product = product_of(normal(20, 128, seed=1), rows)
    beside = product(rows * np.float32([[1], [1e20], [0], [1e-20], [np.nan], [1]]))
    np.testing.assert_array_equal(beside[[0, 5]], product(rows)[[0, 5]])
    assert not beside[2].any()


@pytest.mark.parametrize("dead", [slice(3), slice(50), slice(None)], ids=["few", "most", "all"])
def test_channels_that_smoothing_never_saw_still_count(dead):
    rows, matrix, sample = normal(50, 64), normal(20, 64, seed=1), normal(50, 64, seed=2)
    sample[:, dead], matrix[0], matrix[:, -1] = 0, 0, 0
    assert error(product_of(matrix, sample)(rows), rows, matrix) < 0.03
