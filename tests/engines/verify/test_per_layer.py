"""Pins points on both sides of the gate on each engine alone. `benchmarks.sensitivity` measures them all."""

import shutil

import numpy as np
import pytest

from benchmarks.sensitivity import reseed, trials, with_engines
from s1rt.engines.kernels.forests import bf16
from s1rt.engines.verify.per_layer import Reference, limits_for
from s1rt.runtime.bundle.bundle import Bundle

pytestmark = pytest.mark.slow

RESIDUAL, SMALL, LARGE = np.random.default_rng(0).standard_normal((3, 512, 96), np.float32) * np.float32(
    [[[50]], [[0.1]], [[1]]]
)


def errors(small=SMALL, large=LARGE):
    expected = Reference(RESIDUAL + SMALL + LARGE, RESIDUAL + bf16(SMALL) + bf16(LARGE), [SMALL, LARGE])
    return limits_for([{"output": expected}])[0]["output"].errors(RESIDUAL + small + large)


def test_other_rounding_passes():
    assert errors(bf16(1.3 * SMALL) / 1.3, bf16(1.3 * LARGE) / 1.3).share < 1


def test_the_slope_sees_a_wrong_scale_in_a_term_that_is_smaller_than_the_rounding():
    found = errors(1.01 * SMALL)
    assert found.slope.error == pytest.approx(0.01, rel=0.05)
    assert found.slope.share > 1 > max(found.mean.share, found.token.share)


def test_one_token_that_is_off_by_a_little_of_what_was_added_fails():
    large = LARGE.copy()
    large[7] *= 1.015
    assert errors(large=large).token.share > 1


@pytest.mark.parametrize(
    ("kind", "style", "outliers"),
    [
        ("split", "split-k", True),
        ("split", "fused", False),
        ("staged", "reordered", True),
        ("staged", "fused", False),
    ],
)
def test_correct_engines_pass_and_a_slightly_scaled_matrix_fails(
    three_stages, tmp_path, kind, style, outliers
):
    copy = shutil.copytree(three_stages.folder, tmp_path / "copy")
    reseed(three_stages, copy, 1, outliers)
    # A stage's gate is blunter, and more so with huge channels, where only correct engines are pinned.
    scaled, tried = () if kind == "staged" and outliers else ("split3", "split4", "split12", "stage1"), set()
    for trial in trials(with_engines(Bundle.open(copy), kind), style):
        assert trial.share({}) < 1, trial.graph.name
        for matrix in trial.matrices if trial.graph.name in scaled else ():
            name = matrix.split(".")[-2]
            if name in ("o_proj", "out_proj", "down_proj") or (kind == "split" and name != "k_proj"):
                assert trial.share({matrix: 1.02 if kind == "split" else 1.05}) > 1, (
                    trial.graph.name,
                    matrix,
                )
                tried.add(name)
    assert len(tried) == (11 if kind == "split" else 3 * (not outliers))
