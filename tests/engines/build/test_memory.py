import re

import pytest

from s1rt.engines.build.gpus import card_named
from s1rt.engines.build.memory import MemoryBudget
from s1rt.runtime.backends.tensorrt.buffers import aligned
from s1rt.runtime.errors import BuildError
from tests.support.stand_in_toy import HIDDEN, PIXELS, toy_bundle

GB, MIB = 10**9, 1 << 20
CARD = card_named("rtx4090")


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    return toy_bundle(tmp_path_factory.mktemp("toy"), window=16_384).manifest


def test_the_total_is_weights_activations_two_hidden_states_and_the_transfer_blocks(manifest):
    budget = MemoryBudget(manifest, 16 * GB, {2048: GB, 16_384: 8 * GB})
    image = aligned(100 * PIXELS * 4) + aligned(100 * HIDDEN * 4)  # its pixels, and its features
    assert budget.device_bytes(16_384) == 24 * GB + 2 * 16_384 * HIDDEN * 4 + 16 * MIB + image
    budget.require_fit(CARD)


@pytest.mark.parametrize("power", [1, 2])
def test_the_suggested_length_fits_whether_activations_are_linear_or_quadratic(manifest, power):
    def budget(tokens):
        return MemoryBudget(
            manifest, 16 * GB, {n: int(16 * GB * (n / 16_384) ** power) for n in (2048, tokens)}
        )

    with pytest.raises(BuildError, match=r"at least 32\.0 GB .* RTX 4090 has room for 24\.1 GB") as caught:
        budget(16_384).require_fit(CARD)
    suggested = int(re.search(r"--max-tokens (\d+) would fit", str(caught.value))[1])
    assert suggested >= 7168
    budget(suggested).require_fit(CARD)


def test_below_the_shortest_profile_the_suggestion_is_no_promise(manifest):
    with pytest.raises(BuildError, match="Try --max-tokens 320 or less"):
        MemoryBudget(manifest, 23_450_000_000, {2048: 4 * GB}).require_fit(CARD)


def test_no_length_is_suggested_when_the_weights_alone_are_too_large(manifest):
    with pytest.raises(BuildError, match="No --max-tokens would fit"):
        MemoryBudget(manifest, 25 * GB, {2048: 0, 16_384: 0}).require_fit(CARD)


@pytest.mark.parametrize(
    ("spelling", "name", "memory_bytes"),
    [
        ("NVIDIA GeForce RTX 4090", "rtx4090", 24_564 * MIB),
        ("3090", "rtx3090", 24_576 * MIB),
        ("rtx-5090", "rtx5090", 32_607 * MIB),
        ("L4", "l4", 23_034 * MIB),
        ("L40S", "l40s", 46_068 * MIB),
        ("a10g", "a10", 23_028 * MIB),
        ("A100-PCIE-40GB", "a100", 40_960 * MIB),
        ("NVIDIA A100-SXM4-80GB", "a100-80gb", 81_920 * MIB),
        ("16gb", "16GB", 16 * GB),
        ("7.5 GiB", "7.5GiB", 7680 * MIB),
        ("23034MiB", "23034MiB", 23_034 * MIB),
    ],
)
def test_a_gpu_is_a_card_or_a_size_and_its_recorded_name_reads_back(spelling, name, memory_bytes):
    card = card_named(spelling)
    assert (card.name, card.memory_bytes) == (name, memory_bytes)
    assert card_named(card.name) == card


@pytest.mark.parametrize("name", ["b200", "", "24", "-1GB", "infGB", "l40"])
def test_an_unknown_gpu_lists_the_known_ones(name):
    with pytest.raises(BuildError, match=r"Choose from rtx4090, .* or give a size"):
        card_named(name)


@pytest.mark.parametrize(
    ("name", "remedy"), [("t4", "cuda backend"), ("Tesla T4", "cuda backend"), ("H100", "--tensorrt classic")]
)
def test_a_card_that_the_default_engines_do_not_serve_is_told_what_does(name, remedy):
    with pytest.raises(BuildError, match=f"default engines do not run on the .*{remedy}"):
        card_named(name)


def test_classic_tensorrt_knows_the_h100():
    assert card_named("NVIDIA H100 80GB HBM3", "classic").name == "h100"
