import dataclasses

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from s1rt.runtime.bundle.manifest import TensorSpec
from s1rt.runtime.bundle.shapes import axis_limits, bucketed, chunks_in, shape_at, usual_sizes
from tests.support.stand_in_toy import toy_bundle

LONG = {"tokens": 16_384, "chunks": 320, "reads": 16_384, "image_tokens": 1056}


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    return toy_bundle(tmp_path_factory.mktemp("toy")).manifest


def test_tokens_bound_every_axis_that_the_manifest_does_not(manifest):
    expected = {"tokens": 512, "reads": 512, "chunks": 24, "image_tokens": 100, "words": 600, "labels": 70}
    assert axis_limits(manifest, 512) == expected
    assert axis_limits(dataclasses.replace(manifest, axis_limits={}), 512)["words"] == 512


@pytest.mark.parametrize("tokens", [2049, 5000, 16_384])
def test_a_long_profile_holds_all_that_the_short_one_does(manifest, tokens):
    short, long = axis_limits(manifest, 2048), axis_limits(manifest, tokens)
    assert all(long[axis] >= limit for axis, limit in short.items())


def test_a_shape_keeps_its_fixed_axes():
    assert shape_at(TensorSpec("previous", "int32", (3, "tokens")), {"tokens": 7, "reads": 1}) == (3, 7)


@settings(derandomize=True)
@given(st.data())
def test_a_bucket_holds_its_sizes_within_the_limits_and_is_its_own_bucket(data):
    limits = {axis: data.draw(st.integers(1, most)) for axis, most in LONG.items()}
    sizes = {axis: data.draw(st.integers(1, limit)) for axis, limit in limits.items()}
    padded = bucketed(sizes, limits)
    assert all(sizes[axis] <= padded[axis] <= limits[axis] for axis in limits)
    assert bucketed(padded, limits) == padded


def test_the_full_window_has_sixteen_buckets_that_waste_under_a_third():
    buckets = {tokens: bucketed({"tokens": tokens}, LONG)["tokens"] for tokens in range(1, 16_385)}
    assert len(set(buckets.values())) == 16
    assert all(size - tokens < max(64, size / 3) for tokens, size in buckets.items())


def test_a_pass_without_an_image_uploads_one_row_of_features():
    assert [bucketed({"features": size}, {"features": 16_384})["features"] for size in (1, 2)] == [1, 64]


def test_the_usual_sizes_are_those_of_every_pass_of_a_few_segments():
    limits = LONG | {"tokens": 1000, "chunks": 32}
    passes = [
        bucketed({"tokens": n, "chunks": chunks_in(n) + spare, "reads": 9, "image_tokens": 1}, limits)
        for n in range(1, 1001)
        for spare in range(5)
    ]
    assert sorted(tuple(sizes.items()) for sizes in usual_sizes(limits)) == sorted(
        {tuple(sizes.items()) for sizes in passes}
    )
